"""TensorFlow Serving's gRPC services, and the standard health service."""

import asyncio
import collections
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2

from heartbeat.endpoints import is_authorized
from heartbeat.health import Health
from runner.serve.errors import Code, RequestError, code_of, message_of
from runner.serve.service import NO_SIGNATURES, Service
from runner.serve.settings import WireSettings

_PREDICTION = "tensorflow.serving.PredictionService"
_MODEL = "tensorflow.serving.ModelService"
_HEALTH = "grpc.health.v1.Health"
_WATCH_SECONDS = 0.1
_Verdict = health_pb2.HealthCheckResponse


class GrpcApi(grpc.aio.ServerInterceptor):
    """The services' handlers. As an interceptor, it checks the token before a body is read."""

    def __init__(self, service: Service, health: Health, settings: WireSettings) -> None:
        self._service = service
        self._health = health
        self._settings = settings
        self.closing = False

    def handlers(self, has_graphs: bool) -> list[Any]:
        not_offered = self._refusal(Code.UNIMPLEMENTED, "this method is not offered; use Predict")
        answers: dict[str, Any] = collections.defaultdict(
            lambda: self._refusal(Code.UNIMPLEMENTED, NO_SIGNATURES)
        )
        if has_graphs:
            # TensorFlow Serving's messages import all of TensorFlow.
            from runner.serve.wire.rpc_methods import ServingMethods

            for name, method in ServingMethods(self._service, self._settings).all().items():
                answers[name] = _method(*method)
        services = {
            _PREDICTION: {
                **{name: answers[name] for name in ("Predict", "GetModelMetadata")},
                **dict.fromkeys(("Classify", "Regress", "MultiInference"), not_offered),
            },
            _MODEL: {
                "GetModelStatus": answers["GetModelStatus"],
                "HandleReloadConfigRequest": self._refusal(
                    Code.UNIMPLEMENTED, "only flags choose the model, never a request"
                ),
            },
            _HEALTH: {
                "Check": _method(self._check, health_pb2.HealthCheckRequest),
                "Watch": grpc.unary_stream_rpc_method_handler(
                    self._watch,
                    health_pb2.HealthCheckRequest.FromString,
                    _Verdict.SerializeToString,
                ),
            },
        }
        return [grpc.method_handlers_generic_handler(*item) for item in services.items()]

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        offered = next((v for k, v in details.invocation_metadata if k == "authorization"), None)
        if details.method.startswith(f"/{_HEALTH}/") or is_authorized(
            offered, self._settings.token
        ):
            return await continuation(details)
        return self._refusal(Code.UNAUTHENTICATED, "a valid bearer token is needed")

    def _refusal(self, code: Code, message: str) -> Any:
        async def refuse(requests: Any, context: Any) -> None:
            self._service.count_refusal(code)
            await context.abort(grpc.StatusCode[code.name], message)

        # The handler of a stream is called before any message has been read.
        return grpc.stream_unary_rpc_method_handler(refuse)

    def _verdict(self, name: str) -> Any:
        if name not in ("", _PREDICTION, _MODEL):
            return _Verdict.SERVICE_UNKNOWN
        return _Verdict.NOT_SERVING if self._health.holds() else _Verdict.SERVING

    async def _check(self, request: Any, context: Any) -> Any:
        verdict = self._verdict(request.service)
        if verdict == _Verdict.SERVICE_UNKNOWN:
            raise RequestError("unknown service", Code.NOT_FOUND)
        return _Verdict(status=verdict)

    async def _watch(self, request: Any, context: Any) -> AsyncIterator[Any]:
        told = None
        while True:
            if (verdict := self._verdict(request.service)) != told:
                told = verdict
                yield _Verdict(status=verdict)
            if self.closing:
                return
            await asyncio.sleep(_WATCH_SECONDS)


def _method(answer: Callable[[Any, Any], Awaitable[Any]], request_type: Any) -> Any:
    async def handle(content: bytes, context: Any) -> bytes:
        try:
            try:
                request = request_type.FromString(content)
            except DecodeError:
                raise RequestError(f"the message is not a {request_type.__name__}") from None
            return (await answer(request, context)).SerializeToString()
        except Exception as error:
            context.set_code(grpc.StatusCode[code_of(error).name])
            context.set_details(message_of(error))
            return b""

    return grpc.unary_unary_rpc_method_handler(handle)
