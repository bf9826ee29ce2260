"""Serves HTTP on a listening socket, with or without TLS."""

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import AsyncIterator

from heartbeat.errors import BadInputError, excerpt
from runner.serve.settings import Tls, WireSettings
from runner.serve.transport.http.connection import HEAD_SECONDS, Handler, HttpConnection, HttpPort

CLOSING_SECONDS = 5.0
_ACCEPTED_IN_A_PASS = 512
_NO_DESCRIPTORS_SECONDS = 0.1


@contextlib.asynccontextmanager
async def serving_http(
    listener: socket.socket, handler: Handler, settings: WireSettings
) -> AsyncIterator[None]:
    """Serves until the block ends. Replies that are under way then get a few seconds to go out."""
    port = HttpPort(handler, settings)
    acceptor = _Acceptor(listener, port, tls_context(settings.tls) if settings.tls else None)

    async def keep_time() -> None:
        while True:
            await asyncio.sleep(1)
            port.tick()

    clock = asyncio.ensure_future(keep_time())
    try:
        yield
    finally:
        clock.cancel()
        acceptor.close()
        give_up_at = time.monotonic() + CLOSING_SECONDS
        while port.connections and time.monotonic() < give_up_at:
            for connection in [each for each in port.connections if not each.exchanges]:
                connection.transport.close()
            await asyncio.sleep(0.01)
        for connection in list(port.connections):
            connection.transport.abort()
        await asyncio.sleep(0)


def tls_context(tls: Tls) -> ssl.SSLContext:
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
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise BadInputError(f"{tls.client_ca_file} is not a PEM certificate: {error}") from error
    return context


class _Acceptor:
    """Takes many connections in each pass of the loop, where libuv takes one.

    Otherwise a probe would wait behind a burst of callers, for a whole pass each.
    """

    def __init__(self, listener: socket.socket, port: HttpPort, tls: ssl.SSLContext | None) -> None:
        self._listener = listener
        self._port = port
        self._tls = tls
        self._loop = port.loop
        self._starting: set[asyncio.Task] = set()
        self._pause: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for waiting in filter(None, (self._pause, *self._starting)):
            waiting.cancel()

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTED_IN_A_PASS):
            try:
                accepted = self._listener.accept()[0]
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                # There are no descriptors left, until some connection ends.
                self._loop.remove_reader(self._listener.fileno())
                self._pause = self._loop.call_later(_NO_DESCRIPTORS_SECONDS, self._listen)
                return
            task = self._loop.create_task(self._start(accepted))
            self._starting.add(task)
            task.add_done_callback(self._starting.discard)

    async def _start(self, accepted: socket.socket) -> None:
        with contextlib.suppress(OSError):
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                lambda: HttpConnection(self._port),
                accepted,
                ssl=self._tls,
                ssl_handshake_timeout=HEAD_SECONDS if self._tls else None,
            )
