"""Two checkpoints' scores for each category of examples."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from runner.report import bootstrap
from runner.report.differences import Difference, Statistics

# Each interval takes thousands of resamples.
_MOST_INTERVALS = 100


@dataclasses.dataclass(frozen=True)
class Slice:
    category: str
    examples: int
    differences: Sequence[Difference]


def slices_of(
    categories: Sequence[str], statistics: Mapping[str, Statistics], directions: Mapping[str, bool]
) -> list[Slice]:
    """With the greatest loss by the first metric first. `categories` has each example's."""
    members = collections.defaultdict(list)
    for index, category in enumerate(categories):
        members[category].append(index)
    tested = list(statistics)[: _MOST_INTERVALS // len(members)]

    def difference(metric: str, indices: list[int]) -> Difference:
        old, new, value = statistics[metric]
        old, new = old[indices], new[indices]
        uncertainty = bootstrap.paired(old, new, value) if metric in tested else None
        values = value(old.sum(0)), value(new.sum(0))
        return Difference(metric, *values, directions[metric], uncertainty)

    found = [
        Slice(category, len(indices), [difference(metric, indices) for metric in statistics])
        for category, indices in sorted(members.items())
    ]
    return sorted(found, key=lambda each: each.differences[0].gain)
