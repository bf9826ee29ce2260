"""The compiler cannot be interrupted, so the thread that waits for a verdict stays out of it."""

import threading
import time
from collections.abc import Callable
from concurrent import futures

from heartbeat.errors import DecoderError
from heartbeat.threads import in_daemon_thread
from runner.preflight.verdict import Verdict

_LOOK_UP_SECONDS = 0.1


def verdict_within(check: Callable[[], Verdict], timeout: float, stop: threading.Event) -> Verdict:
    give_up_at = time.monotonic() + timeout
    compiling = in_daemon_thread("compile", check)
    while not futures.wait([compiling], _LOOK_UP_SECONDS).done:
        if stop.is_set():
            raise DecoderError("stopped before the compiler had finished")
        if time.monotonic() > give_up_at:
            raise DecoderError(f"no verdict within {timeout:g} s")
    return compiling.result()
