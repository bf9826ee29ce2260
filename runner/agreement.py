"""F1, Matthews' coefficient and correlations, each from numbers that are summed over examples."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heartbeat.errors import BadInputError

Row = Mapping[str, Any]

_MOST_COUNTS = 1 << 27


def class_counts(rows: Sequence[Row]) -> np.ndarray:
    """For each row: its right answers in each class, then its answers, then its targets.

    A classifier's row has `num_labels`, with an `answer_id` and a `target_id`. Otherwise the
    classes are 0 and 1, or else those of the targets with one more for any other answer.
    """
    by_id = "num_labels" in rows[0]
    sides = [
        [np.ravel(row[f"{side}_id" if by_id else side]).tolist() for row in rows]
        for side in ("answer", "target")
    ]
    names = sorted({str(label) for labels in sides[1] for label in labels})
    if by_id or set(names) <= {"0", "1"}:
        count = rows[0].get("num_labels", 2)
        classes, other = {str(number): number for number in range(count)}, None
    else:
        classes, other = {name: number for number, name in enumerate(names)}, len(names)
        count = max(len(names) + 1, 3)
    if 3 * count * len(rows) > _MOST_COUNTS:
        raise BadInputError(f"{count:,} classes are too many for f1 and matthews on so many rows")
    counts = np.zeros((len(rows), 3, count))
    for own, answers, targets in zip(counts, *sides, strict=True):
        for answer, target in zip(answers, targets, strict=True):
            given, wanted = classes.get(str(answer), other), classes[str(target)]
            # With two classes, an answer that is neither of them counts as the wrong one.
            given = 1 - wanted if given is None else given
            own[[0, 1, 2], [wanted, given, wanted]] += given == wanted, 1, 1
    return counts.reshape(len(rows), -1)


def f1(totals: np.ndarray) -> float:
    """With two classes, that of the second. With more, the mean over those that occur."""
    right, given, wanted = totals.reshape(3, -1)
    each = 2 * right / np.maximum(given + wanted, 1)
    return float(each[1] if len(each) == 2 else each[given + wanted > 0].mean())


def matthews(totals: np.ndarray) -> float:
    """It is 0 if all answers are the same, or all targets."""
    right, given, wanted = totals.reshape(3, -1)
    count = wanted.sum()
    spread = (count**2 - given @ given) * (count**2 - wanted @ wanted)
    return float((right.sum() * count - given @ wanted) / math.sqrt(spread)) if spread else 0.0


def moments(rows: Sequence[Row], of_ranks: bool = False) -> np.ndarray:
    """For each row: its count of numbers, and its sums of x, y, xx, yy and xy."""
    answers = [np.ravel(row.get("numbers", row["answer"])) for row in rows]
    targets = [np.ravel(row.get("target_numbers", row["target"])) for row in rows]
    x, y = (np.concatenate(side).astype(float) for side in (answers, targets))
    x, y = (_ranks(x), _ranks(y)) if of_ranks else (x, y)
    x, y = x - x.mean(), y - y.mean()
    starts = np.cumsum([0, *map(len, answers[:-1])])
    return np.add.reduceat(np.stack([np.ones_like(x), x, y, x * x, y * y, x * y], 1), starts)


def correlation(totals: np.ndarray) -> float:
    count, x, y, xx, yy, xy = totals
    spread = (count * xx - x * x) * (count * yy - y * y)
    return float((count * xy - x * y) / math.sqrt(spread)) if spread > 0 else math.nan


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(np.isnan(values), np.nan, (np.cumsum(counts) - (counts - 1) / 2)[which])
