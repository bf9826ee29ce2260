"""POST /v1/models/NAME:predict. Anything wrong with the body is a RequestError."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson

from predictor.batching.check import has_fixed_rows
from predictor.tensors import Tensors, json_codec
from predictor.tensors.signature import Signature
from runner.serve.api import json_body
from runner.serve.api.http import JSON
from runner.serve.api.json_tensors import JsonTensor, tensor_of
from runner.serve.errors import Code, RequestError
from runner.serve.requests.inference import InferenceRequest, ResponseEncoder
from runner.serve.requests.offload import INLINE_BYTES
from runner.serve.requests.signatures import (
    check_count,
    check_names,
    check_rank,
    check_strings,
    deduct_feed,
    describe_feeds,
)
from runner.serve.settings import Limits, ServeSettings

_DTYPES = frozenset(
    np.dtype(name)
    for name in ["bool", "object", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)


def load_object(body: bytes, limits: Limits, members: str) -> tuple[dict[str, Any], str]:
    """The request's object, and its `signature_name`."""
    if type(request := json_body.loads(body, limits)) is not dict:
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
    return JsonRequest(name, tensors, rows), PredictEncoder(rows)


@dataclasses.dataclass(slots=True)
class JsonRequest:
    signature_name: str
    tensors: dict[str, JsonTensor] | JsonTensor
    rows: int | None
    """The number of instances in the row form, or None for the columnar form."""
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
        # TensorFlow Serving ignores surplus columns. We name them only if a feed is missing.
        if self.rows or not signature.required <= tensors.keys():
            check_names(signature, tensors)
        return {name: tensor for name, tensor in tensors.items() if name in signature.feeds}


def _is_never_by_row(name: str, signature: Signature) -> bool:
    """Whether an output has a fixed number of rows, though the feeds may have any number."""
    return has_fixed_rows([signature.fetches[name]]) and not has_fixed_rows(
        signature.feeds.values()
    )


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


@dataclasses.dataclass(slots=True)
class PredictEncoder:
    rows: int | None

    def encode(self, outputs: Tensors, model_name: str, step: int) -> tuple[bytes, bytes]:
        return JSON, columns(outputs) if self.rows is None else predictions(outputs, self.rows)


def predictions(outputs: Tensors, count: int) -> bytes:
    """The row form, for `count` instances."""
    if len(outputs) == 1:
        ((name, value),) = outputs.items()
        return b'{"predictions":%b}' % tensor(name, value)
    rows = [
        {name: orjson.Fragment(tensor(name, value[row, ...])) for name, value in outputs.items()}
        for row in range(count)
    ]
    return orjson.dumps({"predictions": rows})


def columns(outputs: Tensors) -> bytes:
    """The columnar form."""
    named = {name: orjson.Fragment(tensor(name, value)) for name, value in outputs.items()}
    return orjson.dumps({"outputs": next(iter(named.values())) if len(named) == 1 else named})


def tensor(name: str, value: np.ndarray) -> bytes:
    if value.dtype.kind not in "biufO" and value.dtype.name != "bfloat16":
        message = f"output '{name}' is {value.dtype.name}, which only gRPC carries"
        raise RequestError(message, Code.UNIMPLEMENTED)
    return json_codec.encode(value, strict=False, always_b64=name.endswith("_bytes"))
