"""Turns one checkpoint's decoded batches into metrics and outputs, by the task's own methods."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf1
from lingvo.core import metrics as lingvo_metrics

from heartbeat.errors import BadInputError
from heartbeat.monitor import Monitor
from predictor.models.user_code import model_code
from runner.decode.lingvo.program import Batch

_UNCOUNTED_BATCHES_AT_MOST = 1000
_TOTALS = ("num_predictions", "num_words")


@dataclasses.dataclass
class Tally:
    """The metrics and outputs of the batches that have been post-processed so far."""

    metrics: Mapping[str, Any]
    outputs: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    extra_summaries: list[tf1.Summary] = dataclasses.field(default_factory=list)

    @property
    def examples(self) -> float:
        return float(self.metrics["num_samples_in_batch"].total_value)

    def summaries(self, seconds: float | None) -> list[tf1.Summary]:
        """The metrics, in the order of Lingvo's score file. With `seconds`, also the speed."""
        with model_code("summarising the metrics"):
            named = {name: metric.Summary(name) for name, metric in self.metrics.items()}
        speed = {} if seconds is None else {"examples/sec": self.examples / max(seconds, 1e-9)}
        for name, value in {**speed, "total_samples": self.examples}.items():
            named[name] = lingvo_metrics.CreateScalarSummary(name, value)
        return [named[name] for name in sorted(named) if isinstance(named[name], tf1.Summary)]


class LossTask:
    """Has a task's decoding methods, but averages its eval metrics, as Lingvo's evaler does."""

    def __init__(self, task: Any) -> None:
        self._names = list(task.eval_metrics)

    def CreateDecoderMetrics(self) -> dict[str, Any]:
        return {name: lingvo_metrics.AverageMetric() for name in self._names}

    def PostProcessDecodeOut(self, outputs: Mapping[str, Any], metrics: Mapping[str, Any]) -> None:
        for name, (value, weight) in outputs.items():
            metrics[name].Update(value, weight)
            if name in _TOTALS:
                metrics[name].total_weight = 1.0

    def DecodeFinalize(self, arguments: Any) -> None:
        """A loss has no outputs to write."""


def post_process(
    task: Any,
    batches: Iterable[Batch],
    samples: int,
    monitor: Monitor,
    limit: float,
    on_progress: Callable[[float], None],
) -> Tally:
    """Post-processes batches, each within `limit` s, until there are `samples` or no more."""
    with model_code("CreateDecoderMetrics"):
        result = Tally(task.CreateDecoderMetrics())
    uncounted = 0
    for batch in batches:
        before = result.examples
        with monitor.phase("post_process", limit=limit), model_code("PostProcessDecodeOut"):
            returned = task.PostProcessDecodeOut(batch.outputs, result.metrics) or ()
            pairs = list(returned.items() if isinstance(returned, dict) else returned)
            result.outputs += [pair for pair in pairs if not isinstance(pair[1], tf1.Summary)]
        if not before:
            result.extra_summaries += map(_without_scalars, batch.summaries)
            result.extra_summaries += [v for _, v in pairs if isinstance(v, tf1.Summary)]
        on_progress(result.examples)
        if 0 < samples <= result.examples:
            break
        uncounted = uncounted + 1 if result.examples == before else 0
        if uncounted > _UNCOUNTED_BATCHES_AT_MOST:
            raise BadInputError("PostProcessDecodeOut does not update num_samples_in_batch")
    if not result.examples:
        raise BadInputError("there were no examples, or num_samples_in_batch did not count them")
    return result


def _without_scalars(serialized: bytes) -> tf1.Summary:
    values = tf1.Summary.FromString(serialized).value
    return tf1.Summary(value=[value for value in values if not value.HasField("simple_value")])
