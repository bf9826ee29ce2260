"""Which checkpoint to take, and when to retry a bad one. No I/O, and the time is an argument."""

import dataclasses
import heapq
import math
import re
from collections.abc import Iterator, Sequence

from heartbeat.errors import BadInputError, excerpt
from predictor.checkpoints.layouts import Checkpoint, Layout

# An unreadable file can become readable without changing, so a rejected checkpoint is tried again
# after 1, 2, 4... seconds, for about a day in all. After that only a change to it counts.
_FIRST_DELAY_SECONDS = 1.0
_LONGEST_DELAY_SECONDS = 1800.0
_TIMED_TRIES = 60


LATEST = "latest"
BEST = "best"

Target = str | int
"""LATEST, BEST or a step."""


@dataclasses.dataclass(frozen=True)
class Policy:
    """Which checkpoint to take."""

    follow: Target = LATEST
    metric: str = ""
    """What BEST goes by. Empty: whatever the run's decoder keeps its best checkpoints by."""
    lower_is_better: bool | None = None
    """None: as the decoder was told, or else as the metric's name suggests."""
    dataset: str = ""
    """Whose scores count. Empty: dev, or the only one with scores."""

    @classmethod
    def parse(cls, text: str) -> "Policy":
        """Reads latest, best, best:METRIC or a step."""
        kind, _, metric = text.partition(":")
        if text in (LATEST, BEST) or (kind == BEST and metric):
            return cls(kind, metric)
        if match := re.fullmatch(r"(?:ckpt-)?([0-9]{1,18})", text):
            return cls(int(match[1]))
        raise BadInputError(
            f"--follow must be latest, best, best:METRIC or a step, not '{excerpt(text)}'"
        )

    def __str__(self) -> str:
        return f"{BEST}:{self.metric}" if self.follow == BEST and self.metric else str(self.follow)


@dataclasses.dataclass(frozen=True)
class Rejection:
    """Why a checkpoint, as it then was, could not be used."""

    checkpoint: Checkpoint
    reason: str
    tries: int
    retry_at: float
    keeps_its_pin: bool = False
    """Nothing is known against the checkpoint itself, and its pin may be the only copy."""
    is_arriving: bool = False
    """Its writer seems to be still at work."""

    def bars(self, checkpoint: Checkpoint, now: float) -> bool:
        return checkpoint == self.checkpoint and now < self.retry_at


@dataclasses.dataclass(frozen=True)
class Retries:
    """In place of the growing delays."""

    most: int
    seconds: float


def reject(
    checkpoint: Checkpoint,
    reason: str,
    now: float,
    earlier: Rejection | None,
    most: int | None = None,
    delay: float | None = None,
) -> Rejection:
    """The rejection that follows `earlier`. After `most` tries, it stands until a file changes."""
    tries = earlier.tries + 1 if earlier and earlier.checkpoint == checkpoint else 1
    if delay is None:
        delay = min(_FIRST_DELAY_SECONDS * 2 ** (tries - 1), _LONGEST_DELAY_SECONDS)
    retry_at = now + delay if tries < (most or _TIMED_TRIES) else math.inf
    return Rejection(checkpoint, reason, tries, retry_at)


def newest_first(
    saves: Sequence[Checkpoint], pins: Sequence[Checkpoint], layout: Layout
) -> Iterator[Checkpoint]:
    """The last of `saves` first, so that an unusable one gives way to the one saved before it.

    A pin competes by its step, unless the trainer has since gone back to an earlier one.
    """

    def is_abandoned(pin: Checkpoint) -> bool:
        return (
            bool(saves)
            and saves[-1].step < pin.step
            and layout.saved_at(saves[-1]) > layout.saved_at(pin)
        )

    pins = sorted(pins, reverse=True)
    current = [pin for pin in pins if not is_abandoned(pin)]
    yield from heapq.merge(reversed(saves), current, key=lambda checkpoint: -checkpoint.step)
    yield from (pin for pin in pins if is_abandoned(pin))
