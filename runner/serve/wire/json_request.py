"""Reads the body of a REST predict request. Anything wrong with it is a RequestError."""

import itertools
import json
from typing import Any

import numpy as np
import orjson

from heartbeat.errors import excerpt
from predictor.tensors import Tensors, json_codec
from predictor.tensors.signature import Signature
from predictor.tensors.specs import TensorSpec
from runner.serve.errors import Code, RequestError
from runner.serve.settings import DEEPEST_NESTING, Limits
from runner.serve.signatures import check_names, check_rank, describe_feeds, spend

_NOT_MARKS = bytes(set(range(256)) - set(b'[]{},"'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1
_CHUNK = 1 << 20
_JSON_TYPES = {
    type(None): "null",
    bool: "true or false",
    int: "an integer",
    float: "a number with a fraction or exponent, or beyond 64 bits",
    str: "a string",
    dict: "an object",
}
_ACCEPTED: dict[str, set[type]] = {
    "f": {float, int},
    "i": {int},
    "u": {int},
    "b": {bool},
    "O": {str, dict},
}
_DTYPES = frozenset(
    np.dtype(name)
    for name in ["bool", "object", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)


def loads(body: bytes, limits: Limits) -> Any:
    try:
        if (encoding := json.detect_encoding(body)) != "utf-8":
            body = body.decode(encoding).encode()
        _check_size(body, limits)
        try:
            return orjson.loads(body)
        except orjson.JSONDecodeError:
            if b"NaN" not in body and b"Infinity" not in body:
                raise
            # Only the slower parser reads these bare tokens.
            return json.loads(body.decode())
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {excerpt(error)}") from None


def parse(body: bytes, limits: Limits) -> dict[str, Any]:
    """The request's object, which has a string or no `signature_name`, and one of the two forms."""
    if type(request := loads(body, limits)) is not dict:
        raise RequestError("the body must be a JSON object, with 'instances' or 'inputs'")
    if ("instances" in request) == ("inputs" in request):
        raise RequestError("the body must have exactly one of 'instances' and 'inputs'")
    if type(request.get("signature_name", "")) is not str:
        raise RequestError("'signature_name' must be a string")
    return request


def _check_size(body: bytes, limits: Limits) -> None:
    """Refuses too many values or levels by their punctuation, before any becomes an object."""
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


def feeds_of(request: dict[str, Any], signature: Signature, limits: Limits) -> Tensors:
    by_rows = "instances" in request
    if by_rows:
        values = _columns_of_rows(request["instances"], signature)
    else:
        values = _columns(request["inputs"], signature)
    feeds, left = {}, limits.tensor_elements
    for name, value in values.items():
        spec = signature.feeds[name]
        if spec.numpy_dtype not in _DTYPES:
            code = Code.INVALID_ARGUMENT if by_rows else Code.UNIMPLEMENTED
            raise RequestError(f"feed '{name}' is {spec.dtype.name}, which only gRPC carries", code)
        shape, items, kinds = _flatten(name, value)
        check_rank(name, shape)
        left = spend(spec, shape, left, limits.tensor_elements)
        feeds[name] = _array(name, spec, items, kinds).reshape(shape)
    return feeds


def _is_named(value: Any) -> bool:
    return type(value) is dict and not json_codec.is_b64(value)


def _only_input(signature: Signature) -> str:
    if signature.only_feed is None:
        raise RequestError(f"the feeds must be given by name: {describe_feeds(signature)}")
    return signature.only_feed


def _columns(inputs: Any, signature: Signature) -> dict[str, Any]:
    if not _is_named(inputs):
        return {_only_input(signature): inputs}
    # TensorFlow Serving ignores surplus names here. They are named if they may be the misspelt.
    if not signature.required <= inputs.keys():
        check_names(signature, inputs)
    return {name: value for name, value in inputs.items() if name in signature.feeds}


def _columns_of_rows(instances: Any, signature: Signature) -> dict[str, Any]:
    if type(instances) is not list or not instances:
        raise RequestError("'instances' must be a list with one item or more")
    first = instances[0]
    if not _is_named(first):
        return {_only_input(signature): instances}
    check_names(signature, first)
    for index, instance in enumerate(instances):
        if type(instance) is not dict or instance.keys() != first.keys():
            raise RequestError(
                f"instance {index} does not name the same feeds as the first; "
                + describe_feeds(signature)
            )
    return {name: [instance[name] for instance in instances] for name in first}


def _flatten(name: str, value: Any) -> tuple[list[int], list[Any], set[type]]:
    """The shape of nested lists, their items in order, and the types of those."""
    shape: list[int] = []
    items, kinds = [value], {type(value)}
    while list in kinds:
        if len(items) > 1 and (len(kinds) > 1 or len(set(map(len, items))) > 1):
            raise RequestError(
                f"feed '{name}' is ragged: its entries differ in length at dimension {len(shape)}"
            )
        shape.append(len(items[0]))
        items = items[0] if len(items) == 1 else list(itertools.chain.from_iterable(items))
        kinds = set(map(type, items))
    return shape, items, kinds


def _array(name: str, spec: TensorSpec, items: list[Any], kinds: set[type]) -> np.ndarray:
    dtype = spec.numpy_dtype
    if not kinds <= _ACCEPTED[dtype.kind]:
        item = next(item for item in items if type(item) not in _ACCEPTED[dtype.kind])
        quoted = "" if item is None else f" ({excerpt(json.dumps(item), 40)})"
        raise RequestError(f"feed '{name}' is {spec}, but holds {_JSON_TYPES[type(item)]}{quoted}")
    if dtype.kind == "O":
        return np.array([_bytes(name, item) for item in items], object)
    try:
        if dtype.kind in "iu" and items:
            bounds = np.iinfo(dtype)
            # NumPy 1 would wrap these round.
            if min(items) < bounds.min or max(items) > bounds.max:
                raise OverflowError
        with np.errstate(over="raise"):
            return np.fromiter(items, dtype, len(items))
    except (OverflowError, FloatingPointError):
        raise RequestError(
            f"feed '{name}' holds a number beyond the range of {spec.dtype.name}"
        ) from None


def _bytes(name: str, item: str | dict[str, Any]) -> bytes:
    try:
        if isinstance(item, str):
            return item.encode()
        if not json_codec.is_b64(item):
            raise RequestError(f'feed \'{name}\' holds an object other than {{"b64": "..."}}')
        return json_codec.to_bytes(item)
    except ValueError:
        what = "a string that is not valid Unicode" if isinstance(item, str) else "invalid base64"
        raise RequestError(f"feed '{name}' holds {what}") from None
