"""Splits an assistant's reply, as it arrives, into its reasoning, its content and its calls."""

import dataclasses
import enum
import json
import re
from collections.abc import Collection, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from predictor.text.tools.base import NAME, CallFormat

THINK, END_THINK = "<think>", "</think>"
# Longer than any name of a tool, with the tag that follows it.
_LONGEST_HEAD = 160
_CALL_STARTS = '{"name"', '{"type"', '{"arguments"', '{"parameters"'
_MARKS = re.compile(r'[{}"\\]')

T = TypeVar("T")
_Reading = Generator[None, None, T]
"""A step of parsing. It yields whenever it needs more text."""


class Thinking(enum.Enum):
    NEVER = enum.auto()
    OPTIONAL = enum.auto()
    """The reply may begin with a think block."""
    OPEN = enum.auto()
    """The prompt has begun the block."""


@dataclasses.dataclass(frozen=True)
class ReplyForm:
    """What a reply may hold besides its content."""

    thinking: Thinking = Thinking.NEVER
    calls: CallFormat | None = None
    tool_names: Collection[str] = ()

    @property
    def tags(self) -> list[str]:
        thinks = self.thinking is not Thinking.NEVER
        return [*(THINK, END_THINK) * thinks, *(self.calls.tags if self.calls else ())]


class Kind(enum.Enum):
    REASONING = enum.auto()
    CONTENT = enum.auto()
    CALL = enum.auto()
    """The start of a call. Its text is the tool's name."""
    ARGUMENTS = enum.auto()
    """More of the arguments of the latest call."""


class Piece(NamedTuple):
    kind: Kind
    text: str


