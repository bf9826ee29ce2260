"""The instance that answers calls, and its replacement under traffic.

A call signs in with the held instance, then checks that it is still open. A load closes it to new
calls, then waits until all have signed out. Whichever comes first, one of the two sees the other,
so a call runs on one instance from start to end and takes no lock on the way.

Loads, and rebuilds after a lost worker, take turns under `_loading`. A rebuild runs in a daemon
thread, so that the callers who wait for it can give up at their own deadlines.
"""

import dataclasses
import functools
import itertools
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tf1

from heartbeat.errors import BadCheckpointError, DeviceError, DeviceLostError, StoppedError, excerpt
from heartbeat.threads import in_daemon_thread
from predictor import files
from predictor.checkpoints.layouts.bundle import fingerprint
from predictor.engines.calls import Call
from predictor.engines.device import Device
from predictor.engines.instance import GraphInstance, remember
from predictor.engines.settings import SessionSettings
from predictor.errors import lost_errors
from predictor.lingvo_errors import WorkerLostError
from predictor.workers import Link, while_reachable

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_BACK_OFF_SECONDS = 0.05
_LONGEST_BACK_OFF_SECONDS = 5.0
_DRAIN_SECONDS = SessionSettings().timeout
_LARGEST_EXAMPLE_BYTES = 8 << 20


@dataclasses.dataclass(frozen=True)
class _OwnError:
    """An op raised what a lost worker would, and the worker is well."""

    error: BaseException


class _Held:
    def __init__(self, instance: GraphInstance, fingerprint: str | None) -> None:
        self.instance = instance
        self.fingerprint = fingerprint
        self.open = True
        self.lost = False
        self.fault: str | None = None
        self.calls: list[None] = []
        """An item for each running call: appending and popping are atomic."""

    def drain(self) -> bool:
        give_up_at = time.monotonic() + _DRAIN_SECONDS
        delay = 0.0005
        # One look at an empty list settles it: callers who sign in later only find it closed.
        while self.calls:
            if time.monotonic() >= give_up_at:
                return False
            time.sleep(delay := min(delay * 2, 0.05))
        return True


