"""The tools of a request, and the description of one form of call."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

NAME = r"[\w.:-]{1,128}"
"""What a tool may be called. No form of call has to escape these characters."""


@dataclasses.dataclass(frozen=True)
class Tools:
    definitions: Sequence[Mapping[str, Any]] = ()
    """Each is `{"type": "function", "function": {"name": ...}}`, as chat templates take it."""
    is_required: bool = False
    only: str | None = None
    """The tool that must be called, once."""
    is_parallel: bool = True

    @property
    def functions(self) -> dict[str, Mapping[str, Any]]:
        """Those that may be called, by name."""
        named = {each["function"]["name"]: each["function"] for each in self.definitions}
        return {self.only: named[self.only]} if self.only else named


@dataclasses.dataclass(frozen=True)
class CallFormat:
    """Calls are written as `first`, then each with `between` them, and then `last`.

    One call is `head` with the tool's name for %s, its arguments as JSON, and `tail`.
    """

    first: str = ""
    head: str = '{"name": "%s", "arguments": '
    tail: str = "}"
    between: str | None = None
    """None where a message has room for one call only."""
    last: str = ""
    tags: Sequence[str] = ()
    """The parts of those texts that may be tokens of their own. The first is the `marker`."""
    openers: Sequence[str] = ()
    closers: Sequence[str] = ()
    """What a reader passes over before a call and after it, besides spaces."""
    id_length: int | None = None
    """The number of letters and digits that the template demands in the id of a call."""

    @property
    def marker(self) -> str:
        """The tag that announces calls. Without one, they can only be at the start of a reply."""
        return self.tags[0] if self.tags else ""

    @functools.cached_property
    def head_pattern(self) -> re.Pattern[str]:
        """Matches a head, however it is spaced, up to the brace that opens the arguments."""
        pieces = re.findall(r'"[^"]*"|\[\w+\]|%s|\S', self.head)
        spaced = r"\s*".join(re.escape(piece).replace("%s", f"({NAME})") for piece in pieces)
        return re.compile(spaced + r"\s*(?=\{)")

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        calls = [
            self.head % each["name"] + json.dumps(each["arguments"], ensure_ascii=False) + self.tail
            for each in functions
        ]
        return self.first + (self.between or "\n").join(calls) + self.last
