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
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from runner.serve.settings import RolloutSettings

if TYPE_CHECKING:
    from runner.serve.versions import Version

_SPARE_FAILURES = 0.01
# Where the old version fails too, by chance, the difference must be this many standard errors.
_SURE = 3.0
# A difference that no caller would notice.
_SPARE_SECONDS = 0.005
_EARLY_TIMES = 30
_TIMES_KEPT = 2048
_JUDGED_EVERY = 10
_SIZES_KEPT = 1024
_SIZE_CLASSES_PER_DOUBLING = 2


@dataclasses.dataclass
class TrialCounts:
    """Of the requests that at least one version answered."""

    requests: int = 0
    worse: int = 0
    """Only the old version answered."""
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


class Ruling(NamedTuple):
    cause: str
    """errors or latency. Empty if the candidate has passed."""
    reason: str


def judge(tally: TrialCounts, seconds: float, settings: RolloutSettings) -> Ruling | None:
    """None while it is too early to say."""
    is_enough = (
        tally.requests - tally.new_alone_failed >= settings.requests and seconds >= settings.seconds
    )
    expected, variance = _failures_by_chance(tally)
    # Each early look is another chance to be wrong, so it needs more evidence than the last.
    variance *= 1 if is_enough else 2
    excess = tally.worse - tally.better - expected
    spare = _SPARE_FAILURES * max(tally.requests, settings.requests)
    if excess > max(spare, _SURE * math.sqrt(2 * tally.better + variance)):
        last = f"; the last: {tally.last_failure}" if tally.last_failure else ""
        return Ruling(
            "errors",
            f"it failed on {tally.worse} of {tally.requests} requests, where the version before "
            f"it did not{last}",
        )
    shares = (0.5, 0.95) if is_enough else (0.5,) if len(tally.times) >= _EARLY_TIMES else ()
    for share in shares if tally.times else ():
        olds, news = np.array(tally.times).T
        # Times of different requests must differ by more than the error of such a sample.
        doubt = _SURE * math.sqrt(share * (1 - share) / len(olds)) if tally.new_alone else 0
        allowed = np.quantile(olds, min(share + doubt, 1)) * settings.slowdown + _SPARE_SECONDS
        if share > doubt and np.quantile(news, share - doubt) > allowed:
            old, new = np.quantile(olds, share), np.quantile(news, share)
            return Ruling(
                "latency",
                f"its p{share * 100:.0f} latency was {new * 1000:.1f} ms, against "
                f"{old * 1000:.1f} ms for the version before it",
            )
    return (
        Ruling("", f"errors and latency held over {tally.requests} requests") if is_enough else None
    )


def _failures_by_chance(tally: TrialCounts) -> tuple[float, float]:
    """How many of the candidate's lone requests the old version would fail, and the variance."""
    if not tally.old_alone:
        return 0.0, 0.0
    new, old = tally.new_alone, tally.old_alone
    rate = (tally.new_alone_failed + tally.old_alone_failed) / (new + old)
    return new * tally.old_alone_failed / old, new * rate * (1 + new / old)


class Rollout:
    """The event loop writes it. The loader reads `ruling`, and acts on it."""

    def __init__(
        self,
        candidate: "Version",
        settings: RolloutSettings,
        count: Callable[[str], None],
        draw: Callable[[], float] = random.random,
    ) -> None:
        self.candidate = candidate
        self.settings = settings
        self.tally = TrialCounts()
        self.ruling: Ruling | None = None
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
        return self.ruling is None

    def takes_one(self) -> bool:
        """Whether the candidate answers this request. Of every 1 / `canary`, it gets one.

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
        """Each version's seconds for one request, or None if it failed."""
        tally = self.tally
        if not self.is_open or (old is None and new is None):
            return
        tally.requests += 1
        if new is None:
            outcome, tally.worse, tally.last_failure = "only new failed", tally.worse + 1, failure
        elif old is None:
            outcome, tally.better = "only old failed", tally.better + 1
        else:
            outcome = {None: "not compared", True: "differed", False: "agreed"}[differ]
            tally.times.append((old, new))
            tally.compared += differ is not None
            tally.differing += bool(differ)
        self._judge_after(outcome, has_failed=new is None)

    def note_alone(
        self, is_candidate: bool, size: Sequence[int], seconds: float | None, failure: str = ""
    ) -> None:
        """One version's seconds, or None if it failed, for a request that may not run twice.

        `size` holds the counts that a request's time grows with, such as its tokens.
        """
        tally = self.tally
        if not self.is_open:
            return
        like = tuple(round(_SIZE_CLASSES_PER_DOUBLING * math.log2(1 + each)) for each in size)
        if not is_candidate:
            tally.old_alone += 1
            if seconds is None:
                tally.old_alone_failed += 1
            elif like in self._old_seconds or len(self._old_seconds) < _SIZES_KEPT:
                self._old_seconds[like] = seconds
            return
        tally.new_alone += 1
        if seconds is None:
            tally.new_alone_failed += 1
            self.note(0.0, None, failure=failure)
        elif like in self._old_seconds:
            self.note(self._old_seconds[like], seconds)
        else:
            tally.requests += 1
            self._judge_after("not compared", has_failed=False)

    def _judge_after(self, outcome: str, has_failed: bool) -> None:
        self._count(outcome)
        tally, now = self.tally, time.monotonic()
        is_due = tally.requests <= self.settings.requests and (
            tally.requests % _JUDGED_EVERY == 0 or tally.requests == self.settings.requests
        )
        if has_failed or is_due or now - self._judged_at > 0.1:
            self._judged_at = now
            self.ruling = judge(tally, now - self._began, self.settings)

    def verdict(self) -> Ruling | None:
        """For the loader. Time may be all that a candidate still lacks when traffic stops."""
        tally = dataclasses.replace(self.tally, times=self.tally.times.copy())
        if self.is_open and (ruling := judge(tally, time.monotonic() - self._began, self.settings)):
            self.ruling = ruling
        return self.ruling

    def describe(self) -> str:
        tally = self.tally
        text = f"{tally.requests} requests, {tally.worse} failed"
        if tally.compared:
            share = tally.differing / tally.compared
            text += f"; answers differ in {tally.differing} of {tally.compared} ({share:.0%})"
        return text
