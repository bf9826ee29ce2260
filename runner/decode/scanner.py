"""Lists the run for new checkpoints, as often as its storage can bear."""

import logging
import math
from collections.abc import Sequence

from heartbeat.errors import TransientError, excerpt
from heartbeat.monitor import Monitor
from predictor import files
from predictor.checkpoints.layouts import Run
from runner.decode.dataset import Dataset

log = logging.getLogger(__name__)

LOCAL_POLL_SECONDS = 0.05
_REMOTE_POLL_SECONDS = 1.0


def poll_seconds(run: Run) -> float:
    return LOCAL_POLL_SECONDS if files.is_local(run.train_dir) else _REMOTE_POLL_SECONDS


class Scanner:
    """With `once` there is a single scan, and its failure ends the job."""

    def __init__(self, monitor: Monitor, once: bool) -> None:
        self._monitor = monitor
        self._once = once
        self._next_at = -math.inf
        self._last_seconds = 0.0
        self._trouble: str | None = None

    @property
    def seconds_until_due(self) -> float:
        return max(self._next_at - self._monitor.clock(), 0)

    def scan_if_due(self, datasets: Sequence[Dataset]) -> None:
        if self.seconds_until_due:
            return
        clock, trouble = self._monitor.clock, None
        began = clock()
        for dataset in datasets:
            try:
                with files.as_os_errors():
                    dataset.queue.scan()
            except (OSError, TransientError) as error:
                self._monitor.metrics.storage_errors.inc()
                trouble = f"cannot read {dataset.run.train_dir}: {excerpt(files.reason(error))}"
        if trouble and self._once:
            raise TransientError(trouble)
        if trouble and trouble != self._trouble:
            log.warning("%s; still trying", trouble)
        self._trouble = trouble
        self._monitor.health.set_hold("scan", trouble)
        # However large the directory, scanning takes about a fifth of the time at most. One slow
        # scan, such as the first, does not put off the next.
        before, self._last_seconds = self._last_seconds, clock() - began
        pause = max(poll_seconds(datasets[0].run), 4 * min(before, self._last_seconds))
        self._next_at = math.inf if self._once else clock() + pause
