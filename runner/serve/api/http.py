"""One HTTP request and its reply, as the routes see it."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

import orjson

from heartbeat.endpoints import is_authorized
from predictor.batching import OverloadedError
from runner.serve.errors import Code, RequestError, TooLargeError, code_of
from runner.serve.settings import Limits

T = TypeVar("T")
BodyParser = Callable[[bytes, Mapping[bytes, bytes], Limits], T]
"""Parses a body, given its headers. It may be called in another process."""

JSON = b"content-type: application/json\r\n"
STEP = b"x-model-version: %d\r\n"
RETRY_SECONDS = 1
API_PREFIXES = (b"/v1/", b"/v2", b"/tokenize", b"/detokenize")


class HttpExchange(Protocol):
    """A request and its reply, for the event loop only. Reply headers are lines ending in CRLF."""

    method: str
    path: bytes
    query: bytes
    headers: dict[bytes, bytes]
    """The request's headers, by their names in lower case."""
    has_gone: bool
    on_gone: Callable[[], object] | None
    cancels_on_disconnect: bool
    """If set, the task that answers is cancelled when the caller disconnects."""
    is_shed: bool
    """Whether the server is overloaded and is discarding the body, so the request must fail."""
    pieces: list[bytes]
    """The body so far. Joining a large one is work for another thread."""
    size: int
    is_whole: bool

    async def rest_of_body(self) -> None:
        """Returns once `is_whole`. Raises RequestError."""

    def reply(self, status: int, headers: bytes, body: bytes) -> None: ...

    def begin_stream(self, headers: bytes) -> None:
        """Begins a reply of status 200, which `send` continues."""

    async def send(self, body: bytes, has_more: bool) -> None:
        """Waits while the caller is behind with reading, and cuts off one that reads nothing."""

    def hold_back(self) -> None:
        """Delays this connection's next request to the same path, for about its Retry-After."""


def authorization(exchange: HttpExchange) -> str:
    return exchange.headers.get(b"authorization", b"").decode(errors="replace")


def require_token(exchange: HttpExchange, token: str | None) -> None:
    if token and not is_authorized(authorization(exchange), token):
        raise RequestError("a valid bearer token is needed", Code.UNAUTHENTICATED)


def error_body(message: str) -> bytes:
    """An error as TensorFlow Serving and KServe both write it."""
    return orjson.dumps({"error": message})


def refuse(exchange: HttpExchange, error: Exception, body: bytes) -> None:
    code, headers = code_of(error), JSON
    if code == Code.UNAUTHENTICATED:
        headers += b"www-authenticate: Bearer\r\n"
    elif code == Code.UNAVAILABLE:
        headers += b"retry-after: %d\r\n" % RETRY_SECONDS
    if isinstance(error, OverloadedError):
        exchange.hold_back()
    exchange.reply(413 if isinstance(error, TooLargeError) else code.http, headers, body)
