"""Ranks a dataset's scores by `--best_metric`, for `--patience` and `--on_score`."""

from collections.abc import Sequence
from typing import Any

from heartbeat.errors import BadInputError
from predictor.checkpoints.rank import Ranking
from predictor.checkpoints.scores import EVAL_METRIC_PREFIX, Score
from runner.decode.dataset import Dataset
from runner.decode.settings import DecodeSettings


class Patience:
    """Counts the scores since the best one. Scores that a resumed trainer abandoned compete too."""

    def __init__(self, settings: DecodeSettings, datasets: Sequence[Dataset]) -> None:
        self._settings = settings
        self._datasets = datasets
        self.dataset = next(dataset for dataset in datasets if dataset.is_ranked)
        best, direction = self.dataset.queue.best, settings.best_lower_is_better
        self.ranking = best.ranking if best else Ranking.of(settings.ranked_metric, direction)
        self.scores_since_best = 0

    def update(self) -> None:
        if self._settings.patience:
            self.scores_since_best = self.ranking.scores_since_best(
                *self._competitors(self.dataset)
            )

    @property
    def has_run_out(self) -> bool:
        """It is false until every dataset has caught up with the ranked one."""
        if not 0 < self._settings.patience <= self.scores_since_best:
            return False
        newest = self.dataset.results.newest_step or 0
        return not any(dataset.queue.waits_up_to(newest) for dataset in self._datasets)

    def hook_fields(self, dataset: Dataset, step: int) -> dict[str, Any]:
        """The fields that tell `--on_score` how the score at `step` ranks."""
        live, abandoned, tag = self._competitors(dataset)
        ranked = self.ranking.best_of([*abandoned, *live], tag)
        return {
            "is_best": bool(ranked) and ranked[0] is dataset.results.scores.get(step),
            "scores_since_best": self.ranking.scores_since_best(live, abandoned, tag),
        }

    def _competitors(self, dataset: Dataset) -> tuple[list[Score], list[Score], str]:
        """The live scores, the abandoned scores, and the metric's name in them."""
        metric, results = self.ranking.metric, dataset.results
        tag = metric.removeprefix(EVAL_METRIC_PREFIX) if self._settings.ranks_by_loss else metric
        scores = results.scores
        if scores and not any(tag in score.metrics for score in scores.values()):
            valid = ", ".join(scores[max(scores)].metrics)
            raise BadInputError(f"--best_metric={metric} is not a metric; use one of: {valid}")
        live = [score for score in scores.values() if score.step not in results.abandoned]
        abandoned = [*results.replaced, *(scores[s] for s in results.abandoned & scores.keys())]
        return live, abandoned, tag
