"""GET /v1/models/NAME and /v1/models/NAME/metadata."""

from collections.abc import Iterable, Mapping
from typing import Any

import orjson
from google.protobuf import json_format

from heartbeat.errors import printable
from predictor.tensors.signature import Signature
from predictor.tensors.specs import TensorSpec
from runner.serve.requests.versions import VersionStatus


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
    # A Hugging Face model is served without TensorFlow.
    from tensorboard.compat.proto import types_pb2

    sizes = [-1 if size is None else size for size in spec.shape or ()]
    return {
        "dtype": types_pb2.DataType.Name(spec.dtype.as_datatype_enum),
        "tensor_shape": {
            "dim": [{"size": str(size), "name": ""} for size in sizes],
            "unknown_rank": spec.shape is None,
        },
        "name": spec.name,
    }
