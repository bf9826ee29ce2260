"""The methods of KServe's gRPC service."""

from typing import Any

import numpy as np

from heartbeat.errors import excerpt
from heartbeat.health import Health
from predictor.tensors import Tensors
from runner.serve.api.kserve import metadata, protocol
from runner.serve.api.rpc import KSERVE, Method, RpcCaller, array_of
from runner.serve.errors import RequestError
from runner.serve.requests.offload import encoded_size, offload
from runner.serve.requests.service import InferenceService
from runner.serve.requests.signatures import check_count
from runner.serve.schemas import kserve_pb2

# The field that holds each type, and the NumPy type of that field's entries.
_FIELDS = {
    "BOOL": ("bool_contents", bool),
    "BYTES": ("bytes_contents", object),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    "INT64": ("int64_contents", np.int64),
    "UINT64": ("uint64_contents", np.uint64),
    **{f"INT{bits}": ("int_contents", np.int32) for bits in (8, 16, 32)},
    **{f"UINT{bits}": ("uint_contents", np.uint32) for bits in (8, 16, 32)},
}


class KserveMethods:
    def __init__(self, service: InferenceService, health: Health) -> None:
        self._service = service
        self._health = health
        self._limits = service.settings.wire.limits

    def all(self) -> dict[str, Method]:
        return {
            f"/{KSERVE}/ServerLive": (self._live, kserve_pb2.ServerLiveRequest),
            f"/{KSERVE}/ServerReady": (self._ready, kserve_pb2.ServerReadyRequest),
            f"/{KSERVE}/ServerMetadata": (self._server_metadata, kserve_pb2.ServerMetadataRequest),
            f"/{KSERVE}/ModelReady": (self._model_ready, kserve_pb2.ModelReadyRequest),
            f"/{KSERVE}/ModelMetadata": (self._model_metadata, kserve_pb2.ModelMetadataRequest),
            f"/{KSERVE}/ModelInfer": (self._infer, kserve_pb2.ModelInferRequest),
        }

    async def _live(self, request: Any, caller: RpcCaller) -> Any:
        return kserve_pb2.ServerLiveResponse(live=not self._health.faults())

    async def _ready(self, request: Any, caller: RpcCaller) -> Any:
        return kserve_pb2.ServerReadyResponse(ready=not self._health.holds())

    async def _server_metadata(self, request: Any, caller: RpcCaller) -> Any:
        return kserve_pb2.ServerMetadataResponse(**metadata.server_metadata())

    async def _model_ready(self, request: Any, caller: RpcCaller) -> Any:
        address = protocol.address_of(request.name, request.version)
        return kserve_pb2.ModelReadyResponse(ready=self._service.can_answer(address))

    async def _model_metadata(self, request: Any, caller: RpcCaller) -> Any:
        address = protocol.address_of(request.name, request.version)
        return kserve_pb2.ModelMetadataResponse(**metadata.model_metadata(self._service, address))

    async def _infer(self, request: Any, caller: RpcCaller) -> Any:
        address = protocol.address_of(request.model_name, request.model_version)
        with self._service.call(address, "Predict", "GRPC") as call:
            call.require_room()
            inference = await offload(caller.size, self._inference_of, request)
            outputs = await call.infer(inference, caller.deadline)
            order = inference.output_filter or outputs
            wanted = {name: outputs[name] for name in order}
            return await offload(encoded_size(outputs), _response, request, wanted, call.step)

    def _inference_of(self, request: Any) -> protocol.KserveRequest:
        raws = request.raw_input_contents
        if raws and len(raws) != len(request.inputs):
            raise RequestError("raw_input_contents must have an entry for each input, or none")
        tensors: dict[str, np.ndarray] = {}
        for index, each in enumerate(request.inputs):
            name, shape = each.name, each.shape[:64]
            _parameters(each)
            dtype, count = protocol.declared(tensors, name, each.datatype, shape, self._limits)
            values = (
                protocol.from_raw(name, raws[index], dtype, count)
                if raws
                else _contents(each, count)
            )
            tensors[name] = values.reshape(shape)
        check_count(len(request.outputs), "outputs")
        for each in request.outputs:
            _parameters(each)
        named = _parameters(request).get("signature_name")
        wanted = [each.name for each in request.outputs]
        return protocol.KserveRequest(named.string_param if named else "", tensors, wanted)


def _parameters(holder: Any) -> dict[str, Any]:
    if not holder.parameters:
        return {}
    check_count(len(holder.parameters), "parameters")
    # A parameter that is false, zero or empty asks for nothing.
    given = {
        name: parameter
        for name, parameter in holder.parameters.items()
        if any(value for _, value in parameter.ListFields())
    }
    protocol.refuse_extensions(given)
    return given


def _contents(tensor: Any, count: int) -> np.ndarray:
    name = excerpt(tensor.name, 60)
    if tensor.datatype not in _FIELDS:
        raise RequestError(f"input '{name}' is {tensor.datatype}, so it needs raw_input_contents")
    field, stored = _FIELDS[tensor.datatype]
    protocol.require_count(name, len(given := getattr(tensor.contents, field)), count)
    wide = array_of(given, stored)
    values = wide.astype(protocol.DTYPES[tensor.datatype], copy=False)
    if values is not wide and not np.array_equal(values, wide):
        raise RequestError(f"input '{name}' holds a number beyond the range of {tensor.datatype}")
    return values


def _response(request: Any, outputs: Tensors, step: int) -> Any:
    response = kserve_pb2.ModelInferResponse(
        model_name=request.model_name, model_version=str(step), id=request.id
    )
    for name, value in outputs.items():
        response.outputs.add(name=name, datatype=protocol.datatype_of(value), shape=value.shape)
        response.raw_output_contents.append(protocol.to_raw(value))
    return response
