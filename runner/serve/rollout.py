"""A new version on trial against the one that serves, and the verdict on it.

Where it can, a request runs on both. A caller's bad input then fails on both, and counts against
neither.
"""

import collections
import dataclasses
import math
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


class Ruling(NamedTuple):
    cause: str
    """errors or latency. Empty if the candidate has passed."""
    reason: str


def judge(tally: TrialCounts, seconds: float, settings: RolloutSettings) -> Ruling | None:
    """None while it is too early to say."""
    chance = _SURE * math.sqrt(2 * tally.better)
    spare = _SPARE_FAILURES * max(tally.requests, settings.requests)
    if tally.worse - tally.better > max(spare, chance):
        last = f"; the last: {tally.last_failure}" if tally.last_failure else ""
        return Ruling(
            "errors",
            f"it failed on {tally.worse} of {tally.requests} requests, where the version before "
            f"it did not{last}",
        )
    is_enough = tally.requests >= settings.requests and seconds >= settings.seconds
    shares = (0.5, 0.95) if is_enough else (0.5,) if len(tally.times) >= _EARLY_TIMES else ()
    for share in shares if tally.times else ():
        old, new = _quantiles(tally.times, share)
        if new > old * settings.slowdown + _SPARE_SECONDS:
            return Ruling(
                "latency",
                f"its p{share * 100:.0f} latency was {new * 1000:.1f} ms, against "
                f"{old * 1000:.1f} ms for the version before it",
            )
    return (
        Ruling("", f"errors and latency held over {tally.requests} requests") if is_enough else None
    )


def _quantiles(times: Sequence[tuple[float, float]], share: float) -> tuple[float, float]:
    old, new = np.quantile(np.array(times), share, axis=0)
    return float(old), float(new)


class Rollout:
    """The event loop writes it. The loader reads `ruling`, and acts on it."""

    def __init__(
        self, candidate: "Version", settings: RolloutSettings, count: Callable[[str], None]
    ) -> None:
        self.candidate = candidate
        self.settings = settings
        self.tally = TrialCounts()
        self.ruling: Ruling | None = None
        self.copies: set[object] = set()
        """The comparisons that are under way."""
        self._count = count
        self._began = time.monotonic()
        self._credit = 0.0
        self._last_of_the_old: tuple[float | None] | None = None
        self._judged_at = 0.0

    @property
    def is_open(self) -> bool:
        return self.ruling is None

    def takes_one(self) -> bool:
        """Whether the candidate answers this request."""
        self._credit += self.settings.canary
        if self._credit < 1 - 1e-9:
            return False
        self._credit -= 1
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
        self._count(outcome)
        now = time.monotonic()
        is_due = tally.requests <= self.settings.requests and (
            tally.requests % _JUDGED_EVERY == 0 or tally.requests == self.settings.requests
        )
        if new is None or is_due or now - self._judged_at > 0.1:
            self._judged_at = now
            self.ruling = judge(tally, now - self._began, self.settings)

    def note_alone(self, is_candidate: bool, seconds: float | None, failure: str = "") -> None:
        """For a request that may not run twice. The old version's latest stands in for its twin."""
        if not is_candidate:
            self._last_of_the_old = (seconds,)
        else:
            (old,) = self._last_of_the_old or (seconds or 0.0,)
            self.note(old, seconds, None, failure)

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
