"""`--on_score`: runs the user's command for each score, in order, beside the job."""

import contextlib
import dataclasses
import json
import logging
import queue
import subprocess
import tempfile
import threading
import time
from concurrent import futures
from typing import Any

from heartbeat.threads import in_daemon_thread
from predictor.checkpoints.scores import Score, record_text
from runner import children

log = logging.getLogger(__name__)

_MOST_WAITING = 1024
_LOOK_UP_SECONDS = 0.1


@dataclasses.dataclass
class Hook:
    """A command that fails or hangs is logged, and scoring goes on."""

    command: str
    timeout: float
    stop: threading.Event

    def __post_init__(self) -> None:
        self._waiting: queue.Queue[tuple[int, str]] = queue.Queue(_MOST_WAITING)
        self._closed = False
        self._thread = in_daemon_thread("on_score", self._work)

    def add(self, score: Score, **more: Any) -> None:
        text = json.dumps(json.loads(record_text(score)) | more) + "\n"
        try:
            self._waiting.put_nowait((score.step, text))
        except queue.Full:
            log.warning("--on_score is too far behind, and is not run for step %d", score.step)

    def close(self) -> None:
        """Runs the commands that still wait, each within its timeout, unless the job is stopped."""
        self._closed = True
        futures.wait([self._thread])
        if left := self._waiting.qsize():
            log.warning("--on_score was not run for the last %d scores", left)

    def _work(self) -> None:
        while not (self.stop.is_set() or (self._closed and self._waiting.empty())):
            with contextlib.suppress(queue.Empty):
                step, text = self._waiting.get(timeout=_LOOK_UP_SECONDS)
                try:
                    problem = self._run(text)
                except OSError as error:
                    problem = f"could not be started: {error}"
                if problem:
                    log.warning("--on_score for step %d %s", step, problem)

    def _run(self, text: str) -> str | None:
        # A file, since a pipe would block on a command that does not read it.
        with tempfile.TemporaryFile() as record:
            record.write(text.encode())
            record.seek(0)
            child = children.start(["/bin/sh", "-c", self.command], stdin=record)
        give_up_at = time.monotonic() + self.timeout
        while time.monotonic() < give_up_at and not self.stop.is_set():
            with contextlib.suppress(subprocess.TimeoutExpired):
                return children.ending(code) if (code := child.wait(_LOOK_UP_SECONDS)) else None
        children.end(child, 1)
        return "was stopped" if self.stop.is_set() else f"did not end within {self.timeout:g} s"
