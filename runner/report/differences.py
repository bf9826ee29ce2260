"""How two checkpoints' scores differ, and whether that is more than chance.

Nothing records how a task or a scorer computed a metric. So a metric is tested only if some known
measure, applied to the stored outputs, gives both of its stored scores again.
"""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from predictor.checkpoints.scores import Score
from runner import measures
from runner.measures import Measure, Row
from runner.report import bootstrap
from runner.report.fields import fields_of

EXACT_ANSWERS = "exact answers"
"""What is tested when no metric can be."""

_MOST_TEXTS = 50_000
_MOST_FIELDS = 16
_SCALES = (1, 100, 0.01)


@dataclasses.dataclass(frozen=True)
class Difference:
    metric: str
    before: float
    after: float
    lower_is_better: bool
    uncertainty: bootstrap.Uncertainty | None = None

    @property
    def gain(self) -> float:
        """0 if either is not a number."""
        gain = self.before - self.after if self.lower_is_better else self.after - self.before
        return 0.0 if math.isnan(gain) else gain

    @property
    def is_a_gain(self) -> bool:
        return self.gain > 0

    @property
    def tone(self) -> str:
        """ "good" or "bad", unless the change may be chance."""
        if not self.gain or (self.uncertainty and not self.uncertainty.is_real):
            return ""
        return "good" if self.is_a_gain else "bad"

    @property
    def figures(self) -> str:
        change, known = f"{self.after - self.before:+.3g}", self.uncertainty
        if not known:
            return change
        p = "p < 0.001" if known.p < 0.001 else f"p = {known.p:.2g}"
        return f"{change}, 95% interval {known.low:+.3g} to {known.high:+.3g}, {p}"

    def verdict(self, before: str, after: str) -> str:
        """Of one that was tested, given what to call the two."""
        if not (self.uncertainty and self.uncertainty.is_real):
            return f"{after} cannot be told from {before}"
        return f"{after} is {'better' if self.is_a_gain else 'worse'} than {before}"


class Statistics(NamedTuple):
    """One metric's row of numbers for each example, on both sides."""

    old: np.ndarray
    new: np.ndarray
    value: Callable[[np.ndarray], float]
    """The metric, from the sum of some rows."""

    def effects(self, indices: Iterable[int]) -> Iterator[float]:
        """How far each of these examples moves the score, with the others as on either side."""
        before, after = self.old.sum(0), self.new.sum(0)
        rest = self.value(after) - self.value(before)
        for index in indices:
            change = self.new[index] - self.old[index]
            if not change.any():
                yield 0.0
            else:
                yield (self.value(before + change) - self.value(after - change) + rest) / 2


class PairedOutputs:
    """Two checkpoints' outputs on the same examples, in one order."""

    def __init__(
        self,
        keys: Sequence[tuple[str, int]],
        old: Sequence[Any],
        new: Sequence[Any],
        answer: str | None,
        reference: str | None,
    ) -> None:
        self.keys = keys
        """Each example's key, and how many have had that key up to it."""
        self._sides = old, new
        self._names = answer, reference

    def field(self, name: str) -> list[Any]:
        """Each example's value of a field of the later outputs, or None."""
        return [each.get(name) if isinstance(each, dict) else None for each in self._sides[1]]

    @functools.cached_property
    def _rows(self) -> list[list[Row]]:
        """Empty unless every example has an answer, and the same target on both sides."""
        try:
            old, new = ([self._row(value) for value in side] for side in self._sides)
        except KeyError:
            return []
        return [old, new] if [r["target"] for r in old] == [r["target"] for r in new] else []

    def _row(self, value: Any) -> Row:
        if isinstance(value, dict) and "answer" in value and "target" in value:
            return value
        fields = fields_of(value)
        answer, target = (fields[name or ""] for name in self._names)
        plain = (list(each) if isinstance(each, tuple) else each for each in (answer, target))
        return dict(zip(("answer", "target"), plain, strict=True))

    def statistics(self, metric: str, old: Score, new: Score) -> Statistics | None:
        """None unless the outputs give both scores again."""
        stored = old.metrics.get(metric, math.nan), new.metrics.get(metric, math.nan)
        if not all(map(math.isfinite, stored)):
            return None
        for measure, sides in self._candidates(metric, old.signatures or {}):
            # A user's outputs may hold anything.
            with contextlib.suppress(TypeError, ValueError, KeyError, AttributeError, IndexError):
                statistics = [measure.statistics(side) for side in sides]
                values = np.array([measure.value(each.sum(0)) for each in statistics])
                for scale in _SCALES:
                    if np.allclose(values * scale, stored, rtol=1e-4, atol=1e-7):
                        value = functools.partial(_scaled, measure, scale)
                        return Statistics(statistics[0], statistics[1], value)
        return None

    def exact_answers(self) -> Difference | None:
        if not self._rows or isinstance(self._rows[0][0]["answer"], float):
            return None
        measure = measures.named(["exact_match"])["exact_match"]
        old, new = map(measure.statistics, self._rows)
        before, after = measure.value(old.sum(0)), measure.value(new.sum(0))
        return Difference(
            EXACT_ANSWERS, before, after, False, bootstrap.paired(old, new, measure.value)
        )

    def _candidates(
        self, metric: str, signatures: Mapping[str, str]
    ) -> Iterator[tuple[Measure, Sequence[Sequence[Any]]]]:
        words = [metric, *re.findall("[a-z]+", metric.lower())]
        tokenizer = re.search(r"tok:(\w+)", signatures.get(metric, ""))
        is_known = tokenizer and tokenizer[1] in measures.BLEU_TOKENIZERS
        named = None if signatures.get(metric) else measures.of_outputs(metric, self._sides[0][0])
        if named and (named.takes != "text" or len(self._sides[0]) <= _MOST_TEXTS):
            yield named, self._sides
        if self._rows:
            names = [*(word for word in words if word in measures.NAMES), "exact_match"]
            found = measures.named(names, tokenizer[1] if tokenizer and is_known else "13a")
            own = [measures.lingvos_bleu()] if "bleu" in words and not tokenizer else []
            for measure in (*own, *found.values(), _WRONG_ANSWERS):
                if measure.takes != "text" or len(self._rows[0]) <= _MOST_TEXTS:
                    yield measure, self._rows
        first = self._sides[0][0]
        if isinstance(first, dict) and {"loss", "tokens"} <= first.keys():
            for measure in measures.named(["loss", "perplexity"]).values():
                yield measure, self._sides
        numeric = first.items() if isinstance(first, dict) else [(None, first)]
        for name in [k for k, v in numeric if isinstance(v, int | float)][:_MOST_FIELDS]:
            yield measures.mean_of("numbers", functools.partial(_amount, name)), self._sides


_WRONG_ANSWERS = measures.mean_of("labels", lambda row: (row["answer"] != row["target"], 1))


def _amount(name: str | None, value: Any) -> tuple[float, float]:
    return value if name is None else value[name], 1


def _scaled(measure: Measure, scale: float, totals: np.ndarray) -> float:
    return measure.value(totals) * scale


def differences(
    directions: Mapping[str, bool], old: Score, new: Score, statistics: Mapping[str, Statistics]
) -> list[Difference]:
    """For the metrics that both have. `directions` say whether lower is better."""
    return [
        Difference(
            *(metric, old.metrics[metric], new.metrics[metric], lower_is_better),
            bootstrap.paired(*statistics[metric]) if metric in statistics else None,
        )
        for metric, lower_is_better in directions.items()
        if metric in old.metrics and metric in new.metrics
    ]
