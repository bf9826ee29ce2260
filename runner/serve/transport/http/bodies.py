"""Receives a request's body within the limits, and decides where it is parsed."""

import gzip
import io
import pickle
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import TypeVar

from heartbeat.errors import excerpt
from predictor.batching.function import ExpiredInQueueError, OverloadedError
from predictor.tensors import Tensors
from runner.serve.api.http import BodyParser, HttpExchange
from runner.serve.errors import Code, RequestError, TooLargeError
from runner.serve.requests.inference import ResponseEncoder
from runner.serve.requests.offload import INLINE_BYTES, encoded_size
from runner.serve.settings import Limits
from runner.serve.transport.admission import Admission
from runner.serve.transport.http.workers import WorkerPool

T = TypeVar("T")
_MOST_WAITING = 4096
_ENCODINGS = (b"", b"identity", b"gzip", b"deflate")


class BodyReader:
    """Parses small bodies on the event loop, and large ones in workers. For the event loop only."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._admission = Admission(limits.request_bytes, _MOST_WAITING)
        self._workers = WorkerPool(limits.request_bytes)

    def close(self) -> None:
        self._workers.close()

    async def receive(self, exchange: HttpExchange) -> None:
        """Waits for the whole body. One that cannot be taken is refused as early as possible."""
        if exchange.is_shed:
            raise OverloadedError("too many large bodies are arriving at once")
        if _encoding(exchange.headers) not in _ENCODINGS:
            raise RequestError("Content-Encoding must be gzip or deflate, or be left out")
        if not exchange.is_whole:
            if (
                size := int(exchange.headers.get(b"content-length", 0))
            ) > self._limits.request_bytes:
                raise TooLargeError.beyond(self._limits.request_bytes)
            (self._admission if size < INLINE_BYTES else self._workers).require_room(size)
            await exchange.rest_of_body()

    def read_at_once(self, reader: BodyParser[T], exchange: HttpExchange) -> T | None:
        """Parses a small, complete body without awaiting. Returns None if `read` is needed."""
        headers = exchange.headers
        is_plain = exchange.is_whole and not (exchange.is_shed or b"content-encoding" in headers)
        if not (is_plain and exchange.size < INLINE_BYTES and self._admission.may_go_now()):
            return None
        if exchange.has_gone:
            raise RequestError("the caller has gone", Code.CANCELLED)
        return reader(b"".join(_taken(exchange)), headers, self._limits)

    async def read(self, reader: BodyParser[T], exchange: HttpExchange, deadline: float) -> T:
        await self.receive(exchange)
        pieces, headers, limits = _taken(exchange), exchange.headers, self._limits
        if exchange.size < INLINE_BYTES:
            await self._turn(exchange, deadline)
            try:
                body = _unpacked(pieces, headers, min(INLINE_BYTES, limits.request_bytes))
            except TooLargeError:
                pass  # It is small only while it is compressed.
            else:
                return reader(body, headers, limits)
        self._workers.require_room(exchange.size)
        buffers = list(map(pickle.PickleBuffer, pieces))
        return await self._workers.run(
            exchange.size, deadline, _read, reader, buffers, headers, limits
        )

    async def write_large(
        self, encoder: ResponseEncoder, outputs: Tensors, model_name: str, step: int
    ) -> tuple[bytes, bytes]:
        deadline, size = time.monotonic() + self._limits.rest_timeout, encoded_size(outputs)
        return await self._workers.run(size, deadline, encoder.encode, outputs, model_name, step)

    async def _turn(self, exchange: HttpExchange, deadline: float) -> None:
        if not (exchange.has_gone or self._admission.may_go_now()):
            await self._admission.turn(exchange.size)
        if exchange.has_gone:
            raise RequestError("the caller has gone", Code.CANCELLED)
        if time.monotonic() > deadline:
            raise ExpiredInQueueError("the deadline passed before the request was read")


def _taken(exchange: HttpExchange) -> list[bytes]:
    pieces, exchange.pieces = exchange.pieces, []
    return pieces


def _read(
    reader: BodyParser[T], pieces: Sequence[bytes], headers: Mapping[bytes, bytes], limits: Limits
) -> T:
    return reader(_unpacked(pieces, headers, limits.request_bytes), headers, limits)


def _encoding(headers: Mapping[bytes, bytes]) -> bytes:
    return headers.get(b"content-encoding", b"").lower()


def _unpacked(pieces: Sequence[bytes], headers: Mapping[bytes, bytes], limit: int) -> bytes:
    body, encoding = b"".join(pieces), _encoding(headers)
    try:
        if encoding == b"gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
        elif encoding == b"deflate":
            body = zlib.decompressobj().decompress(body, limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise RequestError(f"the body is not valid {encoding.decode()}: {excerpt(error)}") from None
    if len(body) > limit:
        raise TooLargeError.beyond(limit)
    return body
