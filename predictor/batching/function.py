"""Runs a group of requests to one function, merged as far as that is known to be safe.

Merging starts on trial: each caller gets the answer of a solo run, and a merged run is only
compared with those. Once trials have passed, merged answers are used, and one in a batch is still
compared for each new layout and size, and at intervals. One mismatch ends merging.
"""

import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent import futures
from typing import Any

from heartbeat.errors import (
    BadInputError,
    DeadlineError,
    DecoderError,
    DeviceLostError,
    StoppedError,
)
from heartbeat.metrics import Metrics
from predictor.batching import check, merge
from predictor.batching.check import TRIALS, Evidence, TrialRecord, needs_padding
from predictor.batching.contrast import contrast
from predictor.batching.pending_result import PendingResult
from predictor.tensors import Tensors

log = logging.getLogger(__name__)

_REQUESTS_ON_TRIAL = 8
_MOST_CONTRASTS = 64
_AUDIT_EVERY = 32
_AUDITS_REMEMBERED = 256
# A request of more than this many batches is sliced. Slices are this large too, unless small
# requests have come in the last few seconds.
_LARGE = 8
_RECENT_SECONDS = 2.0


class ExpiredInQueueError(DeadlineError):
    """A request's time ran out before its turn came."""


class OverloadedError(DecoderError):
    """The queue is full. Trying again later may help."""


# No request is to blame for these, so running fewer at once would not help.
_SHARED_ERRORS = (DeviceLostError, StoppedError, DeadlineError)


