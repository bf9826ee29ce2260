"""Checks the messages of a chat, from a request or from a row of the user's own file."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import orjson

from heartbeat.errors import BadInputError, excerpt

ROLES = ("system", "user", "assistant")
# TRL passes these columns to a chat template along with a row's messages.
_TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
_REFUSED_COLUMNS = {
    "system": "make it the first of the messages",
    "documents": "put it in 'chat_template_kwargs'",
    "image": "the model takes only text",
    "images": "the model takes only text",
}
CHAT_COLUMNS = (*_TEMPLATE_COLUMNS, *_REFUSED_COLUMNS)
"""The columns that bear on a chat, besides its messages."""

_TOOL_ROLES = ("tool", "ipython")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# These are arguments of transformers' `apply_chat_template`, and not variables of the template.
_NOT_VARIABLES = ("messages", "chat_template", "add_generation_prompt", "continue_final_message")
_ROLE_FIELDS = {"assistant": ("tool_calls", *_REASONING_FIELDS), "tool": ("tool_call_id",)}
# Clients add these to a message, and no template reads them.
_LABELS = "annotations", "cache_control", "id", "parsed", "prefix", "provider_specific_fields"
_MOST_MESSAGES = 4096
_DEEPEST_ARGUMENTS = 64

Messages = Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Chat:
    messages: Messages
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What else the template is given, such as `tools` or `enable_thinking`."""

    def with_messages(self, messages: Messages) -> "Chat":
        return Chat(messages, self.variables)


def checked_messages(given: Any) -> Messages:
    """The messages of a request, as a template takes them. A field is used, a label or refused."""
    messages = []
    for place, sent in _objects("messages", given):
        # A client sends a reply back with the fields that it lacked left empty.
        fields = {key: value for key, value in sent.items() if value and key not in _LABELS}
        role = _role(place, sent, (*ROLES, "tool"))
        if others := fields.keys() - {"role", "content", "name", *_ROLE_FIELDS.get(role, ())}:
            raise BadInputError(f"{place} has '{excerpt(min(others), 40)}', which is not supported")
        is_blank = role == "assistant" and sent.get("content") is None
        message = fields | {"role": role, "content": "" if is_blank else _content(place, sent)}
        if names := [k for k, v in message.items() if k != "tool_calls" and type(v) is not str]:
            raise BadInputError(f"the {names[0]} of {place} must be a string")
        if role == "tool" and "tool_call_id" not in message:
            raise BadInputError(f"{place} is the result of a call, so it needs a tool_call_id")
        if "tool_calls" in message:
            message["tool_calls"] = _calls(place, message["tool_calls"])
        messages.append(_with_reasoning(message))
    return messages


def checked_variables(given: Mapping[str, Any], reserved: Sequence[str] = ()) -> Mapping[str, Any]:
    if named := [name for name in (*_NOT_VARIABLES, *reserved) if name in given]:
        raise BadInputError(f"'chat_template_kwargs' has '{named[0]}', which is not supported")
    return given


def texts_in(value: Any) -> Iterator[str]:
    """Every string in a value of JSON, names included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.items() if isinstance(value, Mapping) else value:
            yield from texts_in(each)


def depth_of(value: Any) -> int:
    """How many levels of lists and objects a value of JSON has."""
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, Mapping | list)]:
        depth += 1
        level = [x for each in level for x in (each if isinstance(each, list) else each.values())]
    return depth


def are_messages(value: Any) -> bool:
    """Whether a `prompt` or a `completion` is in TRL's conversational format."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def messages_in(row: Mapping[str, Any], column: str) -> Messages:
    """The messages in a column of the user's file, with their tool calls and other fields."""
    messages = []
    for place, given in _objects(column, _parsed(row, column)):
        message = {key: value for key, value in given.items() if value is not None}
        message["role"] = _role(place, message, ROLES + _TOOL_ROLES)
        if "content" in message or not message.get("tool_calls"):
            message["content"] = _content(place, message)
        messages.append(_with_reasoning(message))
    return messages


def chat_in(row: Mapping[str, Any], messages: Messages) -> Chat:
    """`messages` with the row's CHAT_COLUMNS, each of which is used or refused."""
    for name, advice in _REFUSED_COLUMNS.items():
        if row.get(name):
            raise BadInputError(f"'{name}' would change the result; {advice}")
    tools, variables = _parsed(row, "tools") or [], _parsed(row, "chat_template_kwargs") or {}
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadInputError("'tools' must be a list of objects")
    if not isinstance(variables, dict):
        raise BadInputError("'chat_template_kwargs' must be an object")
    return Chat(messages, {"tools": tools or None, **checked_variables(variables)})


def refuse_chat_columns(row: Mapping[str, Any]) -> None:
    """For a row that no chat template is applied to."""
    if named := [name for name in _TEMPLATE_COLUMNS if _parsed(row, name)]:
        raise BadInputError(f"'{named[0]}' goes to the chat template, so the row needs 'messages'")


def _parsed(row: Mapping[str, Any], column: str) -> Any:
    """A table's cell holds a list or an object as JSON."""
    value = row.get(column)
    try:
        return json.loads(value) if value and isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"'{column}' is not JSON: {excerpt(error)}") from error


def _with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Templates know the reasoning by two names, and transformers fills in both."""
    if not (names := [name for name in _REASONING_FIELDS if name in message]):
        return message
    return {"thinking": message[names[0]], **message, "reasoning_content": message[names[0]]}


def _calls(place: str, given: Any) -> list[dict[str, Any]]:
    calls = []
    call: Any
    for call in given if isinstance(given, list) else [None]:
        function = call.get("function") if isinstance(call, dict) else None
        if not (
            isinstance(function, dict) and type(call.get("id")) is type(function.get("name")) is str
        ):
            raise BadInputError(f"each call in {place} must have an id, and a function with a name")
        function = {"name": function["name"], "arguments": _arguments(function.get("arguments"))}
        calls.append({"id": call["id"], "type": "function", "function": function})
    return calls


def _arguments(given: Any) -> Any:
    """Templates take an object. A model may have written something else, which is kept as it is."""
    if not (given and isinstance(given, str)):
        return given or {}
    try:
        parsed = orjson.loads(given)
    except orjson.JSONDecodeError:
        return given
    return parsed if depth_of(parsed) <= _DEEPEST_ARGUMENTS else given


def _objects(name: str, given: Any) -> list[tuple[str, dict[str, Any]]]:
    if not (isinstance(given, list) and 0 < len(given) <= _MOST_MESSAGES):
        raise BadInputError(f"{name} must be a list of 1 to {_MOST_MESSAGES} messages")
    found = [(f"{name}[{index}]", message) for index, message in enumerate(given)]
    for place, message in found:
        if not isinstance(message, dict):
            raise BadInputError(f"{place} must be an object with a role and a content")
    return found


def _role(place: str, message: Mapping[str, Any], roles: Sequence[str]) -> str:
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in roles:
        raise BadInputError(f"the role of {place} must be one of {', '.join(roles)}")
    return str(role)


def _content(place: str, message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadInputError(f"the content of {place} must be text, or parts of type text")
    return content


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str
