"""gRPC's own server, driven from an event loop. This is the one place that uses its private layer.

`grpc.aio` rests on the same layer, and spends five times as much on each call: more than a small
model does. HTTP/2, TLS, compression and the channel options remain the library's work.
"""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import grpc
from grpc._cython import cygrpc

from heartbeat.threads import in_daemon_thread

_PENDING_ACCEPTS = 128
_EVENTS_IN_A_PASS = 256
_ENDING_SECONDS = 2.0
_AN_EVENT = cygrpc.CompletionType.operation_complete


class Rpc:
    """One call with one request. For the event loop only."""

    __slots__ = ("_call", "_has_begun", "expires_at", "metadata", "on_gone", "path")

    def __init__(self, event: Any) -> None:
        details = event.call_details
        self.path: bytes = details.method
        self.expires_at: float = details.deadline
        """The deadline by the wall clock. It is centuries away if the caller set none."""
        self.metadata: tuple[tuple[str, Any], ...] = event.invocation_metadata
        self.on_gone: Callable[[], object] | None = None
        self._call = event.call
        self._has_begun = False

    @property
    def peer(self) -> str:
        return self._call.peer().decode(errors="replace")

    def receive(self, on_message: Callable[["Rpc", bytes], object]) -> None:
        """Calls `on_message` with the request. A missing or oversized one ends the call instead."""

        def received(event: Any) -> None:
            if (message := event.batch_operations[0].message()) is None:
                return self.finish(grpc.StatusCode.INTERNAL.value[0], "the call has no message")
            on_message(self, message)
            self._call.start_server_batch((cygrpc.ReceiveCloseOnServerOperation(0),), self._closed)

        self._call.start_server_batch((cygrpc.ReceiveMessageOperation(0),), received)

    async def send(self, message: bytes) -> None:
        """Sends one message of a streamed reply."""
        sent = asyncio.get_running_loop().create_future()
        self._start(lambda event: None if sent.done() else sent.set_result(None), message)
        await sent

    def finish(self, code: int, details: str = "", message: bytes | None = None) -> None:
        self.on_gone = None
        status = cygrpc.SendStatusFromServerOperation(None, code, details.encode(), 0)
        self._start(_ignore, message, status)

    def _start(self, then: Callable[[Any], object], message: bytes | None, *last: Any) -> None:
        operations = [] if self._has_begun else [cygrpc.SendInitialMetadataOperation(None, 0)]
        self._has_begun = True
        if message is not None:
            operations.append(cygrpc.SendMessageOperation(message, 0))
        self._call.start_server_batch((*operations, *last), then)

    def _closed(self, event: Any) -> None:
        on_gone, self.on_gone = self.on_gone, None
        if on_gone:
            on_gone()


class RpcServer:
    """A gRPC server. A thread waits for an event, and the loop then handles all that are ready."""

    def __init__(self, options: Mapping[str, str | int], on_call: Callable[[Rpc], object]) -> None:
        self._on_call = on_call
        self._loop = asyncio.get_running_loop()
        self._queue = cygrpc.CompletionQueue()
        self._server = cygrpc.Server(tuple(options.items()), False)
        self._server.register_completion_queue(self._queue)
        self._is_open = True
        self._drained = threading.Semaphore(0)

    def listen(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        """Returns the port, or 0 if the address cannot be bound."""
        secure = () if credentials is None else (credentials._credentials,)
        return self._server.add_http2_port(address.encode(), *secure)

    def start(self) -> None:
        self._server.start()
        for _ in range(_PENDING_ACCEPTS):
            self._server.request_call(self._queue, self._queue, self._accept)
        in_daemon_thread("grpc", self._wait_for_events)

    async def stop(self, grace: float) -> None:
        self._is_open, ended = False, self._loop.create_future()
        self._server.shutdown(self._queue, ended.set_result)
        if not (await asyncio.wait([ended], timeout=grace))[0]:
            self._server.cancel_all_calls()
            await asyncio.wait([ended], timeout=_ENDING_SECONDS)
        if ended.done():
            self._server.destroy()
            self._queue.shutdown()
        self._drained.release()

    def _accept(self, event: Any) -> None:
        if self._is_open:
            self._server.request_call(self._queue, self._queue, self._accept)
        if event.success:
            self._on_call(Rpc(event))

    def _wait_for_events(self) -> None:
        # RuntimeError means that the event loop has closed.
        with contextlib.suppress(RuntimeError):
            while (event := self._queue.poll()).completion_type == _AN_EVENT:
                self._loop.call_soon_threadsafe(functools.partial(self._drain, event))
                del event
                self._drained.acquire()

    def _drain(self, event: Any) -> None:
        try:
            for _ in range(_EVENTS_IN_A_PASS):
                event.tag(event)
                if (event := self._queue.poll(0)).completion_type != _AN_EVENT:
                    return
            event.tag(event)
        finally:
            self._drained.release()


def _ignore(event: Any) -> None:
    pass
