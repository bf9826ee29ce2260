"""The word and the colour at the top of the status page. They follow Prometheus's alert rules."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from heartbeat.monitor import Backlog, ModelState

# These three are those of the alert DecoderRequestErrors, in configs/prometheus/rules.yml.
NOT_FAILURES = frozenset(
    """OK CANCELLED INVALID_ARGUMENT NOT_FOUND FAILED_PRECONDITION OUT_OF_RANGE UNAUTHENTICATED
    PERMISSION_DENIED UNIMPLEMENTED""".split()  # noqa: SIM905
)
FAILING_SHARE = 0.01
FAILING_SECONDS = 300.0


@dataclasses.dataclass(frozen=True)
class Condition:
    label: str
    tone: str
    """The class in the style sheet: "good", "warn", "bad" or "plain"."""


HEALTHY = Condition("Healthy", "good")
FINISHED = Condition("Finished", "good")
STOPPED = Condition("Stopped", "plain")
FAILED = Condition("Failed", "bad")


@dataclasses.dataclass(frozen=True)
class Requests:
    """The recent requests for one subgraph."""

    subgraph: str
    by_status: Mapping[str, float]

    @property
    def count(self) -> float:
        return sum(self.by_status.values())

    @property
    def failures(self) -> dict[str, float]:
        """By status. A caller's own mistake, or its leaving, is not the server's failure."""
        return {s: count for s, count in self.by_status.items() if count and s not in NOT_FAILURES}

    @property
    def failed(self) -> float:
        return sum(self.failures.values())

    @property
    def is_failing(self) -> bool:
        return self.failed > self.count * FAILING_SHARE


def by_subgraph(counts: Mapping[tuple[str, ...], float]) -> list[Requests]:
    """Groups `counts`, whose keys are a subgraph and a status."""
    grouped: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for (subgraph, status), count in sorted(counts.items()):
        grouped[subgraph][status] = count
    return [Requests(*each) for each in grouped.items()]


def condition_of(
    faults: Sequence[str],
    holds: Sequence[str],
    requests: Iterable[Requests],
    models: Collection[ModelState],
    backlogs: Collection[Backlog],
    has_refused_config: bool,
    cannot_read: bool,
    has_scoring_failed: bool = False,
) -> Condition:
    """The gravest thing that is true of a running job."""
    down = sum(model.step is None for model in models)
    rollouts = [model.rollout[0] for model in models if model.rollout]
    gravest_first = (
        (faults, "Unhealthy", "bad"),
        (holds, "Not ready", "warn"),
        (down, f"{down} of {len(models)} models not ready", "bad"),
        (any(each.is_failing for each in requests), "Requests failing", "bad"),
        (has_scoring_failed, "Scoring failed", "bad"),
        (cannot_read, "Storage failing", "warn"),
        (any(model.trouble for model in models), "A model has trouble", "warn"),
        (has_refused_config, "Config refused", "warn"),
        ("rolled back" in rollouts, "Rolled back", "warn"),
        (any(backlog.rejected for backlog in backlogs), "Checkpoint rejected", "warn"),
        (any(backlog.lost for backlog in backlogs), "Checkpoint lost", "warn"),
    )
    return next((Condition(label, tone) for is_so, label, tone in gravest_first if is_so), HEALTHY)