@dataclasses.dataclass(frozen=True)
class BatchSettings:
    max_batch_size: int = 64
    """The most rows that are merged. A larger request runs alone; 1 turns merging off."""
    allowed_batch_sizes: Sequence[int] = ()
    """Batches are filled up to one of these sizes, so that a compiled model sees few shapes."""
    pad_values: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The feeds whose second axis may be padded, and with what."""
    declared_safe: bool = False
    """Whether the rows are known to be independent, so that solo runs need not be compared."""
    max_queued_requests: int = 1024
    max_queued_bytes: int = 1 << 30
    threads: int = 4
    """The most runs at once."""
    slices_large_requests: bool = False
    """Whether a request of many batches may run in parts, if its rows prove independent."""

    def __post_init__(self) -> None:
        counts = self.max_batch_size, self.max_queued_requests, self.max_queued_bytes, self.threads
        if min(counts) < 1:
            raise BadInputError("batch sizes, queue limits and threads must be at least 1")
        sizes = list(self.allowed_batch_sizes)
        if sizes and (sizes != sorted(set(sizes)) or sizes[0] < 1 or sizes[-1] != counts[0]):
            raise BadInputError(
                f"allowed_batch_sizes must rise from 1 or more to max_batch_size ({counts[0]})"
            )


@dataclasses.dataclass(eq=False, slots=True)
class QueuedCall:
    feeds: Tensors
    rows: int
    size: int
    """In bytes."""
    arrived: float
    deadline: float
    future: "futures.Future[Tensors] | PendingResult"

    def settle(self, outcome: Tensors | BaseException) -> None:
        try:
            if isinstance(outcome, BaseException):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)
        except futures.InvalidStateError:
            pass  # The caller has cancelled it, or closing the scheduler has failed it.


class BatchedFunction:
    """One function, `run(feeds, timeout)`, with fixed weights. Thread-safe."""

    def __init__(
        self,
        run: Callable[[Tensors, float], Tensors],
        name: str,
        settings: BatchSettings,
        metrics: Metrics,
        evidence: Evidence | None = None,
        clock: Callable[[], float] = time.monotonic,
        replicas: int = 1,
    ) -> None:
        self.replicas = replicas
        self._run = run
        self._name = name
        self._settings = settings
        self._evidence = evidence or Evidence()
        self._clock = clock
        self._metrics = metrics
        self._audited: set[Hashable] = set()
        self._batches = itertools.count(1)
        self._small_at = -math.inf
        self._batch_size = metrics.batch_size.labels(name)
        self._queue_time = metrics.request_queue.labels(name)
        self._compute_time = metrics.request_compute.labels(name)
        if settings.declared_safe:
            self._evidence.plain.passed = TRIALS
        self._show()

    @property
    def pad_values(self) -> Mapping[str, Any]:
        return {} if self._evidence.padded.refuted else self._settings.pad_values

    @property
    def most_rows(self) -> int:
        """The most rows that may be merged at present."""
        if self._evidence.plain.refuted:
            return 1
        most = self._settings.max_batch_size
        known = self._evidence.most_rows
        return known if known and known < most else most

    def serve(self, group: Sequence[QueuedCall]) -> None:
        """Answers or fails every request of `group`. Their feeds must share a layout."""
        began = self._clock()
        if group and not self._is_large(group[0]):
            self._small_at = began
        self._serve(group)
        took = self._clock() - began
        self._queue_time.observe_all([began - request.arrived for request in group])
        self._compute_time.observe_all([took] * len(group))

    def _serve(self, group: Sequence[QueuedCall]) -> bool:
        """Returns whether every request ran without an error."""
        group = [request for request in group if not request.future.done()]
        if not group:
            return True
        padded = bool(self._settings.pad_values) and needs_padding([r.feeds for r in group])
        trials = self._evidence.padded if padded else self._evidence.plain
        rows = sum(request.rows for request in group)
        # Rows that only fill a bucket could change an answer like any others.
        proven = trials.proven or (self._evidence.padded.proven and not trials.refuted)
        filled = self._bucket(rows) if proven else rows
        if trials.refuted or (len(group) == 1 and filled == rows):
            return self._run_each_alone(group)
        if proven:
            return self._run_merged(group, filled, trials)
        passed = self._run_trial(group[:_REQUESTS_ON_TRIAL])
        return self._serve(group[_REQUESTS_ON_TRIAL:]) and passed

    def _bucket(self, rows: int) -> int:
        sizes = self._settings.allowed_batch_sizes if rows else ()
        return next((size for size in sizes if rows <= size <= self.most_rows), rows)

    def _call(self, feeds: Tensors, deadline: float) -> Tensors:
        self._batch_size.observe(merge.rows_of(feeds) or 1)
        return self._run(feeds, deadline - self._clock())

    def _run_alone(self, request: QueuedCall, keep: bool = False) -> Tensors | None:
        """Runs `request` by itself, and returns its answer, copied if `keep` is set."""
        if request.future.done():
            return None
        try:
            if self._clock() >= request.deadline:
                raise ExpiredInQueueError("the deadline passed while the request was queued")
            answer = self._run_in_slices(request) if self._is_large(request) else None
            answer = answer or self._call(request.feeds, request.deadline)
        except Exception as error:
            request.settle(error)
            return None
        kept = {name: value.copy() for name, value in answer.items()} if keep else answer
        request.settle(answer)
        return kept

    def _is_large(self, request: QueuedCall) -> bool:
        most = self.most_rows
        return self._settings.slices_large_requests and most > 1 and request.rows > _LARGE * most

    def _run_in_slices(self, request: QueuedCall) -> Tensors | None:
        """Runs a large request in slices, so that others get in between. None if it cannot."""
        feeds, deadline, size = request.feeds, request.deadline, self.most_rows
        parts: list[Tensors] = []
        try:
            if not (self._settings.declared_safe or self._ends_are_independent(request)):
                return None
            start = 0
            while start < request.rows:
                if self._clock() >= deadline:
                    raise DeadlineError("the deadline passed while the model was running")
                is_shared = self._clock() - self._small_at < _RECENT_SECONDS
                most = size if self._settings.allowed_batch_sizes else _LARGE * size
                most = size // 2 if is_shared else most
                rows = min(most, request.rows - start)
                part, filled = merge.sliced(feeds, start, rows), self._bucket(rows)
                whole = self._call(merge.merge([part], {}, filled), deadline)
                if not (shares := merge.split(whole, [rows], filled)):
                    return None
                parts.append(shares[0])
                start += rows
            return merge.merge(parts, {}, 0)
        except _SHARED_ERRORS:
            raise
        except Exception:
            return None

    def _ends_are_independent(self, request: QueuedCall) -> bool:
        """Whether a request's first and last slices give the same answers together as apart."""
        size, deadline = self.most_rows, request.deadline
        ends = [merge.sliced(request.feeds, start, size) for start in (0, request.rows - size)]
        answers = [self._call(each, deadline) for each in ends]
        if merge.same_answer(*answers):
            ends[1] = contrast(ends[1], self._settings.pad_values, 0)
            answers[1] = self._call(ends[1], deadline)
            if merge.same_answer(*answers):
                return False
        together = self._call(merge.merge(ends, {}, 2 * size), deadline)
        shares = merge.split(together, [size, size], 2 * size)
        return shares is not None and all(map(merge.same_answer, answers, shares))

    def _run_each_alone(self, group: Sequence[QueuedCall]) -> bool:
        answered = [self._run_alone(request) is not None for request in group]
        return all(answered)

    def _run_trial(self, group: Sequence[QueuedCall]) -> bool:
        """Answers by solo runs, then sees whether a merged run would have given the same."""
        # A caller may reuse its arrays as soon as it has its answer.
        copies = [{name: value.copy() for name, value in r.feeds.items()} for r in group]
        runs = [
            (feeds, self._run_alone(r, keep=True)) for feeds, r in zip(copies, group, strict=True)
        ]
        pairs: list[tuple[Tensors, Tensors]] = [(f, a) for f, a in runs if a is not None]
        passed = len(pairs) == len(group)
        if len(pairs) < 2:
            return passed
        deadline = max(request.deadline for request in group)
        pad_values = self._settings.pad_values
        if check.last_unlike_first([answer for _, answer in pairs]) is None:
            if not (other := self._with_another_answer(*pairs[-1], deadline)):
                self._show("no request with another answer has been found to compare")
                return passed
            pairs[-1] = other
        requests = [feeds for feeds, _ in pairs]
        padded = needs_padding(requests)
        trials = self._evidence.padded if padded else self._evidence.plain
        counts = [merge.rows_of(feeds) for feeds in requests]
        try:
            batch = merge.merge(requests, pad_values, sum(counts))
            outputs = self._call(batch, deadline)
        except _SHARED_ERRORS:
            return passed
        except Exception:
            # One failure may be a fault that passes.
            trials.failed += 1
            if trials.failed >= TRIALS:
                self._refute(trials, "merged runs failed where solo runs did not")
            return passed
        shares = merge.split(outputs, counts, sum(counts)) or []
        mismatches = (
            self._mismatch(feeds, batch, alone, share, padded)
            for (feeds, alone), share in zip(pairs, shares, strict=True)
        )
        if reason := check.why_not_split(outputs, sum(counts)) or next(
            filter(None, mismatches), None
        ):
            self._refute(trials, reason)
            return passed
        trials.passed += 1
        if trials.passed == TRIALS:
            log.info("%s: merging %s", self._name, self._describe(trials))
        self._show()
        return passed

    def _with_another_answer(
        self, feeds: Tensors, answer: Tensors, deadline: float
    ) -> tuple[Tensors, Tensors] | None:
        if (attempt := next(self._evidence.contrasts)) >= _MOST_CONTRASTS:
            return None
        other = contrast(feeds, self._settings.pad_values, attempt)
        try:
            its_answer = self._call(other, deadline)
        except Exception:
            return None
        return None if merge.same_answer(answer, its_answer) else (other, its_answer)

    def _mismatch(
        self, feeds: Tensors, batch: Tensors, alone: Tensors, share: Tensors, padded: bool
    ) -> str | None:
        if padded:
            self._evidence.learn_lengths(feeds, batch, alone, share)
            if (trimmed := self._evidence.trimmed(feeds, share)) is None:
                return "the padding cannot be trimmed from an output"
            share = trimmed
        if not self._settings.declared_safe:
            return check.why_different(alone, share)
        shapes = [{name: value.shape for name, value in each.items()} for each in (alone, share)]
        return None if shapes[0] == shapes[1] else "an output has another shape in a batch"

    def _run_merged(self, group: Sequence[QueuedCall], rows: int, trials: TrialRecord) -> bool:
        padded = trials is self._evidence.padded
        deadline = max(request.deadline for request in group)
        try:
            batch = merge.merge([r.feeds for r in group], self._settings.pad_values, rows)
            outputs = self._call(batch, deadline)
        except _SHARED_ERRORS as error:
            for request in group:
                request.settle(error)
            return False
        except Exception:
            return self._run_in_halves(group, rows)
        if (shares := merge.split(outputs, [r.rows for r in group], rows)) is None:
            self._refute(trials, str(check.why_not_split(outputs, rows)))
            return self._serve(group)

        answers: list[Tensors | None] = list(shares)
        if padded:
            answers = [
                self._evidence.trimmed(r.feeds, s) for r, s in zip(group, shares, strict=True)
            ]
        doubtful = [index for index, answer in enumerate(answers) if answer is None]
        for index in doubtful or self._audit(group, batch, rows):
            request = group[index]
            try:
                alone = self._call(request.feeds, deadline)
            except Exception:
                return self._run_each_alone(group)
            if reason := self._mismatch(request.feeds, batch, alone, shares[index], padded):
                self._refute(trials, reason)
                return self._serve(group)
            answers[index] = alone
        for request, answer in zip(group, answers, strict=True):
            assert answer is not None
            request.settle(answer)
        return True

    def _audit(self, group: Sequence[QueuedCall], batch: Tensors, rows: int) -> list[int]:
        """The requests of this batch to compare with a solo run."""
        if self._settings.declared_safe:
            return []
        number = next(self._batches)
        kind = merge.measure(batch, self._settings.pad_values)[2], rows.bit_length()
        if kind not in self._audited:
            if len(self._audited) >= _AUDITS_REMEMBERED:
                self._audited.clear()
            self._audited.add(kind)
            # The last row is the one that overflows a capacity, or sees all that came before.
            return [len(group) - 1]
        return [] if number % _AUDIT_EVERY else [number // _AUDIT_EVERY % len(group)]

    def _run_in_halves(self, group: Sequence[QueuedCall], rows: int) -> bool:
        """Finds the requests that made a batch fail, and answers the rest."""
        if len(group) == 1:
            passed = self._run_alone(group[0]) is not None
        else:
            middle = len(group) // 2
            passed = all([self._serve(group[:middle]), self._serve(group[middle:])])
        if passed:
            self._evidence.most_rows = min(self.most_rows, max(rows // 2, 1))
            log.warning(
                "%s: a batch of %d rows failed though its parts ran; merging at most %d from now",
                *(self._name, rows, self.most_rows),
            )
            self._show()
        return passed

    def _refute(self, trials: TrialRecord, reason: str) -> None:
        # Answers that were merged on trust may have been affected, which deserves a warning.
        level = logging.WARNING if trials.proven else logging.INFO
        if not trials.refuted:
            trials.refuted = reason
            log.log(level, "%s: not merging %s: %s", self._name, self._describe(trials), reason)
            self._show()

    def _show(self, waits_for: str = "too few requests have come together yet") -> None:
        if self._settings.max_batch_size == 1:
            return
        plain, padded = self._evidence.plain, self._evidence.padded
        if self.most_rows == 1:
            state = "off", plain.refuted or "the model runs only one row at a time"
        elif plain.proven or padded.proven:
            state = "merging", padded.refuted and f"only equal lengths: {padded.refuted}"
        else:
            state = "on trial", waits_for
        self._metrics.show_batching(self._name, *state)

    def _describe(self, trials: TrialRecord) -> str:
        return "requests of unequal length" if trials is self._evidence.padded else "requests"
