"""What comparisons with solo runs have shown about merging the requests of one function."""

import dataclasses
import itertools
from collections.abc import Sequence

from predictor.tensors import Tensors

# Batches whose every answer must match its solo run before any is taken on trust.
TRIALS = 3
# Stands for "the padding does not show in this axis" among the feeds that an axis may follow.
_FIXED = ""


@dataclasses.dataclass
class TrialRecord:
    passed: int = 0
    failed: int = 0
    """Merged runs that raised where their solo runs did not."""
    refuted: str = ""
    """Why merging has ended, if it has."""

    @property
    def proven(self) -> bool:
        return self.passed >= TRIALS and not self.refuted


class Evidence:
    """It belongs to a graph, and outlives each set of weights.

    Threads may race on it: it only ever gains facts, and a lost one is found again.
    """

    def __init__(self) -> None:
        self.plain = TrialRecord()
        self.padded = TrialRecord()
        self.most_rows: int | None = None
        """The most rows in a run. A batch that fails where its halves run lowers it."""
        self.contrasts = itertools.count()
        """Numbers the attempts at a request with another answer."""
        self._followed: dict[tuple[str, int], frozenset[str]] = {}

    def learn_lengths(self, feeds: Tensors, batch: Tensors, alone: Tensors, share: Tensors) -> None:
        """Narrows down which feed's length each output axis follows, from one solo run."""
        for name, value in share.items():
            if name not in alone or alone[name].ndim != value.ndim:
                continue
            for axis in range(1, value.ndim):
                sizes = alone[name].shape[axis], value.shape[axis]
                fits = {
                    feed
                    for feed in feeds
                    if feeds[feed].ndim > 1
                    and sizes == (feeds[feed].shape[1], batch[feed].shape[1])
                }
                if sizes[0] == sizes[1]:
                    fits.add(_FIXED)
                known = self._followed.get((name, axis), frozenset(fits))
                self._followed[name, axis] = known & fits

    def trimmed(self, feeds: Tensors, share: Tensors) -> Tensors | None:
        """`share` less what padding added to it, or None if that is not known for certain."""
        trimmed = {}
        for name, value in share.items():
            index = [slice(None)]
            for axis in range(1, value.ndim):
                lengths = {
                    feeds[feed].shape[1] if feed in feeds else value.shape[axis]
                    for feed in self._followed.get((name, axis), ())
                }
                if len(lengths) != 1:
                    return None
                index.append(slice(lengths.pop()))
            trimmed[name] = value[tuple(index)]
        return trimmed


def needs_padding(requests: Sequence[Tensors]) -> bool:
    first = requests[0]
    return any(
        request[name].shape[1:] != value.shape[1:]
        for request in requests[1:]
        for name, value in first.items()
    )
