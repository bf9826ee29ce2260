"""Serves gRPC on a list of addresses. Messages pass through as bytes."""

import asyncio
import contextlib
import time
import urllib.parse
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import grpc
from grpc_health.v1 import health_pb2

from heartbeat.endpoints import is_authorized
from heartbeat.errors import BadInputError, excerpt
from heartbeat.origins import is_loopback
from runner.serve.api.rpc import HEALTH, KSERVE, MODEL, SERVICES, RpcCaller
from runner.serve.errors import Code, RequestError, code_of, message_of
from runner.serve.settings import Pems, WireSettings
from runner.serve.transport.grpc.grpc_private import Rpc, RpcServer
from runner.serve.transport.http.port import CLOSING_SECONDS

_CHECK = f"/{HEALTH}/Check"
_RELOAD = f"/{MODEL}/HandleReloadConfigRequest"
_WATCH = f"/{HEALTH}/Watch"
_PATHS = {
    f"/{service}/{name}".encode(): f"/{service}/{name}"
    for service, names in SERVICES.items()
    for name in names
}
_OPEN = tuple(
    f"/{each}".encode() for each in (f"{HEALTH}/", f"{KSERVE}/ServerLive", f"{KSERVE}/ServerReady")
)
_WATCH_SECONDS = 0.1
# gRPC reports the lack of a deadline as one that is centuries away.
_LONGEST_WAIT_SECONDS = 1e6
_UNKNOWN = health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN").SerializeToString()


class RpcHandler(Protocol):
    async def answer_rpc(self, path: str, content: bytes, caller: RpcCaller) -> bytes: ...

    def count_refusal(self, code: Code) -> None: ...


@contextlib.asynccontextmanager
async def serving_grpc(
    addresses: Sequence[str], handler: RpcHandler, settings: WireSettings, shares_port: bool = False
) -> AsyncIterator[list[int]]:
    """Serves until the block ends, and yields the port of each address."""
    calls = _Calls(handler, settings.token)
    options: dict[str, str | int] = {
        "grpc.max_receive_message_length": settings.limits.request_bytes,
        "grpc.max_send_message_length": -1,
        **dict(settings.grpc_options),
        # With SO_REUSEPORT, a second server on this port would silently take half of the calls.
        "grpc.so_reuseport": int(shares_port),
    }
    server, pems = RpcServer(options, calls.begin), _pems(settings)
    ports = [server.listen(address, _credentials(pems) if pems else None) for address in addresses]
    server.start()
    try:
        if not all(ports):
            raise BadInputError(f"gRPC cannot listen on {addresses[ports.index(0)]}")
        yield ports
    finally:
        calls.closing = True
        await server.stop(CLOSING_SECONDS)


def is_local(peer: str) -> bool:
    """Whether a gRPC peer address belongs to this machine."""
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


class _Calls:
    def __init__(self, handler: RpcHandler, token: str | None) -> None:
        self._handler = handler
        self._token = token
        self._loop = asyncio.get_running_loop()
        self.closing = False

    def begin(self, rpc: Rpc) -> None:
        """Checks the token before the message is read."""
        if self._token and not rpc.path.startswith(_OPEN):
            offered = next((value for key, value in rpc.metadata if key == "authorization"), None)
            if not is_authorized(offered, self._token):
                self._handler.count_refusal(Code.UNAUTHENTICATED)
                return rpc.finish(Code.UNAUTHENTICATED, "a valid bearer token is needed")
        if rpc.path not in _PATHS:
            return rpc.finish(
                Code.UNIMPLEMENTED,
                f"there is no method {excerpt(rpc.path.decode(errors='replace'), 100)}",
            )
        rpc.receive(self._on_message)

    def _on_message(self, rpc: Rpc, content: bytes) -> None:
        rpc.on_gone = self._loop.create_task(self._answer(rpc, content)).cancel

    async def _answer(self, rpc: Rpc, content: bytes) -> None:
        path, left = _PATHS[rpc.path], rpc.expires_at - time.time()
        deadline = time.monotonic() + left if left < _LONGEST_WAIT_SECONDS else None
        caller = RpcCaller(deadline, len(content), path == _RELOAD and is_local(rpc.peer))
        try:
            if path == _WATCH:
                return await self._watch(rpc, content)
            reply = await self._handler.answer_rpc(path, content, caller)
        except Exception as error:
            rpc.finish(code_of(error), message_of(error))
        else:
            rpc.finish(0, "", reply)

    async def _watch(self, rpc: Rpc, content: bytes) -> None:
        told = None
        while True:
            try:
                verdict = await self._handler.answer_rpc(_CHECK, content, RpcCaller(None, 0))
            except RequestError:
                verdict = _UNKNOWN
            if verdict != told:
                await rpc.send(told := verdict)
            if self.closing:
                return rpc.finish(Code.OK)
            await asyncio.sleep(_WATCH_SECONDS)
