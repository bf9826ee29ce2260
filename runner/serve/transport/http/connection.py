"""An HTTP/1.1 connection: httptools parses, and each request becomes an HttpExchange.

An ASGI server would cost more than all the rest of a small request.
"""

import asyncio
import collections
import email.utils
import http
import logging
import math
import random
import time
from collections.abc import Callable, Coroutine
from typing import Any, cast

import httptools

from runner.serve.api.http import API_PREFIXES, JSON, RETRY_SECONDS, HttpExchange
from runner.serve.errors import Code, RequestError, TooLargeError
from runner.serve.settings import WireSettings
from runner.serve.transport.admission import BodyBudget

log = logging.getLogger(__name__)

HEAD_BYTES = 64 << 10
HEAD_SECONDS = 30.0
# Longer than a typical load balancer's, so that we never close a connection that it will reuse.
_KEEP_ALIVE_SECONDS = 620

Handler = Callable[[HttpExchange], Coroutine[Any, Any, None]]

_SMALL_BYTES = 4 << 10
_JOINED_BYTES = 64 << 10
_CORS = (
    b"access-control-allow-origin: *\r\n"
    b"access-control-allow-methods: POST, GET\r\n"
    b"access-control-allow-headers: Content-Type, Authorization\r\n"
)
STATUS_LINES = {
    **{
        each.value: b"HTTP/1.1 %d %b\r\n" % (each, each.phrase.encode()) for each in http.HTTPStatus
    },
    499: b"HTTP/1.1 499 Client Closed Request\r\n",
}


class HttpPort:
    """What the connections of one port share."""

    def __init__(self, handler: Handler, settings: WireSettings) -> None:
        self.handler = handler
        self.limits = settings.limits
        self.has_cors = settings.sends_cors_headers
        self.loop = asyncio.get_running_loop()
        self.body_budget = BodyBudget(settings.limits.request_bytes)
        self.connections: set[HttpConnection] = set()
        self.date = b""
        self._unsent: list[tuple[ConnectionExchange, bytes]] = []
        self.tick()

    def send_soon(self, exchange: "ConnectionExchange", reply: bytes) -> None:
        """Sends a batch's replies together in the next pass, so that a proxy is woken only once."""
        if not self._unsent:
            self.loop.call_soon(self._send_all)
        self._unsent.append((exchange, reply))

    def _send_all(self) -> None:
        unsent, self._unsent = self._unsent, []
        for exchange, reply in unsent:
            exchange.end_with(reply)

    def tick(self) -> None:
        """Updates the date and closes late connections. Calling it each second spares timers."""
        self.date = b"date: %b\r\n" % email.utils.formatdate(usegmt=True).encode()
        now = time.monotonic()
        for connection in [each for each in self.connections if each.deadline < now]:
            connection.transport.abort()


