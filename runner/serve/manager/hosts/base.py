"""What the loader needs of any kind of model. No framework is imported here."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Protocol

from predictor.checkpoints.layouts import Checkpoint
from predictor.engines.choose import Engine
from predictor.engines.protocols import Instance
from runner.serve.requests.versions import Version
from runner.supervisor import Connection

BUILDING = threading.RLock()
"""Held while a model's code is imported or its graph is made. Neither is thread-safe."""


class Host(Instance, Protocol):
    """Every version on the one device. To the supervisor it is a single instance.

    The loader's calls come one at a time. `close` may come beside them.
    """

    @property
    def is_stuck(self) -> bool:
        """Whether a run is ignoring its timeout, as a kernel does."""

    def promote(
        self, checkpoint: Checkpoint, asset_dir: str, verify: Callable[[], None], awaits_trial: bool
    ) -> Version:
        """Warms the checkpoint just restored, and makes a version of it.

        `home` may hold a warm-up file. `verify` raises if the checkpoint has changed meanwhile.
        If it `awaits_trial`, that and not one replayed request is to judge it.
        """

    def unload(self, version: Version) -> None:
        """Frees or reuses what a closed version held."""


@dataclasses.dataclass(frozen=True)
class Servable:
    """What a server offers. It outlives a lost device."""

    description: str
    engine: Engine
    open_host: Callable[[Connection, Callable[[], None]], Host]
    """Is given what the host calls when it closes."""
    has_one_model: bool = True
    """False if each version brings its own, as a SavedModel or a Keras file does."""
    why_no_completions: str | None = "this server has no language model"
    """Why OpenAI's routes are not offered."""
