"""POST /v2/models/NAME/infer.

The request and the reply are JSON, which binary tensors may follow. A header then gives the length
of the JSON.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson

from heartbeat.errors import excerpt
from predictor.tensors import Tensors, json_codec
from runner.serve.api import json_body
from runner.serve.api.http import JSON
from runner.serve.api.json_tensors import tensor_of
from runner.serve.api.kserve import protocol
from runner.serve.errors import RequestError
from runner.serve.requests.inference import InferenceRequest, ResponseEncoder
from runner.serve.requests.signatures import check_count, check_rank
from runner.serve.settings import Limits

JSON_LENGTH = b"inference-header-content-length"
_BINARY = b"content-type: application/octet-stream\r\n" + JSON_LENGTH + b": %d\r\n"
_NAMES = {str: "a string", list: "a list", dict: "an object", int: "an integer", bool: "a boolean"}
_NEEDED = object()
_NO_BYTES = memoryview(b"")


def read(
    body: bytes, headers: Mapping[bytes, bytes], limits: Limits
) -> tuple[InferenceRequest, ResponseEncoder]:
    binary = _NO_BYTES
    if (given := headers.get(JSON_LENGTH)) is not None:
        if not (given.strip().isdigit() and len(given) < 20 and int(given) <= len(body)):
            raise RequestError("Inference-Header-Content-Length must be a length within the body")
        body, binary = body[: int(given)], memoryview(body)[int(given) :]
    request = json_body.loads(body, limits)
    tensors: dict[str, Any] = {}
    for each in _member(request, "inputs", list):
        name, shape = _member(each, "name", str), _member(each, "shape", list)
        if not set(map(type, shape)) <= {int}:
            raise RequestError(f"the shape of input '{excerpt(name, 60)}' must hold integers")
        datatype = _member(each, "datatype", str)
        dtype, count = protocol.declared(tensors, name, datatype, shape, limits)
        if "parameters" in each and "binary_data_size" in (parameters := _parameters(each)):
            size = max(_member(parameters, "binary_data_size", int), 0)
            values, binary = protocol.from_raw(name, binary[:size], dtype, count), binary[size:]
        else:
            check_rank(name, (data := tensor_of(_member(each, "data", list))).shape)
            values = data.array(name, dtype, datatype)
        protocol.require_count(name, values.size, count)
        tensors[name] = values.reshape(shape)
    if binary:
        raise RequestError(f"the body ends with {len(binary)} bytes that no input claims")

    if len(request) == 1:
        return protocol.KserveRequest("", tensors, ()), _PLAIN
    parameters = _parameters(request)
    all_binary = _member(parameters, "binary_data_output", bool, False)
    check_count(len(outputs := _member(request, "outputs", list, [])), "outputs")
    wanted = [
        (_member(each, "name", str), _member(_parameters(each), "binary_data", bool, all_binary))
        for each in outputs
    ]
    inference = protocol.KserveRequest(
        _member(parameters, "signature_name", str, ""), tensors, [name for name, _ in wanted]
    )
    return inference, InferEncoder(_member(request, "id", str, ""), dict(wanted), all_binary)


def _member(holder: Any, name: str, kind: type, default: Any = _NEEDED) -> Any:
    if type(holder) is not dict:
        raise RequestError(f"an object with '{name}' is expected")
    if (value := holder.get(name)) is None and default is not _NEEDED:
        return default
    if type(value) is not kind:
        raise RequestError(f"'{name}' must be {_NAMES[kind]}")
    return value


def _parameters(holder: Any) -> dict[str, Any]:
    if parameters := _member(holder, "parameters", dict, {}):
        protocol.refuse_extensions(name for name, value in parameters.items() if value)
    return parameters


class InferEncoder(NamedTuple):
    id: str
    wanted: Mapping[str, bool]
    """The outputs in their order, and whether each is to be binary. Empty for all."""
    all_binary: bool

    def encode(self, outputs: Tensors, model_name: str, step: int) -> tuple[bytes, bytes]:
        entries, raws = [], []
        for name, is_binary in (self.wanted or dict.fromkeys(outputs, self.all_binary)).items():
            value = outputs[name]
            entry: dict[str, Any] = {
                "name": name,
                "datatype": protocol.datatype_of(value),
                "shape": value.shape,
            }
            if is_binary:
                raws.append(protocol.to_raw(value))
                entry["parameters"] = {"binary_data_size": len(raws[-1])}
            else:
                entry["data"] = orjson.Fragment(json_codec.encode(value.ravel(), strict=False))
            entries.append(entry)
        reply = {"model_name": model_name, "model_version": str(step), "outputs": entries}
        text = orjson.dumps({"id": self.id, **reply} if self.id else reply)
        return (_BINARY % len(text), b"".join([text, *raws])) if raws else (JSON, text)


_PLAIN = InferEncoder("", {}, False)
