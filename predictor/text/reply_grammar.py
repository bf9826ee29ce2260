"""The grammar of a whole reply: its reasoning, and then its calls or its answer."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from heartbeat.errors import BadInputError
from predictor.text.grammar import ANY_OBJECT, as_rule, json_grammar
from predictor.text.guard import pattern_of
from predictor.text.reply import END_THINK, THINK, ReplyForm, Thinking
from predictor.text.tools.base import CallFormat, Tools

_ANYTHING = "/(?s:.*)/"
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
# The lexer never goes back. So a call that begins as a JSON answer may is cut as JSON is.
_LEXEME = re.compile(r'"[^"]*"|[:,] |.', re.DOTALL)


def reply_grammar(
    form: ReplyForm, tools: Tools, answer: str | None, id_of: Callable[[str], int | None]
) -> str | None:
    """None if any reply will do. `answer` is the grammar of the content, if that has one.

    Raises BadInputError if the parameters of a strict tool cannot be enforced.
    """
    if not (answer or constrains(tools)):
        return None
    rules = _Rules(form, id_of)
    bodies = []
    if answer and not tools.is_required:
        rules.lines.append(as_rule("answer", answer))
        bodies.append("answer")
    if form.calls:
        bodies += rules.calls(form.calls, tools, may_talk=not (answer or tools.is_required))
    return "\n".join([f"start: {rules.thought()} ({' | '.join(bodies)})", *rules.lines])


def constrains(tools: Tools) -> bool:
    """Whether the calls need a grammar. Otherwise the model writes them as it likes."""
    is_strict = any(function.get("strict") for function in tools.functions.values())
    return bool(tools.definitions) and (is_strict or tools.is_required or not tools.is_parallel)


class _Rules:
    """Each method adds the rules that it needs to `lines`, and gives expressions that use them."""

    def __init__(self, form: ReplyForm, id_of: Callable[[str], int | None]) -> None:
        self.lines: list[str] = []
        self._thinking = form.thinking
        self._ids = {tag: token for tag in form.tags if (token := id_of(tag)) is not None}

    def thought(self) -> str:
        if self._thinking is Thinking.NEVER:
            return ""
        self.lines.append(f"THOUGHT: {_without(END_THINK)}")
        rest = rf"{self._through('thought', 'THOUGHT', END_THINK)} /\n{{1,2}}/?"
        return rest if self._thinking is Thinking.OPEN else f"({self._literal(THINK)} {rest})?"

    def calls(self, form: CallFormat, tools: Tools, may_talk: bool) -> list[str]:
        """With `may_talk`, the reply may be text, or have text before a marker."""
        options = []
        for index, (name, function) in enumerate(tools.functions.items()):
            self.lines.append(as_rule(f"arguments_{index}", _arguments(function)))
            options.append(f"{self._literal(form.head % name)} arguments_{index}")
        self.lines.append(f"call: ({' | '.join(options)}) {self._literal(form.tail)}")
        may_repeat = form.between and tools.is_parallel and not tools.only
        more = f"({self._literal(form.between or '')} call)*" if may_repeat else ""
        first = self._literal(form.first.removeprefix(form.marker))
        calls = f"{first} call {more} {self._literal(form.last)}"
        if not may_talk:
            return [f"{self._literal(form.marker)} {calls}"]
        # The text must not hold what the parser would take for a call or for reasoning.
        starts = [] if form.marker else ["{", *form.openers]
        starts += [THINK] * (self._thinking is Thinking.OPTIONAL)
        terms = [_without(form.marker) if form.marker else _ANYTHING]
        terms += [rf"~(/\s*/ {json.dumps(start)} {_ANYTHING})" for start in starts]
        self.lines.append(f"TEXT: {' & '.join(terms)}")
        lead = self._through("lead", "TEXT", form.marker) if form.marker else ""
        return ["TEXT", f"{lead} {calls}"]

    def _through(self, name: str, text: str, tag: str) -> str:
        """The terminal `text`, and then `tag`."""
        if tag in self._ids:
            return f"{text} {self._literal(tag)}"
        self.lines.append(f"{name}[lazy]: {text} {json.dumps(tag)}")
        return name

    def _literal(self, text: str) -> str:
        """A tag that is a token must be written as that token, and not spelt out."""
        found: list[str] = []
        for part in re.split(f"({pattern_of(self._ids).pattern})", text):
            spelt = map(json.dumps, _LEXEME.findall(part))
            found += [f"<[{self._ids[part]}]>"] if part in self._ids else spelt
        return " ".join(found)


def _without(tag: str) -> str:
    return f"{_ANYTHING} & ~({_ANYTHING} {json.dumps(tag)} {_ANYTHING})"


def _arguments(function: Mapping[str, Any]) -> str:
    """The parameters of a tool that is not strict are enforced as far as they can be."""
    schema = {**(function.get("parameters") or _NO_PARAMETERS), **ANY_OBJECT}
    if not function.get("strict"):
        with contextlib.suppress(BadInputError):
            return json_grammar(schema, is_lenient=True)
        return json_grammar(ANY_OBJECT)
    try:
        return json_grammar(schema)
    except BadInputError as error:
        raise BadInputError(f"in the tool {function['name']}, {error}") from None
