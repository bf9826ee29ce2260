"""The check of whether rows may share a batch, for `serve`, `predict` and `Batcher`.

Some signatures never may. For the rest, batching starts on trial: answers from a batch are compared
with those that the same rows get alone. A trial counts only if its rows' answers differ from each
other, since equal answers would hide rows that leak into each other. One mismatch ends batching.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from predictor.batching import merge
from predictor.tensors import Tensors
from predictor.tensors.specs import TensorSpec

# Batches whose every answer must match its solo run before any is taken on trust.
TRIALS = 3
# Used in place of a feed's name, for an output axis whose length the padding does not change.
_FIXED = ""


def has_fixed_rows(feeds: Iterable[TensorSpec]) -> bool:
    """Whether some feed's first axis has a fixed size, and so cannot be a batch's."""
    return any(spec.shape and spec.shape[0] is not None for spec in feeds)


def why_never_batched(feeds: Iterable[TensorSpec], has_effects: bool) -> str | None:
    """A comparison runs rows twice, which a signature that changes state must not do."""
    if has_effects:
        return "the signature may change state"
    return "a feed has a fixed number of rows" if has_fixed_rows(feeds) else None


def why_not_split(outputs: Tensors, rows: int) -> str | None:
    """Why the outputs of a batch of `rows` rows cannot be shared out among them."""
    for name, value in outputs.items():
        if not value.ndim or len(value) % rows:
            return f"fetch '{name}' has no entry for each row of a batch"
    return None


def why_different(alone: Tensors, share: Tensors) -> str | None:
    """How a request's share of a batch differs from its answer alone, beyond rounding."""
    for name in {**share, **alone}:
        if not (name in alone and name in share and merge.same_tensor(alone[name], share[name])):
            return f"fetch '{name}' is not the same in a batch as alone"
    return None


def last_unlike_first(answers: Sequence[Tensors]) -> int | None:
    """The index of the last answer that differs from the first. A trial needs there to be one."""
    indices = range(len(answers) - 1, 0, -1)
    return next((i for i in indices if not merge.same_answer(answers[0], answers[i])), None)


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
    """What trials have shown about batching one function. It outlives each set of weights.

    Threads may race on it: it only ever gains facts, and a lost one is found again.
    """

    def __init__(self) -> None:
        self.plain = TrialRecord()
        self.padded = TrialRecord()
        self.most_rows: int | None = None
        """The most rows in a run. A batch that fails where its halves run lowers it."""
        self.contrasts = itertools.count()
        """Counts the attempts to make up a request that has a different answer."""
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
        """Removes the padding from `share`. Returns None if the padding's extent is not certain."""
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
