"""Worker processes that parse and encode large bodies.

A JSON library holds the GIL for a whole document, so a thread would stall the event loop just as
much. Also, a worker that runs out of memory fails only its own request.
"""

import asyncio
import contextlib
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable
from concurrent import futures
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from heartbeat.errors import DecoderError
from heartbeat.threads import cores
from predictor.batching.function import ExpiredInQueueError, OverloadedError
from runner import children
from runner.serve.errors import Code, RequestError, picklable

T = TypeVar("T")

_MOST_WORKERS = 8
_LEAST_WAITING_BYTES = 64 << 20
# Workers run at low priority, so that small requests come first.
_NICENESS = 10


class WorkerPool:
    """For the event loop only. Each process starts when it is first needed."""

    def __init__(self, largest_body: int) -> None:
        count = max(min(cores() - 1, _MOST_WORKERS), 1)
        self._threads = futures.ThreadPoolExecutor(count, "worker")
        self._idle: list[_Worker] = []
        self._most_bytes = max((count + 2) * largest_body, _LEAST_WAITING_BYTES)
        self._bytes = 0

    def require_room(self, size: int) -> None:
        if self._bytes + size > self._most_bytes:
            raise OverloadedError("too many large bodies are waiting to be read")

    async def run(self, size: int, deadline: float, work: Callable[..., T], *arguments: Any) -> T:
        """`work` and its arguments are pickled. `size` counts against `require_room` meanwhile."""
        using: list[_Worker] = []
        self._bytes += size
        try:
            future = self._threads.submit(self._run, using, work, arguments)
            return await asyncio.wait_for(asyncio.wrap_future(future), deadline - time.monotonic())
        except asyncio.TimeoutError:
            for worker in using[:]:
                worker.process.kill()
            raise ExpiredInQueueError("the deadline passed while a large body waited") from None
        finally:
            self._bytes -= size

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        while self._idle:
            self._idle.pop().close()

    def _run(self, using: list["_Worker"], work: Callable[..., T], arguments: tuple) -> T:
        worker = self._busy_with((work, arguments))
        using.append(worker)
        try:
            outcome = _receive(worker.connection)
        except (EOFError, OSError):
            worker.close()
            how = children.ending(worker.process.returncode or 0)
            raise RequestError(f"the process for large bodies {how}", Code.UNAVAILABLE) from None
        finally:
            using.clear()
        self._idle.append(worker)
        if isinstance(outcome, DecoderError):
            raise outcome
        return outcome

    def _busy_with(self, task: tuple) -> "_Worker":
        """Sends `task` to a worker. One that died while idle is replaced, and the task goes on."""
        while True:
            try:
                worker, is_new = self._idle.pop(), False
            except IndexError:
                worker, is_new = _Worker(), True
            try:
                _send(worker.connection, task)
            except OSError:
                if not is_new:
                    worker.close()
                    continue
            return worker


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self.connection = Connection(ours.detach())
        with theirs:
            self.process = children.start_module(__name__, theirs.fileno())

    def close(self) -> None:
        self.connection.close()
        children.end(self.process)


def _send(connection: Connection, value: Any) -> None:
    """Sends arrays and PickleBuffers outside the pickle, so that no copy holds the GIL."""
    buffers: list[pickle.PickleBuffer] = []
    content = pickle.dumps(value, 5, buffer_callback=buffers.append)
    connection.send((len(buffers), content))
    for buffer in buffers:
        connection.send_bytes(buffer.raw() or b"")


def _receive(connection: Connection) -> Any:
    count, content = connection.recv()
    return pickle.loads(content, buffers=[connection.recv_bytes() for _ in range(count)])


def _serve_once(connection: Connection) -> None:
    work, arguments = _receive(connection)
    try:
        outcome = work(*arguments)
    except Exception as error:
        outcome = picklable(error)
    _send(connection, outcome)


if __name__ == "__main__":
    children.outlast_signals()
    os.nice(_NICENESS)
    with contextlib.suppress(EOFError, OSError), Connection(int(sys.argv[1])) as parent:
        while True:
            _serve_once(parent)
