"""What every job has: the init sequence, the heartbeat, and recovery from a lost device.

The caller's thread only waits. Everything that enters TensorFlow or JAX runs in a daemon thread,
so a signal or a failed heartbeat is acted on even while such a call is stuck.
"""

import logging
import math
import threading
from collections.abc import Callable, Hashable
from concurrent import futures
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from heartbeat.beat import Heartbeat
from heartbeat.errors import (
    BadInputError,
    DeadlineError,
    DeviceLostError,
    StalledError,
    StoppedError,
    TransientError,
    excerpt,
)
from heartbeat.monitor import Monitor
from heartbeat.threads import in_daemon_thread
from predictor import files
from predictor.distributed import group
from predictor.engines.choose import EXACT, Engine
from predictor.engines.connect import connect
from predictor.engines.protocols import Instance
from predictor.errors import Phase, classify, lost_errors, may_be_of_the_device
from predictor.generation.generator import Supervision
from runner.startup import StartupSettings

if TYPE_CHECKING:
    from predictor.engines.device import Device

log = logging.getLogger(__name__)

InstanceT = TypeVar("InstanceT", bound=Instance)
T = TypeVar("T")

_SOURCE = "device"
_LOOK_UP_SECONDS = 0.05
_FIRST_BACK_OFF_SECONDS = 0.25
_LONGEST_BACK_OFF_SECONDS = 15.0
_WIND_DOWN_SECONDS = 2.0
# Work that itself kills the worker must not be retried for ever.
_LOSSES_AT_MOST = 20


class Connection:
    """A device and its heartbeat. Once it has failed, it stays failed. Thread-safe."""

    def __init__(self, device: "Device", settings: StartupSettings, monitor: Monitor) -> None:
        self.device = device
        self._settings = settings
        self.heartbeat = Heartbeat(
            device.probe,
            settings.heartbeat,
            monitor.health,
            monitor.metrics,
            _SOURCE,
            monitor.clock,
        )
        self._failure: str | None = None
        self._shared: dict[Hashable, Any] | None = {} if settings.serves_and_scores else None

    @property
    def failure(self) -> str | None:
        self._failure = self._failure or self.heartbeat.failure
        return self._failure

    def confirm(self, error: BaseException) -> None:
        """Raises DeviceLostError if `error` may be the device's, and the device fails a probe."""
        if may_be_of_the_device(error) and not self.failure:
            self.heartbeat.beat()
        if failure := self.failure:
            raise DeviceLostError(failure) from error

    def supervision(self, monitor: Monitor, most_waiting: float = math.inf) -> Supervision:
        """For a generator on this device. Without `most_waiting`, the job bounds its queue."""
        limits = (
            self._settings.stall_limit,
            self._settings.compile_timeout,
            self._settings.compile_limit,
        )
        is_scoring = self._settings.serves_and_scores and math.isinf(most_waiting)
        return Supervision(monitor, *limits, self.confirm, most_waiting, self._shared, is_scoring)

    def close(self, reason: str) -> None:
        self._failure = self.failure or reason
        self.heartbeat.stop()
        self.device.close()


class Supervisor:
    """A job's one device, which it opens, watches and replaces. Thread-safe."""

    def __init__(
        self,
        engine: Engine,
        settings: StartupSettings,
        monitor: Monitor,
        stop: threading.Event,
    ) -> None:
        self.settings = settings
        self.monitor = monitor
        self.stop = stop
        self._engine = engine
        self._has_connected = False
        self._opening = threading.Lock()
        self._connection: Connection | None = None
        self._has_tried = False
        self._closed = False

    @property
    def is_connected(self) -> bool:
        connection = self._connection
        return bool(connection and not connection.failure)

    def use(self, engine: Engine) -> None:
        """For a job that learns its engine from its run. It holds from the next connection."""
        self._engine = engine

    def connect(self) -> Connection:
        """The connection, made anew if it has failed. It may block, or raise DeviceLostError."""
        with self._opening:
            if self._connection and self.is_connected:
                return self._connection
            if self._connection:
                self._connection.close("it was replaced")
            if self._has_tried:
                self.monitor.metrics.session_rebuilds.inc()
            self._has_tried = True
            try:
                device = connect(self._engine)
            except lost_errors() as error:
                raise DeviceLostError(excerpt(files.reason(error))) from error
            self._connection = connection = Connection(device, self.settings, self.monitor)
            if self._closed:
                connection.close("the job has ended")
                raise StoppedError("stopped")
            connection.heartbeat.beat()
            if failure := connection.failure:
                connection.close(failure)
                raise DeviceLostError(failure)
            connection.heartbeat.start()
            self._announce(device)
            return connection

    def _announce(self, device: "Device") -> None:
        engine = self._engine
        label = engine.label + (f", {device.replicas} replicas" if device.replicas > 1 else "")
        self.monitor.describe(engine=label)
        if not self._has_connected and (label != "session" or engine.reason != EXACT):
            log.info("engine: %s (%s)", label, engine.reason)
        self._has_connected = True

    def give_up(self, connection: Connection | None, cause: str) -> None:
        """Closes a lost connection. Unless another has taken its place, the job is unhealthy."""
        if connection:
            connection.close(cause)
        if not self.is_connected:
            self.monitor.health.set_fault(_SOURCE, f"the device is lost: {cause}")

    def close(self) -> None:
        self._closed = True
        if connection := self._connection:
            connection.close("the job has ended")
        self.monitor.health.set_fault(_SOURCE, None)