class HttpConnection(asyncio.Protocol):
    """Answers its requests one at a time. httptools' parser calls the `on_` methods."""

    def __init__(self, port: HttpPort) -> None:
        self.port = port
        self.parser = httptools.HttpRequestParser(self)
        self.deadline = time.monotonic() + HEAD_SECONDS
        self.is_writable = True
        self.in_a_body: ConnectionExchange | None = None
        self.exchanges: collections.deque[ConnectionExchange] = collections.deque()
        """The request that is being answered, and those that were pipelined behind it."""
        self._is_busy = False
        self._next: asyncio.Future[ConnectionExchange | None] = port.loop.create_future()
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._head_bytes = 0
        self._is_in_one_head = False
        self._is_paused = self._is_ending = False
        self._held_path: bytes | None = None
        self._held_until = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.port.connections.add(self)
        self.task = self.port.loop.create_task(self._answer_each())

    def connection_lost(self, exc: Exception | None) -> None:
        self.port.connections.discard(self)
        self._is_ending = True
        while self.exchanges:
            self.exchanges.pop().leave()
        if not self._next.done():
            self._next.set_result(None)

    def pause_writing(self) -> None:
        self.is_writable = False

    def resume_writing(self) -> None:
        self.is_writable = True
        if self._is_busy and self.exchanges:
            self.exchanges[0].wake()
        else:
            self._start_next()

    def data_received(self, data: bytes) -> None:
        self._is_in_one_head = self.in_a_body is None
        try:
            self._parse(data)
        except httptools.HttpParserError:
            # After a request that ends the connection, the parser refuses any more.
            if not (self.exchanges and self.exchanges[-1].is_whole):
                return self._reject(b"the request is not valid HTTP/1.1")
            self.exchanges[-1].keeps_alive = False
            return self._pause()
        if self._is_in_one_head:
            self._head_bytes += len(data)
            if self._head_bytes > HEAD_BYTES:
                self._reject(b"the request's head is too large")
            elif not self._is_busy:
                self.deadline = min(self.deadline, time.monotonic() + HEAD_SECONDS)

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        # A chunked body may end with trailers, which are ignored.
        if self.in_a_body is None:
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        url = self._url
        if url[:1] != b"/" and url != b"*":
            parts = httptools.parse_url(url)
            url = b"%b?%b" % (parts.path or b"/", parts.query or b"")
        exchange = ConnectionExchange(self, self.parser.get_method().decode(), url, self._headers)
        self._url, self._headers, self._head_bytes, self._is_in_one_head = b"", {}, 0, False
        self.in_a_body = exchange
        self.exchanges.append(exchange)
        if self._is_busy:
            self._pause()
        else:
            self._start_next()

    def on_body(self, body: bytes) -> None:
        if exchange := self.in_a_body:
            exchange.take(body)

    def on_message_complete(self) -> None:
        if exchange := self.in_a_body:
            self.in_a_body = None
            exchange.end_body()
            if self._is_ending:
                self.transport.close()

    def finish(self, exchange: "ConnectionExchange") -> None:
        if exchange.has_gone:
            return
        self.exchanges.popleft()
        self._is_busy = False
        is_unread = self.in_a_body is exchange
        self.deadline = time.monotonic() + (HEAD_SECONDS if is_unread else _KEEP_ALIVE_SECONDS)
        if not exchange.keeps_alive:
            self._is_ending = True
            # Closing with a body unread would reset the connection, and lose the reply.
            if not is_unread:
                self.transport.close()
        elif self.exchanges:
            self._start_next()

    def hold_back(self, exchange: "ConnectionExchange") -> None:
        # Spread out, or callers that were refused together would all come back together.
        seconds = RETRY_SECONDS * random.uniform(0.5, 1.5)
        self._held_path, self._held_until = exchange.path, time.monotonic() + seconds
        if self.in_a_body is exchange and not exchange.has_gone:
            self._pause()
            self.port.loop.call_later(seconds, self._start_next)

    def _start_next(self) -> None:
        if self._is_busy or self.transport.is_closing():
            return
        if self._is_ending or not self.exchanges:
            return self._resume()
        exchange = self.exchanges[0]
        if not self.is_writable:
            return self._pause()
        if exchange.path == self._held_path and (left := self._held_until - time.monotonic()) > 0:
            self._held_path = None
            self.port.loop.call_later(left, self._start_next)
            return self._pause()
        if self._is_paused and len(self.exchanges) == 1:
            self._resume()
        self.deadline, self._is_busy = math.inf, True
        self._next.set_result(exchange)

    async def _answer_each(self) -> None:
        """One task answers all of a connection's requests, which is cheaper than a task each."""
        while exchange := await self._next:
            self._next = self.port.loop.create_future()
            try:
                await self.port.handler(exchange)
            except Exception:
                log.exception("a request failed unexpectedly")
            if exchange.has_gone:
                return
            if not exchange.is_answered:
                return self.transport.abort()

    def _parse(self, data: bytes) -> None:
        """Ignores the HTTP/2 upgrade that Java's client offers, which would lose the body."""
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
        lines = [b"%b %b HTTP/%b" % (method, self._url, version)]
        lines += [b"%b: %b" % each for each in self._headers.items() if each[0] != b"upgrade"]
        self._url, self._headers = b"", {}
        return b"\r\n".join([*lines, b"\r\n"])

    def _reject(self, reason: bytes) -> None:
        if not self._is_ending:
            body = b'{"error":"%b"}' % reason
            head = b"%bconnection: close\r\ncontent-length: %d\r\n\r\n" % (JSON, len(body))
            self.transport.write(STATUS_LINES[400] + head + body)
        self._is_ending = True
        self.transport.close()

    def _pause(self) -> None:
        if not (self._is_paused or self.transport.is_closing()):
            self._is_paused = True
            self.transport.pause_reading()

    def _resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self.transport.resume_reading()


