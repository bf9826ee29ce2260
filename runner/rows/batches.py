"""Answers examples in batches, so that each gets the answer that it would get alone.

Only examples of equal shapes share a batch, so nothing is padded. The answers depend on the
examples of one call, and not on which worker got them.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from heartbeat.errors import (
    BadInputError,
    CompileError,
    DeadlineError,
    DecoderError,
    DeviceLostError,
    StalledError,
    StoppedError,
    excerpt,
)
from predictor.batching import check, merge
from predictor.errors import Phase, classify
from predictor.tensors import Tensors
from predictor.tensors.specs import IncompleteFeedsError, TensorSpec

Answer = Tensors | DecoderError
Specs = Mapping[str, TensorSpec]


@dataclasses.dataclass(frozen=True)
class Batching:
    fetch_keys: Sequence[str] = ()
    """Empty for all that have a value."""
    batch_size: int = 64
    whole_feeds: bool = False
    """Whether an example is the feeds of one call, with any batch axis that they have."""
    batch_safe: bool = False
    """Whether to skip the comparison with solo runs."""


class RowShapes:
    """Converts examples to feeds, and outputs to answers. Raises BadInputError."""

    def __init__(self, feeds: Specs, fetches: Specs, batching: Batching) -> None:
        valued = [k for k, s in fetches.items() if s.dtype and s.dtype.is_numpy_compatible]
        self.fetch_keys = tuple(dict.fromkeys(batching.fetch_keys or valued))
        if unknown := [key for key in self.fetch_keys if key not in valued]:
            raise BadInputError(
                f"there is no fetch '{excerpt(unknown[0], 80)}'; use some of: {', '.join(valued)}"
            )
        if not (feeds and self.fetch_keys):
            raise BadInputError("the subgraph needs a feed, and a fetch that has a value")
        is_batched = not (batching.whole_feeds or check.has_fixed_rows(feeds.values()))
        self.stacked = frozenset(k for k, spec in feeds.items() if is_batched and spec.shape != ())
        """The feeds whose first axis is the batch's. With none, each example is a call."""
        self.specs = {
            key: dataclasses.replace(spec, shape=spec.shape and spec.shape[1:])
            if key in self.stacked
            else spec
            for key, spec in feeds.items()
        }

    def request(self, example: Mapping[str, Any]) -> Tensors:
        """The feeds that run `example` alone."""
        if not isinstance(example, Mapping):
            raise BadInputError(f"an example maps feeds to values; got {type(example).__name__}")
        feeds = {
            key: spec.convert(example[key])[None if key in self.stacked else ...]
            for key, spec in self.specs.items()
            if key in example
        }
        if not feeds:
            raise BadInputError(f"the row has none of the feeds: {', '.join(self.specs)}")
        return feeds

    def answer(self, outputs: Tensors) -> Tensors:
        """An example's share, less the batch axis. Several entries, such as beams, keep theirs."""
        if not self.stacked:
            return outputs
        return {k: v[0, ...] if v.shape[:1] == (1,) else v for k, v in outputs.items()}


