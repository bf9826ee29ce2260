"""Which checkpoint is best. Every command decides it here."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from heartbeat.errors import BadInputError
from predictor.checkpoints.scores import Score

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LOWER_IS_BETTER = frozenset(
    """cer del der distance eer err error errors fid ins loss mae mse nll perplexity ppl pplx rmse
    sub ter wer xent""".split()  # noqa: SIM905
)


def sounds_like_a_cost(metric: str) -> bool:
    """Whether lower is better, to judge by a word of the name. Lingvo's metrics do not say."""
    return any(word.lower() in _LOWER_IS_BETTER for word in _WORDS.findall(metric))


class RankingError(BadInputError):
    """The scores do not say which checkpoint is best."""


@dataclasses.dataclass(frozen=True)
class Ranking:
    """A metric and its direction."""

    metric: str
    lower_is_better: bool
    is_stated: bool = dataclasses.field(default=False, compare=False)
    """Whether somebody gave the direction."""

    @classmethod
    def of(
        cls, metric: str, lower_is_better: bool | None = None, kept_by: "Ranking | None" = None
    ) -> "Ranking":
        """The direction is the one given, or the one that `kept_by` was given, or the name's."""
        if lower_is_better is not None:
            return cls(metric, lower_is_better, is_stated=True)
        if kept_by and kept_by.metric == metric and kept_by.is_stated:
            return kept_by
        return cls(metric, sounds_like_a_cost(metric))

    def best_first(self, values: Mapping[int, float]) -> list[int]:
        """The earlier step wins a tie. A value that is not finite does not rank."""
        return sorted(
            (step for step, value in values.items() if math.isfinite(value)),
            key=lambda step: self.key(step, values[step]),
        )

    def best_of(self, scores: Iterable[Score], tag: str = "") -> list[Score]:
        """As `best_first`, for scores that may share a step. `tag` is their name for the metric.

        A base does not rank, since it is what the run's checkpoints are compared with.
        """
        tag = tag or self.metric
        scores = (score for score in scores if not score.is_of_the_base)
        finite = (score for score in scores if math.isfinite(score.metrics.get(tag, math.nan)))
        return sorted(finite, key=lambda score: self.key(score.step, score.metrics[tag]))

    def scores_since_best(self, live: Sequence[Score], abandoned: Sequence[Score], tag: str) -> int:
        """How many scores of the live line came after the best. If none is finite, all count."""
        live = [score for score in live if tag in score.metrics and not score.is_of_the_base]
        if not (ranked := self.best_of([*live, *abandoned], tag)):
            return len(live)
        if (best := ranked[0]) in live:
            return sum(score.step > best.step for score in live)
        return sum((score.time or 0) > (best.time or 0) for score in live)

    def key(self, step: int, value: float) -> tuple[float, int]:
        return value if self.lower_is_better else -value, step

    def __str__(self) -> str:
        return f"the {'lowest' if self.lower_is_better else 'highest'} {self.metric}"

    def explained(self) -> str:
        flag = "--nobest_lower_is_better" if self.lower_is_better else "--best_lower_is_better"
        why = "as asked" if self.is_stated else f"to judge by its name; {flag} turns that round"
        return f"best means {self} ({why})"


def score_label(labels: Collection[str], dataset: str, task: str) -> str | None:
    """The `<dataset>[_<task>]` whose scores count, or None if there is none yet."""
    suffix = f"_{task}" if task else ""
    wanted = (dataset or "dev").lower() + suffix
    matches = [label for label in labels if label.lower() == wanted.lower()]
    if matches or dataset:
        return matches[0] if matches else None
    others = [label for label in labels if label.endswith(suffix)]
    if len(others) > 1:
        raise RankingError(f"there are scores for {', '.join(others)}; pick one with --dataset")
    return others[0] if others else None
