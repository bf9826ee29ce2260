"""uvicorn's HTTP connection, with what it leaves to a proxy.

It limits the head of a request, reads a request that offers to upgrade, and sends a reply in one
write. This is the one place that depends on uvicorn's protocol class.
"""

import asyncio
import contextlib
import random
import socket
from collections.abc import Callable
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from runner.serve.wire.admission import Intake

HEAD_BYTES = 64 << 10
HEAD_SECONDS = 30.0
RETRY_SECONDS = 1
_SMALL_BYTES = 4 << 10
_ACCEPTED_IN_A_PASS = 512
_NO_DESCRIPTORS_SECONDS = 0.1


class Caller:
    """The other end of a connection. A request finds it in `scope["state"]["caller"]`.

    uvicorn writes to it as its transport. Writes go out in the loop's next pass: a head and a body
    then share a system call and a packet, and the replies of a batch leave one after another.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self.has_gone = False
        self.on_gone: Callable[[], object] | None = None
        """ASGI only tells of a disconnect through a second task for each request, which is slow."""
        self.is_sending_a_body = False
        self.is_closing = transport.is_closing
        self._transport = transport
        self._loop = loop
        self._gathered: list[bytes] = []
        self._is_ignored = self._is_paused = False

    def write(self, data: bytes) -> None:
        if not self._gathered:
            self._loop.call_soon(self._flush)
        self._gathered.append(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def ignore_for(self, seconds: float) -> None:
        """Reads nothing for about that long, which holds a refused caller to its Retry-After."""
        if not (self._is_ignored or self.is_closing()):
            self._is_ignored = True
            self._transport.pause_reading()
            # Spread out, or callers that were refused together would all come back together.
            self._loop.call_later(seconds * random.uniform(0.5, 1.5), self._listen_again)

    def pause_reading(self) -> None:
        self._is_paused = True
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._is_paused = False
        if not self._is_ignored:
            self._transport.resume_reading()

    def _listen_again(self) -> None:
        self._is_ignored = False
        if not (self._is_paused or self.is_closing()):
            self._transport.resume_reading()

    def _flush(self) -> None:
        gathered, self._gathered = self._gathered, []
        if gathered and not self.is_closing():
            self._transport.writelines(gathered)


class HttpConnection(HttpToolsProtocol):
    """A request with `scope["state"]["is_shed"]` must be refused: its body is thrown away."""

    def __init__(self, server: uvicorn.Server, intake: Intake) -> None:
        super().__init__(server.config, server.server_state, {})
        self._intake = intake

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._caller = Caller(transport, self.loop)
        self.transport = self._caller  # type: ignore[assignment]
        self.flow = FlowControl(self.transport)
        self.app_state = {"caller": self._caller}
        self._head_bytes = 0
        """Of the head that is being read or awaited."""
        self._in_one_piece = False
        self._timer: Any = self.loop.call_later(HEAD_SECONDS, transport.close)

    def data_received(self, data: bytes) -> None:
        self._in_one_piece = True
        self._unset_keepalive_if_required()
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("The request is not valid HTTP/1.1.")
        if self._caller.is_sending_a_body or not self._in_one_piece or self.transport.is_closing():
            return
        # All of this data went to a head that is still not complete.
        self._head_bytes += len(data)
        if self._head_bytes > HEAD_BYTES:
            self.send_400_response("The request's head is too large.")
        elif self._timer is None:
            self._timer = self.loop.call_later(HEAD_SECONDS, self.transport.close)

    def _parse(self, data: bytes) -> None:
        """Java's HttpClient offers HTTP/2 by default, and the parser would drop its body."""
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)

    def _head_without_upgrade(self) -> bytes:
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            raise httptools.HttpParserError("this is no proxy")
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([b"%b %b HTTP/%b" % (method, self.url, version), *headers, b"\r\n"])

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._caller.is_sending_a_body = True
            self._stop_timer()
            self.scope["state"]["is_shed"] = self._intake.is_flooded(len(self.connections))
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self.scope["state"].get("is_shed"):
            self._caller.ignore_for(RETRY_SECONDS)
            return
        if len(body) > _SMALL_BYTES and not self.cycle.response_complete:
            self._intake.note(len(body))
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._head_bytes, self._in_one_piece = 0, False
            self._caller.is_sending_a_body = False
            super().on_message_complete()
            # A large body makes uvicorn stop reading, and then the caller's leaving goes unseen.
            if not self.pipeline:
                self.flow.resume_reading()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        # Any further byte stops uvicorn's own timer, and the rest of the body may never come.
        if self._caller.is_sending_a_body and self.cycle.response_complete and self._timer is None:
            self._timer = self.loop.call_later(HEAD_SECONDS, self.transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._caller.has_gone = True
        if self._caller.on_gone:
            self._caller.on_gone()
        super().connection_lost(exc)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


class Acceptor:
    """Takes many connections in each pass of the loop, where libuv takes one.

    Otherwise a probe would wait behind a burst of callers, for a whole pass each.
    """

    def __init__(self, listener: socket.socket, server: uvicorn.Server) -> None:
        self._listener = listener
        self._server = server
        self._intake = Intake()
        self._loop = asyncio.get_running_loop()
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
                lambda: HttpConnection(self._server, self._intake),
                accepted,
                ssl=self._server.config.ssl,
            )