class BatchRunner:
    """`call(feeds, fetch_keys)`, as a function of examples. Thread-safe.

    With `has_effects`, each example is run exactly once, alone and in order.
    """

    def __init__(
        self,
        call: Callable[[Tensors, Sequence[str]], Tensors],
        shapes: RowShapes,
        batching: Batching,
        has_effects: bool,
    ) -> None:
        self.shapes = shapes
        self._call = call
        self._has_effects = has_effects
        self._batching = batching
        self._control: Tensors | None = None
        """The feeds of a row that has been answered."""

    def answer(self, examples: Sequence[Mapping[str, Any]]) -> tuple[list[Answer], str | None]:
        """An answer or an error for each example, and why they had to run singly, if they did."""
        answers: dict[int, Answer] = {}
        groups: dict[Hashable, list[tuple[int, Tensors]]] = {}
        for index, example in enumerate(examples):
            try:
                request = self.shapes.request(example)
            except BadInputError as error:
                answers[index] = error
            else:
                alone = self._has_effects or self.shapes.stacked.isdisjoint(request)
                layout = index if alone else merge.measure(request, {})[2]
                groups.setdefault(layout, []).append((index, request))

        call = _Chunk(self, check.TrialRecord(check.TRIALS if self._batching.batch_safe else 0))
        size = self._batching.batch_size
        doubtful: dict[int, tuple[Tensors, DecoderError]] = {}
        for group in groups.values():
            for start in range(0, len(group), size):
                indices, requests = zip(*group[start : start + size], strict=True)
                for index, request, share in zip(
                    indices, requests, call.shares(requests), strict=True
                ):
                    if not isinstance(share, DecoderError):
                        answers[index], self._control = self.shapes.answer(share), request
                    elif _is_of_the_input(share):
                        answers[index] = share
                    else:
                        doubtful[index] = request, share
        for index, doubt in doubtful.items():
            answers[index] = self._second_opinion(*doubt)
        return [answers[index] for index in range(len(examples))], call.trials.refuted or None

    def run(self, feeds: Tensors) -> Answer:
        """One run of the model. An error that the feeds may have caused is returned."""
        try:
            return self._call(feeds, self.shapes.fetch_keys)
        except (DeviceLostError, StoppedError):
            raise
        except Exception as raised:
            error = classify(raised, Phase.RUN)
        if isinstance(error, DeadlineError):
            raise StalledError(f"the device did not answer in time: {error}") from error
        if not isinstance(error, DecoderError):
            raise error
        # There is no use in looking for a row to blame while the model answers none.
        if not _is_of_the_input(error) and self._has_effects:
            raise error
        if not _is_of_the_input(error) and self._control:
            self._call(self._control, self.shapes.fetch_keys)
        return error

    def _second_opinion(self, request: Tensors, error: DecoderError) -> Answer:
        """A failure of the device or the memory is a row's own only if it repeats, while another
        row runs. Otherwise a resumed job would skip rows that have nothing wrong with them."""
        if self._control is None:
            raise error
        again = self.run(request)
        return again if isinstance(again, DecoderError) else self.shapes.answer(again)


def _is_of_the_input(error: DecoderError) -> bool:
    return isinstance(error, BadInputError) and not isinstance(error, CompileError)


@dataclasses.dataclass
class _Chunk:
    """Runs the batches of one call, and checks them against solo runs until trials have passed."""

    runner: BatchRunner
    trials: check.TrialRecord

    def shares(self, requests: Sequence[Tensors]) -> Sequence[Answer]:
        trials = self.trials
        # A trial would run both of two requests alone anyway.
        if trials.refuted or len(requests) <= (1 if trials.proven else 2):
            return [self.runner.run(request) for request in requests]
        outputs = self.runner.run(merge.merge(requests, {}, len(requests)))
        if isinstance(outputs, IncompleteFeedsError):
            return [outputs] * len(requests)
        if isinstance(outputs, DecoderError):
            half = len(requests) // 2
            return [*self.shares(requests[:half]), *self.shares(requests[half:])]
        shares = merge.split(outputs, [1] * len(requests), len(requests)) or []
        trials.refuted = check.why_not_split(outputs, len(requests)) or ""
        if not (trials.refuted or trials.proven):
            other = check.last_unlike_first(shares)
            mismatches = (self._mismatch(requests[i], shares[i]) for i in (0, other or -1))
            trials.refuted = next(filter(None, mismatches), "")
            trials.passed += other is not None
        return self.shares(requests) if trials.refuted else shares

    def _mismatch(self, request: Tensors, share: Tensors) -> str | None:
        alone = self.runner.run(request)
        if isinstance(alone, DecoderError):
            return "a row that runs in a batch fails alone"
        return check.why_different(alone, share)