class ConnectionExchange:
    """The HttpExchange of a connection. It gathers the request's body and frames the reply."""

    __slots__ = (
        *("_connection", "_in_transit", "_is_chunked", "_names_its_connection", "_port"),
        *("_refusal", "_sent_continue", "_waiter", "cancels_on_disconnect", "has_gone", "headers"),
        *("is_answered", "is_shed", "is_whole", "keeps_alive", "method", "on_gone", "path"),
        *("pieces", "query", "size"),
    )

    def __init__(
        self, connection: HttpConnection, method: str, url: bytes, headers: dict[bytes, bytes]
    ) -> None:
        self.method = method
        self.path, _, self.query = url.partition(b"?")
        self.headers = headers
        self._names_its_connection = b"connection" in headers
        self.pieces: list[bytes] = []
        self.keeps_alive = connection.parser.should_keep_alive()
        self._connection = connection
        self._port = port = connection.port
        self.is_shed = port.body_budget.is_flooded(len(port.connections))
        self.has_gone = self.is_whole = self.is_answered = self.cancels_on_disconnect = False
        self.on_gone: Callable[[], object] | None = None
        self.size = self._in_transit = 0
        self._waiter: asyncio.Future[None] | None = None
        self._refusal: RequestError | None = None
        self._is_chunked = self._sent_continue = False

    def take(self, piece: bytes) -> None:
        self.size += len(piece)
        if self.is_shed or self.is_answered or self._refusal:
            return
        if self.size > self._port.limits.request_bytes:
            return self._refuse(TooLargeError.beyond(self._port.limits.request_bytes))
        self.pieces.append(piece)
        if self.size > _SMALL_BYTES:
            self._in_transit += len(piece)
            if not self._port.body_budget.takes(len(piece)):
                self._refuse(RequestError("too many large bodies are arriving", Code.UNAVAILABLE))

    def end_body(self) -> None:
        self.is_whole = not self._refusal
        if self._in_transit:
            self._arrive()
        if self._waiter:
            self.wake()

    def leave(self) -> None:
        self.has_gone = True
        self._arrive()
        self.wake()
        if self.on_gone:
            self.on_gone()
        if self.cancels_on_disconnect:
            self._connection.task.cancel()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def rest_of_body(self) -> None:
        if self._expects_continue and not self.has_gone:
            self._sent_continue = True
            self._connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if not (self.is_whole or self._refusal or self.has_gone):
            await self._wait()
        if self.has_gone:
            raise RequestError("the caller has gone", Code.CANCELLED)
        if not self.is_whole:
            late = RequestError("the body did not arrive in time", Code.DEADLINE_EXCEEDED)
            raise self._refusal or late

    def reply(self, status: int, headers: bytes, body: bytes) -> None:
        if not self.has_gone:
            head = self._head(status, b"%bcontent-length: %d\r\n" % (headers, len(body)))
            if self.method == "HEAD":
                self._connection.transport.write(head)
            elif len(body) < _JOINED_BYTES and self.keeps_alive:
                self.is_answered = True
                return self._port.send_soon(self, head + body)
            elif len(body) < _JOINED_BYTES:
                self._connection.transport.write(head + body)
            else:
                self._connection.transport.writelines((head, body))
        self._end()

    def end_with(self, reply: bytes) -> None:
        if not (self.has_gone or self._connection.transport.is_closing()):
            self._connection.transport.write(reply)
        self._end()

    def begin_stream(self, headers: bytes) -> None:
        self._is_chunked = self._connection.parser.get_http_version() != "1.0"
        self.keeps_alive &= self._is_chunked
        if not self.has_gone:
            headers += b"transfer-encoding: chunked\r\n" * self._is_chunked
            self._connection.transport.write(self._head(200, headers))

    async def send(self, body: bytes, has_more: bool) -> None:
        if self._is_chunked:
            body = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            body += b"" if has_more else b"0\r\n\r\n"
        if not self.has_gone:
            self._connection.transport.write(body)
        if not has_more:
            self._end()
        elif not (self._connection.is_writable or self.has_gone):
            await self._wait()
            if not self._connection.is_writable:
                self._connection.transport.abort()

    def hold_back(self) -> None:
        self._connection.hold_back(self)

    @property
    def _expects_continue(self) -> bool:
        expected = self.headers.get(b"expect", b"").lower() == b"100-continue"
        return expected and not (self._sent_continue or self.size or self.is_whole)

    def _head(self, status: int, headers: bytes) -> bytes:
        if not self.is_whole and self._expects_continue:
            # Whether its body will follow is not known, so nothing after it could be read.
            self.keeps_alive = False
            self._connection.in_a_body = None
        if not self.keeps_alive:
            headers += b"connection: close\r\n"
        elif self._names_its_connection:
            headers += b"connection: keep-alive\r\n"
        if self._port.has_cors and self.path.startswith(API_PREFIXES):
            headers += _CORS
        return b"%b%b%b\r\n" % (STATUS_LINES[status], self._port.date, headers)

    def _end(self) -> None:
        self.is_answered, self.pieces = True, []
        if self._in_transit:
            self._arrive()
        self._connection.finish(self)

    def _refuse(self, refusal: RequestError) -> None:
        self._refusal, self.pieces = refusal, []
        self._arrive()
        self.wake()

    def _arrive(self) -> None:
        self._port.body_budget.has_arrived(self._in_transit)
        self._in_transit = 0

    async def _wait(self) -> None:
        self._waiter = self._port.loop.create_future()
        timer = self._port.loop.call_later(self._port.limits.rest_timeout, self.wake)
        try:
            await self._waiter
        finally:
            timer.cancel()
