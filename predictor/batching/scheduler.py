"""A bounded queue of requests, and the threads that run them in batches.

There is one queue for each function and layout. A free thread takes the queue whose head has waited
longest, and as much of it as fits a batch: nothing ever waits for a batch to fill. A queue that
merges runs one batch at a time for each replica, unless a whole further batch is waiting, so under
load each batch is whatever arrived during the last. Queues that do not merge use all threads.
"""

import collections
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future

from heartbeat.errors import StoppedError
from predictor.batching import merge
from predictor.batching.function import (
    BatchedFunction,
    BatchSettings,
    ExpiredInQueueError,
    OverloadedError,
    QueuedCall,
)
from predictor.batching.pending_result import PendingResult
from predictor.tensors import Tensors

# One long request must not make many short ones pay for its length.
_PADDED_GROWTH = 8
_PADDING_ALWAYS_ALLOWED_BYTES = 1 << 16


@dataclasses.dataclass(eq=False, slots=True)
class _Queue:
    function: BatchedFunction
    key: Hashable
    merges: bool
    waiting: collections.deque[QueuedCall] = dataclasses.field(default_factory=collections.deque)
    rows: int = 0
    running: int = 0
    held: bool = False

    @property
    def is_due(self) -> bool:
        if not self.waiting:
            return False
        is_gathering = self.held or (self.merges and self.running >= self.function.replicas)
        return not is_gathering or self.rows >= self.function.most_rows


