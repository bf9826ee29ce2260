"""Lets the event loop and the model take turns, on a machine too small for both at once.

Side by side, the loop takes a core from the model's threads, which wait for each other after every
layer. The callers also fall into two groups, and each group's run reads all the weights.
"""

import asyncio
import contextlib
import time
from concurrent.futures import Future

from predictor.batching.function import BatchedFunction, BatchSettings
from predictor.batching.pending_result import PendingResult
from predictor.batching.scheduler import Scheduler
from predictor.tensors import Tensors

# With more cores, those that idle during the loop's turn may cost more than turns save.
_MOST_CORES = 2
# An answer takes three passes of the loop to go out, and the caller's next request two to queue.
_QUIET_PASSES = 4
_LONGEST_HOLD_SECONDS = 0.01


def takes_turns(forced: bool | None, cores: int, runs_on_this_cpu: bool) -> bool:
    return (runs_on_this_cpu and cores <= _MOST_CORES) if forced is None else forced


class TurnScheduler(Scheduler):
    """Delays a batch that is not full until the event loop is idle. Submit from that loop only."""

    def __init__(self, settings: BatchSettings) -> None:
        super().__init__(settings, on_hold=self._watch_soon)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._quiet_passes = 0
        self._is_watching = False

    def enqueue(
        self,
        function: BatchedFunction,
        feeds: Tensors,
        timeout: float | None,
        future: "Future[Tensors] | PendingResult",
    ) -> None:
        self._loop, self._quiet_passes = self._loop or asyncio.get_running_loop(), 0
        Scheduler.enqueue(self, function, feeds, timeout, future)

    def _watch_soon(self) -> None:
        assert self._loop
        # RuntimeError means that the event loop has closed.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._start_watching)

    def _start_watching(self) -> None:
        self._quiet_passes = 0
        if not self._is_watching:
            self._watch(time.monotonic() + _LONGEST_HOLD_SECONDS)

    def _watch(self, until: float) -> None:
        self._quiet_passes += 1
        self._is_watching = self._quiet_passes <= _QUIET_PASSES and time.monotonic() < until
        if self._is_watching:
            asyncio.get_running_loop().call_soon(self._watch, until)
        else:
            self.release()
