"""Waiting on the event loop for a version's answer."""

import asyncio
import collections
import contextlib
import functools
import time

from heartbeat.errors import DeadlineError
from predictor.batching.function import ExpiredInQueueError
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.requests.inference import InferenceRequest
from runner.serve.requests.signatures import check_method, fetches_of, signature_named
from runner.serve.requests.versions import Version
from runner.serve.settings import ServeSettings

# A timer for each request would cost more than a look at all of them this often.
_SWEEP_SECONDS = 0.02


def signature_for(
    version: Version, request: InferenceRequest, settings: ServeSettings
) -> Signature:
    signature = signature_named(
        version.signatures, request.signature_name, request.unknown_signature_code
    )
    if settings.checks_methods:
        check_method(signature, request.method)
    return signature


class RequestExecutor:
    """The runs that one event loop waits for."""

    def __init__(self, settings: ServeSettings) -> None:
        self.settings = settings
        self._ended: collections.deque[asyncio.Future[bool]] = collections.deque()
        self._is_woken = False
        self._timed: list[tuple[asyncio.Future[bool], float]] = []

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    async def run(
        self,
        version: Version,
        signature: Signature,
        feeds: Tensors,
        request: InferenceRequest,
        deadline: float | None,
    ) -> Tensors:
        """If the task is cancelled or time runs out, queued work is withdrawn."""
        fetches = fetches_of(signature, request.output_filter)
        timeout = None if deadline is None else deadline - time.monotonic()
        waiter = self._loop.create_future()
        on_done = functools.partial(self._note_end, waiter)
        future = version.queue.submit(signature, feeds, fetches, timeout, on_done)
        if deadline is not None:
            if not self._timed:
                self._loop.call_later(_SWEEP_SECONDS, self._sweep)
            self._timed.append((waiter, deadline))
        is_done = False
        try:
            is_done = await waiter
        finally:
            is_withdrawn = not is_done and future.cancel()
        if is_withdrawn:
            raise ExpiredInQueueError("the deadline passed in the queue")
        if not (is_done or future.done()):
            raise DeadlineError("the deadline passed while the model was running")
        outputs = future.result()
        request.check(outputs, signature)
        return outputs

    def _sweep(self) -> None:
        now = time.monotonic()
        self._timed = [each for each in self._timed if not each[0].done()]
        for waiter in [waiter for waiter, deadline in self._timed if deadline <= now]:
            waiter.set_result(False)
        if self._timed:
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)

    def _note_end(self, waiter: "asyncio.Future[bool]", future: object) -> None:
        """From any thread. One call into the loop wakes the callers of a whole batch."""
        self._ended.append(waiter)
        if not self._is_woken:
            self._is_woken = True
            # The loop may have closed.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._wake_all)

    def _wake_all(self) -> None:
        self._is_woken = False
        while self._ended:
            if not (waiter := self._ended.popleft()).done():
                waiter.set_result(True)
