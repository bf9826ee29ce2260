"""The fields of a request to one of OpenAI's routes. Every field is either honoured or refused."""

import contextlib
from collections.abc import Iterator
from typing import Any

from heartbeat.errors import BadInputError, excerpt
from runner.serve.api import json_body
from runner.serve.errors import ParameterError, RequestError
from runner.serve.settings import Limits

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "a string"}
_KINDS |= {dict: "an object", list: "a list"}
# These have no bearing on the answer, whatever their values.
_LABELS = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "service_tier",
    "stream_options.include_obfuscation",
}
# Unsupported fields, each with the values that ask for nothing and so are accepted.
_HARMLESS: dict[str, list[Any]] = {
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "parallel_tool_calls": [False, True],
    "store": [False],
    "suffix": [""],
    "text.verbosity": ["medium"],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "truncation": ["disabled"],
    "verbosity": ["medium"],
}


class Fields:
    """A request's fields. Reading one removes it, so the unknown ones remain. Null means absent."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._left = {name: value for name, value in given.items() if value is not None}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def raw(self, name: str, default: Any = None) -> Any:
        return self._left.pop(name, default)

    def take(self, name: str, kind: type, default: Any = None) -> Any:
        if (value := self.raw(name)) is None:
            return default
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise ParameterError(name, f"{name} must be {_KINDS[kind]}")
        return value

    def count(self, name: str, default: int | None, least: int, most: int = 2**31) -> Any:
        value = self.take(name, int, default)
        if value is not None and not least <= value <= most:
            raise ParameterError(name, f"{name} must be from {least} to {most}")
        return value

    def open(self, name: str) -> bool:
        """Turns the members of the object `name` into fields, as `name.member`, if it has any."""
        members = Fields({f"{name}.{k}": v for k, v in self.take(name, dict, {}).items()})._left
        self._left |= members
        return bool(members)

    def require_none_left(self) -> None:
        for name, value in self._left.items():
            if name not in _LABELS and value not in _HARMLESS.get(name, ()):
                raise ParameterError(excerpt(name, 60), f"'{excerpt(name, 60)}' is not supported")


def read_fields(body: bytes, limits: Limits) -> Fields:
    if type(given := json_body.loads(body, limits)) is not dict:
        raise RequestError("the body must be a JSON object")
    return Fields(given)


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Bad input within this is the fault of the field `name`."""
    try:
        yield
    except BadInputError as error:
        raise ParameterError(name, str(error)) from None
