"""A call whose keys and options were looked up once."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tf1

from heartbeat.metrics import Metrics
from predictor.engines.calls import Call
from predictor.engines.instance import Plan
from predictor.live import LiveInstance
from predictor.models.graphs.graph import ModelGraph
from predictor.tensors.signature import Signature
from predictor.tensors.specs import BadFeedError

log = logging.getLogger(__name__)


class Sampler:
    """Picks one call in `every` to be traced, and hands its RunMetadata to `on_trace`."""

    def __init__(self, every: int, on_trace: Callable[[str, Any], None]) -> None:
        self._every, self._on_trace = every, on_trace
        self._calls = itertools.count(1)

    def run(self, live: LiveInstance, subgraph: str, call: Call, values: Sequence[Any]) -> list:
        if next(self._calls) % self._every:
            return live.call(call, values, None)
        options, metadata = tf1.RunOptions.FromString(call.options), tf1.RunMetadata()
        # A full trace fails while any other profiler runs, and must not fail a passing caller.
        options.trace_level = tf1.RunOptions.SOFTWARE_TRACE
        results = live.call(call._replace(options=options.SerializeToString()), values, metadata)
        try:
            self._on_trace(subgraph, metadata)
        except Exception:
            # The caller whose turn it was has done nothing wrong.
            log.exception("on_trace failed")
        return results


class PreparedCall:
    """Fixed feeds, fetches and options. Get one from `Predictor.prepare`.

    It is thread-safe, and follows its Predictor from checkpoint to checkpoint.
    """

    def __init__(
        self,
        live: LiveInstance,
        graph: ModelGraph,
        subgraph: Signature,
        plan: Plan,
        feed_keys: Sequence[str],
        single: bool,
        metrics: Metrics,
        sampler: Sampler | None,
    ) -> None:
        self._live, self._graph, self._subgraph, self._plan = live, graph, subgraph, plan
        self._feed_keys = tuple(feed_keys)
        self._converters = [(spec.key, spec.convert) for spec in plan.feeds]
        self._single = single
        self._observe = metrics.predict_latency.labels(subgraph.name).observe
        self._errors = metrics.predict_errors
        self._sampler = sampler
        self._has_worked = False

    def __call__(self, *values: Any, run_metadata: Any = None) -> Any:
        """Runs on one value for each feed key, in order. Returns what `Run` would."""
        if len(values) != len(self._feed_keys):
            self._errors.labels(self._subgraph.name, BadFeedError.__name__).inc()
            raise BadFeedError(
                f"this call takes a value for each of {list(self._feed_keys)}, "
                f"but got {len(values)}"
            )
        return self._run(dict(zip(self._feed_keys, values, strict=False)), run_metadata)

    def _run(self, feeds: Mapping[str, Any], run_metadata: Any) -> Any:
        start = perf_counter()
        plan = self._plan
        try:
            values = []
            for key, convert in self._converters:  # Quicker than a comprehension, before 3.12.
                values.append(convert(feeds[key]))
            if self._sampler is None or run_metadata is not None:
                results = self._live.call(plan.call, values, run_metadata)
            else:
                results = self._sampler.run(self._live, self._subgraph.name, plan.call, values)
        except Exception as error:
            self._errors.labels(self._subgraph.name, type(error).__name__).inc()
            if isinstance(error, tf.errors.InvalidArgumentError):
                plan.explain(self._graph, self._subgraph, error)
            raise
        if not self._has_worked:
            self._has_worked = True
            self._live.note_example(plan.call, values)
        if not plan.in_order:
            results = plan.arrange(values, results)
        self._observe(perf_counter() - start)
        return results[0] if self._single else results
