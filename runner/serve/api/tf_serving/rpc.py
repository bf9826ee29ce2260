"""The methods of TensorFlow Serving's gRPC services."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_management_pb2,
    predict_pb2,
    regression_pb2,
)

from heartbeat.errors import printable
from predictor.tensors import Tensors
from predictor.tensors.signature import DEFAULT_SIGNATURE
from runner.serve.api.rpc import MODEL, PREDICTION, Method, RpcCaller
from runner.serve.api.tf_serving import protos
from runner.serve.api.tf_serving.examples import ExamplesRequest
from runner.serve.errors import Code, RequestError
from runner.serve.requests.inference import ModelAddress
from runner.serve.requests.offload import encoded_size, offload
from runner.serve.requests.service import InferenceService
from runner.serve.requests.signatures import check_count

Reload = Callable[[Any], "Future[None]"]
"""Starts to apply a ModelServerConfig."""

_MOST_METRICS = 16
_RESPONSES = {
    "classify": classification_pb2.ClassificationResponse,
    "regress": regression_pb2.RegressionResponse,
}


class ServingMethods:
    def __init__(self, service: InferenceService, reload: Reload) -> None:
        self._service = service
        self._settings = service.settings.wire
        self._reload = reload

    def all(self) -> dict[str, Method]:
        classify, regress = (functools.partial(self._on_examples, each) for each in _RESPONSES)
        return {
            f"/{PREDICTION}/Predict": (self._predict, predict_pb2.PredictRequest),
            f"/{PREDICTION}/Classify": (classify, classification_pb2.ClassificationRequest),
            f"/{PREDICTION}/Regress": (regress, regression_pb2.RegressionRequest),
            f"/{PREDICTION}/MultiInference": (self._multi, inference_pb2.MultiInferenceRequest),
            f"/{PREDICTION}/GetModelMetadata": (
                self._metadata,
                get_model_metadata_pb2.GetModelMetadataRequest,
            ),
            f"/{MODEL}/GetModelStatus": (self._status, get_model_status_pb2.GetModelStatusRequest),
            f"/{MODEL}/HandleReloadConfigRequest": (
                self._reload_config,
                model_management_pb2.ReloadConfigRequest,
            ),
        }

    async def _predict(self, request: Any, caller: RpcCaller) -> Any:
        spec = request.model_spec
        with self._service.call(_address(spec), "Predict", "GRPC") as call:
            call.require_room()
            inference = await offload(
                caller.size, protos.predict_request_of, request, self._settings.limits
            )
            outputs = await call.infer(inference, caller.deadline)
            response = await offload(encoded_size(outputs), self._prediction, outputs)
            _name(response.model_spec, spec, call.step)
            return response

    def _prediction(self, outputs: Tensors) -> Any:
        response = predict_pb2.PredictResponse()
        for name, value in outputs.items():
            protos.fill(response.outputs[name], name, value, self._settings.tensor_content)
        return response

    async def _on_examples(self, method: str, request: Any, caller: RpcCaller) -> Any:
        spec, limits = request.model_spec, self._settings.limits
        with self._service.call(_address(spec), method.capitalize(), "GRPC") as call:
            call.require_room()
            examples = await offload(caller.size, protos.examples_of, request.input, limits)
            inference = ExamplesRequest(method, spec.signature_name, examples)
            outputs = await call.infer(inference, caller.deadline)
            response = _RESPONSES[method]()
            await offload(encoded_size(outputs), protos.fill_result, response.result, outputs)
            _name(response.model_spec, spec, call.step)
            return response

    async def _multi(self, request: Any, caller: RpcCaller) -> Any:
        address = _address(request.tasks[0].model_spec) if request.tasks else ModelAddress("")
        with self._service.call(address, "MultiInference", "GRPC") as call:
            call.require_room()
            inferences = await offload(caller.size, protos.tasks_of, request, self._settings.limits)
            answers = await call.infer_each(inferences, caller.deadline)
            response = inference_pb2.MultiInferenceResponse()
            for task, outputs in zip(request.tasks, answers, strict=True):
                each = response.results.add()
                _name(each.model_spec, task.model_spec, call.step)
                is_regression = "outputs" in outputs
                result = each.regression_result if is_regression else each.classification_result
                await offload(encoded_size(outputs), protos.fill_result, result, outputs)
            return response

    async def _metadata(self, request: Any, caller: RpcCaller) -> Any:
        check_count(len(request.metadata_field), "fields")
        if set(request.metadata_field) != {"signature_def"}:
            raise RequestError("metadata_field must be ['signature_def']")
        version = self._service.resolve(_address(request.model_spec))
        response = get_model_metadata_pb2.GetModelMetadataResponse()
        response.model_spec.name = request.model_spec.name
        response.model_spec.version.value = version.step
        response.metadata["signature_def"].Pack(protos.signature_map(version.signatures))
        return response

    async def _status(self, request: Any, caller: RpcCaller) -> Any:
        response = get_model_status_pb2.GetModelStatusResponse()
        for each in self._service.status(_address(request.model_spec)):
            entry = response.model_version_status.add(version=each.step, state=each.state)
            entry.status.error_code = int(each.code)
            entry.status.error_message = printable(each.reason)
        return response

    async def _reload_config(self, request: Any, caller: RpcCaller) -> Any:
        # A model is a program, so whoever may load one can run any code on the server.
        if not (self._settings.token or caller.is_local):
            raise RequestError(
                "without a token (--token_file), only a caller on this machine may reload",
                Code.PERMISSION_DENIED,
            )
        # Older releases of tensorflow-serving-api have no such field.
        names = getattr(request, "metric_names", ())[:_MOST_METRICS]
        count_of = self._service.serving_metrics.count_of
        before = [count_of(name) for name in names]
        await asyncio.shield(asyncio.wrap_future(self._reload(request.config)))
        response = model_management_pb2.ReloadConfigResponse()
        response.status.SetInParent()
        for name, count in zip(names, before, strict=True):
            response.metric.add(name=name, int64_value_increase=count_of(name) - count)
        return response


def _address(spec: Any) -> ModelAddress:
    step = spec.version.value if spec.HasField("version") else None
    return ModelAddress(spec.name, step, spec.version_label)


def _name(returned: Any, requested: Any, step: int) -> None:
    returned.name = requested.name
    returned.version.value = step
    returned.signature_name = requested.signature_name or DEFAULT_SIGNATURE
