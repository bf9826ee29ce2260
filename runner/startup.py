"""The limits on starting, running and recovering a job. No TensorFlow is imported here."""

import dataclasses
import threading

from heartbeat.beat import HeartbeatSettings

# The watchdog waits a little longer than TensorFlow does, so that a timeout can be an error.
_WATCHDOG_MARGIN = 1.1

BUILDING = threading.RLock()
"""Held while a model's code is imported or its graph is made. Neither is thread-safe."""


@dataclasses.dataclass(frozen=True)
class StartupSettings:
    heartbeat: HeartbeatSettings = dataclasses.field(default_factory=HeartbeatSettings)
    compile_timeout: float = 24 * 3600.0
    stall_timeout: float = 3600.0
    """Seconds allowed to one restore, one batch, or one step of post-processing."""
    recovery_timeout: float = 600.0
    """Seconds for which a lost device is sought before the job gives up."""
    serves_and_scores: bool = False
    """Whether the process does both, and so has one engine for a language model's two jobs."""
    random_weights: bool = False

    @property
    def stall_limit(self) -> float:
        """The watchdog's limit for work that TensorFlow itself ends after `stall_timeout`."""
        return self.stall_timeout * _WATCHDOG_MARGIN + 1

    @property
    def compile_limit(self) -> float:
        return self.compile_timeout * _WATCHDOG_MARGIN + 1
