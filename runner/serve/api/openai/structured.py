"""The fields that give an answer a form: OpenAI's `response_format`, and those of vLLM."""

import dataclasses
from collections.abc import Callable
from typing import Any

from predictor.text.grammar import ANY_OBJECT, choice_grammar, json_grammar, regex_grammar
from runner.serve.api.openai.fields import Fields, blaming
from runner.serve.errors import ParameterError

_BUILDERS: dict[str, Callable[[Any], str]] = {
    "json": json_grammar,
    "regex": regex_grammar,
    "choice": choice_grammar,
}


@dataclasses.dataclass(frozen=True)
class Constraint:
    field: str
    kind: str
    value: Any

    def grammar(self) -> str:
        """This is slow, so it is not done while the request is read."""
        with blaming(self.field):
            return _BUILDERS[self.kind](self.value)


def read_constraint(fields: Fields, format_field: str) -> Constraint | None:
    """`format_field` is the route's name for `response_format`."""
    schema = _schema(format_field, fields.take(format_field, dict, {"type": "text"}))
    found = [] if schema is None else [Constraint(format_field, "json", schema)]
    fields.open("structured_outputs")
    if fields.take(name := "structured_outputs.json_object", bool):
        found.append(Constraint(name, "json", ANY_OBJECT))
    for kind in _BUILDERS:
        for name in (f"structured_outputs.{kind}", f"guided_{kind}"):
            if (value := fields.raw(name)) is not None:
                found.append(Constraint(name, kind, value))
    if len(found) > 1:
        raise ParameterError(found[1].field, f"give one of {found[0].field} and {found[1].field}")
    return found[0] if found else None


def _schema(name: str, given: dict[str, Any]) -> Any:
    if given.get("type") in ("text", "json_object"):
        if given.get("schema") is not None:
            raise ParameterError(name, f"with a schema, the type of {name} must be json_schema")
        return None if given["type"] == "text" else ANY_OBJECT
    if given.get("type") != "json_schema":
        raise ParameterError(name, f"the type of {name} must be text, json_object or json_schema")
    # A chat has the schema one level further down than /v1/responses has.
    holder = given.get("json_schema", given)
    if not isinstance(holder, dict) or holder.get("schema") is None:
        raise ParameterError(name, f"{name} has no schema")
    return holder["schema"]
