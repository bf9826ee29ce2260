"""Calls for a model whose template has none of the known forms: a JSON object on each line."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from predictor.text.tools.base import CallFormat

PLAIN = CallFormat(between="\n", openers=("```json", "```"), closers=(",", "```"))


def describe(definitions: Sequence[Mapping[str, Any]]) -> str:
    """What the system message says of the tools."""
    lines = [json.dumps(each["function"], ensure_ascii=False) for each in definitions]
    return "\n".join(
        [
            "You can call these tools:",
            *lines,
            "To call a tool, reply with only this JSON, on one line for each call:",
            '{"name": "the name of the tool", "arguments": {"parameter": "value"}}',
            "The result will be sent to you. If you need no tool, just answer.",
        ]
    )
