"""What a job tells the outside about itself."""

import contextlib
import copy
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry

from heartbeat.health import Health
from heartbeat.metrics import Metrics
from heartbeat.watchdog import Watchdog


@dataclasses.dataclass(frozen=True, eq=False)
class Activity:
    phase: str
    detail: str
    began: float


@dataclasses.dataclass(frozen=True)
class Backlog:
    """The steps that wait, and those that were rejected, with the reason."""

    waiting: Sequence[int] = ()
    rejected: Mapping[int, str] = dataclasses.field(default_factory=dict)
    lost: Sequence[int] = ()
    """The latest of those that were deleted before their turn."""


@dataclasses.dataclass(frozen=True)
class ModelState:
    """One of a server's models."""

    path: str
    step: int | None = None
    """What answers a request that names no version."""
    versions: Sequence[int] = ()
    labels: Mapping[str, int] = dataclasses.field(default_factory=dict)
    lag: int = 0
    trouble: str = ""
    rollout: tuple[str, str, str] | None = None
    """The latest one's state, its cause as one fixed word, and its account."""
    prompts: str = ""
    """What a language model takes: "chat" or "text". It is empty for any other model."""


class Monitor:
    """A job's metrics, health, watchdog and present activities. Thread-safe.

    Without a `watchdog`, limits are not enforced: only a process's owner may end it.
    """

    def __init__(
        self,
        registry: CollectorRegistry | None = None,
        watchdog: Watchdog | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.registry = CollectorRegistry() if registry is None else registry
        self.metrics = Metrics.of(self.registry)
        self.health = Health(self.metrics)
        self.watchdog = watchdog or Watchdog(logging.getLogger(__name__).error, clock=clock)
        self.clock = clock
        self._lock = threading.Lock()
        self._activities: set[Activity] = set()
        self._backlogs: dict[str, Backlog] = {}
        self._facts: dict[str, str] = {}
        self._models: dict[str, ModelState] = {}

    def part(self, on_health: Callable[[], None], has_own_facts: bool) -> "Monitor":
        """For one model of a server, with a health of its own. The rest is shared."""
        part = copy.copy(self)
        part.health = Health(on_change=on_health)
        if has_own_facts:
            part._facts = {}
        return part

    @contextlib.contextmanager
    def phase(self, name: str, detail: str = "", limit: float | None = None) -> Iterator[None]:
        """Times a block as phase `name` (a label, so a constant), and guards it for `limit` s."""
        activity = Activity(name, detail, self.clock())
        with self._lock:
            self._activities.add(activity)
        try:
            with contextlib.ExitStack() as stack:
                if limit is not None:
                    stack.enter_context(self.watchdog.guard(f"{name} {detail}".strip(), limit))
                yield
        finally:
            with self._lock:
                self._activities.discard(activity)
            self.metrics.phase_duration.labels(name).observe(self.clock() - activity.began)

    def activities(self) -> list[Activity]:
        with self._lock:
            return sorted(self._activities, key=lambda activity: activity.began)

    def set_backlog(self, queue: str, backlog: Backlog | None) -> None:
        """Replaces or drops the backlog of `queue`: a dataset's name, a model's, or the job's."""
        with self._lock:
            if backlog is None:
                self._backlogs.pop(queue, None)
            else:
                self._backlogs[queue] = backlog
            # Each model has steps of its own, while a decoder's datasets share those of one run.
            runs = [(k if k in self._models else "", b) for k, b in self._backlogs.items()]
            self.metrics.checkpoints_waiting.set(len({(r, s) for r, b in runs for s in b.waiting}))
            self.metrics.checkpoints_rejected.set(
                len({(r, s) for r, b in runs for s in b.rejected})
            )

    def backlogs(self) -> dict[str, Backlog]:
        with self._lock:
            return dict(self._backlogs)

    def set_model(self, name: str, state: ModelState | None) -> None:
        """Replaces what the page and the metrics say of a served model, or drops it."""
        with self._lock:
            before = self._models.pop(name, None)
            if state:
                self._models[name] = state
            if state == before:
                return
            metrics = self.metrics
            metrics.checkpoint_lag.set(max((each.lag for each in self._models.values()), default=0))
            if state and state.step is not None:
                metrics.model_step.labels(name).set(state.step)
            elif before and before.step is not None:
                metrics.model_step.remove(name)
            was, now = (
                each.rollout[:2] if each and each.rollout else () for each in (before, state)
            )
            if now:
                metrics.rollout.labels(name, *now).set(1)
            if was and was != now:
                metrics.rollout.remove(name, *was)

    def models(self) -> dict[str, ModelState]:
        with self._lock:
            return dict(sorted(self._models.items()))

    def describe(self, **facts: str) -> None:
        """Notes facts about the job for its status page: job, model, engine, output_dir."""
        with self._lock:
            self._facts.update(facts)

    def facts(self) -> dict[str, str]:
        with self._lock:
            return dict(self._facts)
