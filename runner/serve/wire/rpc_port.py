"""Answers gRPC on some addresses, until its block ends. Messages pass through as bytes."""

import asyncio
import contextlib
import time
import urllib.parse
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import grpc
from grpc_health.v1 import health_pb2

from heartbeat.endpoints import is_authorized, is_loopback
from heartbeat.errors import BadInputError, excerpt
from runner.serve.errors import Code, RequestError, code_of, message_of
from runner.serve.settings import Pems, WireSettings
from runner.serve.wire.http_port import FAREWELL_SECONDS
from runner.serve.wire.rpc import HEALTH, KSERVE, MODEL, SERVICES, RpcCaller

_CHECK = f"/{HEALTH}/Check"
_RELOAD = f"/{MODEL}/HandleReloadConfigRequest"
_OPEN = (f"/{HEALTH}/", f"/{KSERVE}/ServerLive", f"/{KSERVE}/ServerReady")
_WATCH_SECONDS = 0.1
# gRPC reports the lack of a deadline as one that is centuries away.
_LONGEST_WAIT_SECONDS = 1e6
_UNKNOWN = health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN").SerializeToString()


class RpcAnswers(Protocol):
    async def answer_rpc(self, path: str, content: bytes, caller: RpcCaller) -> bytes: ...

    def count_refusal(self, code: Code) -> None: ...


@contextlib.asynccontextmanager
async def answering_rpc(
    addresses: Sequence[str], answers: RpcAnswers, settings: WireSettings, shares_port: bool = False
) -> AsyncIterator[list[int]]:
    """Yields the port of each address."""
    handlers = _Handlers(answers, settings.token)
    options = {
        "grpc.max_receive_message_length": settings.limits.request_bytes,
        "grpc.max_send_message_length": -1,
        **dict(settings.grpc_options),
        # With it, a second server on this port would silently take half of the calls.
        "grpc.so_reuseport": int(shares_port),
    }
    server = grpc.aio.server(
        handlers=handlers.all(),
        interceptors=[handlers] if settings.token else [],
        options=list(options.items()),
    )
    ports, pems = [], _pems(settings)
    for address in addresses:
        try:
            if pems:
                ports.append(server.add_secure_port(address, _credentials(pems)))
            else:
                ports.append(server.add_insecure_port(address))
        except RuntimeError as error:
            raise BadInputError(f"gRPC cannot listen on {address}: {excerpt(error)}") from error
    await server.start()
    try:
        yield ports
    finally:
        handlers.closing = True
        await server.stop(FAREWELL_SECONDS)


def is_local(peer: str) -> bool:
    """Whether gRPC's name for a caller is that of one on this machine."""
    kind, _, address = urllib.parse.unquote(peer).partition(":")
    host = address.rpartition(":")[0].strip("[]").removeprefix("::ffff:")
    return kind == "unix" or (kind in ("ipv4", "ipv6") and is_loopback(host))


def _pems(settings: WireSettings) -> Pems | None:
    if not (tls := settings.tls):
        return settings.grpc_pems
    names = tls.key_file, tls.cert_file, tls.client_ca_file
    return Pems(*(Path(name).read_bytes() if name else b"" for name in names))


def _credentials(pems: Pems) -> Any:
    authority = pems.client_ca or None
    return grpc.ssl_server_credentials([(pems.key, pems.cert)], authority, bool(authority))


class _Handlers(grpc.aio.ServerInterceptor):
    """As an interceptor, it checks the token before a message is read."""

    def __init__(self, answers: RpcAnswers, token: str | None) -> None:
        self._answers = answers
        self._token = token
        self.closing = False

    def all(self) -> list[Any]:
        services = {
            service: {name: self._method(f"/{service}/{name}") for name in names}
            for service, names in SERVICES.items()
        }
        services[HEALTH]["Watch"] = grpc.unary_stream_rpc_method_handler(self._watch)
        return [grpc.method_handlers_generic_handler(*item) for item in services.items()]

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        offered = next((v for k, v in details.invocation_metadata if k == "authorization"), None)
        if details.method.startswith(_OPEN) or is_authorized(offered, self._token):
            return await continuation(details)
        # The handler of a stream is called before any message has been read.
        return grpc.stream_unary_rpc_method_handler(self._refuse)

    async def _refuse(self, requests: Any, context: Any) -> None:
        self._answers.count_refusal(Code.UNAUTHENTICATED)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "a valid bearer token is needed")

    def _method(self, path: str) -> Any:
        async def handle(content: bytes, context: Any) -> bytes:
            left, deadline = context.time_remaining(), None
            if left is not None and left < _LONGEST_WAIT_SECONDS:
                deadline = time.monotonic() + left
            caller = RpcCaller(deadline, len(content), path == _RELOAD and is_local(context.peer()))
            try:
                return await self._answers.answer_rpc(path, content, caller)
            except Exception as error:
                context.set_code(grpc.StatusCode[code_of(error).name])
                context.set_details(message_of(error))
                return b""

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _watch(self, content: bytes, context: Any) -> AsyncIterator[bytes]:
        told = None
        while True:
            try:
                verdict = await self._answers.answer_rpc(_CHECK, content, RpcCaller(None, 0))
            except RequestError:
                verdict = _UNKNOWN
            if verdict != told:
                told = verdict
                yield verdict
            if self.closing:
                return
            await asyncio.sleep(_WATCH_SECONDS)
