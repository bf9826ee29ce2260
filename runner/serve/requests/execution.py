"""Runs a request from the event loop: on one version, or during a rollout on two."""

import asyncio
import collections
import contextlib
import functools
import random
import time
from typing import NamedTuple

from heartbeat.errors import DeadlineError
from predictor.batching import OverloadedError, merge
from predictor.batching.function import ExpiredInQueueError
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.errors import Code, RequestError, message_of
from runner.serve.requests.inference import InferenceRequest
from runner.serve.requests.signatures import check_method, fetches_of, nan_output, signature_named
from runner.serve.requests.versions import Version
from runner.serve.rollout.trial import Rollout
from runner.serve.settings import ServeSettings

# Deadlines are checked together this often, which is cheaper than a timer for each request.
_SWEEP_SECONDS = 0.02
# The most comparisons at once, so that a hung candidate cannot gather requests without end.
_MOST_COPIES = 256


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
    """Submits requests to versions, and awaits their results on one event loop."""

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
        """Returns the outputs. Queued work is withdrawn if the task is cancelled or is late."""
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
        """Any thread may call this. One wake-up of the loop serves the callers of a whole batch."""
        self._ended.append(waiter)
        if not self._is_woken:
            self._is_woken = True
            # RuntimeError means that the event loop has closed.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._wake_all)

    def _wake_all(self) -> None:
        self._is_woken = False
        while self._ended:
            if not (waiter := self._ended.popleft()).done():
                waiter.set_result(True)


class _TrialRun(NamedTuple):
    step: int
    outcome: Tensors | Exception
    seconds: float


async def run_on_trial(
    rollout: Rollout[Version],
    version: Version,
    signature: Signature,
    feeds: Tensors,
    request: InferenceRequest,
    deadline: float | None,
    executor: RequestExecutor,
) -> tuple[int, Tensors]:
    """Runs a request during a rollout, and returns the step that answered and its outputs.

    If the canary fails, the old version answers.
    """
    is_canary, candidate = rollout.routes_to_candidate(), rollout.candidate
    theirs = candidate.signatures.get(signature.name)
    if signature.has_effects or (theirs and theirs.has_effects):
        attempt = await _attempt(candidate if is_canary else version, request, deadline, executor)
        if not isinstance(attempt.outcome, OverloadedError):
            failure, size = _failure(attempt), [sum(each.size for each in feeds.values())]
            rollout.note_alone(is_canary, size, None if failure else attempt.seconds, failure)
        return _answer(attempt)
    if not (is_canary or rollout.settings.shadow) or len(rollout.copies) >= _MOST_COPIES:
        return version.step, await executor.run(version, signature, feeds, request, deadline)

    now = time.monotonic()
    until = deadline or now + executor.settings.wire.limits.rest_timeout
    attempts = [(version, deadline), (candidate, until)]
    # On a busy device the second run waits for the first, so neither version is always second.
    random.shuffle(attempts)
    started = {v: asyncio.ensure_future(_attempt(v, request, by, executor)) for v, by in attempts}
    old, new = started[version], started[candidate]
    comparison = asyncio.ensure_future(_compare(rollout, old, new))
    rollout.copies.add(comparison)
    comparison.add_done_callback(rollout.copies.discard)
    if is_canary:
        await asyncio.wait([new], timeout=(until - now) / 2)
        if new.done() and not _failure(new.result()) and not _nan(new.result()):
            return _answer(new.result())
    return _answer(await asyncio.shield(old))


async def _attempt(
    version: Version, request: InferenceRequest, deadline: float | None, executor: RequestExecutor
) -> _TrialRun:
    began = time.monotonic()
    if not version.references.acquire():
        return _TrialRun(version.step, RequestError("the version is unloaded", Code.UNAVAILABLE), 0)
    outcome: Tensors | Exception
    try:
        signature = signature_for(version, request, executor.settings)
        feeds = request.feeds(signature, executor.settings)
        outcome = await executor.run(version, signature, feeds, request, deadline)
    except Exception as error:
        outcome = error
    finally:
        version.references.release()
    return _TrialRun(version.step, outcome, time.monotonic() - began)


async def _compare(
    rollout: Rollout[Version],
    of_old: "asyncio.Future[_TrialRun]",
    of_new: "asyncio.Future[_TrialRun]",
) -> None:
    old, new = await of_old, await of_new
    if isinstance(old.outcome, OverloadedError):
        return
    failure, differ = _failure(new), None
    if not (isinstance(old.outcome, Exception) or isinstance(new.outcome, Exception)):
        if (name := _nan(new)) and not _nan(old):
            failure = f"NaN in output '{name}'"
        differ = not await asyncio.to_thread(merge.same_answer, old.outcome, new.outcome)
    rollout.note(
        None if _failure(old) else old.seconds, None if failure else new.seconds, differ, failure
    )


def _failure(attempt: _TrialRun) -> str:
    return message_of(attempt.outcome) if isinstance(attempt.outcome, Exception) else ""


def _nan(attempt: _TrialRun) -> str | None:
    return None if isinstance(attempt.outcome, Exception) else nan_output(attempt.outcome)


def _answer(attempt: _TrialRun) -> tuple[int, Tensors]:
    if isinstance(attempt.outcome, Exception):
        raise attempt.outcome
    return attempt.step, attempt.outcome
