"""Schemas, regular expressions and choices as grammars, in llguidance's dialect of Lark.

Each function checks its input, and raises BadInputError for what cannot be enforced. That can take
a second or two, so a server calls them off its event loop.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from heartbeat.errors import BadInputError, excerpt
from predictor.text.messages import depth_of

MOST_CHARACTERS = 64 << 10
DEEPEST_SCHEMA = 28
ANY_OBJECT = {"type": "object"}
_START = "start: "
_JSON_OPTIONS = {
    # With no choice of spaces, the text between two values is forced, and no answer trails off.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # With \u, a property could be written again under a name that only seems to be new.
    "json_allowed_escapes": 'bfnrt"\\',
}
# llguidance names the keyword that it refuses, except in the messages that have these words.
_KEYWORDS = {"regex": "pattern", "Resource": "$ref", "Pointer": "$ref", "Anchor": "$ref"}


def json_grammar(schema: Any, is_lenient: bool = False) -> str:
    """The JSON that `schema` admits. `is_lenient` ignores the keywords that cannot be enforced."""
    if not isinstance(schema, Mapping):
        raise BadInputError("a schema must be a JSON object")
    if depth_of(schema) > DEEPEST_SCHEMA:
        raise BadInputError(f"the schema is nested more than {DEEPEST_SCHEMA} levels deep")
    _require_short("the schema", json.dumps(schema, ensure_ascii=False))
    options = _JSON_OPTIONS | {"lenient": is_lenient, "coerce_one_of": is_lenient}
    grammar = f"{_START}%json {json.dumps({**schema, 'x-guidance': options})}"
    if fault := _fault(grammar):
        named = [f"'{keyword}': " for word, keyword in _KEYWORDS.items() if word in fault]
        raise BadInputError(f"the schema cannot be enforced: {''.join(named[:1])}{fault}")
    return grammar


def regex_grammar(pattern: Any) -> str:
    """The texts that `pattern` matches from start to end."""
    if not isinstance(pattern, str):
        raise BadInputError("a regular expression must be a string")
    _require_short("the regular expression", pattern)
    grammar = f"{_START}/{regex_to_lark(pattern, 'dw')}/"
    if fault := _fault(grammar):
        raise BadInputError(f"the regular expression cannot be enforced: {fault}")
    return grammar


def choice_grammar(choices: Sequence[str]) -> str:
    if not (isinstance(choices, list) and choices and all(type(c) is str and c for c in choices)):
        raise BadInputError("the choices must be a list of strings, none of them empty")
    _require_short("the list of choices", json.dumps(choices, ensure_ascii=False))
    return f"{_START}CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}"


def as_rule(name: str, grammar: str) -> str:
    """One of this module's grammars, as the rule `name` of a larger one."""
    return f"{name}: {grammar.removeprefix(_START)}"


def _fault(grammar: str) -> str:
    """Why llguidance refuses a grammar, without the place in it and the advice on options."""
    message = LLMatcher.validate_grammar(grammar).partition("\n   1 |")[0].partition(". Enable")[0]
    message = message.partition(": ")[2] if message.startswith("at ") else message
    return excerpt(" ".join(message.removeprefix("failed to compile JSON schema:").split()))


def _require_short(what: str, text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise BadInputError(f"{what} has over {MOST_CHARACTERS} characters")
