"""Turns a growing run of tokens into text that never needs taking back."""

from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"
_CONTEXT_TOKENS = 6
# A character has at most four bytes, so more broken tokens than this are not waiting for another.
_MOST_HELD = 16


class TextStream:
    """Holds back half a character, and anything that may turn out to begin a stop string.

    `before` is the prompt, since a tokenizer may drop the space at the start of a text.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        before: Sequence[int] = (),
        stop: Sequence[str] = (),
    ) -> None:
        self._decode = decode
        self._stop = stop
        self._context = list(before[-_CONTEXT_TOKENS:])
        if decode(self._context).endswith(_BROKEN):
            self._context = []
        self._held: list[int] = []
        self._unsure = ""
        self.has_stopped = False
        self.length = 0
        """Of all that has been decoded, which is where the next token's text starts."""

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._held_text()
        if text.endswith(_BROKEN) and len(self._held) < _MOST_HELD:
            return ""
        # A token without text, such as a special one, leaves the context as it is.
        self._context, self._held = self._held if text else self._context, []
        return self._release(text, is_last=False)

    def finish(self) -> str:
        text, self._held = self._held_text(), []
        return "" if self.has_stopped else self._release(text, is_last=True)

    def _held_text(self) -> str:
        known, whole = self._decode(self._context), self._decode(self._context + self._held)
        return whole[len(known) :] if whole.startswith(known) else self._decode(self._held)

    def _release(self, new: str, is_last: bool) -> str:
        self.length += len(new)
        text = self._unsure + new
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        starts = range(len(text) * (not is_last))
        sure = next((at for at in starts if self._may_stop(text[at:])), len(text))
        self._unsure = text[sure:]
        return text[:sure]

    def _may_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stop)
