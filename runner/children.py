"""Starts a program in a process group of its own, so that all of it can be ended."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

ENVIRONMENT: dict[str, str] | None = None
"""The command sets this to the one that it was started with, before it changes its own."""

_REAPING_SECONDS = 10.0


def start(command: Sequence[str], **options: Any) -> subprocess.Popen:
    """What it prints goes to standard error, since standard output is for scores."""
    return subprocess.Popen(command, stdout=2, env=ENVIRONMENT, start_new_session=True, **options)


def start_module(name: str, *descriptors: int) -> subprocess.Popen:
    """A module of ours, with `descriptors` open and as its arguments.

    It is found where this one was, and never in the working directory.
    """
    root = os.path.dirname(os.path.dirname(__file__))
    command = [sys.executable, "-m", name, *map(str, descriptors)]
    return start(command, cwd=root, pass_fds=descriptors, stdin=subprocess.DEVNULL)


def outlast_signals() -> None:
    """For a module of ours. A supervisor may signal every process, and the parent drains first."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


def end(child: subprocess.Popen, grace: float = 0) -> None:
    """Gives it `grace` seconds to exit, and then kills it and all that it has started."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(grace)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_REAPING_SECONDS)


def ending(code: int) -> str:
    """How a process ended, in words."""
    if code >= 0:
        return f"exited with code {code}"
    hint = ", as when memory runs out" if -code == signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
