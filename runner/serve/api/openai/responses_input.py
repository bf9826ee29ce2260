"""Reads a request to POST /v1/responses as the chat that it stands for."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from heartbeat.errors import excerpt
from runner.serve.api.openai.chat_input import chat_input, checked_tools
from runner.serve.api.openai.fields import Fields, read_fields
from runner.serve.api.openai.request import CompletionRequest, completion_request
from runner.serve.api.openai.response import Json
from runner.serve.errors import ParameterError
from runner.serve.settings import Limits

NO_STORAGE = "this server stores no responses; send the whole conversation as input"
_STORED = "store", "previous_response_id", "conversation", "background", "prompt"
_TEXT_PARTS = "input_text", "output_text", "reasoning_text", "text"
_FUNCTION_FIELDS = "name", "description", "parameters", "strict"


def read(body: bytes, headers: Mapping[bytes, bytes], limits: Limits) -> CompletionRequest:
    fields = read_fields(body, limits)
    _refuse_what_is_missing(fields)
    repeated = {
        "instructions": fields.take("instructions", str),
        "max_output_tokens": fields.count("max_output_tokens", None, 1),
        "metadata": fields.take("metadata", dict, {}),
        "parallel_tool_calls": fields.take("parallel_tool_calls", bool, True),
        "tool_choice": fields.raw("tool_choice", "auto"),
        "tools": fields.take("tools", list, []),
    }
    tools = checked_tools(
        list(map(_nested, repeated["tools"])),
        _nested(repeated["tool_choice"]),
        repeated["parallel_tool_calls"],
    )
    fields.open("text")
    fields.open("reasoning")
    # The reasoning itself is in the output, so it needs no summary.
    fields.take("reasoning.summary", str)
    messages = _messages(repeated["instructions"], fields.raw("input"))
    chat = chat_input(fields, "input", messages, tools, "reasoning.effort")
    request = completion_request(
        fields, 1, repeated["max_output_tokens"], None, chat, format_field="text.format"
    )
    return dataclasses.replace(request, repeated=repeated)


def _refuse_what_is_missing(fields: Fields) -> None:
    for name in _STORED:
        if fields.raw(name):
            raise ParameterError(name, f"'{name}' is not supported: {NO_STORAGE}")
    # A client asks for this so that it can send the reasoning back, as it can here in plain text.
    for each in fields.take("include", list, []):
        if each != "reasoning.encrypted_content":
            raise ParameterError("include", f"'{excerpt(each, 60)}' cannot be included")


def _nested(given: Any) -> Any:
    """A function, or the choice of one, as a chat has it."""
    if not (isinstance(given, dict) and given.get("type") == "function"):
        return given
    function = {name: given[name] for name in _FUNCTION_FIELDS if given.get(name) is not None}
    return {"type": "function", "function": function}


def _messages(instructions: str | None, given: Any) -> list[Json]:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not (isinstance(items, list) and items and all(isinstance(each, dict) for each in items)):
        raise ParameterError("input", "input must be a string or a list of items")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for index, item in enumerate(items):
        message = _message(f"input[{index}]", item)
        if messages and _belongs_to(messages[-1], message):
            _merge(messages[-1], message)
        else:
            messages.append(message)
    return messages


def _message(place: str, item: Json) -> Json:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if kind == "message":
        role = "system" if item.get("role") == "developer" else item.get("role")
        return {"role": role, "content": _text(place, item.get("content"))}
    if kind == "reasoning":
        reasoning = _text(place, item.get("content") or "")
        return {"role": "assistant", "content": "", "reasoning_content": reasoning}
    if kind == "function_call":
        function = {name: item.get(name) for name in ("name", "arguments")}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    if kind == "function_call_output":
        output = _text(place, item.get("output"))
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
    if kind == "item_reference":
        raise ParameterError("input", f"{place} refers to an earlier item, but {NO_STORAGE}")
    raise ParameterError("input", f"{place} is a '{excerpt(kind, 40)}', which is not supported")


def _belongs_to(last: Json, new: Json) -> bool:
    """The items of one turn are one message, and so are the instructions and a system message."""
    is_same_turn = not (last["content"] and new["content"]) and "reasoning_content" not in new
    role = last["role"]
    return role == new["role"] and (role == "system" or (role == "assistant" and is_same_turn))


def _merge(last: Json, new: Json) -> None:
    last["content"] = "\n\n".join(filter(None, (last["content"], new["content"])))
    if "tool_calls" in new:
        last.setdefault("tool_calls", []).extend(new["tool_calls"])


def _text(place: str, content: Any) -> str:
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ParameterError("input", f"{place} must hold text, and only text")
    return content


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, dict) and part.get("type") in _TEXT_PARTS
    return is_text and isinstance(part.get("text"), str)
