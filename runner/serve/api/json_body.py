"""Parses the JSON body of a request, within the limits on its size and nesting."""

import json
from typing import Any

import numpy as np
import orjson

from heartbeat.errors import excerpt
from runner.serve.errors import RequestError
from runner.serve.settings import DEEPEST_NESTING, Limits

_NOT_MARKS = bytes(set(range(256)) - set(b'[]{},"'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1
_CHUNK = 1 << 20


def loads(body: bytes, limits: Limits) -> Any:
    try:
        if body[:2] != b'{"' and (encoding := json.detect_encoding(body)) != "utf-8":
            body = body.decode(encoding).encode()
        _check_size(body, limits)
        try:
            return orjson.loads(body)
        except orjson.JSONDecodeError:
            if b"NaN" not in body and b"Infinity" not in body:
                raise
            return _loads_with_bare_tokens(body)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {excerpt(error)}") from None


def _loads_with_bare_tokens(body: bytes) -> Any:
    """Only the slower parser reads NaN and Infinity. Unlike orjson, it admits lone surrogates."""
    value = json.loads(body.decode())
    if b"\\ud" in body or b"\\uD" in body:
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise ValueError("a string is not valid Unicode: it has a lone surrogate") from None
    return value


def _check_size(body: bytes, limits: Limits) -> None:
    """Refuses a body that is too large or deep, by counting its punctuation before parsing."""
    # A value takes two bytes or more, and each level an opening bracket.
    if len(body) < limits.tensor_elements and body.count(b"[") + body.count(b"{") < DEEPEST_NESTING:
        return
    body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(body.translate(None, _NOT_MARKS), np.uint8)
    depth = commas = containers = quotes = 0
    for start in range(0, len(marks), _CHUNK):
        chunk = marks[start : start + _CHUNK]
        quoted = np.cumsum(chunk == ord('"'), dtype=np.int32) + quotes
        quotes = int(quoted[-1]) & 1
        chunk = chunk[quoted & 1 == 0]
        changes = _DEPTH_CHANGE[chunk]
        if depth + np.cumsum(changes, dtype=np.int32).max(initial=0) > DEEPEST_NESTING:
            raise RequestError(f"the body is nested more than {DEEPEST_NESTING} levels deep")
        depth += int(changes.sum())
        commas += int(np.count_nonzero(chunk == ord(",")))
        containers += int(np.count_nonzero(changes > 0))
        # A list costs more memory than a number. The slack is for the object's own members.
        if commas + containers > limits.tensor_elements + DEEPEST_NESTING:
            raise RequestError(
                f"the body holds more than {limits.tensor_elements} values and lists "
                "(--max_tensor_elements)"
            )
