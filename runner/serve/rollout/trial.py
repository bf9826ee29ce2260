"""A new version on trial against the one that serves, and the verdict on it.

Where it can, a request runs on both. A caller's bad input then fails on both, and counts against
neither. A request that may not run twice goes to one version by chance. Its failure is weighed
against the old version's rate of failures, and its time against a request of the same size.
"""

import collections
import dataclasses
import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from runner.serve.settings import RolloutSettings

Candidate = TypeVar("Candidate")

_TOLERATED_FAILURES = 0.01
# Where the old version fails too, by chance, the difference must be this many standard errors.
_STANDARD_ERRORS = 3.0
# A slowdown that no caller would notice.
_TOLERATED_SECONDS = 0.005
_EARLY_TIMES = 30
_TIMES_KEPT = 2048
_JUDGED_EVERY = 10
_SIZES_KEPT = 1024
_SIZE_CLASSES_PER_DOUBLING = 2


@dataclasses.dataclass
class TrialCounts:
    """Counts of the requests in a trial that at least one version answered."""

    requests: int = 0
    worse: int = 0
    """The requests that only the old version answered. `better` counts the reverse."""
    better: int = 0
    compared: int = 0
    differing: int = 0
    last_failure: str = ""
    times: collections.deque[tuple[float, float]] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_TIMES_KEPT)
    )
    """The old version's seconds and the candidate's."""
    new_alone: int = 0
    """Those of `requests` that ran on the candidate alone. Their failures are among `worse`."""
    new_alone_failed: int = 0
    old_alone: int = 0
    """The requests that could have gone to the candidate, and ran on the old version alone."""
    old_alone_failed: int = 0


class Verdict(NamedTuple):
    cause: str
    """Why the candidate is rolled back: "errors" or "latency". Empty if it has passed."""
    reason: str


def judge(counts: TrialCounts, seconds: float, settings: RolloutSettings) -> Verdict | None:
    """The verdict on a trial that has lasted `seconds`, or None while it is too early to say."""
    is_enough = (
        counts.requests - counts.new_alone_failed >= settings.requests
        and seconds >= settings.seconds
    )
    expected, variance = _failures_by_chance(counts)
    # Every early verdict is another chance to be wrong, so it needs more evidence.
    variance *= 1 if is_enough else 2
    excess = counts.worse - counts.better - expected
    spare = _TOLERATED_FAILURES * max(counts.requests, settings.requests)
    if excess > max(spare, _STANDARD_ERRORS * math.sqrt(2 * counts.better + variance)):
        last = f"; the last: {counts.last_failure}" if counts.last_failure else ""
        return Verdict(
            "errors",
            f"it failed on {counts.worse} of {counts.requests} requests, where the version before "
            f"it did not{last}",
        )
    shares = (0.5, 0.95) if is_enough else (0.5,) if len(counts.times) >= _EARLY_TIMES else ()
    for share in shares if counts.times else ():
        olds, news = np.array(counts.times).T
        # Times of different requests must differ by more than the error of such a sample.
        doubt = (
            _STANDARD_ERRORS * math.sqrt(share * (1 - share) / len(olds)) if counts.new_alone else 0
        )
        allowed = np.quantile(olds, min(share + doubt, 1)) * settings.slowdown + _TOLERATED_SECONDS
        if share > doubt and np.quantile(news, share - doubt) > allowed:
            old, new = np.quantile(olds, share), np.quantile(news, share)
            return Verdict(
                "latency",
                f"its p{share * 100:.0f} latency was {new * 1000:.1f} ms, against "
                f"{old * 1000:.1f} ms for the version before it",
            )
    return (
        Verdict("", f"errors and latency held over {counts.requests} requests")
        if is_enough
        else None
    )


def _failures_by_chance(counts: TrialCounts) -> tuple[float, float]:
    """How many of the candidate's lone requests the old version would fail, and the variance."""
    if not counts.old_alone:
        return 0.0, 0.0
    new, old = counts.new_alone, counts.old_alone
    rate = (counts.new_alone_failed + counts.old_alone_failed) / (new + old)
    return new * counts.old_alone_failed / old, new * rate * (1 + new / old)


