"""Answers REST inference requests, in any process, and passes other requests to the main one."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from predictor.tensors import Tensors
from runner.serve.api.http import (
    API_PREFIXES,
    JSON,
    STEP,
    HttpExchange,
    error_body,
    refuse,
    require_token,
)
from runner.serve.api.routes import Route, route
from runner.serve.errors import Code, RequestError, message_of
from runner.serve.requests.inference import InferenceRequest, ModelAddress
from runner.serve.requests.offload import INLINE_BYTES, encoded_size
from runner.serve.settings import WireSettings
from runner.serve.transport.http.bodies import BodyReader


class ModelCall(Protocol):
    """One call of a model, inside a `with` block that times it."""

    began: float
    step: int

    def __enter__(self) -> "ModelCall": ...

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None: ...

    def require_room(self) -> None: ...

    async def infer(self, request: InferenceRequest, deadline: float | None) -> Tensors: ...


class CallFactory(Protocol):
    """The InferenceService, or a front process's proxy for it."""

    def call(self, address: ModelAddress, api: str, entrypoint: str) -> ModelCall: ...

    def count_refusal(self, code: Code) -> None: ...


class RestApi:
    def __init__(
        self,
        models: CallFactory,
        main_routes: Callable[[HttpExchange], Awaitable[None]],
        bodies: BodyReader,
        settings: WireSettings,
    ) -> None:
        self._models = models
        self._main_routes = main_routes
        self._bodies = bodies
        self._settings = settings

    async def answer(self, exchange: HttpExchange) -> None:
        """Every HTTP request to the server's port begins here."""
        is_public = self._settings.cors and exchange.path.startswith(API_PREFIXES)
        if refusal := self._settings.origin_policy.refusal(exchange.headers, is_public):
            self._models.count_refusal(Code.PERMISSION_DENIED)
            return exchange.reply(Code.PERMISSION_DENIED.http, JSON, error_body(refusal))
        try:
            found: Route | None = route(exchange.method, exchange.path)
        except RequestError:
            found = None
        try:
            if not (found and found.reader):
                return await self._hand_on(exchange)
            if self._settings.token:
                self._require_token(exchange)
            exchange.cancels_on_disconnect = True
            address, bodies = found.address, self._bodies
            with self._models.call(address, found.name, "REST") as call:
                call.require_room()
                deadline = call.began + self._settings.limits.rest_timeout
                read = bodies.read_at_once(found.reader, exchange)
                request, encoder = read or await bodies.read(found.reader, exchange, deadline)
                outputs = await call.infer(request, deadline)
                if encoded_size(outputs) < INLINE_BYTES:
                    headers, body = encoder.encode(outputs, address.name, call.step)
                else:
                    headers, body = await bodies.write_large(
                        encoder, outputs, address.name, call.step
                    )
            exchange.reply(200, headers + STEP % call.step, body)
        except Exception as error:
            refuse(exchange, error, error_body(message_of(error)))

    async def _hand_on(self, exchange: HttpExchange) -> None:
        if exchange.method == "OPTIONS" and self._settings.sends_cors_headers:
            return _answer_preflight(exchange)
        await self._main_routes(exchange)

    def _require_token(self, exchange: HttpExchange) -> None:
        try:
            require_token(exchange, self._settings.token)
        except RequestError as error:
            self._models.count_refusal(error.code)
            raise


def _answer_preflight(exchange: HttpExchange) -> None:
    """Answers a CORS preflight, with which a browser sends no token."""
    if b"://" not in exchange.headers.get(b"origin", b""):
        raise RequestError("a CORS preflight needs an Origin")
    exchange.reply(200, JSON, b"")
