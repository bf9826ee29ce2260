"""`--mean_of`: a dataset whose score is the mean of some metrics of the others."""

import collections
import math
import os
import statistics
import threading
from collections.abc import Sequence
from typing import Any

from heartbeat.errors import BadInputError, UnreadableCheckpointError, UnscorableError
from heartbeat.monitor import Monitor
from predictor import files
from predictor.checkpoints.layouts import same_fingerprint
from predictor.checkpoints.scores import Score, read_outputs
from predictor.models import params_text
from runner import measures
from runner.decode.results import Publisher, Result, Results
from runner.decode.scorers import Scorer, ScoringRequest, ScoringTask
from runner.supervisor import Supervisor

_SHOWN = ("source", "target", "answer")


class _NoModel:
    """The ScoringInstance of a scorer that runs nothing."""

    lost, is_compiled = False, True

    def prepare(self) -> None: ...

    def close(self) -> None: ...


class MeanScorer(Scorer):
    """It is the job's last scorer, so it gets each checkpoint after the `others`."""

    def __init__(
        self, task: ScoringTask, monitor: Monitor, stop: threading.Event, others: Sequence[Scorer]
    ) -> None:
        super().__init__(task, monitor, stop)
        by_name = {each.task.dataset: each for each in others if not each.task.is_of_the_loss}
        terms = task.settings.mean_terms
        self._terms = [(by_name[dataset], metric) for dataset, metric in terms]
        for scorer, metric in self._terms:
            if scorer.metric_names is not None:
                _require_metric(scorer, metric, scorer.metric_names)
        self.name, self.engine = others[0].name, others[0].engine
        self.first_step = max(scorer.first_step for scorer, _ in self._terms)
        self.max_steps = min(scorer.max_steps for scorer, _ in self._terms)
        if all(scorer.base_fingerprint for scorer, _ in self._terms):
            self.base_fingerprint = self._terms[0][0].base_fingerprint
        named = ",".join(sorted(f"{dataset}/{metric}" for dataset, metric in terms))
        self.params = params_text.written({"scorer": "a mean", "scorer.metrics": named})

    @property
    def knows_its_examples(self) -> bool:
        """Only this process has the other datasets' scores."""
        return False

    def begin(self, results: Publisher) -> None:
        super().begin(results)
        assert isinstance(results, Results)
        if any(
            _is_stale(mean, _scores_of(scorer).get(mean.step))
            for mean in results.scores.values()
            for scorer, _ in self._terms
        ):
            results.start_again("are means of scores that have since been set aside")

    def new_instance(self, supervisor: Supervisor) -> _NoModel:
        return _NoModel()

    def measure(self, instance: _NoModel, request: ScoringRequest) -> tuple[Result, Any]:
        self._wait_for(request.earlier)
        began, parts = self._monitor.clock(), []
        for scorer, metric in self._terms:
            score = _scores_of(scorer).get(request.checkpoint.step)
            if not score or not same_fingerprint(
                score.fingerprint or request.fingerprint, request.fingerprint
            ):
                raise UnreadableCheckpointError(f"it has no score on {scorer.task.dataset} yet")
            _require_metric(scorer, metric, list(score.quality))
            parts.append((scorer.task, metric, score))
        name = self._settings.mean_metric
        mean = statistics.fmean(score.metrics[metric] for _, metric, score in parts)
        outputs = _outputs(parts, name)
        return self._result(request, {name: mean}, outputs, self._monitor.clock() - began), {}


def _scores_of(scorer: Scorer) -> dict[int, Score]:
    assert isinstance(scorer._results, Results)
    return scorer._results.scores


def _is_stale(mean: Score, part: Score | None) -> bool:
    """Whether a score that went into the mean is gone, or has been made again."""
    if part is None:
        return True
    is_newer = (part.time or 0) > (mean.time or 0)
    return is_newer and same_fingerprint(part.fingerprint, mean.fingerprint)


def _require_metric(scorer: Scorer, metric: str, names: Sequence[str]) -> None:
    if metric not in names:
        raise UnscorableError(
            f"--mean_of names {metric}, and {scorer.task.dataset} has only {', '.join(names)}"
        )


def _outputs(parts: Sequence[tuple[ScoringTask, str, Score]], name: str) -> list[tuple[str, Any]]:
    """Every example with its share of the mean, scaled so that the shares average to the mean.

    There are none unless each metric is itself a mean over examples, which BLEU is not.
    """
    shares: dict[tuple[str, int], float] = collections.defaultdict(float)
    shown = {}
    for task, metric, score in parts:
        if not score.outputs:
            return []
        try:
            with files.as_os_errors():
                keys, rows = zip(
                    *read_outputs(os.path.join(task.directory, score.outputs)), strict=True
                )
        except (OSError, BadInputError) as error:
            raise UnreadableCheckpointError(f"{task.dataset} has lost its outputs") from error
        amounts = measures.shares_of(metric, rows)
        if not (
            amounts
            and math.isclose(sum(amounts), score.metrics[metric], rel_tol=1e-4, abs_tol=1e-7)
        ):
            return []
        for index, (key, row, amount) in enumerate(zip(keys, rows, amounts, strict=True)):
            shares[task.dataset, index] += amount / len(parts)
            fields = {field: row[field] for field in _SHOWN if field in row}
            shown[task.dataset, index] = f"{task.dataset}/{key}", fields
    return [(key, fields | {name: shares[at] * len(shown)}) for at, (key, fields) in shown.items()]
