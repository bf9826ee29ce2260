"""Turns text and chats into checked token ids, and ids back into text."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from heartbeat.errors import BadInputError, ContextError, excerpt
from predictor.text.chat_template import Ending, Rendered
from predictor.text.codecs import HuggingFaceCodec, WrittenIds, are_ids
from predictor.text.messages import Chat, Messages, texts_in
from predictor.text.stream import TextStream
from predictor.text.tokenizer_files import TokenizerFiles
from predictor.text.tools.support import adapted

# Text is refused unread if it has more characters than this for each token that would fit.
_CHARACTERS_IN_A_TOKEN = 64
_NO_TEMPLATE = "this model has no chat template; give it a plain prompt"


@dataclasses.dataclass(frozen=True)
class PromptSettings:
    spm_model: str = ""
    """A SentencePiece model. With no tokenizer, text is token ids separated by spaces."""
    add_bos: bool = True
    add_eos: bool = False
    prefix_max_len: int | None = None
    """The most tokens in a prompt, added ones included. None: what the model has room for."""
    truncate: bool = False
    tokenizer: str = ""
    """A tokenizer's file or folder, in place of the run's own."""


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    size: int
    bos: int | None
    """None leaves it to the tokenizer what goes before a prompt."""
    eos: int
    other_ends: frozenset[int] = frozenset()

    @property
    def ends(self) -> frozenset[int]:
        return self.other_ends | {self.eos}


@dataclasses.dataclass(frozen=True)
class Prompt:
    text: str
    """The prompt as it is shown: without added tokens, and cut short if it was truncated."""
    ids: Sequence[int]
    """What the model is given."""
    shows_ids: bool = False
    is_chat: bool = False


class Tokenizer:
    """Thread-safe. A prompt that the model cannot take is a BadInputError.

    With `keeps_ids`, a prompt of ids is answered in ids, as it is where no tokenizer was `found`.
    """

    def __init__(
        self,
        settings: PromptSettings,
        vocabulary: Vocabulary,
        limit: int,
        found: TokenizerFiles,
        keeps_ids: bool = False,
        generation_config: Mapping[str, Any] = {},
    ) -> None:
        self.vocabulary = vocabulary
        self.limit = limit
        self.files = found
        self.generation_config = generation_config
        self.template = found.template
        self.codec = found.codec or WrittenIds()
        self._most_characters = max(limit, 1024) * _CHARACTERS_IN_A_TOKEN
        self._settings = settings
        start = self.codec.start if vocabulary.bos is None else [vocabulary.bos]
        self.start = list(start) if settings.add_bos else []
        self.end = [vocabulary.eos] * settings.add_eos
        self._room = limit - len(self.start) - len(self.end)
        if self._room < 1:
            raise BadInputError(f"--prefix_max_len={limit} leaves no room for a prompt")
        self.decode = self.codec.decode
        self.prefers_text = bool(found.codec) and not keeps_ids
        digest = self.codec.digest if self.prefers_text else None
        self.identity = [self.start, self.end, limit, digest]
        self.fingerprint = self.identity, vocabulary, found.fingerprint

    def from_text(self, text: str) -> Prompt:
        """A line of a file: the space round it is dropped."""
        text = text.strip()
        if not self.prefers_text and are_ids(text):
            return self.from_ids(WrittenIds().encode(text))
        return self.from_exact_text(text)

    def from_exact_text(self, text: str) -> Prompt:
        ids = self.encode(text)
        whole = self._with_ends(ids)
        return Prompt(self.decode(ids[: self._room]) if len(ids) > self._room else text, whole)

    def from_ids(self, ids: Sequence[int]) -> Prompt:
        whole, shows_ids = self._with_ends(ids), not self.prefers_text
        kept = whole[len(self.start) : len(whole) - len(self.end)]
        return Prompt((WrittenIds() if shows_ids else self.codec).decode(kept), whole, shows_ids)

    def from_messages(
        self, messages: Messages, variables: Mapping[str, Any] = {}, ending: Ending = Ending.REPLY
    ) -> Prompt:
        """A caller's chat. A special token in it stays text, and no tool or call is dropped."""
        template, codec, given = self.template, self.codec, (messages, variables)
        if not (template and isinstance(codec, HuggingFaceCodec)):
            raise BadInputError(_NO_TEMPLATE)
        with self._reading(sum(map(len, texts_in(given)))):
            ids = codec.guard.ids(
                given, lambda each: template.text_to(adapted(Chat(*each), template), ending)
            )
        return self._chat_prompt(messages, ids)

    def from_chat(self, chat: Chat) -> Prompt:
        """A chat from the user's own file. A special token in it is that token, as in training."""
        return self._chat_prompt(chat.messages, self.encode_whole(self.render(chat, True).text))

    def render(self, chat: Chat, opens_reply: bool) -> Rendered:
        if self.template is None:
            raise BadInputError(_NO_TEMPLATE)
        return self.template.render(chat, opens_reply)

    def _chat_prompt(self, messages: Messages, ids: Sequence[int]) -> Prompt:
        if len(ids) > self.limit:
            raise ContextError(f"the chat has {len(ids)} tokens, and the limit is {self.limit}")
        return Prompt(messages[-1].get("content", ""), tuple(ids), is_chat=True)

    def encode_whole(self, text: str) -> list[int]:
        """With no token added, and however long the text is."""
        with self._reading(0):
            return self.codec.encode(text)

    def after_start(self, ids: Sequence[int]) -> Sequence[int]:
        """`ids` without the start tokens, which are no part of the text."""
        return ids[len(self.start) :] if list(ids[: len(self.start)]) == self.start else ids

    def echo(self, prompt: Prompt) -> tuple[str, list[int]]:
        """The prompt's text, and where in that text each of its tokens begins."""
        text, ids = prompt.text, list(self.after_start(prompt.ids))
        offsets = [0] * (len(prompt.ids) - len(ids))
        if text and isinstance(self.codec, HuggingFaceCodec):
            offsets += [start for start, _ in self.codec.spans(text)]
            return text, (offsets + [len(text)] * len(ids))[: len(prompt.ids)]
        stream, pieces = TextStream(self.codec), []
        for token in ids:
            pieces.append(stream.add(token))
            offsets.append(stream.offset)
        text = text or "".join(pieces)
        return text, [min(offset, len(text)) for offset in offsets]

    def encode(self, text: str) -> list[int]:
        """With no token added."""
        if self._settings.truncate:
            text = text[: self._most_characters]
        with self._reading(len(text)):
            return self.codec.encode(text)

    def text_of(self, continuation: Sequence[int], prompt: Prompt) -> str:
        """Ids are shown with the end token, and text without it."""
        if prompt.shows_ids:
            return WrittenIds().decode(continuation)
        is_ended = bool(continuation) and continuation[-1] in self.vocabulary.ends
        return self.decode(continuation[: len(continuation) - is_ended])

    @contextlib.contextmanager
    def _reading(self, characters: int) -> Iterator[None]:
        if characters > self._most_characters:
            raise ContextError(
                f"the prompt is too long: it has {characters} characters, and the limit is "
                f"{self.limit} tokens"
            )
        try:
            yield
        except UnicodeError as error:
            raise BadInputError("the prompt is not valid Unicode") from error

    def _with_ends(self, ids: Sequence[int]) -> tuple[int, ...]:
        if len(ids) > self._room and not self._settings.truncate:
            added = self.limit - self._room
            raise ContextError(
                f"the prompt is too long: it has {len(ids)} tokens"
                f"{f' and {added} added' if added else ''}, and the limit is {self.limit}; "
                "raise --prefix_max_len, or pass --truncate"
            )
        size = self.vocabulary.size
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, numbers.Integral):
                raise BadInputError(f"{excerpt(repr(token), 40)} is not a token id")
            if not 0 <= token < size:
                raise BadInputError(f"the id {token} is outside the vocabulary, 0 to {size - 1}")
        if not len(ids) and not self.start:
            raise BadInputError("the prompt has no tokens")
        return (*self.start, *map(int, ids[: self._room]), *self.end)
