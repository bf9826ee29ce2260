"""The methods of KServe's gRPC service."""

from typing import Any

import numpy as np

from heartbeat.errors import excerpt
from heartbeat.health import Health
from predictor.tensors import Tensors
from runner.serve import schemas
from runner.serve.errors import RequestError
from runner.serve.service import Service
from runner.serve.wire import kserve
from runner.serve.wire.rpc import KSERVE, Method, RpcCaller, array_of, aside, weight_of

_MESSAGES = schemas.messages(
    "inference",
    Empty="",
    Verdict="bool holds = 1",
    ModelRequest="string name = 1; string version = 2",
    ServerMetadata="string name = 1; string version = 2; repeated string extensions = 3",
    ModelMetadata="string name = 1; repeated string versions = 2; string platform = 3;"
    "repeated TensorMetadata inputs = 4; repeated TensorMetadata outputs = 5",
    TensorMetadata="string name = 1; string datatype = 2; repeated int64 shape = 3",
    Parameter="string key = 1; Value value = 2",
    Value="bool bool_param = 1; int64 int64_param = 2; string string_param = 3;"
    "double double_param = 4; uint64 uint64_param = 5",
    Contents="repeated bool bools = 1; repeated int32 ints = 2; repeated int64 longs = 3;"
    "repeated uint32 uints = 4; repeated uint64 ulongs = 5; repeated float floats = 6;"
    "repeated double doubles = 7; repeated bytes strings = 8",
    Tensor="string name = 1; string datatype = 2; repeated int64 shape = 3;"
    "repeated Parameter parameters = 4; Contents contents = 5",
    Wanted="string name = 1; repeated Parameter parameters = 2",
    ModelInferRequest="string model_name = 1; string model_version = 2; string id = 3;"
    "repeated Parameter parameters = 4; repeated Tensor inputs = 5; repeated Wanted outputs = 6;"
    "repeated bytes raw_input_contents = 7",
    ModelInferResponse="string model_name = 1; string model_version = 2; string id = 3;"
    "repeated Tensor outputs = 5; repeated bytes raw_output_contents = 6",
)
# The field that holds each type, and the NumPy type of that field's entries.
_FIELDS = {
    "BOOL": ("bools", bool),
    "BYTES": ("strings", object),
    "FP32": ("floats", np.float32),
    "FP64": ("doubles", np.float64),
    "INT64": ("longs", np.int64),
    "UINT64": ("ulongs", np.uint64),
    **{f"INT{bits}": ("ints", np.int32) for bits in (8, 16, 32)},
    **{f"UINT{bits}": ("uints", np.uint32) for bits in (8, 16, 32)},
}


class KserveMethods:
    def __init__(self, service: Service, health: Health) -> None:
        self._service = service
        self._health = health
        self._limits = service.settings.wire.limits

    def all(self) -> dict[str, Method]:
        return {
            f"/{KSERVE}/ServerLive": (self._live, _MESSAGES.Empty),
            f"/{KSERVE}/ServerReady": (self._ready, _MESSAGES.Empty),
            f"/{KSERVE}/ServerMetadata": (self._server_metadata, _MESSAGES.Empty),
            f"/{KSERVE}/ModelReady": (self._model_ready, _MESSAGES.ModelRequest),
            f"/{KSERVE}/ModelMetadata": (self._model_metadata, _MESSAGES.ModelRequest),
            f"/{KSERVE}/ModelInfer": (self._infer, _MESSAGES.ModelInferRequest),
        }

    async def _live(self, request: Any, caller: RpcCaller) -> Any:
        return _MESSAGES.Verdict(holds=not self._health.faults())

    async def _ready(self, request: Any, caller: RpcCaller) -> Any:
        return _MESSAGES.Verdict(holds=not self._health.holds())

    async def _server_metadata(self, request: Any, caller: RpcCaller) -> Any:
        return _MESSAGES.ServerMetadata(**kserve.server_metadata())

    async def _model_ready(self, request: Any, caller: RpcCaller) -> Any:
        address = kserve.address_of(request.name, request.version)
        return _MESSAGES.Verdict(holds=self._service.can_answer(address))

    async def _model_metadata(self, request: Any, caller: RpcCaller) -> Any:
        address = kserve.address_of(request.name, request.version)
        steps = self._service.listing(address).table.by_step
        signatures = self._service.resolve(address).signatures
        return _MESSAGES.ModelMetadata(**kserve.model_metadata(request.name, steps, signatures))

    async def _infer(self, request: Any, caller: RpcCaller) -> Any:
        address = kserve.address_of(request.model_name, request.model_version)
        with self._service.call(address, "Predict", "GRPC") as call:
            call.require_room()
            question = await aside(caller.size, self._question, request)
            outputs = await call.ask(question, caller.deadline)
            order = question.output_filter or outputs
            wanted = {name: outputs[name] for name in order}
            return await aside(weight_of(outputs), _response, request, wanted, call.step)

    def _question(self, request: Any) -> kserve.TypedQuestion:
        raws = request.raw_input_contents
        if raws and len(raws) != len(request.inputs):
            raise RequestError("raw_input_contents must have an entry for each input, or none")
        tensors: dict[str, np.ndarray] = {}
        for index, each in enumerate(request.inputs):
            name, shape = each.name, each.shape[:64]
            _parameters(each)
            dtype, count = kserve.declared(tensors, name, each.datatype, shape, self._limits)
            values = kserve.from_raw(name, raws[index], dtype, count) if raws else _contents(each)
            tensors[name] = kserve.require_count(name, values, count).reshape(shape)
        for each in request.outputs:
            _parameters(each)
        named = _parameters(request).get("signature_name")
        wanted = [each.name for each in request.outputs]
        return kserve.TypedQuestion(named.string_param if named else "", tensors, wanted)


def _parameters(holder: Any) -> dict[str, Any]:
    if not holder.parameters:
        return {}
    given = {each.key: each.value for each in holder.parameters if each.value.ByteSize()}
    kserve.refuse_extensions(given)
    return given


def _contents(tensor: Any) -> np.ndarray:
    name = excerpt(tensor.name, 60)
    if tensor.datatype not in _FIELDS:
        raise RequestError(f"input '{name}' is {tensor.datatype}, so it needs raw_input_contents")
    field, stored = _FIELDS[tensor.datatype]
    wide = array_of(getattr(tensor.contents, field), stored)
    values = wide.astype(kserve.DTYPES[tensor.datatype], copy=False)
    if values is not wide and not np.array_equal(values, wide):
        raise RequestError(f"input '{name}' holds a number beyond the range of {tensor.datatype}")
    return values


def _response(request: Any, outputs: Tensors, step: int) -> Any:
    response = _MESSAGES.ModelInferResponse(
        model_name=request.model_name, model_version=str(step), id=request.id
    )
    for name, value in outputs.items():
        response.outputs.add(name=name, datatype=kserve.datatype_of(value), shape=value.shape)
        response.raw_output_contents.append(kserve.to_raw(value))
    return response
