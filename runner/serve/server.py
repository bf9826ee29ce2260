"""Starts the ports and the models, and at the end drains and stops them."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent import futures

from heartbeat.endpoints import Endpoints
from heartbeat.errors import StoppedError
from heartbeat.monitor import Monitor
from heartbeat.threads import in_daemon_thread
from runner.serve.config.reloads import ConfigReloader, first_config
from runner.serve.manager.model_manager import ModelManager
from runner.serve.requests.service import InferenceService
from runner.serve.settings import ServeSettings
from runner.serve.transport.grpc.methods import RpcApi
from runner.serve.transport.listeners import Listeners

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 0.2
_CLOSING_SECONDS = 120.0


class Server:
    """A model server. Use it in a `with` block, or call `run`.

    The ports open in the constructor, or once the models are loaded if `wire.opens_late` is set.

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
        self.rest_url: str | None = None
        self.grpc_address: str | None = None
        self._settings = settings
        self._stop = stop or threading.Event()
        self._endpoints = endpoints or Endpoints(monitor, settings.wire.token)
        self._after_build = after_build
        self._running: futures.Future[None] | None = None
        self._listeners: Listeners | None = None
        self._has_started = False
        self._service = InferenceService(settings, monitor.metrics)
        monitor.health.set_hold("job", "starting")
        self._manager = ModelManager(self._service, first_config(settings), monitor, self._stop)
        self.supervisors = self._manager.supervisors
        self._reloader = ConfigReloader(self._manager.apply, settings, monitor, self._stop)
        if settings.model_config_file:
            monitor.describe(model=settings.model_config_file)
        if warning := settings.wire.exposure:
            log.warning("%s", warning)
        try:
            if not settings.wire.opens_late:
                self._listen()
        except BaseException:
            self._manager.close()
            raise

    @property
    def is_busy(self) -> bool:
        """Whether any request is under way."""
        return self._service.calls > 0

    def __enter__(self) -> "Server":
        """Serves from a thread. Returns once what is on the disk is loaded, or raises why not."""
        self._running = running = in_daemon_thread("server", self.run)
        try:
            # Every phase of the start has a limit of its own.
            while not (self._has_started or running.done()):
                futures.wait([running], _POLL_SECONDS)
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
        manager = self._manager
        threads = [manager.failed]
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: self._listeners.close() if self._listeners else None)
            stack.callback(manager.close)
            stack.callback(self._drain)
            threads.append(in_daemon_thread("config", self._load_and_follow))
            # The main thread must stay out of TensorFlow, or signals would not be handled.
            while not any(thread.done() for thread in threads):
                if self._reloader.is_running and not self._has_started:
                    if not self._listeners:
                        self._listen()
                    self._has_started = True
                if self._listeners and self._listeners.ended not in threads:
                    threads.append(self._listeners.ended)
                if self._stop.wait(_IDLE_POLL_SECONDS if self._has_started else _POLL_SECONDS):
                    break
        for thread in threads:
            if thread.done() and not isinstance(thread.exception(), StoppedError):
                thread.result()

    def _load_and_follow(self) -> None:
        self._manager.start(self._after_build)
        self._reloader.run()

    def _may_have_graphs(self) -> bool:
        layouts = (model.layout for model in self._manager.models.values())
        return any(layout is None or layout.holds_graphs for layout in layouts)

    def _listen(self) -> None:
        monitor, layouts = self.monitor, [model.layout for model in self._manager.models.values()]
        rpc = RpcApi(self._service, monitor.health, self._may_have_graphs, self._reloader.request)
        if self._settings.takes_new_config or any(each and each.holds_graphs for each in layouts):
            rpc.add_tf_serving_methods()
        self._listeners = Listeners(self._service, rpc, self._endpoints, monitor.health)
        self.rest_url = self._listeners.rest_url
        self.grpc_address = self._listeners.grpc_address
        socket = self._settings.wire.grpc_socket
        for name, address in (
            ("REST", self.rest_url),
            ("gRPC", " and ".join(filter(None, (self.grpc_address, socket and f"unix:{socket}")))),
        ):
            if address:
                log.info("%s at %s", name, address)
                monitor.describe(**{name.lower(): address})

    def _drain(self) -> None:
        self._stop.set()
        self.monitor.health.set_hold("drain", "shutting down")
        self._service.draining = True
        self._manager.stop()
        if self._service.calls:
            log.info("finishing %d requests", self._service.calls)
        give_up_at = time.monotonic() + self._settings.drain_timeout
        while self._service.calls and time.monotonic() < give_up_at:
            time.sleep(_POLL_SECONDS)
        if self._service.calls:
            log.warning("%d requests did not finish within --drain_timeout", self._service.calls)
