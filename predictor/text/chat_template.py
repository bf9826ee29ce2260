"""A model's chat template, run in Jinja's sandbox and within limits on time and size."""

import contextlib
import enum
import itertools
import json
import re
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.sandbox

from heartbeat.errors import BadInputError, excerpt
from predictor.text.messages import Chat

_MOST_CHARACTERS = 16 << 20
_SECONDS = 2.0
# These tags mark what a trainer should learn. They become a filter that puts _MARK round it.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_MARK = uuid.uuid4().hex
_END = uuid.uuid4().hex


class Ending(enum.Enum):
    """Where the text of a chat ends."""

    REPLY = enum.auto()
    """At the start of the assistant's next turn."""
    CLOSED = enum.auto()
    """After the last message."""
    CONTINUE = enum.auto()
    """Within the last message, at the end of its content."""


class Rendered(NamedTuple):
    text: str
    generated: list[tuple[int, int]]
    """The spans of the text that the template's `{% generation %}` blocks wrote."""


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """It also refuses to make a very large value in one step."""

    intercepted_binops = frozenset(["*", "**", "+"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(x) if hasattr(x, "__len__") else abs(x) for x in (left, right)]
        if (
            operator == "**"
            or (sum(sizes) if operator == "+" else sizes[0] * sizes[1]) > _MOST_CHARACTERS
        ):
            _refuse(f"it makes too large a value with {operator}")
        return super().call_binop(context, operator, left, right)


def _refuse(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


@contextlib.contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Jinja has no limit on time. A template becomes Python, whose lines can be watched."""
    deadline, before = time.monotonic() + seconds, sys.gettrace()

    def watch(frame: Any, event: str, value: Any) -> Any:
        if frame.f_code.co_filename != "<template>":
            return None
        if time.monotonic() > deadline:
            _refuse(f"it ran for over {seconds:g} s")
        return watch

    sys.settrace(watch)
    try:
        yield
    finally:
        sys.settrace(before)


class ChatTemplate:
    """Thread-safe. `sources` are by name, and `names` are the spellings such as `bos_token`."""

    def __init__(self, sources: Mapping[str, str], names: Mapping[str, str]) -> None:
        self.sources = sources
        self._names = {**names, "raise_exception": _refuse, "strftime_now": time.strftime}
        self._names |= {"tools": None, "documents": None}
        self._sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Jinja's own escapes its result for HTML.
        self._sandbox.filters["tojson"] = lambda x, ensure_ascii=False, **how: json.dumps(
            x, ensure_ascii=ensure_ascii, **how
        )
        self._sandbox.filters["generation"] = lambda text: f"{_MARK}{text}{_MARK}"
        self._compiled: dict[str, jinja2.Template] = {}

    def render(self, chat: Chat, opens_reply: bool) -> Rendered:
        """With `opens_reply`, the text ends where the assistant's next turn begins."""
        has_tools = chat.variables.get("tools") and "tool_use" in self.sources
        given = {"messages": chat.messages, "add_generation_prompt": opens_reply}
        pieces, size = [], 0
        try:
            template = self._template("tool_use" if has_tools else "default")
            with _within(_SECONDS):
                for piece in template.generate({**self._names, **chat.variables, **given}):
                    pieces.append(piece)
                    if (size := size + len(piece)) > _MOST_CHARACTERS:
                        _refuse("its text is too long")
        except Exception as error:  # A template can raise whatever its operators can.
            raise BadInputError(f"the model's chat template failed: {excerpt(error)}") from error
        parts = "".join(pieces).split(_MARK)
        ends = list(itertools.accumulate(map(len, parts)))
        return Rendered("".join(parts), list(zip(ends[::2], ends[1::2], strict=False)))

    def text_to(self, chat: Chat, ending: Ending) -> str:
        if ending is not Ending.CONTINUE:
            return self.render(chat, ending is Ending.REPLY).text
        *earlier, last = chat.messages
        marked = {**last, "content": f"{last['content']}{_END} "}
        whole = self.render(chat.with_messages([*earlier, marked]), False).text
        text, found, after = whole.rpartition(_END)
        if not found:
            raise BadInputError("the model's chat template drops the message to be continued")
        # A template that trims messages would have trimmed this one.
        return text if after.startswith(" ") else text.rstrip()

    def _template(self, name: str) -> jinja2.Template:
        """It is compiled late, so that a model with a broken template still completes text."""
        if name not in self.sources:
            _refuse(f"none of its templates is named {name}")
        if name not in self._compiled:
            source = _GENERATION_TAG.sub(
                lambda tag: f"{tag[1]}{'endfilter' if tag[2] else 'filter generation'}{tag[3]}",
                self.sources[name],
            )
            self._compiled[name] = self._sandbox.from_string(source)
        return self._compiled[name]
