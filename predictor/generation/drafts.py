"""Guesses a stream's next tokens from what followed its last few before."""

from collections.abc import Iterable

_SHORTEST_MATCH = 3
_LONGEST_MATCH = 24
# Checking a draft costs about two steps.
_WORTH_IT = 2


class Drafter:
    """After a poor guess it wants a longer match, so text that quotes nothing is hardly slowed."""

    def __init__(self, tokens: Iterable[int]) -> None:
        # As characters, for the speed of `rfind`.
        self._text = "".join(map(chr, tokens))
        self._match = _SHORTEST_MATCH

    def add(self, token: int) -> None:
        self._text += chr(token)

    def guess(self, most: int) -> tuple[int, ...]:
        text, match = self._text, self._match
        # A place with a whole draft after it is best, and in a short loop only an early one has.
        for end in (len(text) - most, len(text) - 1):
            if end > 0 and (at := text.rfind(text[-match:], 0, end)) >= 0:
                return tuple(map(ord, text[at + match : at + match + most]))
        return ()

    def learn(self, accepted: int) -> None:
        wanted = self._match // 2 if accepted >= _WORTH_IT else self._match * 2
        self._match = min(max(wanted, _SHORTEST_MATCH), _LONGEST_MATCH)
