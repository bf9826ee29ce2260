"""Checks the messages of a chat, from a request or from a row of the user's own file."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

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
_MOST_MESSAGES = 4096

Messages = Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Chat:
    messages: Messages
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What else the template is given, such as `tools` or `enable_thinking`."""

    def with_messages(self, messages: Messages) -> "Chat":
        return Chat(messages, self.variables)


def checked_messages(given: Any) -> Messages:
    """The messages of a request: each has a role and a text, and nothing else."""
    messages = []
    for place, message in _objects("messages", given):
        # A client sends a reply back with the fields that it lacked left empty.
        if others := [key for key in message.keys() - {"role", "content"} if message[key]]:
            raise BadInputError(f"{place} has '{excerpt(others[0], 40)}', which is not supported")
        messages.append({"role": _role(place, message, ROLES), "content": _content(place, message)})
    return messages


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
        # Templates know the reasoning by two names, and transformers fills in both.
        if names := [name for name in _REASONING_FIELDS if name in message]:
            reasoning = message[names[0]]
            message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
        messages.append(message)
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
    if named := [name for name in _NOT_VARIABLES if name in variables]:
        raise BadInputError(f"'chat_template_kwargs' has '{named[0]}', which is not supported")
    return Chat(messages, {"tools": tools or None, **variables})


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
