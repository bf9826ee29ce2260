"""The calls of Hermes, Qwen and SmolLM3: each is a JSON object between two tags."""

from predictor.text.tools.base import CallFormat

HERMES = CallFormat(
    first="<tool_call>\n",
    between="\n</tool_call>\n<tool_call>\n",
    last="\n</tool_call>",
    tags=("<tool_call>", "</tool_call>"),
    openers=("<tool_call>",),
    closers=("</tool_call>",),
)
