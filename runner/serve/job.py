"""Starts the ports and the loader, and at the end drains and stops them."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from heartbeat.endpoints import Endpoints
from heartbeat.errors import StoppedError
from heartbeat.monitor import Monitor
from heartbeat.threads import in_daemon_thread
from predictor import files
from predictor.checkpoints.find import locate
from predictor.checkpoints.layouts import Layout, Run
from predictor.checkpoints.layouts.hugging_face import HuggingFaceLayout
from predictor.checkpoints.layouts.model_folder import MODEL_FOLDER
from predictor.checkpoints.layouts.recognise import EXPECTED, describe_contents
from predictor.checkpoints.layouts.saved_model import SAVED_MODEL
from predictor.checkpoints.pin_store import PinStore, pin_store
from predictor.engines.choose import worker_of
from runner.serve.build import build, layout_of
from runner.serve.loader import Loader
from runner.serve.service import Service
from runner.serve.settings import ServeSettings
from runner.serve.wire.listeners import Listeners
from runner.supervisor import waited_out

log = logging.getLogger(__name__)

T = TypeVar("T")

_LOOK_UP_SECONDS = 0.05
_WIND_DOWN_SECONDS = 5.0
_CLOSING_SECONDS = 120.0


class Server:
    """Listens from its making. Use it in a `with` block, or call `run`.

    Without a `monitor` that has a watchdog, a hung kernel does not end the process.
    """

    def __init__(
        self,
        settings: ServeSettings,
        monitor: Monitor | None = None,
        stop: threading.Event | None = None,
        endpoints: Endpoints | None = None,
        after_build: Callable[[], None] = lambda: None,
    ) -> None:
        self.monitor = monitor = monitor or Monitor()
        self._settings = settings
        self._stop = stop or threading.Event()
        self._layout = self._patiently(lambda: layout_of(settings))
        self._after_build = after_build
        self._loader: Loader | None = None
        self._awaits_a_run = False
        self._running: futures.Future[None] | None = None
        if warning := settings.wire.exposure:
            log.warning("%s", warning)
        monitor.health.set_hold("job", "starting")
        labels = [target for target in settings.targets if isinstance(target, str)]
        self._service = Service(settings.model_name, labels, monitor.metrics, settings.alias)
        has_graphs = not isinstance(self._layout, HuggingFaceLayout)
        endpoints = endpoints or Endpoints(monitor, settings.wire.token)
        self._listeners = Listeners(
            self._service, endpoints, monitor.health, settings.wire, has_graphs
        )
        self.rest_url = self._listeners.rest_url
        self.grpc_address = self._listeners.grpc_address
        for name, address in (("REST", self.rest_url), ("gRPC", self.grpc_address)):
            if address:
                log.info("%s at %s", name, address)
                monitor.describe(**{name.lower(): address})

    def __enter__(self) -> "Server":
        """Serves from a thread. Returns once what is on the disk is loaded, or raises why not."""
        self._running = running = in_daemon_thread("server", self.run)
        try:
            # Every phase of the start has a limit of its own.
            while not (
                self._awaits_a_run or running.done() or (self._loader and self._loader.has_looked)
            ):
                futures.wait([running], _LOOK_UP_SECONDS)
        except BaseException:
            self._stop.set()
            raise
        if running.done():
            running.result()
        return self

    def __exit__(self, *exception: object) -> None:
        """Drains and closes. An error that ended the server meanwhile is raised here."""
        assert self._running
        self._stop.set()
        self._running.result(self._settings.drain_timeout + _CLOSING_SECONDS)

    def run(self) -> None:
        """Serves until the stop event is set, and then closes everything."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._listeners.close)
            if not (layout := self._layout or self._wait_for_run()):
                return
            run = self._patiently(lambda: locate(self._settings.path, layout))
            pins = self._patiently(lambda: stack.enter_context(self._pins(layout, run)))
            loading = in_daemon_thread("loader", lambda: self._follow(layout, run, pins))
            threads = [loading, self._listeners.ended]
            # The main thread must stay out of TensorFlow, or signals would not be handled.
            while not (self._stop.is_set() or any(thread.done() for thread in threads)):
                futures.wait(threads, _LOOK_UP_SECONDS, futures.FIRST_COMPLETED)
            self._stop.set()
            self._drain()
            futures.wait([loading], _WIND_DOWN_SECONDS if self._loader else 0)
            if self._loader:
                self._loader.close()
            for thread in threads:
                if thread.done() and not isinstance(thread.exception(), StoppedError):
                    thread.result()

    def _wait_for_run(self) -> Layout | None:
        """None if it is stopped first."""
        path = self._settings.path
        contents = self._patiently(lambda: describe_contents(os.path.join(path, "train"), path))
        waiting = f"waiting for a checkpoint; {contents}; {EXPECTED}"
        log.info("%s", waiting)
        self.monitor.health.set_hold("job", waiting)
        self._awaits_a_run = True
        while not self._stop.wait(self._settings.poll_seconds):
            if layout := self._patiently(lambda: layout_of(self._settings)):
                return layout
        return None

    def _pins(self, layout: Layout, run: Run) -> contextlib.AbstractContextManager[PinStore]:
        settings = self._settings
        output_dir = files.absolute(settings.output_dir or run.log_dir)
        is_exported = layout is SAVED_MODEL and bool(settings.saved_model or run.only)
        is_exported |= layout is MODEL_FOLDER
        if not is_exported:
            self.monitor.describe(ckpt_dir=settings.ckpt_dir, output_dir=output_dir)
        # Nothing cleans exports up, and their directory is not ours to write in.
        if is_exported and not files.in_bucket(run.log_dir):
            return contextlib.nullcontext(PinStore(None))
        return pin_store(output_dir, bool(worker_of(settings.engine, settings.session)), layout)

    def _follow(self, layout: Layout, run: Run, pins: PinStore) -> None:
        settings, monitor = self._settings, self.monitor
        with monitor.phase("build", limit=settings.startup.compile_limit):
            served = self._patiently(lambda: build(settings, layout, run, monitor))
        self._after_build()
        self._service.no_completions = served.no_completions
        monitor.describe(model=served.description, follow=str(settings.policy))
        self._loader = self._patiently(
            lambda: Loader(
                served, settings, monitor, layout, pins, self._service, self._stop, self._announce
            )
        )
        self._loader.follow()

    def _patiently(self, start: Callable[[], T]) -> T:
        def reading() -> T:
            with files.reading(self._settings.path):
                return start()

        return waited_out(
            reading, self._settings.startup.recovery_timeout, self.monitor, self._stop
        )

    def _announce(self, step: int) -> None:
        log.info("serving step %d as model '%s'", step, self._settings.model_name)

    def _drain(self) -> None:
        self.monitor.health.set_hold("drain", "shutting down")
        self._service.draining = True
        if self._service.calls:
            log.info("finishing %d requests", self._service.calls)
        give_up_at = time.monotonic() + self._settings.drain_timeout
        while self._service.calls and time.monotonic() < give_up_at:
            time.sleep(_LOOK_UP_SECONDS)
        if self._service.calls:
            log.warning("%d requests did not finish within --drain_timeout", self._service.calls)
