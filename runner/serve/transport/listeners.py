"""Opens the ports, and runs the event loop that answers them in a thread of its own."""

import asyncio
import contextlib
import os
import socket
import stat
from concurrent import futures

import uvloop

from heartbeat.endpoints import Endpoints
from heartbeat.errors import BadInputError, excerpt
from heartbeat.health import Health
from heartbeat.threads import in_daemon_thread
from runner.serve.requests.service import InferenceService
from runner.serve.transport.frontend.pool import FrontendPool
from runner.serve.transport.grpc.port import RpcHandler, serving_grpc
from runner.serve.transport.http.bodies import BodyReader
from runner.serve.transport.http.main_routes import MainProcessRoutes
from runner.serve.transport.http.port import CLOSING_SECONDS, serving_http, tls_context
from runner.serve.transport.http.rest import RestApi

_START_SECONDS = 120.0
_BACKLOG = 2048
_PAGE_THREADS = 2


class Listeners:
    """Listens from its construction until `close`. `ended` fails if the event loop does."""

    def __init__(
        self, service: InferenceService, rpc: RpcHandler, endpoints: Endpoints, health: Health
    ) -> None:
        self._service = service
        self._settings = service.settings.wire
        self._rpc = rpc
        self._bodies = BodyReader(self._settings.limits)
        self._routes = MainProcessRoutes(service, endpoints, health, self._bodies)
        self.rest_url: str | None = None
        self.grpc_address: str | None = None
        self._loop = uvloop.new_event_loop()
        self._closing = asyncio.Event()
        self._started: futures.Future[None] = futures.Future()
        self.ended = in_daemon_thread("requests", self._run)
        either = [self._started, self.ended]
        done, _ = futures.wait(either, _START_SECONDS, futures.FIRST_COMPLETED)
        (self.ended if self.ended in done else self._started).result(0)

    def close(self) -> None:
        """Stops listening, once the replies that are ready have been sent."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._closing.set)
        futures.wait([self.ended], 3 * CLOSING_SECONDS)

    def _run(self) -> None:
        asyncio.set_event_loop(self._loop)
        self._loop.set_default_executor(futures.ThreadPoolExecutor(_PAGE_THREADS, "page"))
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            self._loop.close()

    async def _serve(self) -> None:
        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._bodies.close)
            if settings.tls:
                tls_context(settings.tls)
            listeners = self._bind_rest(stack)
            addresses = []
            if settings.processes > 1:
                self.grpc_address = self._reserve_grpc(stack)
                pool = FrontendPool(self._service, self._rpc, self._routes.answer)
                await stack.enter_async_context(pool.running(listeners, self.grpc_address))
            else:
                if listener := listeners[0]:
                    api = RestApi(self._service, self._routes.answer, self._bodies, settings)
                    await stack.enter_async_context(serving_http(listener, api.answer, settings))
                if settings.grpc_port is not None:
                    # gRPC does not say why a port is refused.
                    self._bind(settings.grpc_port, "port").close()
                    addresses.append(self._address(settings.grpc_port))
            if path := settings.grpc_socket:
                _require_free(path)
                addresses.append(f"unix:{os.path.abspath(path)}")
            if addresses:
                ports = await stack.enter_async_context(
                    serving_grpc(addresses, self._rpc, settings)
                )
                if settings.processes == 1 and settings.grpc_port is not None:
                    self.grpc_address = self._address(ports[0])
            self._started.set_result(None)
            await self._closing.wait()

    def _bind_rest(self, stack: contextlib.AsyncExitStack) -> list[socket.socket | None]:
        """A socket for each process. The kernel shares the connections out among them."""
        port, count = self._settings.rest_port, self._settings.processes
        if port is None:
            return [None] * count
        # Bind without sharing first, to make sure that no other server has the port.
        first = stack.enter_context(self._bind(port, "rest_api_port"))
        port = first.getsockname()[1]
        self.rest_url = f"{'https' if self._settings.tls else 'http'}://{self._address(port)}"
        if count == 1:
            return [first]
        first.close()
        return [stack.enter_context(self._bind(port, "rest_api_port", True)) for _ in range(count)]

    def _reserve_grpc(self, stack: contextlib.AsyncExitStack) -> str | None:
        if self._settings.grpc_port is None:
            return None
        with self._bind(self._settings.grpc_port, "port") as alone:
            family, address = alone.family, alone.getsockname()
        # This socket never listens. It keeps the port ours while a front process restarts.
        holder = stack.enter_context(socket.socket(family))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.bind(address)
        return self._address(address[1])

    def _address(self, port: int) -> str:
        host = self._settings.host
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def _bind(self, port: int, flag: str, is_shared: bool = False) -> socket.socket:
        host = self._settings.host
        try:
            return socket.create_server(
                (host, port),
                family=socket.AF_INET6 if ":" in host else socket.AF_INET,
                backlog=_BACKLOG,
                reuse_port=is_shared,
                dualstack_ipv6=host == "::",
            )
        except (OSError, ValueError) as error:
            raise BadInputError(
                f"cannot listen on {self._address(port)} (--{flag}): {excerpt(error)}"
            ) from error


def _require_free(path: str) -> None:
    """gRPC would silently take the socket of a running server over."""
    if not os.path.lexists(path):
        return
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        if not stat.S_ISSOCK(os.lstat(path).st_mode) or probe.connect_ex(path) == 0:
            raise BadInputError(f"--grpc_socket_path {path} is in use, or is no socket")
