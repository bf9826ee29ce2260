"""The interface between the loader and each kind of model. No framework is imported here."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

from predictor.checkpoints.layouts import Checkpoint
from predictor.engines.choose import Engine
from predictor.engines.protocols import Instance
from predictor.models.base import Capability
from runner.serve.requests.versions import Version
from runner.supervisor import Connection


class Host(Instance, Protocol):
    """Holds every version of a model on one device. To the supervisor it is a single instance.

    The loader calls one method at a time, but another thread may call `close` meanwhile.
    """

    @property
    def is_stuck(self) -> bool:
        """Whether a run has overstayed its timeout, as a kernel that cannot be interrupted does."""

    def promote(
        self, checkpoint: Checkpoint, asset_dir: str, verify: Callable[[], None], awaits_trial: bool
    ) -> Version:
        """Warms the checkpoint just restored, and makes a version of it.

        `asset_dir` may hold a warm-up file. `verify` raises if the checkpoint has changed. With
        `awaits_trial`, a replayed request that fails is left for the rollout to judge.
        """

    def unload(self, version: Version) -> None:
        """Frees or reuses the resources of a version that no request holds any more."""


@dataclasses.dataclass(frozen=True)
class Servable:
    """A model that is ready to be put on a device. It outlives a lost device."""

    description: str
    engine: Engine
    open_host: Callable[[Connection, Callable[[], None]], Host]
    """Makes a host from a connection and a callback, which the host calls when it closes."""
    has_one_model: bool = True
    """False if each version brings its own graph, as a SavedModel or a Keras file does."""
    why_no_completions: str | None = None
    """Why a model that continues prompts cannot do so on OpenAI's routes."""
    capabilities: Capability = Capability.PREDICT
    base_fingerprint: str = ""
    """Set if the checkpoints are adapters. Their base then answers too, by the label `base`."""
    versions_kept: int = 1
    """How many of the newest checkpoints are small enough to keep loaded without being asked."""