class Scheduler:
    """Thread-safe. A future's callbacks run in one of its threads, so they must be quick.

    With `on_hold`, a batch that has room for more does not start until `release`. `on_hold` is told
    of each such batch, in any thread and under the lock, and must see that `release` follows soon.
    """

    def __init__(
        self,
        settings: BatchSettings,
        clock: Callable[[], float] = time.monotonic,
        on_hold: Callable[[], None] | None = None,
    ) -> None:
        self._settings = settings
        self._on_hold = on_hold
        self._clock = clock
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._queues: dict[Hashable, _Queue] = {}
        self._taken: set[QueuedCall] = set()
        self._queued = 0
        self._queued_bytes = 0
        self._refusal: Exception | None = None
        self.threads = [
            threading.Thread(target=self._work, name="batch", daemon=True)
            for _ in range(settings.threads)
        ]
        for thread in self.threads:
            thread.start()

    def submit(
        self, function: BatchedFunction, feeds: Tensors, timeout: float | None
    ) -> "Future[Tensors]":
        """Queues a request, or raises OverloadedError. Cancelling the future withdraws it."""
        self.enqueue(function, feeds, timeout, future := Future[Tensors]())
        return future

    def enqueue(
        self,
        function: BatchedFunction,
        feeds: Tensors,
        timeout: float | None,
        future: "Future[Tensors] | PendingResult",
    ) -> None:
        now = self._clock()
        deadline = math.inf if timeout is None else now + timeout
        rows, size, layout = merge.measure(feeds, function.pad_values)
        request = QueuedCall(feeds, rows, size, now, deadline, future)
        most = function.most_rows
        merges = 0 < rows < most
        key = function, merges and layout
        with self._lock:
            if self._refusal:
                raise type(self._refusal)(*self._refusal.args)
            if self._is_full(size) and self._is_full_after_a_sweep(size):
                raise OverloadedError(f"the queue is full, with {self._queued} requests waiting")
            queue = self._queues.get(key)
            if queue is None:
                queue = self._queues[key] = _Queue(function, key, merges)
                self._hold(queue)
            queue.waiting.append(request)
            self._count(queue, rows, size, 1)
            if (not queue.held or queue.rows >= most) and queue.is_due:
                self._changed.notify()

    def is_full(self) -> bool:
        """Whether any request would be refused, which spares its caller from preparing one."""
        if self._queued < self._settings.max_queued_requests:
            return False
        with self._lock:
            return self._is_full_after_a_sweep(0)

    def release(self) -> None:
        """Lets the batches that are held start."""
        with self._changed:
            for queue in self._queues.values():
                queue.held = False
            if any(queue.is_due for queue in self._queues.values()):
                self._changed.notify()

    def close(self, error: Exception | None = None) -> None:
        """Fails every unanswered request with `error`. Threads end when their runs do."""
        error = error or StoppedError("the batcher is closed")
        with self._changed:
            self._refusal = error
            left = [*self._taken, *(r for queue in self._queues.values() for r in queue.waiting)]
            self._queues.clear()
            self._changed.notify_all()
        for request in left:
            request.settle(error)

    def _hold(self, queue: _Queue) -> None:
        if self._on_hold and queue.merges:
            queue.held = True
            self._on_hold()

    def _is_full(self, size: int) -> bool:
        return self._queued >= self._settings.max_queued_requests or (
            self._queued > 0 and self._queued_bytes + size > self._settings.max_queued_bytes
        )

    def _count(self, queue: _Queue, rows: int, size: int, requests: int) -> None:
        """Adds requests to the totals, or removes them if their number is negative."""
        sign = 1 if requests > 0 else -1
        queue.rows += sign * rows
        self._queued += requests
        self._queued_bytes += sign * size

    def _is_full_after_a_sweep(self, size: int) -> bool:
        """Drops cancelled requests from the head of each queue, and checks for room again."""
        for queue in list(self._queues.values()):
            while queue.waiting and queue.waiting[0].future.cancelled():
                gone = queue.waiting.popleft()
                self._count(queue, gone.rows, gone.size, -1)
            self._drop_if_idle(queue)
        return self._is_full(size)

    def _drop_if_idle(self, queue: _Queue) -> None:
        if not queue.waiting and not queue.running:
            self._queues.pop(queue.key, None)

    def _work(self) -> None:
        while self._work_once():
            pass

    def _work_once(self) -> bool:
        with self._changed:
            while not (due := [queue for queue in self._queues.values() if queue.is_due]):
                if self._refusal:
                    return False
                self._changed.wait()
            queue = min(due, key=lambda queue: queue.waiting[0].arrived)
            group = self._take(queue)
            queue.running += 1
            self._taken.update(group)
            if len(due) > 1 or queue.is_due:
                self._changed.notify()
        try:
            queue.function.serve(self._still_wanted(group))
        except Exception as error:
            for request in group:
                request.settle(error)
        with self._changed:
            queue.running -= 1
            self._taken.difference_update(group)
            if queue.waiting:
                self._hold(queue)
            self._drop_if_idle(queue)
        return True

    def _take(self, queue: _Queue) -> list[QueuedCall]:
        group: list[QueuedCall] = []
        most = queue.function.most_rows if queue.merges else 0
        is_padded = bool(queue.function.pad_values)
        rows = size = 0
        widest = 0.0
        for request in queue.waiting:
            with_it, its_size = rows + request.rows, size + request.size
            if group and (not most or with_it > most):
                break
            if is_padded:
                widest = max(widest, request.size / (request.rows or 1))
                allowed = max(its_size * _PADDED_GROWTH, _PADDING_ALWAYS_ALLOWED_BYTES)
                if group and widest * with_it > allowed:
                    break
            group.append(request)
            rows, size = with_it, its_size
        for _ in group:
            queue.waiting.popleft()
        self._count(queue, rows, size, -len(group))
        return group

    def _still_wanted(self, group: list[QueuedCall]) -> list[QueuedCall]:
        now, wanted = self._clock(), []
        for request in group:
            try:
                if not request.future.set_running_or_notify_cancel():
                    continue
            except RuntimeError:
                continue  # Closing the scheduler has failed it.
            if now >= request.deadline:
                request.settle(ExpiredInQueueError("the deadline passed in the queue"))
            else:
                wanted.append(request)
        return wanted
