"""Turns texts and pairs of texts into an encoder's ids, cut to its limit as its library does."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from heartbeat.errors import BadInputError, ContextError, excerpt, listed
from predictor.text.codecs import HuggingFaceCodec
from predictor.text.tokenizer import Tokenizer

NO_TOKEN = -1
"""Fills the rows of a feed of ids to one length."""
# The rest of a longer text is not even tokenized, since it would be cut off.
_CHARACTERS_IN_A_TOKEN = 64


class Input(NamedTuple):
    ids: np.ndarray
    second_from: int | None = None
    """Where the tokens of type 1 begin."""
    prompt_length: int = 0
    """The tokens at the start that are no part of the caller's text."""


@dataclasses.dataclass(frozen=True)
class Prompts:
    """What a sentence-transformers folder puts before a text."""

    by_name: Mapping[str, str] = dataclasses.field(default_factory=dict)
    default: str = ""

    def named(self, name: str) -> str:
        if name and name not in self.by_name:
            known = listed(sorted(self.by_name)) or "none"
            raise BadInputError(f"there is no prompt '{excerpt(name, 60)}'; the model has {known}")
        return self.by_name[name] if name else self.default


@dataclasses.dataclass(frozen=True)
class InputMaker:
    """Thread-safe. It raises BadInputError."""

    tokenizer: Tokenizer
    prompts: Prompts
    lowers_case: bool

    def of_ids(self, rows: np.ndarray) -> list[Input]:
        """They are taken as they are, with no token added and none cut off."""
        found, limit = [row[row != NO_TOKEN] for row in rows], self.tokenizer.limit
        for ids in found:
            if not 0 < len(ids) <= limit:
                raise ContextError(f"an input has {len(ids)} tokens, and must have 1 to {limit}")
            self._require_known(ids)
        return list(map(Input, found))

    def of_texts(
        self, texts: Sequence[str], pairs: Sequence[str], prompt_names: Sequence[str]
    ) -> list[Input]:
        """The three have a string for each row. An empty one is no pair, or the default prompt."""
        prompts = list(map(self.prompts.named, prompt_names))
        texts = [prompt + text for prompt, text in zip(prompts, texts, strict=True)]
        ids_of, codec = self._encoded({*texts, *pairs, *prompts}), self.tokenizer.codec
        room = self.tokenizer.limit - len(codec.start) - len(codec.end)
        keeps_end = self.tokenizer.files.settings.get("truncation_side") == "left"

        def cut(ids: list[int], count: int) -> list[int]:
            return ids[max(len(ids) - count, 0) :] if keeps_end else ids[:count]

        def made(text: str, pair: str, prompt: str) -> Input:
            first, second = ids_of[text], ids_of[pair]
            middle = codec.pair.middle if pair else ()
            counts = shares(len(first), len(second), max(room - len(middle), 0))
            head = [*codec.start, *cut(first, counts[0]), *middle]
            ids = np.array([*head, *cut(second, counts[1]), *codec.end], np.int32)
            if not len(ids):
                raise BadInputError("a text has no tokens")
            self._require_known(ids)
            return Input(
                ids,
                len(head) if pair and codec.pair.second_type else None,
                len(codec.start) + min(len(ids_of[prompt]), room) if prompt else 0,
            )

        return list(map(made, texts, pairs, prompts))

    def _encoded(self, texts: set[str]) -> dict[str, list[int]]:
        codec = self.tokenizer.codec
        assert isinstance(codec, HuggingFaceCodec)
        most = max(self.tokenizer.limit, 256) * _CHARACTERS_IN_A_TOKEN
        keeps_end = self.tokenizer.files.settings.get("truncation_side") == "left"
        kept = [text[-most:] if keeps_end else text[:most] for text in texts]
        kept = [text.lower() for text in kept] if self.lowers_case else kept
        return dict(zip(texts, codec.encode_each(kept), strict=True))

    def _require_known(self, ids: np.ndarray) -> None:
        size = self.tokenizer.vocabulary.size
        if len(unknown := ids[(ids < 0) | (ids >= size)]):
            raise BadInputError(f"the id {unknown[0]} is outside the vocabulary, 0 to {size - 1}")


def shares(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens two texts keep. The longer is cut first, and keeps any odd token."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
