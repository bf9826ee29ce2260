"""Threads: how many can run at once, and one for a call that may never return."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar

from heartbeat.errors import StoppedError

T = TypeVar("T")


def cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use, within its container's CPU quota."""
    count = len(os.sched_getaffinity(0))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        # With no limit, the quota is "max" in the newer form and -1 in the older.
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(n) for name in names for n in (cgroup / name).read_text().split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


def in_daemon_thread(name: str, call: Callable[[], T]) -> "Future[T]":
    """Starts `call`, and hands over its result or error.

    An executor's threads are joined at exit, so one stuck in TensorFlow would hang the process.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def side_by_side(name: str, calls: Sequence[Callable[[], T]]) -> list[T]:
    """Runs all to their end, even if one fails. The first runs in the calling thread."""
    others = [in_daemon_thread(name, call) for call in calls[1:]]
    try:
        first = calls[0]()
    finally:
        wait(others)
    return [first, *(other.result() for other in others)]


@contextlib.contextmanager
def holding(
    lock: "threading.Semaphore | threading.Lock", stop: threading.Event, why_stopped: str
) -> Iterator[None]:
    """Holds `lock` for a block. Raises StoppedError if `stop` is set before the lock is free."""
    while not lock.acquire(timeout=0.1):
        if stop.is_set():
            raise StoppedError(why_stopped)
    try:
        yield
    finally:
        lock.release()
