"""Threads: how many can run at once, and one for a call that may never return."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def cores() -> int:
    return len(os.sched_getaffinity(0))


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
