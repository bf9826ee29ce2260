"""Reads text files as people save them: any BOM, UTF-16, any line ending, gzip, blank lines."""

import contextlib
import dataclasses
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from heartbeat.errors import BadInputError, excerpt
from predictor import files

STDIN = "-"
LONGEST_LINE = 64 << 20
"""In characters. It bounds the memory that a file with no line breaks can take."""

_GZIP = b"\x1f\x8b"
_ARCHIVES = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}
_PEEKED_BYTES = 256
_UNDECODED = re.compile("[\udc80-\udcff]")
# DOS ends a file with Ctrl-Z, and files that were joined keep each one's BOM.
_INVISIBLE = "\ufeff\x1a"


@dataclasses.dataclass(frozen=True)
class Line:
    source: str
    number: int
    """From 1, with blank lines counted."""
    text: str
    """Without its line ending."""
    problem: str | None = None
    """Why the line could not be read, in which case `text` is only good for quoting."""

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.number}"


def expand(patterns: Sequence[str]) -> list[str]:
    """The files that `patterns` name, in order. A pattern's own matches are sorted."""
    paths = []
    for pattern in filter(None, patterns):
        with _reading(pattern):
            if pattern == STDIN or files.exists(pattern):
                found = [pattern]
            else:
                found = sorted(files.glob(pattern))
            if not found:
                raise BadInputError(f"there is no file {pattern}")
            for path in found:
                if path != STDIN and files.is_directory(path):
                    raise BadInputError(f"{path} is a directory; name its files, as in '{path}/*'")
        paths += found
    return paths


def read_lines(
    paths: Iterable[str], longest: int = LONGEST_LINE, keep_blank: bool = False
) -> Iterator[Line]:
    """The lines that are not blank, each as soon as it arrives.

    One bad line is yielded with its `problem`. A file that cannot be read is a BadInputError.
    """
    for path in paths:
        source = "standard input" if path == STDIN else path
        with _reading(source), contextlib.ExitStack() as stack:
            if path == STDIN:
                # Not sys.stdin.buffer, whose lock a blocked reader would hold when Python exits.
                raw: Any = stack.enter_context(open(sys.stdin.fileno(), "rb", closefd=False))
            else:
                raw = stack.enter_context(files.open_to_read(path))
            yield from _lines(_as_text(raw, source), source, longest, keep_blank)


class PeekedStream(io.RawIOBase):
    """A whole stream, with its first bytes in `start`. It never waits for more than there is."""

    def __init__(self, stream: Any) -> None:
        self._read = getattr(stream, "read1", stream.read)
        self.start = self._read(_PEEKED_BYTES)
        while 0 < len(self.start) < 4 and b"\n" not in self.start and (more := self._read(4)):
            self.start += more
        self._unread = self.start

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._unread or (self._read(len(buffer)) if self.start else b"")
        content, self._unread = content[: len(buffer)], content[len(buffer) :]
        buffer[: len(content)] = content
        return len(content)


def _as_text(raw: Any, source: str) -> io.TextIOWrapper:
    stream = PeekedStream(raw)
    if stream.start.startswith(_GZIP):
        stream = PeekedStream(gzip.GzipFile(fileobj=io.BufferedReader(stream)))
    for magic, kind in _ARCHIVES.items():
        if stream.start.startswith(magic):
            raise BadInputError(f"{source} is {kind}; only text and gzip can be read")
    encoding = json.detect_encoding(stream.start)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    return io.TextIOWrapper(io.BufferedReader(stream), encoding, errors, newline=None)


def _lines(text: io.TextIOWrapper, source: str, longest: int, keep_blank: bool) -> Iterator[Line]:
    for number, whole in enumerate(iter(lambda: text.readline(longest + 1), ""), 1):
        line = whole.removesuffix("\n")
        if len(line) > longest:
            while whole and not whole.endswith("\n"):
                whole = text.readline(longest + 1)
            problem = f"the line is too long: it has more than {longest:,} characters"
            yield Line(source, number, _quotable(line[:1000]), problem)
        elif not line.isascii() and _UNDECODED.search(line):
            problem = "the line is not UTF-8; save the file as UTF-8 or UTF-16"
            yield Line(source, number, _quotable(line), problem)
        elif "\x00" in line:
            yield Line(source, number, line, "the line holds a NUL byte, so this is not text")
        elif (line := line.strip(_INVISIBLE)).strip() or keep_blank:
            yield Line(source, number, line)


def _quotable(line: str) -> str:
    return _UNDECODED.sub("\ufffd", line)


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        with files.as_os_errors():
            yield
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInputError(f"cannot read {source}: {excerpt(cause)}") from error
