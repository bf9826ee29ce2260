"""The order in which a run's checkpoints were saved, and which of them are its live line.

A trainer that resumes from an earlier step leaves its later checkpoints behind. Those are
abandoned, and the rest are the live line. Nothing here reads a file or the clock.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from predictor.checkpoints.layouts import Checkpoint, Layout
from predictor.checkpoints.layouts.saved_model import SAVED_MODEL

# A copy of a run writes one file straight after another. A trainer stops to train in between.
_PAUSE_SECONDS = 2.0
_SLOWEST_COPY_BYTES_PER_SECOND = 10e6


class _HasStep(Protocol):
    @property
    def step(self) -> int: ...


T = TypeVar("T", bound=_HasStep)


def save_order(
    checkpoints: Sequence[Checkpoint],
    layout: Layout,
    saved_at: Callable[[Checkpoint], int] | None = None,
) -> list[Checkpoint]:
    """The checkpoints in the order in which their trainer saved them.

    A copy gives files new times in any order. So the times decide only across a pause in the
    writing, and the steps decide among checkpoints that were written in one go. `saved_at` may
    stand in for the layout's method of that name.
    """
    saved_at = saved_at or layout.saved_at
    by_step = sorted(checkpoints, key=lambda each: each.step)
    if layout is SAVED_MODEL or (times := list(map(saved_at, by_step))) == sorted(times):
        return by_step
    writes = sorted((at, size) for each in by_step for _, size, at in each.own_stamps)
    pause_ends = [
        at
        for (before, _), (at, size) in itertools.pairwise(writes)
        if (at - before) / 1e9 > _PAUSE_SECONDS + size / _SLOWEST_COPY_BYTES_PER_SECOND
    ]
    return sorted(by_step, key=lambda each: bisect.bisect(pause_ends, saved_at(each)))


def live_line(saves: Sequence[T]) -> list[T]:
    """Of `saves`, in the order of saving, those that no later save went back to or behind."""
    line: list[T] = []
    for save in saves:
        while line and line[-1].step >= save.step:
            line.pop()
        line.append(save)
    return line


def went_back(layout: Layout, before: Checkpoint, after: Checkpoint) -> bool:
    """Whether `after` was saved later than `before`, and yet has no higher step.

    Numbered SavedModels are published and not resumed: as in TensorFlow Serving, the highest number
    is the newest, whenever it arrived.
    """
    if layout is SAVED_MODEL:
        return False
    return after.step <= before.step and layout.saved_at(after) > layout.saved_at(before)