class Rollout(Generic[Candidate]):
    """One trial. The event loop records its requests, and the loader acts on its verdict."""

    def __init__(
        self,
        candidate: Candidate,
        settings: RolloutSettings,
        count: Callable[[str], None],
        draw: Callable[[], float] = random.random,
    ) -> None:
        self.candidate = candidate
        self.settings = settings
        self.counts = TrialCounts()
        self.verdict: Verdict | None = None
        self.copies: set[object] = set()
        """The comparisons that are under way."""
        self._count = count
        self._began = time.monotonic()
        self._draw = draw
        self._credit = 0.0
        self._due_at = draw()
        self._old_seconds: dict[tuple[int, ...], float] = {}
        """The old version's latest time for each class of size."""
        self._judged_at = 0.0

    @property
    def is_open(self) -> bool:
        return self.verdict is None

    def routes_to_candidate(self) -> bool:
        """Whether the candidate answers this request. It gets one of every 1 / `canary`.

        Which one is drawn by lot. At a fixed interval, it would get only one kind of request from
        callers who send several kinds in turn.
        """
        self._credit += self.settings.canary
        if self._credit <= self._due_at:
            return False
        self._credit -= 1
        self._due_at = self._draw()
        return True

    def note(
        self, old: float | None, new: float | None, differ: bool | None = None, failure: str = ""
    ) -> None:
        """Records each version's seconds for one request, or None where it failed."""
        counts = self.counts
        if not self.is_open or (old is None and new is None):
            return
        counts.requests += 1
        if new is None:
            outcome, counts.worse, counts.last_failure = (
                "only new failed",
                counts.worse + 1,
                failure,
            )
        elif old is None:
            outcome, counts.better = "only old failed", counts.better + 1
        else:
            outcome = {None: "not compared", True: "differed", False: "agreed"}[differ]
            counts.times.append((old, new))
            counts.compared += differ is not None
            counts.differing += bool(differ)
        self._judge_after(outcome, has_failed=new is None)

    def note_alone(
        self, is_candidate: bool, size: Sequence[int], seconds: float | None, failure: str = ""
    ) -> None:
        """Records one version's seconds, or None if it failed, for a request that runs once.

        `size` holds the counts that a request's time grows with, such as its tokens.
        """
        counts = self.counts
        if not self.is_open:
            return
        like = tuple(round(_SIZE_CLASSES_PER_DOUBLING * math.log2(1 + each)) for each in size)
        if not is_candidate:
            counts.old_alone += 1
            if seconds is None:
                counts.old_alone_failed += 1
            elif like in self._old_seconds or len(self._old_seconds) < _SIZES_KEPT:
                self._old_seconds[like] = seconds
            return
        counts.new_alone += 1
        if seconds is None:
            counts.new_alone_failed += 1
            self.note(0.0, None, failure=failure)
        elif like in self._old_seconds:
            self.note(self._old_seconds[like], seconds)
        else:
            counts.requests += 1
            self._judge_after("not compared", has_failed=False)

    def _judge_after(self, outcome: str, has_failed: bool) -> None:
        self._count(outcome)
        counts, now = self.counts, time.monotonic()
        is_due = counts.requests <= self.settings.requests and (
            counts.requests % _JUDGED_EVERY == 0 or counts.requests == self.settings.requests
        )
        if has_failed or is_due or now - self._judged_at > 0.1:
            self._judged_at = now
            self.verdict = judge(counts, now - self._began, self.settings)

    def current_verdict(self) -> Verdict | None:
        """Judges again, for the loader: a trial can reach its minimum time after traffic stops."""
        counts = dataclasses.replace(self.counts, times=self.counts.times.copy())
        if self.is_open and (
            verdict := judge(counts, time.monotonic() - self._began, self.settings)
        ):
            self.verdict = verdict
        return self.verdict

    def describe(self) -> str:
        counts = self.counts
        text = f"{counts.requests} requests, {counts.worse} failed"
        if counts.compared:
            share = counts.differing / counts.compared
            text += f"; answers differ in {counts.differing} of {counts.compared} ({share:.0%})"
        return text
