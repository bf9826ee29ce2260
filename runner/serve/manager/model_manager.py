"""A server's models, and the change from one config to the next.

A change has two steps. First all that is new is loaded beside what serves, and checked. Only then
does any request see it, so a bad config changes nothing.
"""

import contextlib
import dataclasses
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import TYPE_CHECKING

from heartbeat.errors import BadInputError, StoppedError
from heartbeat.monitor import Monitor
from heartbeat.threads import in_daemon_thread, side_by_side
from predictor import files
from predictor.checkpoints.choose import Policy
from predictor.engines.choose import Engine
from runner.serve.config.models import ModelConfig, VersionPolicy, check_labels
from runner.serve.errors import Code, RequestError
from runner.serve.manager.managed_model import ManagedModel
from runner.serve.requests.service import InferenceService
from runner.serve.settings import LogSettings, ServeSettings
from runner.supervisor import Supervisor

if TYPE_CHECKING:
    from runner.serve.api.tf_serving.request_log import RequestLog

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_REASONS_SHOWN = 8


class ModelManager:
    """One thread at a time may call `apply`. The rest is thread-safe."""

    def __init__(self, service: InferenceService, monitor: Monitor, stop: threading.Event) -> None:
        self._service = service
        self._settings = service.settings
        self._monitor = monitor
        self._stop = stop
        self._loads = threading.Semaphore(self._settings.load_threads)
        self._lock = threading.Lock()
        self._supervisors: dict[Engine, Supervisor] = {}
        self._all: set[ManagedModel] = set()
        """Also those that are not yet in service, or no longer."""
        self.models: Mapping[str, ManagedModel] = {}
        self.configs: Mapping[str, ModelConfig] | None = None
        self.failed: futures.Future[None] = futures.Future()
        """Gets the error that ends the server."""

    def add_the_only(self) -> ManagedModel:
        """The model of the flags, not yet started."""
        settings = self._settings
        model = self._new_model(settings, VersionPolicy())
        model.recognise(self._stop)
        model.router.request_log = _request_log(settings.request_log, settings.model_name)
        self.configs = {settings.model_name: ModelConfig(settings.path)}
        self._put_in_service({settings.model_name: model})
        return model

    def start(self, model: ManagedModel, after_build: Callable[[], None] = lambda: None) -> None:
        model.start(after_build)
        model.ended.add_done_callback(self._note_ending)

    def apply(self, configs: Mapping[str, ModelConfig]) -> None:
        """Raises DecoderError, and then all is as it was.

        The first config has nothing to fall back on, so there one model's fault stops no other.
        """
        is_first, before = self.configs is None, self.configs or {}
        models, logs = {}, {}
        with contextlib.ExitStack() as undo:
            for name, config in configs.items():
                if name in before and before[name].base_path == config.base_path:
                    models[name] = self.models[name]
                    continue
                if not (is_first or files.exists(config.base_path)):
                    raise BadInputError(f"model '{name}': there is nothing at {config.base_path}")
                models[name] = self._new_model(
                    self._settings_of(name, config), config.version_policy
                )
                undo.callback(self._retire, models[name])
                self.start(models[name])
            for name, model in models.items():
                wanted = configs[name].request_log or self._settings.request_log
                if wanted != ((present := model.router.request_log) and present.settings):
                    logs[name] = new = _request_log(wanted, name)
                    undo.callback(new.close if new else lambda: None)
            if is_first:
                self._put_in_service(models)
            for name, model in models.items():
                self._prepare(model, configs[name], before.get(name), is_first, undo)
            if is_first and models and all(model.failure for model in models.values()):
                raise BadInputError("no model of the config can be served")
            undo.pop_all()
        for name, model in models.items():
            if model.version_policy != configs[name].version_policy:
                model.adopt(configs[name].version_policy)
            if name in logs:
                old, model.router.request_log = model.router.request_log, logs[name]
                if old:
                    old.close()
        self.configs = configs
        self._put_in_service(models)

    def stop(self) -> None:
        """Ends loading. What is loaded goes on answering."""
        for model in list(self._all):
            model.stop.set()

    def close(self) -> None:
        side_by_side("closing", [self.stop, *(model.close for model in list(self._all))])
        for supervisor in list(self._supervisors.values()):
            supervisor.close()

    def _show_readiness(self) -> None:
        """One model's trouble does not make a server of many unready."""
        with self._lock:
            holds = {each: each.monitor.health.holds() for each in self.models.values()}
            if self.configs is None:
                reasons = ["starting"]
            elif not holds:
                reasons = ["the config names no model"]
            elif not all(holds.values()):
                reasons = []
            else:
                reasons = [
                    each.settings.log_prefix + reason
                    for each, its in holds.items()
                    for reason in its
                ]
            self._monitor.health.set_holds("job", reasons[:_REASONS_SHOWN])

    def _prepare(
        self,
        model: ManagedModel,
        config: ModelConfig,
        before: ModelConfig | None,
        is_first: bool,
        undo: contextlib.ExitStack,
    ) -> None:
        name, version_policy = model.router.name, config.version_policy
        if model is self.models.get(name) and not is_first:
            if model.version_policy == version_policy:
                return
            undo.callback(model.propose, None)
            loaded = model.propose(version_policy)
            had_one = bool(model.router.table.default)
        else:
            while not model.has_scanned:
                if self._stop.wait(_POLL_SECONDS):
                    raise StoppedError("the server is shutting down")
            loaded = set(model.router.table.by_step)
            had_one = name in self.models and bool(self.models[name].router.table.default)
        if not is_first:
            wanted = (
                each for each in model.router.table.statuses if version_policy.admits(each.step)
            )
            reasons = [
                f"version {each.step}: {each.reason}"
                for each in wanted
                if each.reason and (version_policy.specific or not loaded)
            ]
            if reason := model.failure or next(iter(reasons), ""):
                raise RequestError(f"model '{name}' cannot be loaded: {reason}", Code.UNKNOWN)
            if had_one and not loaded:
                message = f"model '{name}' would be left with no version"
                raise RequestError(message, Code.FAILED_PRECONDITION)
        labels = before.version_policy.labels if before else {}
        check_labels(
            name, version_policy.labels, labels, loaded, self._settings.allows_unavailable_labels
        )

    def _put_in_service(self, models: Mapping[str, ManagedModel]) -> None:
        leaving = [each for each in self.models.values() if each not in models.values()]
        self.models = models
        self._service.routers = {name: model.router for name, model in models.items()}
        self._service.is_starting = False
        self._show_readiness()
        for model in leaving:
            log.info("model '%s' at %s is unloading", model.router.name, model.settings.path)
            self._retire(model)
        for model in models.values():
            model.set_shown(True)

    def _retire(self, model: ManagedModel) -> None:
        def drain_and_close() -> None:
            model.drain()
            model.close()
            self._all.discard(model)

        model.set_shown(False)
        in_daemon_thread("retiring", drain_and_close)

    def _settings_of(self, name: str, config: ModelConfig) -> ServeSettings:
        output_dir = self._settings.output_dir
        # Pins that two models shared would be taken for each other's checkpoints.
        place = f"{name}-{hashlib.sha256(os.fsencode(config.base_path)).hexdigest()[:8]}"
        return dataclasses.replace(
            self._settings,
            model_name=name,
            base_path=config.base_path,
            model_config_file="",
            is_one_of_many=True,
            output_dir=output_dir and os.path.join(output_dir, place),
            model=dataclasses.replace(self._settings.model, name=""),
            policy=Policy(),
            inference_graph="",
            warmup_file="",
            checkpoint_pattern="",
        )

    def _new_model(self, settings: ServeSettings, version_policy: VersionPolicy) -> ManagedModel:
        monitor = self._monitor.part(self._show_readiness, settings.is_one_of_many)
        model = ManagedModel(settings, version_policy, monitor, self._loads, self._supervisor_of)
        self._all.add(model)
        if self._stop.is_set():
            model.stop.set()
        return model

    def _supervisor_of(self, engine: Engine) -> Supervisor:
        """Models on one engine share its device and its heartbeat."""
        with self._lock:
            if engine not in self._supervisors:
                startup = self._settings.startup
                self._supervisors[engine] = Supervisor(engine, startup, self._monitor, self._stop)
            return self._supervisors[engine]

    def _note_ending(self, ended: "futures.Future[None]") -> None:
        if (error := ended.exception()) and not isinstance(error, StoppedError):
            with contextlib.suppress(futures.InvalidStateError):
                self.failed.set_exception(error)


def _request_log(settings: LogSettings | None, model_name: str) -> "RequestLog | None":
    if settings is None:
        return None
    # Its messages import TensorFlow.
    from runner.serve.api.tf_serving.request_log import RequestLog

    return RequestLog(settings, model_name)
