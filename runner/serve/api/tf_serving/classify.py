"""POST /v1/models/NAME:classify and :regress."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson

from heartbeat.errors import excerpt
from predictor.tensors import Tensors, json_codec
from runner.serve.api.http import JSON
from runner.serve.api.json_tensors import bytes_of
from runner.serve.api.tf_serving import examples, predict
from runner.serve.errors import RequestError
from runner.serve.requests.inference import InferenceRequest, ResponseEncoder
from runner.serve.requests.signatures import check_strings
from runner.serve.schemas import example_pb2
from runner.serve.settings import Limits

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def read(
    method: str, body: bytes, headers: Mapping[bytes, bytes], limits: Limits
) -> tuple[InferenceRequest, ResponseEncoder]:
    request, name = predict.load_object(body, limits, "'examples'")
    if type(listed := request.get("examples")) is not list:
        raise RequestError(f"to {method}, the body needs 'examples', a list of objects")
    check_strings(len(listed), limits)
    context = _serialized(request["context"], "the context") if "context" in request else b""
    each = [_serialized(example, f"example {index}") for index, example in enumerate(listed)]
    inference = examples.ExamplesRequest(method, name, examples.with_context(each, context, limits))
    return inference, ExamplesEncoder(method)


def _serialized(features: Any, place: str) -> bytes:
    if type(features) is not dict:
        raise RequestError(f"{place} must be an object of features")
    example = example_pb2.Example()
    example.features.SetInParent()
    for name, value in features.items():
        try:
            _fill(example.features.feature[name], value)
        except ValueError as error:
            raise RequestError(f"feature '{excerpt(name, 60)}' of {place} holds {error}") from None
    return example.SerializeToString(deterministic=True)


def _fill(feature: Any, value: Any) -> None:
    """The JSON type of a value sets the feature's kind, since the signature does not say."""
    items = value if type(value) is list else [value]
    kinds = set(map(type, items))
    if not items:
        feature.SetInParent()
    elif kinds == {float}:
        if any(_LARGEST_FLOAT * (1 + 2**-25) < abs(item) < np.inf for item in items):
            raise ValueError("a number beyond the range of float32")
        feature.float_list.value.extend(items)
    elif kinds <= {int, bool}:
        if min(items) < -(1 << 63) or max(items) >= 1 << 63:
            raise ValueError("a number beyond the range of int64")
        feature.int64_list.value.extend(map(int, items))
    elif kinds <= {str, dict}:
        feature.bytes_list.value.extend([bytes_of(item) for item in items])
    elif kinds & {list, type(None)}:
        raise ValueError("null or a nested list")
    else:
        raise ValueError("values of several kinds; write a float as 1.0, and an integer as 1")


class ExamplesEncoder(NamedTuple):
    method: str

    def encode(self, outputs: Tensors, model_name: str, step: int) -> tuple[bytes, bytes]:
        if self.method == "regress":
            return JSON, b'{"results":%b}' % predict.tensor("", outputs["outputs"].ravel())
        results = [
            [(json_codec.from_bytes(label), _number(score)) for label, score in classes]
            for classes in examples.classes_of(outputs)
        ]
        return JSON, orjson.dumps({"results": results})


def _number(score: np.float32) -> orjson.Fragment:
    return orjson.Fragment(json_codec.encode(np.asarray(score), strict=False))
