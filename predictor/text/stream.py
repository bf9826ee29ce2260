"""Turns a growing run of tokens into text that never needs taking back."""

import codecs
from collections.abc import Sequence

from predictor.text.codecs import Codec

_LONGEST_CHARACTER = 4
_CONTINUATION_BYTES = range(0x80, 0xC0)


class TextStream:
    """Holds back half a character, and anything that may turn out to begin a stop string.

    `before` are the tokens of the text that this continues. With none, the first token loses the
    space that a tokenizer may put at the start of a text.
    """

    def __init__(self, codec: Codec, before: Sequence[int] = (), stop: Sequence[str] = ()) -> None:
        self._codec = codec
        self.stop = stop
        self.drops_space = not len(before) and codec.drops_first_space
        """Whether the next token's first space only marks the start of the text."""
        self._utf_8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._utf_8.decode(b"".join(map(codec.bytes_of, before[-_LONGEST_CHARACTER:])))
        self._unsure = ""
        self.has_stopped = False
        self.length = 0
        """The number of characters that have been decoded."""
        self.offset = 0
        """Where the last token's text starts. The bytes of one character share an offset."""

    def add(self, token: int) -> str:
        spelt = self._codec.bytes_of(token)
        if self.drops_space and spelt:
            self.drops_space = False
            spelt = spelt.removeprefix(b" ")
        is_new_character = bool(spelt) and spelt[0] not in _CONTINUATION_BYTES
        broken = self._utf_8.decode(b"", final=True) if is_new_character else ""
        self.offset = self.length + len(broken)
        return self._release(broken + self._utf_8.decode(spelt), is_last=False)

    def finish(self) -> str:
        if self.has_stopped:
            return ""
        return self._release(self._utf_8.decode(b"", final=True), is_last=True)

    def _release(self, new: str, is_last: bool) -> str:
        self.length += len(new)
        text = self._unsure + new
        if found := [at for stop in self.stop if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        starts = range(len(text) * (not is_last))
        sure = next((at for at in starts if self._may_stop(text[at:])), len(text))
        self._unsure = text[sure:]
        return text[:sure]

    def _may_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self.stop)
