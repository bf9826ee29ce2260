"""The loaded checkpoints, and which of them a request gets.

    LOADING -> AVAILABLE -> UNLOADING -> END        LOADING -> END, if it is rejected

A request holds one version from start to end. A version that has left the table stays loaded until
the last request releases it, and the loader then unloads it.
"""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from heartbeat.errors import excerpt, listed
from predictor.batching.pending_result import PendingResult
from predictor.checkpoints.layouts import BASE
from predictor.generation.generator import Generator
from predictor.models.base import Capability
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from predictor.text.tokenizer import Tokenizer
from runner.serve.errors import Code, RequestError
from runner.serve.requests.inference import InferenceRequest, ModelAddress
from runner.serve.rollout.trial import Rollout
from runner.serve.settings import LogSettings, ModelSettings

STARTING = "no checkpoint is loaded for this; see /readyz"


class PredictQueue(Protocol):
    """Runs the predict calls of one version."""

    @property
    def is_full(self) -> bool: ...

    def submit(
        self,
        signature: Signature,
        feeds: Tensors,
        fetches: tuple[str, ...],
        timeout: float | None,
        on_done: Callable[[Any], object],
    ) -> "Future[Tensors] | PendingResult": ...


class ReferenceCount:
    """Counts the users of something that can be closed only when it has none. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: list[None] = []
        self._closed = False

    def acquire(self) -> bool:
        """Adds a user. Returns False, and adds none, once the count is closed."""
        with self._lock:
            if self._closed:
                return False
            self._users.append(None)
            return True

    def release(self) -> None:
        self._users.pop()

    def close_if_idle(self) -> bool:
        with self._lock:
            self._closed = self._closed or not self._users
            return self._closed


@dataclasses.dataclass(frozen=True, eq=False)
class Version:
    step: int
    signatures: Mapping[str, Signature]
    queue: PredictQueue
    references: ReferenceCount
    generator: Generator | None = None
    """Set if the model can sample, and so can answer OpenAI's routes."""
    tokenizer: Tokenizer | None = None


@dataclasses.dataclass(frozen=True)
class VersionStatus:
    step: int
    state: str
    code: Code = Code.OK
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class VersionTable:
    """A snapshot of a model's versions. The loader replaces it whole, so reading needs no lock."""

    default: Version | None = None
    by_step: Mapping[int, Version] = dataclasses.field(default_factory=dict)
    by_label: Mapping[str, Version] = dataclasses.field(default_factory=dict)
    statuses: Sequence[VersionStatus] = ()
    steps_by_label: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """A config's labels, which may name steps that are not loaded."""
    rollout: Rollout[Version] | None = None


class RequestLogger(Protocol):
    """Records a sample of a model's requests with their answers."""

    settings: LogSettings

    def should_log(self) -> bool: ...

    def add(
        self, model: str, step: int, request: InferenceRequest, feeds: Tensors, outputs: Tensors
    ) -> bool: ...

    def close(self) -> None: ...


class VersionRouter:
    """Finds the version of one model that a request addresses.

    The event loop reads it. Other threads only replace its public fields.
    """

    def __init__(self, settings: ModelSettings) -> None:
        self.name = settings.model_name
        self.alias = settings.alias
        self.metric_prefix = settings.metric_prefix
        self.table = VersionTable()
        self.why_no_completions: str | None = STARTING
        """Why OpenAI's routes that generate are not offered, where there is more to say."""
        self.capabilities = Capability(0)
        """Empty until the model has been opened."""
        self.request_log: RequestLogger | None = None
        self._labels = settings.moving_labels

    def status(self, address: ModelAddress) -> Sequence[VersionStatus]:
        statuses = [each for each in self.table.statuses if address.step in (None, each.step)]
        if address.step is not None and not statuses:
            raise self._no_such_step(address.step)
        return statuses

    def resolve(self, address: ModelAddress) -> Version:
        table, step, label = self.table, address.step, address.label
        if step is None and label:
            step = table.steps_by_label.get(label)
        if step is not None:
            version = table.by_step.get(step)
            if version is None and table.by_step:
                raise self._no_such_step(step)
        elif label:
            labels = [*self._labels, *table.by_label.keys() & {BASE.name}]
            if label not in labels:
                known = listed([*labels, *table.steps_by_label], 20) or "none"
                raise RequestError(
                    f"unknown version label '{excerpt(label, 60)}'; the labels are: {known}"
                )
            version = table.by_label.get(label)
        else:
            version = table.default
        if version is None:
            raise RequestError(STARTING, Code.UNAVAILABLE)
        return version

    def _no_such_step(self, step: int) -> RequestError:
        loaded = ", ".join(map(str, sorted(self.table.by_step))) or "none"
        return RequestError(f"version {step} is not loaded; loaded: {loaded}", Code.NOT_FOUND)