class Supervised(Generic[InstanceT]):
    """Keeps one instance alive on a supervisor's device, and runs work on it.

    One thread at a time may use it. Errors come out classified. `monitor` and `stop` are the
    supervisor's, unless it has its own. `verify` is called after each restore, and raises if the
    checkpoint is no longer the one that the job began with.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        open_instance: Callable[[Connection], InstanceT],
        monitor: Monitor | None = None,
        stop: threading.Event | None = None,
        verify: Callable[[], None] = lambda: None,
    ) -> None:
        self._supervisor = supervisor
        self._open_instance = open_instance
        self._verify = verify
        self._settings = supervisor.settings
        self._monitor = monitor or supervisor.monitor
        self._stop = stop or supervisor.stop
        self._source = f"instance {id(self)}"
        self._connection: Connection | None = None
        self._instance: InstanceT | None = None
        self._compiled = False
        self._restored: tuple[str | None] | None = None
        self._calls: dict[futures.Future, list[threading.Thread]] = {}

    @property
    def lost(self) -> bool:
        """Whether the heartbeat has failed. An idle job then calls `prepare`, to recover."""
        return bool(self._connection and self._connection.failure)

    @property
    def is_compiled(self) -> bool:
        """After an error of `run`, False shows that it was the program's, not the checkpoint's."""
        return self._compiled

    def run(self, prefix: str | None, work: Callable[[InstanceT], T], reload: bool = False) -> T:
        """Calls `work(instance)` with the weights of the checkpoint at `prefix`.

        The instance is started first if need be. Weights that it already holds are not read again,
        unless `reload`. When the device is lost, the instance is rebuilt and `work` is called anew,
        perhaps while its abandoned first call is still stuck: so it should return its results, not
        publish them. Raises DeviceLostError once the recovery timeout is spent, and StoppedError
        when the stop event is set.
        """
        if prefix is None and not self._settings.random_weights:
            raise BadInputError("there is no checkpoint; pass --random_weights to run without one")
        if reload:
            self._restored = None
        return self._with_recovery(lambda: self._attempt(prefix, work))

    def prepare(self) -> None:
        """Connects and compiles, or recovers, so that the next checkpoint need not wait."""
        self._with_recovery(self._compile)

    def keep_ready(self, prefix: str | None) -> None:
        """For a job that waits for input: has the weights in place, also after a loss."""
        if self.lost or self._restored != (prefix,):
            self.run(prefix, lambda instance: None)

    def close(self) -> None:
        self._discard()
        self._monitor.health.set_hold(self._source, None)

    def _with_recovery(self, attempt: Callable[[], T]) -> T:
        clock, budget = self._monitor.clock, self._settings.recovery_timeout
        losses, give_up_at, delay = 0, 0.0, 0.0
        if self.lost and self._supervisor.is_connected:
            # Another instance has seen the job through this loss already.
            self._discard()
        while True:
            try:
                result = attempt()
            except StalledError:
                raise
            except DeviceLostError as error:
                cause = excerpt(error)
            else:
                if losses:
                    log.info("the device is back")
                return result
            # An instance that got as far as its weights had recovered, and this is a new loss.
            if not losses or self._restored:
                losses, give_up_at, delay = losses + 1, clock() + budget, _FIRST_BACK_OFF_SECONDS
                # A group that has lost a host has said so, and is about to end the process.
                if not (group.current and group.current.failure):
                    log.warning("the device is lost (%s); trying again for %g s", cause, budget)
            self._monitor.health.set_hold(self._source, "starting")
            self._supervisor.give_up(self._connection, cause)
            self._discard()
            if losses > _LOSSES_AT_MOST:
                raise DeviceLostError(f"the same work lost the device {losses} times: {cause}")
            if clock() >= give_up_at:
                raise DeviceLostError(f"the device did not come back within {budget:g} s: {cause}")
            if self._stop.wait(min(delay, max(give_up_at - clock(), 0))):
                raise StoppedError("stopped while the device was lost")
            delay = min(delay * 2, _LONGEST_BACK_OFF_SECONDS)

    def _open(self) -> InstanceT:
        self._check()
        if self._instance is None:
            self._monitor.health.set_hold(self._source, "starting")
            self._connection = connection = self._join(
                self._spawn("connect", self._supervisor.connect), Phase.COMPILE
            )
            self._instance = self._join(
                self._spawn("open", lambda: self._open_instance(connection)), Phase.COMPILE
            )
        return self._instance

    def _attempt(self, prefix: str | None, work: Callable[[InstanceT], T]) -> T:
        instance = self._open()
        name = prefix.rpartition("/")[2] if prefix else "random weights"

        def restore() -> None:
            with self._monitor.phase("restore", name, self._settings.stall_limit):
                instance.restore(prefix)
                self._verify()

        restoring = None
        if self._restored != (prefix,):
            self._restored = None
            restoring = self._spawn("restore", restore)
        try:
            self._compile(then_ready=not restoring)
            # Joined second, so that a bad checkpoint leaves a compiled instance for the next one.
            if restoring:
                self._join(restoring, Phase.RESTORE, name)
                self._restored = (prefix,)
        finally:
            if self._compiled and not self.lost:
                self._monitor.health.set_hold(self._source, None)
        try:
            return self._join(self._spawn("work", lambda: work(instance)), Phase.RUN)
        except DeadlineError as error:
            raise StalledError(
                f"a batch did not end within {self._settings.stall_timeout:g} s; "
                "if it was only slow, raise --stall_timeout"
            ) from error

    def _compile(self, then_ready: bool = True) -> None:
        instance, timeout = self._open(), self._settings.compile_timeout
        if self._compiled:
            return

        def compile_program() -> None:
            with self._monitor.phase("compile", limit=self._settings.compile_limit):
                instance.compile(timeout)

        try:
            self._join(self._spawn("compile", compile_program), Phase.COMPILE)
        except DeviceLostError:
            raise
        except BaseException as error:
            self._discard()
            if isinstance(error, DeadlineError):
                raise BadInputError(
                    f"the program was not ready within {timeout:g} s; raise --compile_timeout"
                ) from error
            raise
        self._compiled = True
        if then_ready:
            self._monitor.health.set_hold(self._source, None)

    def _spawn(self, name: str, call: Callable[[], T]) -> "futures.Future[T]":
        threads: list[threading.Thread] = []

        def note_thread_and_call() -> T:
            threads.append(threading.current_thread())
            return call()

        future = in_daemon_thread(name, note_thread_and_call)
        self._calls[future] = threads
        return future

    def _join(self, future: "futures.Future[T]", phase: Phase, subject: str = "the model") -> T:
        if (error := self._await(future)) is None:
            return future.result()
        if connection := self._connection:
            # A dying worker fails calls in many ways, and nothing else must get the blame.
            self._await(self._spawn("beat", lambda: connection.confirm(error)))
            self._check()
        raise classify(error, phase, subject)

    def _await(self, future: futures.Future) -> BaseException | None:
        while not futures.wait([future], _LOOK_UP_SECONDS).done:
            self._check()
        del self._calls[future]
        return future.exception()

    def _check(self) -> None:
        if self._stop.is_set():
            raise StoppedError("stopped")
        if self._connection and (failure := self._connection.failure):
            raise DeviceLostError(failure)

    def _discard(self) -> None:
        instance, calls = self._instance, self._calls
        self._connection, self._instance, self._calls = None, None, {}
        self._compiled, self._restored = False, None
        if instance:
            instance.close()
        futures.wait(calls, _WIND_DOWN_SECONDS)
        for threads in calls.values():
            for thread in threads:
                self._monitor.watchdog.forget(thread)


def waited_out(
    start: Callable[[], T], timeout: float, monitor: Monitor, stop: threading.Event
) -> T:
    """Calls `start` until it raises no TransientError, or `timeout` seconds have passed."""
    give_up_at, delay, told = monitor.clock() + timeout, _FIRST_BACK_OFF_SECONDS, None
    try:
        while True:
            try:
                return start()
            except TransientError as error:
                if (left := give_up_at - monitor.clock()) <= 0:
                    raise
                if told != str(error):
                    log.warning("%s; trying again for %.0f s", error, left)
                told = str(error)
            monitor.health.set_hold("start", told)
            if stop.wait(min(delay, left)):
                raise StoppedError("stopped")
            delay = min(delay * 2, _LONGEST_BACK_OFF_SECONDS)
    finally:
        monitor.health.set_hold("start", None)
