"""Writes the bodies of REST replies."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import orjson
from google.protobuf import json_format

from heartbeat.errors import printable
from predictor.tensors import Tensors, json_codec
from predictor.tensors.signature import Signature
from predictor.tensors.specs import TensorSpec
from runner.serve.api.http import JSON
from runner.serve.errors import Code, RequestError
from runner.serve.requests.versions import VersionStatus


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


def error(message: str) -> bytes:
    return orjson.dumps({"error": message})


def status(statuses: Iterable[VersionStatus]) -> bytes:
    versions = [
        {
            "version": str(each.step),
            "state": each.state,
            "status": {"error_code": each.code.name, "error_message": printable(each.reason)},
        }
        for each in statuses
    ]
    return orjson.dumps({"model_version_status": versions})


def metadata(model_name: str, step: int, signatures: Mapping[str, Signature]) -> bytes:
    definitions = {
        name: {
            "inputs": {alias: _tensor_info(spec) for alias, spec in signature.feeds.items()},
            "outputs": {alias: _tensor_info(spec) for alias, spec in signature.fetches.items()},
            "method_name": signature.method,
            "defaults": {
                key: json_format.MessageToDict(proto, preserving_proto_field_name=True)
                for key, proto in signature.defaults.items()
            },
        }
        for name, signature in signatures.items()
    }
    return orjson.dumps(
        {
            "model_spec": {"name": model_name, "signature_name": "", "version": str(step)},
            "metadata": {"signature_def": {"signature_def": definitions}},
        }
    )


def _tensor_info(spec: TensorSpec) -> dict[str, Any]:
    from tensorflow.core.framework import types_pb2

    sizes = [-1 if size is None else size for size in spec.shape or ()]
    return {
        "dtype": types_pb2.DataType.Name(spec.dtype.as_datatype_enum),
        "tensor_shape": {
            "dim": [{"size": str(size), "name": ""} for size in sizes],
            "unknown_rank": spec.shape is None,
        },
        "name": spec.name,
    }
