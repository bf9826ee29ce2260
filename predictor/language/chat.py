"""A model's chat template, run in Jinja's sandbox and within limits on time and size."""

import contextlib
import json
import re
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from heartbeat.errors import BadInputError, excerpt
from predictor.language.codecs import Codec, pattern_of

ROLES = ("system", "user", "assistant")
_MOST_MESSAGES = 4096
_MOST_CHARACTERS = 16 << 20
_SECONDS = 2.0
# These mark what a trainer should learn, and render as their contents.
_TRAINING_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
_PARTING = f" {uuid.uuid4().hex} "

Messages = Sequence[Mapping[str, str]]


def checked_messages(given: Any) -> Messages:
    """OpenAI's messages, with text alone."""
    if not (isinstance(given, list) and 0 < len(given) <= _MOST_MESSAGES):
        raise BadInputError(f"messages must be a list of 1 to {_MOST_MESSAGES} messages")
    return [_checked(f"messages[{index}]", message) for index, message in enumerate(given)]


def _checked(place: str, message: Any) -> Mapping[str, str]:
    if not isinstance(message, dict):
        raise BadInputError(f"{place} must be an object with a role and a content")
    # A client sends a reply back with the fields that it lacked left empty.
    if others := [key for key in message.keys() - {"role", "content"} if message[key]]:
        raise BadInputError(f"{place} has '{excerpt(others[0], 40)}', which is not supported")
    role, content = message.get("role"), message.get("content")
    role = "system" if role == "developer" else role
    if role not in ROLES:
        raise BadInputError(f"the role of {place} must be one of {', '.join(ROLES)}")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadInputError(f"the content of {place} must be text, or parts of type text")
    return {"role": role, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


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
    """Thread-safe. `names` are what it may use besides the messages, such as `bos_token`."""

    def __init__(self, source: str, names: Mapping[str, str]) -> None:
        self.source = source
        self._names = {**names, "raise_exception": _refuse, "strftime_now": time.strftime}
        self._sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Jinja's own escapes its result for HTML.
        self._sandbox.filters["tojson"] = lambda x, **how: json.dumps(
            x, **{"ensure_ascii": False} | how
        )
        self._template: jinja2.Template | None = None

    def ids(self, messages: Messages, codec: Codec, opens_reply: bool = True) -> list[int]:
        """A special token that is spelt out in a message stays text, and cannot end its turn."""
        special = re.compile(pattern_of(codec.specials))

        def parted(text: str) -> str:
            return special.sub(lambda found: found[0][:1] + _PARTING + found[0][1:], text)

        text = self._render([{**m, "content": parted(m["content"])} for m in messages], opens_reply)
        return [token for part in text.split(_PARTING) for token in codec.encode_marked(part)]

    def _render(self, messages: Messages, opens_reply: bool) -> str:
        pieces, size = [], 0
        try:
            # Not sooner, so that a model with a broken template still completes text.
            self._template = self._template or self._sandbox.from_string(
                _TRAINING_TAG.sub(r"\1with\2", self.source)
            )
            given = {"messages": messages, "add_generation_prompt": opens_reply, "tools": None}
            with _within(_SECONDS):
                for piece in self._template.generate(self._names, **given):
                    pieces.append(piece)
                    if (size := size + len(piece)) > _MOST_CHARACTERS:
                        _refuse("its text is too long")
        except Exception as error:  # A template can raise whatever its operators can.
            raise BadInputError(f"the model's chat template failed: {excerpt(error)}") from error
        return "".join(pieces)
