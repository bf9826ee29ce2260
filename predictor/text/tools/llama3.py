"""The call of Llama 3: the whole reply is one JSON object."""

from predictor.text.tools.base import CallFormat

LLAMA_3 = CallFormat(
    head='{"name": "%s", "parameters": ', openers=("<|python_tag|>",), closers=(";",)
)
