"""Every Prometheus metric of the project. Labels never hold a step or a path."""

import bisect
import importlib.metadata
import platform
import threading
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from typing import ClassVar

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram

# From a 10 us call to a day's compile, about three buckets a decade.
SECONDS = (
    *(float(f"{m}e{e}") for e in range(-5, 2) for m in (1, 2.5, 5)),
    *(100.0, 300.0, 900.0, 1800.0, 3600.0, 7200.0, 21600.0, 86400.0),
)
SIZES = tuple(float(2**n) for n in range(12))


def package_version(name: str) -> str:
    """The installed version of a distribution, without importing it."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


class QuickHistogram(Histogram):
    """A small request is observed three times, where the library tries each bound in turn."""

    def observe(self, amount: float, exemplar: dict[str, str] | None = None) -> None:
        self._sum.inc(amount)
        self._buckets[bisect.bisect_left(self._upper_bounds, amount)].inc(1)

    def observe_all(self, amounts: Sequence[float]) -> None:
        self._sum.inc(sum(amounts))
        for place, count in places_among(self._upper_bounds, amounts):
            self._buckets[place].inc(count)


def places_among(bounds: Sequence[float], amounts: Sequence[float]) -> Iterator[tuple[int, int]]:
    """The buckets that `amounts` fall in, and how many in each."""
    ordered, done = sorted(amounts), 0
    while done < len(ordered):
        place = bisect.bisect_left(bounds, ordered[done])
        end = bisect.bisect_right(ordered, bounds[place]) if place < len(bounds) else len(ordered)
        yield place, end - done
        done = end


class Metrics:
    """The metrics of one registry. Get them with `Metrics.of`, since names register once."""

    _by_registry: ClassVar[MutableMapping[CollectorRegistry, "Metrics"]] = (
        weakref.WeakKeyDictionary()
    )
    _lock = threading.Lock()

    @classmethod
    def of(cls, registry: CollectorRegistry | None = None) -> "Metrics":
        """The metrics in `registry`, or in prometheus_client's default one."""
        registry = REGISTRY if registry is None else registry
        with cls._lock:
            if registry not in cls._by_registry:
                cls._by_registry[registry] = cls(registry)
            return cls._by_registry[registry]

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"decoder_{name}", about, labels, registry=registry)

        def gauge(name: str, about: str, *labels: str) -> Gauge:
            return Gauge(f"decoder_{name}", about, labels, registry=registry)

        def seconds(name: str, about: str, *labels: str) -> QuickHistogram:
            return QuickHistogram(
                f"decoder_{name}_seconds", about, labels, registry=registry, buckets=SECONDS
            )

        gauge(
            "build_info",
            "Always 1; labels give versions.",
            "version",
            "tensorflow",
            "lingvo",
            "python",
        ).labels(
            *map(package_version, ("tpu-decoder", "tensorflow", "lingvo")),
            platform.python_version(),
        ).set(1)

        self.heartbeat_latency = seconds("heartbeat_latency", "Time of one op on every task.")
        self.heartbeat_failures = counter("heartbeat_failures", "Beats that failed or timed out.")
        self.healthy = gauge("healthy", "1 while /healthz answers 200.")
        self.ready = gauge("ready", "1 while /readyz answers 200.")
        self.session_rebuilds = counter("session_rebuilds", "Sessions reopened after a loss.")
        self.phase_duration = seconds("phase_duration", "Time of each phase of the work.", "phase")

        self.checkpoints = counter("checkpoints", "Checkpoints handled, by outcome.", "outcome")
        self.checkpoints_waiting = gauge("checkpoints_waiting", "Checkpoints not yet handled.")
        self.checkpoints_rejected = gauge(
            "checkpoints_rejected", "Checkpoints unusable at present."
        )
        self.checkpoint_lag = gauge(
            "checkpoint_lag_steps", "Newest step on disk less the newest scored or served."
        )
        self.storage_errors = counter(
            "storage_errors", "Failed looks at the run, reads and writes."
        )
        self.score = gauge("score", "Scores of the newest scored checkpoint.", "dataset", "metric")
        self.examples = counter("examples", "Examples decoded.", "dataset")
        self.rows = counter("rows", "Rows of generate and predict, by outcome.", "outcome")

        self.predict_latency = seconds("predict_latency", "Time of one Predictor call.", "subgraph")
        self.predict_errors = counter(
            "predict_errors", "Predictor calls that raised.", "subgraph", "error"
        )

        self.request_latency = seconds(
            "request_latency", "Time of one request, start to end.", "subgraph", "status"
        )
        self.request_queue = seconds("request_queue", "Time a request waited.", "subgraph")
        self.request_compute = seconds("request_compute", "Time a request ran.", "subgraph")
        self.batch_size = Histogram(
            "decoder_batch_size", "Rows in one run.", ["subgraph"], registry=registry, buckets=SIZES
        )
        self.batching = gauge(
            "batching",
            "Always 1; labels say whether requests merge.",
            "subgraph",
            "state",
            "reason",
        )
        self._batching: dict[str, tuple[str, str]] = {}
        self.served_step = gauge("served_step", "Step of the checkpoint that answers requests.")
        self.swaps = counter("swaps", "Checkpoints that took over the traffic.")
        self.model_step = gauge("model_step", "Step that answers for each model.", "model")
        self.config_reloads = counter("config_reloads", "Changes of config, by outcome.", "outcome")
        self.config_refused = gauge("config_refused", "1 while the latest config is a refused one.")
        self.rollout = gauge(
            "rollout", "Always 1; labels give the latest rollout.", "model", "state", "reason"
        )
        self.rollouts = counter("rollouts", "Rollouts that ended.", "model", "state", "reason")
        self.rollout_requests = counter(
            "rollout_requests", "Requests that tried a new version.", "model", "outcome"
        )

        self.time_to_first_token = seconds("time_to_first_token", "From a request's arrival.")
        self.time_between_tokens = seconds("time_between_tokens", "Within one stream.")
        self.tokens = counter("tokens", "A language model's tokens, by kind.", "kind")
        self.streams = gauge("streams", "Completions that run, and that wait.", "state")
        self.streams_put_back = counter("streams_put_back", "Streams that gave up their blocks.")
        self.cache_blocks = gauge("cache_blocks", "Blocks of the attention cache.", "state")

    def show_batching(self, subgraph: str, state: str, reason: str) -> None:
        """Replaces the subgraph's one series. `reason` must be one of a few fixed texts."""
        with self._lock:
            shown = self._batching.get(subgraph)
            if shown == (state, reason):
                return
            if shown:
                self.batching.remove(subgraph, *shown)
            self._batching[subgraph] = state, reason
            self.batching.labels(subgraph, state, reason).set(1)

    def forget_batching(self, prefix: str) -> None:
        with self._lock:
            for subgraph in [name for name in self._batching if name.startswith(prefix)]:
                self.batching.remove(subgraph, *self._batching.pop(subgraph))
