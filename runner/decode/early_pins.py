"""Pins a new run's first checkpoints while the job is still building its scorers.

Importing a framework and building a model take seconds, in which a quick trainer would delete them.
"""

import contextlib
import os
import threading
from concurrent import futures

from heartbeat.errors import DecoderError
from heartbeat.threads import in_daemon_thread
from predictor import files
from predictor.checkpoints.find import Finder
from predictor.checkpoints.layouts import Checkpoint, Layout, Run
from predictor.checkpoints.pin import Pins
from runner.decode.scanner import LOCAL_POLL_SECONDS
from runner.decode.settings import DecodeSettings

_STOP_SECONDS = 20.0


class EarlyPins:
    """A thread that makes hard links in a directory of its own, until the queues take them over."""

    def __init__(self, run: Run, layout: Layout, settings: DecodeSettings) -> None:
        self._run = run
        self._layout = layout
        self._most = settings.max_pinned
        output_dir = files.absolute(settings.output_dir or run.log_dir)
        dataset = [*settings.dataset_names, *settings.eval_dataset_names][0]
        self._directory = os.path.join(output_dir, f".pinned-for-{dataset}")
        self._is_local = files.is_local(self._directory) and files.is_local(run.train_dir)
        self._stop = threading.Event()
        self._thread: futures.Future[list[Checkpoint]] | None = None

    def start(self) -> None:
        if self._is_local:
            self._thread = in_daemon_thread("early pins", self._pin_until_stopped)

    def stop(self) -> list[Checkpoint]:
        """Returns the pins, which last until `close`."""
        self._stop.set()
        if self._thread and futures.wait([self._thread], _STOP_SECONDS).done:
            return self._thread.result()
        return []

    def close(self) -> None:
        """Removes the directory, also if a killed job has left it."""
        self.stop()
        if self._is_local:
            with contextlib.suppress(OSError):
                files.remove(self._directory)

    def _pin_until_stopped(self) -> list[Checkpoint]:
        pins = None
        finder = Finder(self._run.train_dir, self._run.only, self._layout)
        while True:
            # The queues meet any lasting trouble again, and report it.
            with contextlib.suppress(OSError, DecoderError):
                pins = pins or Pins(self._directory, self._layout)
                for checkpoint in finder.scan():
                    if self._needs_pin(checkpoint, pins):
                        pins.pin(checkpoint, copy=False)
            if self._stop.wait(LOCAL_POLL_SECONDS):
                return (
                    [p for p in pins.all() if not pins.is_written_through(p.name)] if pins else []
                )

    def _needs_pin(self, checkpoint: Checkpoint, pins: Pins) -> bool:
        if self._layout.lacks(checkpoint):
            return False
        if pin := pins.get(checkpoint.name):
            # A checkpoint that has only lost files is being deleted, so its pin stays.
            return not set(checkpoint.stamps) <= set(pin.stamps)
        return len(pins.all()) < self._most
