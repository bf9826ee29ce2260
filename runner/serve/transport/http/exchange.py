"""The HttpExchange of a connection: it gathers the body, and frames the reply."""

import asyncio
import http
from collections.abc import Callable
from typing import TYPE_CHECKING

from runner.serve.api.http import API_PREFIXES
from runner.serve.errors import Code, RequestError, TooLargeError

if TYPE_CHECKING:
    from runner.serve.transport.http.connection import HttpConnection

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


class ConnectionExchange:
    __slots__ = (
        *("_connection", "_in_transit", "_is_chunked", "_refusal", "_port", "_waiter"),
        *("_was_invited", "ends_with_its_caller", "has_gone", "headers", "is_answered", "is_shed"),
        *(
            "_names_its_connection",
            "is_whole",
            "keeps_alive",
            "method",
            "on_gone",
            "path",
            "pieces",
            "query",
            "size",
        ),
    )

    def __init__(
        self, connection: "HttpConnection", method: str, url: bytes, headers: dict[bytes, bytes]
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
        self.has_gone = self.is_whole = self.is_answered = self.ends_with_its_caller = False
        self.on_gone: Callable[[], object] | None = None
        self.size = self._in_transit = 0
        self._waiter: asyncio.Future[None] | None = None
        self._refusal: RequestError | None = None
        self._is_chunked = self._was_invited = False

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
        if self.ends_with_its_caller:
            self._connection.task.cancel()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def rest_of_body(self) -> None:
        if self._expects_an_invitation and not self.has_gone:
            self._was_invited = True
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
    def _expects_an_invitation(self) -> bool:
        expected = self.headers.get(b"expect", b"").lower() == b"100-continue"
        return expected and not (self._was_invited or self.size or self.is_whole)

    def _head(self, status: int, headers: bytes) -> bytes:
        if not self.is_whole and self._expects_an_invitation:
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
