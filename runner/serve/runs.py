"""Waiting on the event loop for a version's answer."""

import asyncio
import collections
import contextlib
import time
import weakref

from heartbeat.errors import DeadlineError
from predictor.batching.function import ExpiredInQueueError
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.questions import Question
from runner.serve.settings import ServeSettings
from runner.serve.signatures import check_method, fetches_of, signature_named
from runner.serve.versions import Version


def bind(
    version: Version, question: Question, settings: ServeSettings
) -> tuple[Signature, Tensors]:
    signature = signature_named(version.signatures, question.signature_name, question.if_unknown)
    if settings.checks_methods:
        check_method(signature, question.method)
    return signature, question.feeds(signature, settings)


async def run(
    version: Version,
    signature: Signature,
    feeds: Tensors,
    question: Question,
    deadline: float | None,
) -> Tensors:
    """If the task is cancelled or time runs out, queued work is withdrawn."""
    fetches = fetches_of(signature, question.output_filter)
    timeout = None if deadline is None else deadline - time.monotonic()
    future = version.answers.submit(signature, feeds, fetches, timeout)
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()
    bell = _bells.get(loop) or _bells.setdefault(loop, _Bell())
    future.add_done_callback(lambda _: bell.ring(waiter))
    timer = None if timeout is None else loop.call_later(timeout, _wake, waiter, False)
    is_done = False
    try:
        is_done = await waiter
    finally:
        if timer:
            timer.cancel()
        is_withdrawn = not is_done and future.cancel()
    if is_withdrawn:
        raise ExpiredInQueueError("the deadline passed in the queue")
    if not (is_done or future.done()):
        raise DeadlineError("the deadline passed while the model was running")
    outputs = future.result()
    question.check(outputs, signature)
    return outputs


def _wake(waiter: "asyncio.Future[bool]", is_done: bool) -> None:
    if not waiter.done():
        waiter.set_result(is_done)


class _Bell:
    """Wakes the callers of a whole batch with one call into their loop."""

    def __init__(self) -> None:
        self._waiters: collections.deque[asyncio.Future[bool]] = collections.deque()
        self._has_rung = False

    def ring(self, waiter: "asyncio.Future[bool]") -> None:
        """From any thread."""
        self._waiters.append(waiter)
        if not self._has_rung:
            self._has_rung = True
            # The loop may have closed.
            with contextlib.suppress(RuntimeError):
                waiter.get_loop().call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._has_rung = False
        while self._waiters:
            _wake(self._waiters.popleft(), True)


_bells: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Bell]" = weakref.WeakKeyDictionary()