class LiveInstance:
    """Holds one instance at a time. Thread-safe.

    A lost worker is sought for `retry_timeout` seconds; with 0, its errors pass through.
    """

    def __init__(
        self,
        open_instance: Callable[[Device], GraphInstance],
        prefix: str | None,
        in_place: bool,
        retry_timeout: float,
        link: Link,
    ) -> None:
        self._open_instance = open_instance
        self._in_place = in_place
        self._link = link
        self._master = link.worker
        self._retry_timeout = retry_timeout
        # In this process there is no worker to lose: such an error is an op's own.
        self._lost_errors = lost_errors() if link.worker else ()
        self._examples: dict[Call, Sequence[np.ndarray] | None] = {}
        self._loading = threading.Lock()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._rebuild: futures.Future | None = None
        self._held = self._retrying(lambda _: self._open(prefix))

    @property
    def checkpoint(self) -> str | None:
        return self._held.instance.checkpoint

    def call(self, call: Call, values: Sequence[np.ndarray], run_metadata: Any) -> list:
        held = self._held
        held.calls.append(None)
        try:
            if held.open and not self._lost_errors:
                return held.instance.call(call, values, run_metadata)
        except DeviceError as error:
            if self._link.answers():
                raise
            raise DeviceLostError(str(error)) from error
        finally:
            held.calls.pop()
        timeout = tf1.RunOptions.FromString(call.options).timeout_in_ms / 1000
        return self.use(lambda instance: instance.call(call, values, run_metadata), timeout)

    def use(self, work: Callable[[GraphInstance], T], timeout: float = 0) -> T:
        """Calls `work` on the held instance. A `timeout` also bounds waiting and retrying."""
        deadline = time.monotonic() + timeout if timeout > 0 else math.inf

        def answer(instance: GraphInstance) -> T | _OwnError:
            try:
                return work(instance)
            except self._lost_errors as error:
                if self._link.answers():
                    return _OwnError(error)
                raise

        def attempt(give_up_at: float) -> T | _OwnError:
            if (held := self._held).lost and not self._closed.is_set():
                self._await_rebuild(held, give_up_at)
            held = self._sign_in(deadline)
            try:
                return while_reachable(self._master, lambda: answer(held.instance))
            except self._lost_errors:
                held.lost = True
                raise
            finally:
                held.calls.pop()

        result = self._retrying(attempt, deadline)
        if isinstance(result, _OwnError):
            raise result.error
        return result

    def note_example(self, call: Call, values: Sequence[np.ndarray]) -> None:
        """Keeps feeds on which `call` has worked, to warm up the next instance with."""
        small = sum(map(_size, values)) <= _LARGEST_EXAMPLE_BYTES
        # One example serves all options: a timeout that differs on each call must not crowd it.
        if sum(known[:-1] == call[:-1] for known in list(self._examples)) < 2:
            remember(self._examples, call, [value.copy() for value in values] if small else None)

    def load(
        self, prefix: str | None, open_instance: Callable[[Device], GraphInstance] | None = None
    ) -> None:
        """Moves to the checkpoint at `prefix`. After an error the old one still answers.

        With `open_instance` it moves to another graph too, which cannot be done in place.
        """
        with self._loading:
            self._require_open()
            if open_instance:
                self._swap(self._retrying(lambda _: self._open(prefix, True, open_instance)))
                self._open_instance = open_instance
                return
            assert prefix is not None
            held = self._held
            same = (prefix, fingerprint(prefix)) == (held.instance.checkpoint, held.fingerprint)
            if same and not (held.fault or held.lost):
                return
            if self._in_place and not held.lost:
                self._load_in_place(held, prefix)
            else:
                self._swap(self._retrying(lambda _: self._open(prefix, warm=True)))

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._held.open = False
            self._changed.notify_all()
        self._held.instance.close()
        self._link.close()
        self._examples.clear()

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise StoppedError("this Predictor is closed")

    def _sign_in(self, deadline: float) -> _Held:
        with self._changed:
            while not self._held.open:
                self._require_open()
                if self._held.fault:
                    raise BadCheckpointError(self._held.fault)
                if (left := deadline - time.monotonic()) <= 0:
                    message = "timed out while a checkpoint was being loaded in place"
                    raise tf.errors.DeadlineExceededError(None, None, message)
                self._changed.wait(min(left, _DRAIN_SECONDS))
            self._held.calls.append(None)
            return self._held

    def _open(
        self,
        prefix: str | None,
        warm: bool = False,
        open_instance: Callable[[Device], GraphInstance] | None = None,
    ) -> _Held:
        instance = (open_instance or self._open_instance)(self._link.device())
        try:
            identity = while_reachable(self._master, lambda: _restore(instance, prefix))
            for call, values in list(self._examples.items()) if warm else ():
                while_reachable(self._master, functools.partial(_warm, instance, call, values))
        except BaseException:
            instance.close()
            raise
        return _Held(instance, identity)

    def _swap(self, new: _Held, drain: bool = True) -> None:
        with self._changed:
            old = new
            if not self._closed.is_set():
                old, self._held = self._held, new
            old.open = False
            self._changed.notify_all()
        try:
            if drain:
                old.drain()
        finally:
            old.instance.close()
        self._require_open()

    def _load_in_place(self, held: _Held, prefix: str) -> None:
        # What can be found out from the files is found out while the old weights still answer.
        held.instance.graph.verify(prefix)
        earlier, fault = held.instance.checkpoint, held.fault
        with self._changed:
            held.open = False
        try:
            if not held.drain():
                raise tf.errors.DeadlineExceededError(None, None, "a running call did not end")
            try:
                held.fingerprint = while_reachable(
                    self._master, lambda: _restore(held.instance, prefix)
                )
                fault = None
            except BaseException as error:
                fault = (
                    f"a load in place failed ({excerpt(files.reason(error))}), and the earlier "
                    "weights could not be restored; Load a good checkpoint"
                )
                if isinstance(error, self._lost_errors):
                    held.instance.close()
                    self._swap(self._retrying(lambda _: self._open(prefix)))
                    return
                if _rolled_back(held, earlier):
                    fault = None
                raise
        finally:
            with self._changed:
                held.fault = fault
                held.open = not fault and held is self._held and not self._closed.is_set()
                self._changed.notify_all()

    def _retrying(self, attempt: Callable[[float], T], deadline: float = math.inf) -> T:
        """Gives `attempt` the time until which it may wait for a rebuild."""
        give_up_at = None
        for tries in itertools.count():
            try:
                return attempt(give_up_at or time.monotonic())
            except self._lost_errors as error:
                if not self._retry_timeout:
                    raise
                now, cause = time.monotonic(), excerpt(files.reason(error))
                if give_up_at is None:
                    give_up_at = min(now + self._retry_timeout, deadline)
                    log.warning("the worker is lost (%s); trying again", cause)
                delay = _FIRST_BACK_OFF_SECONDS * 2 ** min(tries, 16)
                self._closed.wait(max(min(delay, _LONGEST_BACK_OFF_SECONDS, give_up_at - now), 0))
                self._require_open()
                if time.monotonic() < give_up_at:
                    continue
                message = f"the worker did not come back in time: {cause}"
                if give_up_at == deadline:
                    raise tf.errors.DeadlineExceededError(None, None, message) from error
                raise WorkerLostError(None, None, message) from error
        raise AssertionError("unreachable")

    def _start_rebuild(self, lost: _Held) -> futures.Future:
        def rebuild() -> None:
            with self._loading:
                if self._held is not lost or self._closed.is_set():
                    return
                if lost.fault:
                    raise BadCheckpointError(lost.fault)
                new = self._open(lost.instance.checkpoint)
                if new.fingerprint != lost.fingerprint:
                    new.instance.close()
                    name = os.path.basename(lost.instance.checkpoint or "")
                    raise BadCheckpointError(f"{name} has changed since it was loaded; Load it")
                self._swap(new, drain=False)

        with self._changed:
            if self._rebuild is None or self._rebuild.done():
                self._rebuild = in_daemon_thread("rebuild-session", rebuild)
            return self._rebuild

    def _await_rebuild(self, lost: _Held, give_up_at: float) -> None:
        rebuild = self._start_rebuild(lost)
        while not futures.wait([rebuild], 0.05).done:
            self._require_open()
            if time.monotonic() >= give_up_at:
                raise tf.errors.UnavailableError(None, None, f"{self._master} has no session yet")
        rebuild.result()


def _restore(instance: GraphInstance, prefix: str | None) -> str | None:
    """Restores, and returns the fingerprint of what was read."""
    before = fingerprint(prefix) if prefix else None
    instance.restore(prefix)
    return before


def _warm(instance: GraphInstance, call: Call, values: Sequence[np.ndarray] | None) -> None:
    try:
        instance.warm(call, values)
    except tf.errors.DeadlineExceededError:
        # A caller's timeout was meant for a warm session. Missing it says nothing of the weights.
        if not tf1.RunOptions.FromString(call.options).timeout_in_ms:
            raise


def _rolled_back(held: _Held, earlier: str | None) -> bool:
    try:
        return _restore(held.instance, earlier) == held.fingerprint
    except (BadCheckpointError, StoppedError, tf.errors.OpError):
        return False


def _size(value: np.ndarray) -> int:
    return value.nbytes + (sum(map(len, value.flat)) if value.dtype == object else 0)
