"""The recent past of a Monitor's latency histograms, which themselves only count from the start."""

import collections
import dataclasses
import itertools
import math
import threading
from collections.abc import Mapping, Sequence

from prometheus_client import Histogram

from heartbeat.metrics import SECONDS, Metrics

SAMPLE_SECONDS = 10.0
SAMPLES = 60


@dataclasses.dataclass(frozen=True)
class Totals:
    """Observations at or below each bound of SECONDS, then all of them; and their sum."""

    counts: Sequence[float] = (0.0,) * (len(SECONDS) + 1)
    total: float = 0.0

    @property
    def count(self) -> float:
        return self.counts[-1]

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None

    def since(self, earlier: "Totals") -> "Totals":
        counts = [now - then for now, then in zip(self.counts, earlier.counts, strict=True)]
        return Totals(counts, self.total - earlier.total)

    def quantile(self, share: float) -> float | None:
        """Interpolated within a bucket, as Prometheus does."""
        if not self.count:
            return None
        rank, low, below = share * self.count, 0.0, 0.0
        for high, count in zip(SECONDS, self.counts, strict=False):
            if count >= rank:
                # No observation exceeds the sum of all, which helps when there are few.
                return min(low + (high - low) * (rank - below) / (count - below), self.total)
            low, below = high, count
        return low


def tallies(histogram: Histogram) -> dict[tuple[str, ...], Totals]:
    """The series that have observations, by the values of their labels."""
    counts = collections.defaultdict(list)
    totals = {}
    for family in histogram.collect():
        for sample in family.samples:
            labels = tuple(value for name, value in sample.labels.items() if name != "le")
            if sample.name.endswith("_bucket"):
                counts[labels].append(sample.value)
            elif sample.name.endswith("_sum"):
                totals[labels] = sample.value
    return {
        labels: Totals(counts[labels], totals[labels]) for labels in totals if counts[labels][-1]
    }


@dataclasses.dataclass(frozen=True)
class Latency:
    name: str
    detail: str
    recent: Totals
    means: Sequence[float | None]
    """For each interval of the window, oldest first."""

    @property
    def bars(self) -> list[tuple[int, float]]:
        """The place and relative height of each interval that had observations."""
        tallest = max(filter(None, self.means), default=math.inf)
        first = SAMPLES - len(self.means)
        return [(first + i, m / tallest) for i, m in enumerate(self.means) if m is not None]


class Latencies:
    """Remembers the last SAMPLES calls of `sample`. Thread-safe."""

    def __init__(self, metrics: Metrics) -> None:
        self._histograms = {
            "heartbeat": metrics.heartbeat_latency,
            "request": metrics.request_latency,
            "queue": metrics.request_queue,
            "compute": metrics.request_compute,
            "predict": metrics.predict_latency,
            "first token": metrics.time_to_first_token,
            "between tokens": metrics.time_between_tokens,
        }
        self._lock = threading.Lock()
        self._past: collections.deque[Mapping[tuple[str, ...], Totals]] = collections.deque(
            [{}], SAMPLES
        )

    def sample(self) -> None:
        present = self._present()
        with self._lock:
            self._past.append(present)

    def recent(self) -> list[Latency]:
        with self._lock:
            moments = list(self._past)
        moments.append(self._present())
        latencies = []
        for key in moments[-1]:
            series = [moment.get(key, Totals()) for moment in moments]
            means = [now.since(then).mean for then, now in itertools.pairwise(series)]
            detail = " · ".join(filter(None, key[1:]))
            latencies.append(Latency(key[0], detail, series[-1].since(series[0]), means))
        return latencies

    def requests(self, seconds: float) -> dict[tuple[str, ...], float]:
        """How many requests ended in about the last `seconds`, by subgraph and status."""
        with self._lock:
            then = list(self._past)[-round(seconds / SAMPLE_SECONDS) :][0]
        return {
            labels: now.count - then.get(("request", *labels), Totals()).count
            for labels, now in tallies(self._histograms["request"]).items()
        }

    def _present(self) -> dict[tuple[str, ...], Totals]:
        return {
            (name, *labels): tally
            for name, histogram in self._histograms.items()
            for labels, tally in sorted(tallies(histogram).items())
        }
