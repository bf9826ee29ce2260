"""The methods of TensorFlow Serving's gRPC services."""

from typing import Any

from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, predict_pb2

from predictor.tensors.signature import DEFAULT_SIGNATURE
from runner.serve.errors import Code, RequestError
from runner.serve.service import ModelAddress, Service
from runner.serve.settings import WireSettings
from runner.serve.wire import protos


class ServingMethods:
    def __init__(self, service: Service, settings: WireSettings) -> None:
        self._service = service
        self._settings = settings

    def all(self) -> dict[str, tuple[Any, Any]]:
        """Each one's coroutine, and the type of its request."""
        return {
            "Predict": (self._predict, predict_pb2.PredictRequest),
            "GetModelMetadata": (self._metadata, get_model_metadata_pb2.GetModelMetadataRequest),
            "GetModelStatus": (self._status, get_model_status_pb2.GetModelStatusRequest),
        }

    async def _predict(self, request: Any, context: Any) -> Any:
        with self._service.call() as call:
            self._service.require_room()
            remaining = context.time_remaining()
            deadline = None if remaining is None else call.began + remaining
            asked = request.model_spec.signature_name or DEFAULT_SIGNATURE
            signature = call.open(_spec(request.model_spec), asked, Code.FAILED_PRECONDITION)
            feeds = protos.feeds_of(request.inputs, signature, self._settings.limits)
            outputs = await call.run(feeds, request.output_filter, deadline)
            response = predict_pb2.PredictResponse()
            response.model_spec.name = request.model_spec.name
            response.model_spec.version.value = call.step
            response.model_spec.signature_name = asked
            for name, value in outputs.items():
                protos.fill(response.outputs[name], name, value, self._settings.tensor_content)
            return response

    async def _metadata(self, request: Any, context: Any) -> Any:
        if set(request.metadata_field) != {"signature_def"}:
            raise RequestError("metadata_field must be ['signature_def']")
        step, signatures = self._service.metadata(_spec(request.model_spec))
        response = get_model_metadata_pb2.GetModelMetadataResponse()
        response.model_spec.name = request.model_spec.name
        response.model_spec.version.value = step
        response.metadata["signature_def"].Pack(protos.signature_map(signatures))
        return response

    async def _status(self, request: Any, context: Any) -> Any:
        response = get_model_status_pb2.GetModelStatusResponse()
        for each in self._service.status(_spec(request.model_spec)):
            entry = response.model_version_status.add(version=each.step, state=each.state)
            entry.status.error_code = int(each.code)
            entry.status.error_message = each.reason
        return response


def _spec(proto: Any) -> ModelAddress:
    step = proto.version.value if proto.HasField("version") else None
    return ModelAddress(proto.name, step, proto.version_label)
