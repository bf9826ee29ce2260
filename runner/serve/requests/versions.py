"""The loaded checkpoints, and which of them a request gets.

    LOADING -> AVAILABLE -> UNLOADING -> END        LOADING -> END, if it is rejected

A request holds one version from start to end. A version that has left the table stays loaded until
its last holder lets go, and the loader then takes its instance back.
"""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from predictor.batching.pending_result import PendingResult
from predictor.generation.generator import Generator
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.errors import Code
from runner.serve.rollout.trial import Rollout


class PredictQueue(Protocol):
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
        """Returns False, and counts nobody, once it is closed."""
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
    """If the model can sample, and so answer OpenAI's routes."""


@dataclasses.dataclass(frozen=True)
class VersionStatus:
    step: int
    state: str
    code: Code = Code.OK
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class VersionTable:
    """A snapshot. The loader replaces it whole, so reading needs no lock."""

    default: Version | None = None
    by_step: Mapping[int, Version] = dataclasses.field(default_factory=dict)
    by_label: Mapping[str, Version] = dataclasses.field(default_factory=dict)
    statuses: Sequence[VersionStatus] = ()
    steps_by_label: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """A config's labels, which may name steps that are not loaded."""
    rollout: Rollout[Version] | None = None
