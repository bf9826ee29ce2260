"""The table of every gRPC method, which the main process answers."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2

from heartbeat.health import Health
from runner.serve.api.kserve.rpc import KserveMethods
from runner.serve.api.rpc import HEALTH, SERVICES, Method, RpcCaller
from runner.serve.errors import Code, RequestError
from runner.serve.requests.offload import offload
from runner.serve.requests.service import InferenceService
from runner.serve.transport.grpc import large_messages

_PARSED_AT_ONCE = 1 << 20
_Verdict = health_pb2.HealthCheckResponse
# TensorFlow Serving knows its services by their short names.
_HEALTH_NAMES = {"", *SERVICES, "PredictionService", "ModelService"}


class RpcApi:
    def __init__(
        self,
        service: InferenceService,
        health: Health,
        may_have_graphs: Callable[[], bool],
        reload: Callable[[Any], "Future[None]"],
    ) -> None:
        self.count_refusal = service.count_refusal
        self._service = service
        self._health = health
        self._may_have_graphs = may_have_graphs
        self._reload = reload
        self._limits = service.settings.wire.limits
        self._methods: dict[str, Method] = {
            f"/{HEALTH}/Check": (self._check, health_pb2.HealthCheckRequest),
            **KserveMethods(service, health).all(),
        }

    def add_tf_serving_methods(self) -> None:
        """Their messages import all of TensorFlow, so they are added only for a graph."""
        from runner.serve.api.tf_serving.rpc import ServingMethods

        self._methods = self._methods | ServingMethods(self._service, self._reload).all()

    async def answer_rpc(self, path: str, content: bytes, caller: RpcCaller) -> bytes:
        if path not in self._methods and self._may_have_graphs():
            # The server started before its run, whose kind was not known then.
            await asyncio.to_thread(self.add_tf_serving_methods)
        if path not in self._methods:
            self.count_refusal(Code.UNIMPLEMENTED)
            raise RequestError(
                "TensorFlow Serving's gRPC methods are for graphs; with a Hugging Face model, use "
                "KServe's, or over REST :predict or OpenAI's routes",
                Code.UNIMPLEMENTED,
            )
        method, request_type = self._methods[path]
        try:
            if len(content) < _PARSED_AT_ONCE:
                request = request_type.FromString(content)
            else:
                parse = large_messages.parse
                request = await offload(len(content), parse, request_type, content, self._limits)
        except DecodeError:
            raise RequestError(f"the message is not a {request_type.__name__}") from None
        return (await method(request, caller)).SerializeToString()

    async def _check(self, request: Any, caller: RpcCaller) -> Any:
        if request.service not in _HEALTH_NAMES:
            raise RequestError("unknown service", Code.NOT_FOUND)
        return _Verdict(status=_Verdict.NOT_SERVING if self._health.holds() else _Verdict.SERVING)
