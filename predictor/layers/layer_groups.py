"""Which layers keep their keys and values in the same blocks of the cache."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

# Neighbouring layers that are alike but in different groups cannot share their plan of attention,
# and may need a program of their own. That is reckoned to cost as much as this many empty places.
_COST_OF_A_CUT = 3


class LayerGroups(NamedTuple):
    """A block holds one group's layers, and a stream has a table of blocks for each group.

    A model that mixes windowed and full layers has several groups, so that its windowed layers can
    give up blocks that its full layers would still need. Any other model has one.
    """

    size: int
    """The places for layers in a block. The last group with each window may leave some empty."""
    windows: tuple[int | None, ...]
    """The most tokens that each group attends to, or None for all."""
    places: tuple[tuple[int, int], ...]
    """Each layer's group, and its place within a block."""

    @classmethod
    def of(cls, windows: Sequence[int | None], max_positions: int) -> "LayerGroups":
        """From each layer's sliding window."""
        if all(windows):
            return cls._of_size(len(windows), [max(filter(None, windows))] * len(windows))
        sliding = [each if each and each < max_positions else None for each in windows]
        if not any(sliding):
            return cls._of_size(len(windows), sliding)
        ways = (cls._of_size(size, sliding) for size in range(1, len(windows)))
        return min(ways, key=lambda way: way._cost)

    @classmethod
    def _of_size(cls, size: int, windows: Sequence[int | None]) -> "LayerGroups":
        groups: dict[tuple[int | None, int], int] = {}
        places = []
        for layer, window in enumerate(windows):
            nth, place = divmod(windows[:layer].count(window), size)
            places.append((groups.setdefault((window, nth), len(groups)), place))
        return cls(size, tuple(window for window, _ in groups), tuple(places))

    @property
    def are_several(self) -> bool:
        return len(self.windows) > 1

    @property
    def _cost(self) -> int:
        """Each place counts for one, and so does each table."""
        neighbours = itertools.pairwise(group for group, _ in self.places)
        cuts = sum(a != b and self.windows[a] == self.windows[b] for a, b in neighbours)
        return len(self.windows) * (self.size + 1) + _COST_OF_A_CUT * cuts