class ReplyParser:
    """However the text is split, the pieces add up to the same, and none is ever taken back.

    What looks like a call and turns out not to be one is content.
    """

    def __init__(self, form: ReplyForm) -> None:
        self.calls = 0
        self.reasoning_tokens = 0
        self._form = form
        self._is_thinking = form.thinking is Thinking.OPEN
        self._rest = ""
        """The text that is in no piece yet."""
        self._is_whole = False
        self._pieces: list[Piece] = []
        self._steps = self._reply()

    def add(self, texts: Sequence[str], is_last: bool) -> list[Piece]:
        """`texts` are those of the next tokens."""
        for text in texts:
            self._rest += text
            was_thinking = self._is_thinking
            next(self._steps, None)
            self.reasoning_tokens += was_thinking or self._is_thinking
        if is_last:
            self._is_whole = True
            next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _reply(self) -> _Reading[None]:
        if self._form.thinking is Thinking.OPTIONAL:
            at = yield from self._past(0)
            if (yield from self._word_at(at, [THINK])):
                self._is_thinking = True
                self._drop(at + len(THINK))
        if self._is_thinking:
            self._drop((yield from self._past(0)))
            self._drop((yield from self._text_until(END_THINK, Kind.REASONING)))
            self._is_thinking = False
            self._drop((yield from self._past(0, spaces="\n")))
        form = self._form.calls
        if form and not form.marker:
            yield from self._calls(form)
        while end := (yield from self._text_until(form.marker if form else "", Kind.CONTENT)):
            if form and not (yield from self._calls(form)):
                self._emit(Kind.CONTENT, end)

    def _text_until(self, tag: str, kind: Kind) -> _Reading[int]:
        """Emits the text before `tag` and its spaces. Gives where the tag then ends, or 0."""
        while not tag or tag not in self._rest:
            sure = len(self._rest)
            if tag and not self._is_whole:
                begun = max(n for n in range(len(tag)) if self._rest.endswith(tag[:n]))
                sure = len(self._rest[: sure - begun].rstrip())
            self._emit(kind, sure)
            if self._is_whole:
                return 0
            yield
        self._emit(kind, len(self._rest.partition(tag)[0].rstrip()))
        return self._rest.index(tag) + len(tag)

    def _calls(self, form: CallFormat) -> _Reading[bool]:
        """Reads the calls that come next, and says whether there were any."""
        before = self.calls
        while (yield from self._call(form)):
            self._drop((yield from self._past(0, form.closers)))
        return self.calls > before

    def _call(self, form: CallFormat) -> _Reading[bool]:
        """A call with the usual head is passed on as it comes. Any other must be whole first."""
        start = yield from self._past(0, form.openers)
        is_marked = bool(form.marker) and form.marker in self._rest[:start]
        braces = _Braces(start)
        while not (head := form.head_pattern.match(self._rest, start)):
            if form.tail and (end := braces.end_in(self._rest)):
                return self._whole_call(start, end, is_marked)
            if self._is_whole or not _may_be_call(form, self._rest[start:][:_LONGEST_HEAD]):
                return False
            yield
        if not (is_marked or head[1] in self._form.tool_names):
            return False
        self._begin_call(head[1])
        self._drop(head.end())
        yield from self._rest_of_object(_Braces(0), Kind.ARGUMENTS)
        self._drop((yield from self._past(0)))
        if form.tail and self._rest.startswith((",", "}")):
            yield from self._rest_of_object(_Braces(0, depth=1), None)
        return True

    def _whole_call(self, start: int, end: int, is_marked: bool) -> bool:
        text = self._rest[start:end]
        if not (_starts_as_call(text) and (call := _name_and_arguments(text, is_marked))):
            return False
        if not (is_marked or call[0] in self._form.tool_names):
            return False
        self._begin_call(call[0])
        self._pieces.append(Piece(Kind.ARGUMENTS, call[1]))
        self._drop(end)
        return True

    def _begin_call(self, name: str) -> None:
        self.calls += 1
        self._pieces.append(Piece(Kind.CALL, name))

    def _rest_of_object(self, braces: "_Braces", kind: Kind | None) -> _Reading[None]:
        while True:
            end = braces.end_in(self._rest)
            braces.at -= len(self._rest)
            self._emit(kind, end or len(self._rest))
            if end or self._is_whole:
                return
            yield

    def _past(self, at: int, words: Sequence[str] = (), spaces: str = " \t\r\n") -> _Reading[int]:
        """Where the text goes on after any run of `words` and `spaces` that starts `at`."""
        while word := (yield from self._word_at(at, [*words, *spaces])):
            at += len(word)
        return at

    def _word_at(self, at: int, words: Sequence[str]) -> _Reading[str]:
        """The first of `words` that is there, or "". A word must come before its own prefixes."""
        for word in words:
            while not self._rest.startswith(word, at):
                if self._is_whole or not word.startswith(self._rest[at : at + len(word)]):
                    break
                yield
            else:
                return word
        return ""

    def _emit(self, kind: Kind | None, length: int) -> None:
        if kind and length:
            self._pieces.append(Piece(kind, self._rest[:length]))
        self._drop(length)

    def _drop(self, length: int) -> None:
        self._rest = self._rest[length:]


@dataclasses.dataclass
class _Braces:
    """Finds the end of a JSON object in a growing text, and reads each character once."""

    at: int
    depth: int = 0
    is_in_string: bool = False

    def end_in(self, text: str) -> int | None:
        while mark := _MARKS.search(text, self.at):
            self.at = mark.end()
            if mark[0] == '"':
                self.is_in_string = not self.is_in_string
            elif self.is_in_string:
                self.at += mark[0] == "\\"
            elif mark[0] != "\\":
                self.depth += 1 if mark[0] == "{" else -1
                if not self.depth:
                    return self.at
        self.at = max(self.at, len(text))
        return None


def _may_be_call(form: CallFormat, start: str) -> bool:
    return _starts_as_call(start) if form.tail else len(start) < _LONGEST_HEAD


def _starts_as_call(text: str) -> bool:
    bare = "".join(text[:_LONGEST_HEAD].split())
    return any(bare.startswith(each) or each.startswith(bare) for each in _CALL_STARTS)


def _name_and_arguments(text: str, is_marked: bool) -> tuple[str, str] | None:
    try:
        found: dict[str, Any] = json.loads(text)
        arguments = found.get("arguments", found.get("parameters", {} if is_marked else None))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        written = json.dumps(arguments, ensure_ascii=False)
        written.encode()
    except (ValueError, RecursionError):
        return None
    name = found.get("name")
    is_call = isinstance(name, str) and re.fullmatch(NAME, name) and isinstance(arguments, dict)
    return (str(name), written) if is_call else None
