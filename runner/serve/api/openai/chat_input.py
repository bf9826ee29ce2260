"""The fields that make up a chat: its messages, its tools, and what else its template is given."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from heartbeat.errors import excerpt
from predictor.text.chat_template import Ending
from predictor.text.messages import Chat, checked_messages, checked_variables, texts_in
from predictor.text.reply import END_THINK, THINK, ReplyForm, Thinking
from predictor.text.structured import can_think, thinking_after
from predictor.text.tokenizer import Prompt, Tokenizer
from predictor.text.tools.base import NAME, Tools
from predictor.text.tools.support import support_of
from runner.serve.api.openai.fields import Fields, blaming
from runner.serve.errors import ParameterError

_MOST_TOOLS = 128
_MOST_TOOL_CHARACTERS = 256 << 10


@dataclasses.dataclass(frozen=True)
class ChatInput:
    chat: Chat
    tools: Tools
    ending: Ending
    size: int
    """The cost of tokenizing it, in characters."""

    def prompt(self, tokenizer: Tokenizer) -> Prompt:
        return tokenizer.from_messages(self.chat.messages, self.chat.variables, self.ending)

    def reply_form(self, prompt: Prompt, tokenizer: Tokenizer) -> ReplyForm:
        template = tokenizer.template
        assert template
        calls = support_of(template).format if self.tools.definitions else None
        thinking = self._thinking(prompt, tokenizer) if can_think(tokenizer) else Thinking.NEVER
        return ReplyForm(thinking, calls, frozenset(self.tools.functions))

    def _thinking(self, prompt: Prompt, tokenizer: Tokenizer) -> Thinking:
        if self.ending is Ending.CONTINUE:
            begun = self.chat.messages[-1]["content"]
            return Thinking.OPEN if THINK in begun and END_THINK not in begun else Thinking.NEVER
        return thinking_after(prompt, tokenizer)


def read_chat(fields: Fields) -> ChatInput:
    return chat_input(fields, "messages", fields.raw("messages"), read_tools(fields))


def chat_input(
    fields: Fields, name: str, given: Any, tools: Tools, effort_field: str = "reasoning_effort"
) -> ChatInput:
    """`given` are the messages, which came from the field `name`."""
    with blaming(name):
        messages = checked_messages(given)
    variables: dict[str, Any] = {"tools": tools.definitions or None}
    if effort := fields.take(effort_field, str):
        # Qwen3's and SmolLM3's templates have a switch in place of an effort.
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    own = fields.take("chat_template_kwargs", dict, {})
    with blaming("chat_template_kwargs"):
        variables |= checked_variables(own, reserved=["tools"])
    size = sum(len(text) + 16 for text in texts_in([messages, variables]))
    return ChatInput(Chat(messages, variables), tools, _ending(fields, given[-1]), size)


def _ending(fields: Fields, last: Mapping[str, Any]) -> Ending:
    name = "continue_final_message"
    continues = fields.take(name, bool, last.get("prefix") is True)
    opens = fields.take("add_generation_prompt", bool, not continues)
    if continues and opens:
        raise ParameterError(name, f"{name} and add_generation_prompt cannot both be true")
    if continues and (last["role"] != "assistant" or last.get("tool_calls")):
        raise ParameterError(
            name, "only a last message of text from the assistant can be continued"
        )
    return Ending.CONTINUE if continues else Ending.REPLY if opens else Ending.CLOSED


def read_tools(fields: Fields) -> Tools:
    return checked_tools(
        fields.take("tools", list, []),
        fields.raw("tool_choice", "auto"),
        fields.take("parallel_tool_calls", bool, True),
    )


def checked_tools(given: list[Any], choice: Any, is_parallel: bool) -> Tools:
    if len(given) > _MOST_TOOLS or len(json.dumps(given)) > _MOST_TOOL_CHARACTERS:
        limits = f"{_MOST_TOOLS} tools, of {_MOST_TOOL_CHARACTERS} characters in all"
        raise ParameterError("tools", f"a request may have up to {limits}")
    names = [_tool_name(f"tools[{index}]", tool) for index, tool in enumerate(given)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ParameterError("tools", f"two tools are named '{twice[0]}'")
    if choice == "none" or (choice == "auto" and not given):
        return Tools()
    if not given:
        raise ParameterError("tool_choice", "tool_choice asks for a call, and there are no tools")
    if choice in ("auto", "required"):
        return Tools(given, choice == "required", None, is_parallel)
    function = choice.get("function") if isinstance(choice, dict) else None
    if not isinstance(function, dict):
        raise ParameterError(
            "tool_choice", "tool_choice must be auto, none, required or a function"
        )
    if (name := function.get("name")) not in names:
        raise ParameterError("tool_choice", f"there is no tool named '{excerpt(name, 60)}'")
    return Tools(given, True, name, is_parallel)


def _tool_name(place: str, tool: Any) -> str:
    is_function = isinstance(tool, dict) and tool.get("type") == "function"
    if not (is_function and isinstance(function := tool.get("function"), dict)):
        raise ParameterError("tools", f"{place} must be a function; no other tool is supported")
    if not (isinstance(name := function.get("name"), str) and re.fullmatch(NAME, name)):
        allowed = "1 to 128 letters, digits and characters of _.:-"
        raise ParameterError("tools", f"the name of {place} must be {allowed}")
    if not isinstance(function.get("parameters") or {}, dict):
        raise ParameterError("tools", f"the parameters of {place} must be a JSON schema")
    return name
