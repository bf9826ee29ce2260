"""Finds out what a chat template does with tools, and writes into a chat what it would drop."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from heartbeat.errors import BadInputError
from predictor.text.chat_template import ChatTemplate
from predictor.text.messages import Chat, Messages
from predictor.text.tools import plain
from predictor.text.tools.base import CallFormat
from predictor.text.tools.hermes import HERMES
from predictor.text.tools.llama3 import LLAMA_3
from predictor.text.tools.mistral import MISTRAL_3, MISTRAL_7B, MISTRAL_NEMO

FORMATS = HERMES, MISTRAL_7B, MISTRAL_NEMO, MISTRAL_3, LLAMA_3

_FUNCTION = {"name": "probe", "arguments": {"key": "value"}}
_PROPERTIES = {"key": {"type": "string", "description": "A key."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["key"]}
_DEFINITION = {"name": "probe", "description": "A probe.", "parameters": _PARAMETERS}
_ID = "probe1234"
_SYSTEM = {"role": "system", "content": "A probing rule."}
_QUESTION = {"role": "user", "content": "A question."}
_CALL = {"id": _ID, "type": "function", "function": _FUNCTION}
_REPLY = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "tool_call_id": _ID, "name": "probe", "content": "A probed result."}

Message = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class ToolSupport:
    """A template's form of call, and which parts of a chat it writes by itself."""

    format: CallFormat
    writes_system: bool
    writes_calls: bool = False
    writes_results: bool = False

    def adapted(self, chat: Chat) -> Chat:
        """`chat` with all that the template would drop moved into the texts of its messages."""
        messages = [new for message in chat.messages for new in self._rewritten(message)]
        if not self.writes_results:
            messages = _results_from_user(messages)
        if self.format is not plain.PLAIN or not (tools := chat.variables.get("tools")):
            return chat.with_messages(messages)
        description, first = plain.describe(tools), messages[0]
        if first["role"] == "system":
            messages[0] = {**first, "content": _joined(first["content"], description)}
        elif self.writes_system:
            messages.insert(0, {"role": "system", "content": description})
        else:
            messages[0] = {**first, "content": _joined(description, first["content"])}
        return Chat(messages, {**chat.variables, "tools": None})

    def _rewritten(self, message: Message) -> Iterator[Message]:
        calls = [{**call, "id": self._id(call["id"])} for call in message.get("tool_calls", ())]
        if "tool_call_id" in message:
            yield {**message, "tool_call_id": self._id(message["tool_call_id"])}
        elif not calls:
            yield message
        elif not self.writes_calls:
            written = self.format.write([call["function"] for call in calls])
            kept = {name: value for name, value in message.items() if name != "tool_calls"}
            yield kept | {"content": _joined(message["content"], written, between="\n")}
        elif self.format.between is None:
            yield from ({**message, "tool_calls": [call]} for call in calls)
        else:
            yield {**message, "tool_calls": calls}

    def _id(self, given: str) -> str:
        length = self.format.id_length
        if length is None or (len(given) == length and given.isalnum()):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:length]


def adapted(chat: Chat, template: ChatTemplate) -> Chat:
    has_calls = any("tool_calls" in each or "tool_call_id" in each for each in chat.messages)
    return support_of(template).adapted(chat) if has_calls or chat.variables.get("tools") else chat


@functools.lru_cache(16)
def support_of(template: ChatTemplate) -> ToolSupport:
    """Renders a small chat with a call in it, and looks at what became of each part."""

    def rendered(*messages: Message, **variables: Any) -> str:
        try:
            return template.render(Chat([*messages], variables), True).text
        except BadInputError:
            return ""

    writes_system = _SYSTEM["content"] in rendered(_SYSTEM, _QUESTION)
    tools = [{"type": "function", "function": _DEFINITION}]
    offer = rendered(_QUESTION, tools=tools)
    history = rendered(_QUESTION, _REPLY, _RESULT, tools=tools)
    for form in FORMATS if "A probe." in offer else ():
        # A template may write more after the arguments, such as the call's id.
        writes_calls = form.write([_FUNCTION]).removesuffix(form.tail + form.last) in history
        if writes_calls or (form.marker and form.first + '{"name"' in offer):
            return ToolSupport(form, writes_system, writes_calls, "A probed result." in history)
    return ToolSupport(plain.PLAIN, writes_system)


def _results_from_user(messages: Messages) -> list[Message]:
    """Many templates want the roles to take turns, so a result is joined with its neighbours."""
    found: list[Message] = []
    follows_result = False
    for message in messages:
        if is_result := message["role"] == "tool":
            message = {"role": "user", "content": f"The tool returned: {message['content']}"}
        if follows_result and message["role"] == "user":
            message = {**message, "content": _joined(found.pop()["content"], message["content"])}
        found.append(message)
        follows_result = is_result
    return found


def _joined(*texts: str, between: str = "\n\n") -> str:
    return between.join(filter(None, texts))
