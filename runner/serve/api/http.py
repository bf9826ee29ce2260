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
"""Given a body and its headers. It may be called in another process."""

JSON = b"content-type: application/json\r\n"
STEP = b"x-model-version: %d\r\n"
RETRY_SECONDS = 1
API_PREFIXES = (b"/v1/", b"/v2")


class HttpExchange(Protocol):
    """For the event loop only. Headers of a reply are whole lines, each with its ending."""

    method: str
    path: bytes
    query: bytes
    headers: dict[bytes, bytes]
    """By their names in lower case."""
    has_gone: bool
    on_gone: Callable[[], object] | None
    cancels_on_disconnect: bool
    """Set it to have the task that answers cancelled when the caller goes."""
    is_shed: bool
    """Its body is being thrown away, so it must be refused."""
    pieces: list[bytes]
    """What has come of the body. Joining a large one is work for another thread."""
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
        """Keeps a refused caller to its Retry-After, for the same path."""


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
