"""Keeps a special token that a caller spells out in a chat from being that token.

The text is not changed or split. It goes through a twin of the tokenizer that knows the special
tokens only by secret aliases, and only the template's own special tokens are given those.
"""

import functools
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import tokenizers

from predictor.text.messages import texts_in

_INDEX_DIGITS = 7

T = TypeVar("T")


class SpecialTokenGuard:
    """Thread-safe."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._ids = {token.content: id_ for id_, token in self._added.items() if token.special}
        self._special = pattern_of(self._ids)
        self._secret = _random_digits()

    def ids(self, given: T, render: Callable[[T], str]) -> list[int]:
        """The ids of `render(given)`, where no string within `given` can write a special token."""
        if not self._spells_special("\n".join(texts_in(given))):
            return encoded(self._tokenizer, render(given)).ids
        # A template could show a part of this, so it is not the secret of the aliases.
        placeholder = _random_digits()
        hidden = _with_texts(given, lambda text: self._numbered(text, placeholder))
        spellings = {_alias(placeholder, id_): spelt for spelt, id_ in self._ids.items()}
        text = re.sub(
            rf"{placeholder}\d{{{_INDEX_DIGITS}}}",
            lambda found: spellings.get(found[0], found[0]),
            self._numbered(render(hidden), self._secret),
        )
        twin, real_ids = self._twin
        return [
            real
            for token in encoded(twin, text).ids
            for real in ([real_ids[token]] if token in real_ids else self._as_text(token))
        ]

    def _spells_special(self, text: str) -> bool:
        """A normaliser can make one of other characters, such as full-width brackets."""
        text.encode()
        normalizer = self._tokenizer.normalizer
        forms = [text, normalizer.normalize_str(text)] if normalizer else [text]
        return any(map(self._special.search, forms))

    def _numbered(self, text: str, prefix: str) -> str:
        return self._special.sub(lambda found: _alias(prefix, self._ids[found[0]]), text)

    def _as_text(self, token: int) -> list[int]:
        """The vocabulary itself may hold a special token, and reach it by merging letters."""
        added, model = self._added.get(token), self._tokenizer.model
        # The unknown token stands for a character that the vocabulary lacks.
        if not (added and added.special) or token in [t.id for t in model.tokenize("\U0010ffff")]:
            return [token]
        return [piece.id for letter in added.content for piece in model.tokenize(letter)]

    @functools.cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The twin shares the vocabulary's memory. With it come the real ids of its added ones."""
        own = self._tokenizer
        twin = tokenizers.Tokenizer(own.model)
        twin.normalizer, twin.pre_tokenizer = own.normalizer, own.pre_tokenizer
        added = dict(self._added)
        for id_ in self._ids.values():
            strips = {"lstrip": added[id_].lstrip, "rstrip": added[id_].rstrip}
            added[id_] = tokenizers.AddedToken(
                _alias(self._secret, id_), normalized=False, **strips
            )
        twin.add_tokens(list(added.values()))
        real_ids = {token.content: id_ for id_, token in added.items()}
        in_twin = twin.get_added_tokens_decoder()
        return twin, {id_: real_ids[token.content] for id_, token in in_twin.items()}


def encoded(tokenizer: tokenizers.Tokenizer, text: str) -> tokenizers.Encoding:
    """Raises UnicodeError for a lone surrogate, which the library's own error does not name."""
    text.encode()
    # Only the call for a batch lets other threads run.
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]


def pattern_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `spellings` at a place, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {change(name): _with_texts(each, change) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _alias(prefix: str, token: int) -> str:
    return f"{prefix}{token:0{_INDEX_DIGITS}}"


def _random_digits() -> str:
    """Digits pass through a template's filters unchanged."""
    return f"{secrets.randbelow(10**24):024}"
