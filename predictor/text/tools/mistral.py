"""The calls of Mistral's models, whose form has changed twice."""

import dataclasses

from predictor.text.tools.base import CallFormat

MISTRAL_7B = CallFormat(
    first="[TOOL_CALLS] [",
    between=", ",
    last="]",
    tags=("[TOOL_CALLS]",),
    openers=("[TOOL_CALLS]", "["),
    closers=(",", "]"),
    id_length=9,
)
MISTRAL_NEMO = dataclasses.replace(MISTRAL_7B, first="[TOOL_CALLS][")
MISTRAL_3 = CallFormat(
    first="[TOOL_CALLS]",
    head="%s[ARGS]",
    tail="",
    between="[TOOL_CALLS]",
    tags=("[TOOL_CALLS]", "[ARGS]"),
    openers=("[TOOL_CALLS]",),
)
