"""Runs a request during a rollout: on the old version, on the candidate, or on both."""

import asyncio
import random
import time
from typing import NamedTuple

from predictor.batching import OverloadedError, merge
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.errors import Code, RequestError, message_of
from runner.serve.requests.execution import RequestExecutor, signature_for
from runner.serve.requests.inference import InferenceRequest
from runner.serve.requests.signatures import nan_output
from runner.serve.requests.versions import Version
from runner.serve.rollout.trial import Rollout

# A candidate that hangs must not gather requests without end.
_MOST_COPIES = 256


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
    """The step that answers, and its outputs. Where the canary fails, the old version answers."""
    is_canary, candidate = rollout.takes_one(), rollout.candidate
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
