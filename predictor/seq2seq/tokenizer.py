"""All that a checkpoint says of its sources and its answers, beside its weights."""

import dataclasses
import re
from collections.abc import Sequence

from heartbeat.errors import BadInputError, ContextError
from predictor.seq2seq.config import GenerationConfig, Ids
from predictor.seq2seq.speech import SpeechConfig
from predictor.text.marian import MarianCodec
from predictor.text.tokenizer import Prompt, PromptSettings, Tokenizer, Vocabulary
from predictor.text.tokenizer_files import TokenizerFiles

# What `clean_up_tokenization_spaces` takes a space from, in transformers' order.
_CLEANED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")


class Seq2SeqTokenizer(Tokenizer):
    """Its prompts are sources, which get the prefix and end with the end token."""

    def __init__(
        self,
        settings: PromptSettings,
        vocabulary: Vocabulary,
        limit: int,
        found: TokenizerFiles,
        *,
        generation: GenerationConfig,
        speech: SpeechConfig | None,
        source_prefix: str,
        max_positions: int,
    ) -> None:
        has_end = bool(found.codec and found.codec.end) or settings.add_eos
        super().__init__(dataclasses.replace(settings, add_eos=has_end), vocabulary, limit, found)
        self.generation = generation
        self.speech = speech
        self._source_prefix = source_prefix
        self._max_positions = max_positions
        # transformers leaves the text of a byte-level tokenizer, which keeps every space, as it is.
        self._cleans_up = self.codec.drops_first_space and found.settings.get(
            "clean_up_tokenization_spaces"
        )
        self.fingerprint += (generation, speech)  # type: ignore[assignment]

    def from_exact_text(self, text: str) -> Prompt:
        found = super().from_exact_text(self._source_prefix + text)
        return dataclasses.replace(found, text=found.text.removeprefix(self._source_prefix))

    def target(self, text: str, language: str = "") -> Ids:
        """The decoder's start token, and then the labels that a trainer would make of `text`.

        Whisper's begin with the `language` and its task, or else as the tokenizer was saved.
        """
        codec, start = self.codec, self.generation.start
        ids = codec.encode_target(text) if isinstance(codec, MarianCodec) else codec.encode(text)
        opening = [token for token in codec.start if not (self.speech and token == start)]
        if (speech := self.speech) and (language or speech.language):
            opening = [*filter(None, speech.opening(language, "")), speech.no_timestamps]
        labels = *opening, *ids, *codec.end
        if len(labels) > self._max_positions:
            raise ContextError(
                f"the target has {len(labels)} tokens, and the limit is {self._max_positions}"
            )
        if not all(0 <= token < self.vocabulary.size for token in labels):
            raise BadInputError("the target has an id that is outside the vocabulary")
        return start, *labels

    def context(self, text: str) -> Ids:
        """The end of a caller's `text`, which may take up to half of Whisper's positions."""
        ids = self.encode(f" {text.strip()}") if text.strip() else []
        if not self.codec.special_ids.isdisjoint(ids) or _TIMESTAMP.search(text):
            raise BadInputError("the prompt may not hold a special token")
        return tuple(ids[-max(self._max_positions // 2 - 1, 1) :])

    def answer(self, ids: Sequence[int]) -> str:
        """Without special tokens and timestamps."""
        skipped = self.codec.special_ids.union(self.generation.ends)
        size = self.speech.no_timestamps if self.speech else self.vocabulary.size
        text = self.decode([token for token in ids if token < size and token not in skipped])
        for spaced in _CLEANED if self._cleans_up else ():
            text = text.replace(spaced, spaced.strip())
        return text
