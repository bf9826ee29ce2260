"""The two ports, and the one thread whose event loop answers on both."""

import asyncio
import contextlib
import logging
import socket
import ssl
from concurrent import futures
from pathlib import Path
from typing import Any

import grpc
import uvicorn
import uvloop

from heartbeat.endpoints import Endpoints
from heartbeat.errors import BadInputError, excerpt
from heartbeat.health import Health
from heartbeat.threads import in_daemon_thread
from runner.serve.service import Service
from runner.serve.settings import Tls, WireSettings
from runner.serve.wire.connection import Acceptor
from runner.serve.wire.rest import RestApi
from runner.serve.wire.rpc import GrpcApi

_START_SECONDS = 120.0
_FAREWELL_SECONDS = 5.0
# Longer than the usual load balancer's, so that it is never us who close a connection in use.
_KEEP_ALIVE_SECONDS = 620
_BACKLOG = 2048
_PAGE_THREADS = 2


class Listeners:
    """Listens from its making until `close`. `ended` fails if the event loop does."""

    def __init__(
        self,
        service: Service,
        endpoints: Endpoints,
        health: Health,
        settings: WireSettings,
        has_graphs: bool,
    ) -> None:
        self._has_graphs = has_graphs
        self._settings = settings
        self._rest_api = RestApi(service, endpoints, settings)
        self._grpc_api = GrpcApi(service, health, settings)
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
        futures.wait([self.ended], 2 * _FAREWELL_SECONDS)

    def _run(self) -> None:
        asyncio.set_event_loop(self._loop)
        self._loop.set_default_executor(futures.ThreadPoolExecutor(_PAGE_THREADS, "page"))
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            self._loop.close()

    async def _serve(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if self._settings.tls:
                _check_tls(self._settings.tls)
            if self._settings.rest_port is not None:
                await self._start_rest(self._settings.rest_port, stack)
            if self._settings.grpc_port is not None:
                await self._start_grpc(self._settings.grpc_port, stack)
            self._started.set_result(None)
            await self._closing.wait()
            self._grpc_api.closing = True

    def _address(self, port: int) -> str:
        host = self._settings.host
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def _bind(self, port: int, flag: str) -> socket.socket:
        host = self._settings.host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            return socket.create_server(
                (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
            )
        except (OSError, ValueError) as error:
            raise BadInputError(
                f"cannot listen on {self._address(port)} (--{flag}): {excerpt(error)}"
            ) from error

    async def _start_rest(self, port: int, stack: contextlib.AsyncExitStack) -> None:
        listener = stack.enter_context(self._bind(port, "rest_api_port"))
        tls = self._settings.tls
        secure: dict[str, Any] = {}
        if tls:
            secure = {"ssl_certfile": tls.cert_file, "ssl_keyfile": tls.key_file}
            if tls.client_ca_file:
                secure |= {"ssl_ca_certs": tls.client_ca_file, "ssl_cert_reqs": ssl.CERT_REQUIRED}
        server = uvicorn.Server(
            uvicorn.Config(
                self._rest_api,
                interface="asgi3",
                ws="none",
                lifespan="off",
                log_config=None,
                log_level=logging.ERROR,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=int(_FAREWELL_SECONDS),
                **secure,
            )
        )
        self.rest_url = f"{'https' if tls else 'http'}://{self._address(listener.getsockname()[1])}"
        serving = asyncio.ensure_future(server.serve([]))

        async def stop() -> None:
            server.should_exit = True
            await serving

        stack.push_async_callback(stop)
        while not (server.started or serving.done()):
            await asyncio.sleep(0.005)
        if serving.done():
            serving.result()
        stack.callback(Acceptor(listener, server).close)

    async def _start_grpc(self, port: int, stack: contextlib.AsyncExitStack) -> None:
        # gRPC does not say why a port is refused.
        self._bind(port, "port").close()
        server = grpc.aio.server(
            handlers=self._grpc_api.handlers(self._has_graphs),
            interceptors=[self._grpc_api] if self._settings.token else [],
            options=[
                ("grpc.max_receive_message_length", self._settings.limits.request_bytes),
                ("grpc.max_send_message_length", -1),
                # With it, a second server on this port would silently take half of the calls.
                ("grpc.so_reuseport", 0),
            ],
        )
        address = self._address(port)
        try:
            if tls := self._settings.tls:
                port = server.add_secure_port(address, _credentials(tls))
            else:
                port = server.add_insecure_port(address)
        except RuntimeError as error:
            raise BadInputError(f"cannot listen on {address} (--port): {excerpt(error)}") from error
        await server.start()
        stack.push_async_callback(server.stop, _FAREWELL_SECONDS)
        self.grpc_address = self._address(port)


def _check_tls(tls: Tls) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With a password given, an encrypted key is an error and not a prompt.
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError as error:
        raise BadInputError(
            f"{tls.cert_file} and {tls.key_file} are not a PEM certificate and its unencrypted "
            f"key: {excerpt(error)}"
        ) from error
    try:
        if tls.client_ca_file:
            context.load_verify_locations(tls.client_ca_file)
    except OSError as error:
        raise BadInputError(f"{tls.client_ca_file} is not a PEM certificate: {error}") from error


def _credentials(tls: Tls) -> Any:
    pair = Path(tls.key_file).read_bytes(), Path(tls.cert_file).read_bytes()
    authority = Path(tls.client_ca_file).read_bytes() if tls.client_ca_file else None
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=bool(authority))
