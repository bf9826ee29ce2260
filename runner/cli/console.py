"""What the user sees: our own lines on standard error, and little of anyone else's."""

import contextlib
import importlib
import io
import logging
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from typing import TextIO

from tqdm import tqdm

from runner.cli import imports

_OURS = ("heartbeat", "predictor", "runner")
_SECONDS_BETWEEN_LINES = 30
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with no way to drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(line: str) -> None:
    """Prints a result on standard output, above any progress bar."""
    _write(line, sys.stdout)


def progress_bar(title: str, total: int, unit: str) -> tqdm:
    """A bar that shows only on a terminal, and leaves nothing behind. A `total` of 0 is unknown."""
    return tqdm(desc=printable(title), total=total or None, unit=unit, leave=False, disable=None)


def _write(line: str, stream: TextIO) -> None:
    tqdm.write(printable(line), file=stream)
    stream.flush()


class _LogHandler(logging.Handler):
    _stream: TextIO | None = None
    _stream_lock = threading.RLock()

    @classmethod
    def divert_to(cls, stream: TextIO | None) -> None:
        """None means standard error."""
        with cls._stream_lock:
            cls._stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # A closed pipe or a full disk must not end the job by way of its log.
        with self._stream_lock, contextlib.suppress(OSError):
            _write(label + self.format(record), self._stream or sys.stderr)


def set_up(verbose: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for name in _OURS:
        logger = logging.getLogger(name)
        logger.handlers = [_LogHandler()]
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)
        logger.propagate = False
    for name in ("absl", "gcsfs"):
        logging.getLogger(name).setLevel(logging.INFO if verbose else logging.CRITICAL)


def quieten(verbose: bool) -> None:
    """Hides the logs of TensorFlow, JAX and gRPC unless `verbose`. Call it before their import."""
    imports.when_tensorflow_is_imported(contextlib.nullcontext if verbose else _without_chatter)
    if verbose:
        logging.basicConfig(level=logging.INFO)
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    warnings.simplefilter("ignore")


def import_tensorflow(verbose: bool) -> None:
    """For a job that is known to need TensorFlow, before it has threads that could race for it."""
    quieten(verbose)
    importlib.import_module("tensorflow")


@contextlib.contextmanager
def _without_chatter() -> Iterator[None]:
    """Drops what TensorFlow prints as it starts. Our own log, from any thread, still shows."""
    # Some lines come from C++ before any log level is read, so the descriptor itself is diverted.
    sys.stderr.flush()
    with open(os.dup(2), "w", errors="backslashreplace") as real, open(os.devnull, "w") as nowhere:
        _LogHandler.divert_to(real)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
            # The search for GPUs prints more.
            sys.modules["tensorflow"].config.list_physical_devices()
        finally:
            os.dup2(real.fileno(), 2)
            _LogHandler.divert_to(None)
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


class RowProgress:
    """A bar on a terminal, and otherwise a line now and then."""

    def __init__(self, title: str, done: int, to_stdout: bool) -> None:
        self._bar = progress_bar(title, 0, " rows")
        self._bar.n = self._bar.last_print_n = self._bar.initial = done
        self._told_at = time.monotonic()
        if to_stdout and sys.stdout.isatty():
            # Rows on the terminal are their own progress, and a bar would tear them.
            self._bar.close()

    def show(self, done: int, total: int | None = None) -> None:
        self._bar.total = total
        self._bar.update(done - self._bar.n)
        if self._bar.disable and time.monotonic() - self._told_at > _SECONDS_BETWEEN_LINES:
            self._told_at = time.monotonic()
            logging.getLogger(__name__).info("%s rows are done", f"{done:,}")

    def close(self) -> None:
        self._bar.close()
