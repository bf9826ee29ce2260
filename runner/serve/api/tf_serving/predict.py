"""Reads the body of a REST predict request. Anything wrong with it is a RequestError."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson

from heartbeat.errors import excerpt
from predictor.tensors import Tensors, json_codec
from predictor.tensors.signature import Signature
from runner.serve.api.json_tensors import JsonTensor, tensor_of
from runner.serve.api.rpc import INLINE_BYTES
from runner.serve.api.tf_serving import status as json_reply
from runner.serve.errors import Code, RequestError
from runner.serve.requests.inference import InferenceRequest, ResponseEncoder
from runner.serve.requests.signatures import (
    check_count,
    check_names,
    check_rank,
    check_strings,
    deduct_feed,
    describe_feeds,
)
from runner.serve.settings import DEEPEST_NESTING, Limits, ServeSettings

_NOT_MARKS = bytes(set(range(256)) - set(b'[]{},"'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1
_CHUNK = 1 << 20
_DTYPES = frozenset(
    np.dtype(name)
    for name in ["bool", "object", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)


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


def load_object(body: bytes, limits: Limits, members: str) -> tuple[dict[str, Any], str]:
    """The request's object, and its `signature_name`."""
    if type(request := loads(body, limits)) is not dict:
        raise RequestError(f"the body must be a JSON object, with {members}")
    if type(name := request.get("signature_name", "")) is not str:
        raise RequestError("'signature_name' must be a string")
    return request, name


def read(
    body: bytes, headers: Mapping[bytes, bytes], limits: Limits
) -> tuple[InferenceRequest, ResponseEncoder]:
    request, name = load_object(body, limits, "'instances' or 'inputs'")
    if ("instances" in request) == ("inputs" in request):
        raise RequestError("the body must have exactly one of 'instances' and 'inputs'")
    if "inputs" in request:
        inputs, rows = request["inputs"], None
    else:
        inputs, rows = _columns_of(request["instances"]), len(request["instances"])
    tensors: dict[str, JsonTensor] | JsonTensor
    if type(inputs) is not dict or json_codec.is_b64(inputs):
        tensors = tensor_of(inputs)
    else:
        check_count(len(inputs), "feeds")
        tensors = {key: tensor_of(value) for key, value in inputs.items()}
    if len(body) >= INLINE_BYTES:
        every = tensors.values() if isinstance(tensors, dict) else [tensors]
        check_strings(sum(each.string_count for each in every), limits)
    return JsonRequest(name, tensors, rows), json_reply.PredictEncoder(rows)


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


@dataclasses.dataclass(slots=True)
class JsonRequest:
    signature_name: str
    tensors: dict[str, JsonTensor] | JsonTensor
    rows: int | None
    """None for the columnar form."""
    output_filter: Sequence[str] = ()
    unknown_signature_code: Code = Code.INVALID_ARGUMENT
    method: str = "predict"

    def feeds(self, signature: Signature, settings: ServeSettings) -> Tensors:
        feeds, limit = {}, settings.wire.limits.tensor_elements
        left = limit
        for name, tensor in self._by_name(signature).items():
            spec = signature.feeds[name]
            if spec.numpy_dtype not in _DTYPES:
                code = Code.INVALID_ARGUMENT if self.rows else Code.UNIMPLEMENTED
                message = f"feed '{name}' is {spec.dtype.name}, which this form does not carry"
                raise RequestError(message, code)
            check_rank(name, tensor.shape)
            left = deduct_feed(spec, tensor.shape, left, limit)
            feeds[name] = tensor.array(name, spec.numpy_dtype, spec)
        return feeds

    def check(self, outputs: Tensors, signature: Signature) -> None:
        if not (rows := self.rows):
            return
        for name, value in outputs.items():
            if value.shape[:1] != (rows,) or (rows > 1 and _is_never_by_row(name, signature)):
                raise RequestError(
                    f"output '{name}' of shape {list(value.shape)} has no entry for each of the "
                    f"{rows} instances, so there is no row form; send 'inputs' in place of "
                    "'instances'"
                )

    def _by_name(self, signature: Signature) -> dict[str, JsonTensor]:
        tensors = self.tensors
        if not isinstance(tensors, dict):
            if signature.only_feed is None:
                raise RequestError(f"the feeds must be given by name: {describe_feeds(signature)}")
            return {signature.only_feed: tensors}
        # TensorFlow Serving ignores surplus columns. They are named if they may be the misspelt.
        if self.rows or not signature.required <= tensors.keys():
            check_names(signature, tensors)
        return {name: tensor for name, tensor in tensors.items() if name in signature.feeds}


def _is_never_by_row(name: str, signature: Signature) -> bool:
    """Its first size is fixed and no feed's is, so it can match the instances only by chance."""
    shape = signature.fetches[name].shape
    feeds = (spec.shape for spec in signature.feeds.values())
    return bool(shape and shape[0] is not None) and not any(s and s[0] is not None for s in feeds)


def _columns_of(instances: Any) -> Any:
    if type(instances) is not list or not instances:
        raise RequestError("'instances' must be a list with one item or more")
    first = instances[0]
    if type(first) is not dict or json_codec.is_b64(first):
        return instances
    for index, instance in enumerate(instances):
        if type(instance) is not dict or instance.keys() != first.keys():
            raise RequestError(f"instance {index} does not name the same feeds as the first")
    return {name: [instance[name] for instance in instances] for name in first}
