"""TensorFlow Serving's request metrics, under its names and in its microseconds."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from heartbeat.metrics import Metrics, places_among
from runner.serve.errors import Code

_PREFIX = ":tensorflow:serving:"
_MICROSECONDS = [10 * 1.8**power for power in range(33)]
_EXAMPLES = [float(1 << power) for power in range(15)]

Labels = tuple[str, ...]


class _Buckets:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts: dict[Labels, list[float]] = collections.defaultdict(
            lambda: [0] * (len(bounds) + 2)
        )
        """A count for each bound, then the count beyond the last bound, and then the sum."""

    def observe_all(self, labels: Labels, values: Sequence[float]) -> None:
        counts = self.counts[labels]
        for place, count in places_among(self.bounds, values):
            counts[place] += count
        counts[-1] += sum(values)

    def family(self, name: str, about: str, *label_names: str) -> Metric:
        family = Metric(_PREFIX + name, about, "histogram")
        for values, counts in list(self.counts.items()):
            *counts, total = counts
            labels = dict(zip(label_names, values, strict=True))
            bounds = [*map(floatToGoString, self.bounds), "+Inf"]
            for bound, count in zip(bounds, itertools.accumulate(counts), strict=True):
                family.add_sample(f"{family.name}_bucket", {**labels, "le": bound}, count)
            family.add_sample(f"{family.name}_sum", labels, total)
            family.add_sample(f"{family.name}_count", labels, sum(counts))
        return family


class ServingMetrics(Collector):
    """Only the event loop writes these, so they need no lock. Unknown models count under ""."""

    def __init__(self, ours: Metrics) -> None:
        self._ours = ours
        self._requests: dict[tuple[str, Code], int] = collections.defaultdict(int)
        self._logged: dict[tuple[str, Code], int] = collections.defaultdict(int)
        self._latency = _Buckets(_MICROSECONDS)
        self._runtime = _Buckets(_MICROSECONDS)
        self._examples = _Buckets(_EXAMPLES)

    def note_requests(
        self, model: str, api: str, entry: str, status: Code, seconds: Sequence[float]
    ) -> None:
        self._requests[model, status] += len(seconds)
        if status is Code.OK:
            self._latency.observe_all((model, api, entry), [each * 1e6 for each in seconds])

    def note_runs(self, model: str, api: str, seconds: Sequence[float]) -> None:
        labels = model, api[0].upper() + api[1:], "TF1"
        self._runtime.observe_all(labels, [each * 1e6 for each in seconds])

    def note_examples(self, model: str, count: int) -> None:
        self._examples.observe_all((model,), [count])

    def note_logged(self, model: str, status: Code) -> None:
        self._logged[model, status] += 1

    def count_of(self, name: str) -> int:
        """The total of a counter, by its name with slashes or with colons."""
        wanted = name.replace("/", ":")
        samples = (sample for family in self.collect() for sample in family.samples)
        return int(sum(sample.value for sample in samples if sample.name == wanted))

    def collect(self) -> Iterator[Metric]:
        requests, logged = (
            {(model, code.name): count for (model, code), count in list(each.items())}
            for each in (self._requests, self._logged)
        )
        examples = {labels: counts[-1] for labels, counts in list(self._examples.counts.items())}
        sizes = (sample for family in self._ours.batch_size.collect() for sample in family.samples)
        runs: dict[Labels, float] = {(): sum(s.value for s in sizes if s.name.endswith("_count"))}
        yield _counter("request_count", "Requests.", requests, "model_name", "status")
        yield _counter("request_log_count", "Logged ones.", logged, "model_name", "status_code")
        yield _counter("request_example_count_total", "tf.Examples.", examples, "model")
        yield _counter("batching_session:wrapped_run_count", "Runs of a model.", runs)
        about = "Microseconds of a request that succeeded."
        yield self._latency.family("request_latency", about, "model_name", "API", "entrypoint")
        about = "Microseconds in the queue and the model."
        yield self._runtime.family("runtime_latency", about, "model_name", "API", "runtime")
        yield self._examples.family("request_example_counts", "tf.Examples in a request.", "model")
        yield self._queuing()

    def _queuing(self) -> Metric:
        """Converts our histogram of queue times, summed over all signatures."""
        name = f"{_PREFIX}batching_session:queuing_latency"
        totals: dict[tuple[str, str], float] = collections.defaultdict(float)
        for sample in (s for family in self._ours.request_queue.collect() for s in family.samples):
            totals[sample.name.rpartition("_")[2], sample.labels.get("le", "")] += sample.value
        family = Metric(name, "Microseconds that a request waited.", "histogram")
        for (kind, bound), value in totals.items():
            labels = {"thread_pool_name": "batch_threads"}
            if bound:
                labels["le"] = floatToGoString(round(float(bound) * 1e6, 3))
            if kind != "created":
                family.add_sample(f"{name}_{kind}", labels, value * (1e6 if kind == "sum" else 1))
        return family


def _counter(name: str, about: str, values: Mapping, *label_names: str) -> Metric:
    """Untyped, since the client library would add `_total` to the name of a counter."""
    family = Metric(_PREFIX + name, about, "unknown")
    for labels, value in values.items():
        family.add_sample(family.name, dict(zip(label_names, labels, strict=True)), value)
    return family
