"""The devices of a process that has several models, or that both serves and scores."""

import dataclasses
import threading

from heartbeat.monitor import Monitor
from predictor.engines.choose import Engine
from runner.startup import StartupSettings
from runner.supervisor import Connection, Supervisor


class Supervisors:
    """One for each engine, so that all who run on it share a device and a heartbeat.

    Thread-safe.
    """

    def __init__(self, settings: StartupSettings, monitor: Monitor, stop: threading.Event) -> None:
        self._arguments = settings, monitor, stop
        self._lock = threading.Lock()
        self._by_engine: dict[Engine, Supervisor] = {}

    def of(self, engine: Engine) -> Supervisor:
        key = dataclasses.replace(engine, reason="")
        with self._lock:
            if key not in self._by_engine:
                self._by_engine[key] = Supervisor(engine, *self._arguments)
            return self._by_engine[key]

    def close(self) -> None:
        for supervisor in list(self._by_engine.values()):
            supervisor.close()


class GuestSupervisor(Supervisor):
    """For a job that has a health and an end of its own, and runs on another job's devices."""

    def __init__(
        self,
        supervisors: Supervisors,
        engine: Engine,
        settings: StartupSettings,
        monitor: Monitor,
        stop: threading.Event,
    ) -> None:
        super().__init__(engine, settings, monitor, stop)
        self._supervisors = supervisors

    @property
    def is_connected(self) -> bool:
        return self._supervisors.of(self._engine).is_connected

    def connect(self) -> Connection:
        return self._supervisors.of(self._engine).connect()

    def give_up(self, connection: Connection | None, cause: str) -> None:
        self._supervisors.of(self._engine).give_up(connection, cause)
