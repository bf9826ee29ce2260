"""A server's models, and the change from one config to the next.

A change has two steps. First every new model and version is loaded beside those that serve, and is
checked. Only then do requests see the change, so a bad config changes nothing.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent import futures

from heartbeat.errors import BadInputError, StoppedError
from heartbeat.monitor import Monitor
from heartbeat.threads import in_daemon_thread, side_by_side
from predictor import files
from runner.serve.config.models import ModelConfig, check_labels, settings_of
from runner.serve.errors import Code, RequestError
from runner.serve.manager.managed_model import ManagedModel
from runner.serve.requests.service import InferenceService
from runner.serve.requests.versions import RequestLogger
from runner.serve.settings import LogSettings
from runner.supervisors import Supervisors

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_REASONS_SHOWN = 8


class ModelManager:
    """Owns the server's models. Call `start` and `apply` one at a time; the rest is thread-safe."""

    def __init__(
        self,
        service: InferenceService,
        configs: Mapping[str, ModelConfig],
        monitor: Monitor,
        stop: threading.Event,
    ) -> None:
        self._service = service
        self._settings = service.settings
        self._monitor = monitor
        self._stop = stop
        self._loads = threading.Semaphore(self._settings.load_threads)
        self._lock = threading.Lock()
        self.supervisors = Supervisors(self._settings.startup, monitor, stop)
        self._all: set[ManagedModel] = set()
        """Every open model, including those that are not yet in service or are being retired."""
        self.models: Mapping[str, ManagedModel] = {}
        self._configs = configs
        self._has_started = False
        self.failed: futures.Future[None] = futures.Future()
        """Receives the error that ends the server, if a model's thread raises one."""
        models = {name: self._new_model(name, config) for name, config in configs.items()}
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            for name, model in models.items():
                if model.settings.is_required:
                    model.recognise(stop)
                model.router.request_log = _request_log(self._log_settings(configs[name]), name)
            undo.pop_all()
        self._put_in_service(models)

    def start(self, after_build: Callable[[], None]) -> None:
        """Loads the first config, and returns once each model has tried what is on the disk.

        There is no older config to fall back on, so one model's failure stops no other.
        `after_build` is called once the frameworks are imported. The server waits for a required
        model's run for as long as it takes, so that model makes the call itself.
        """
        for model in self.models.values():
            self._start(model, after_build if model.settings.is_required else lambda: None)
        for name, model in self.models.items():
            try:
                self._check_labels(name, self._configs[name], None, self._first_scan(model))
            except RequestError as error:
                raise BadInputError(f"{self._settings.model_config_file}: {error}") from error
            if model.ended.done():
                model.ended.result()
        if self.models and all(model.failure for model in self.models.values()):
            raise BadInputError("no model of the config can be served")
        if not self._has_a_required_model:
            after_build()
        self._has_started = True
        self._show_readiness()

    def apply(self, configs: Mapping[str, ModelConfig]) -> bool:
        """Changes to a new config, and returns whether it differs from the present one.

        If it raises DecoderError, nothing has changed.
        """
        before, models, logs = self._configs, {}, {}
        if configs == before:
            return False
        with contextlib.ExitStack() as undo:
            for name, config in configs.items():
                if name in before and before[name].base_path == config.base_path:
                    models[name] = self.models[name]
                    continue
                if not files.exists(config.base_path):
                    raise BadInputError(f"model '{name}': there is nothing at {config.base_path}")
                models[name] = self._new_model(name, config)
                undo.callback(self._retire, models[name])
                self._start(models[name])
            for name, model in models.items():
                wanted = self._log_settings(configs[name])
                if wanted != ((present := model.router.request_log) and present.settings):
                    logs[name] = new = _request_log(wanted, name)
                    undo.callback(new.close if new else lambda: None)
            for name, model in models.items():
                self._prepare(model, configs[name], before.get(name), undo)
            undo.pop_all()
        for name, model in models.items():
            if model.version_policy != configs[name].version_policy:
                model.adopt(configs[name].version_policy)
            if name in logs:
                old, model.router.request_log = model.router.request_log, logs[name]
                if old:
                    old.close()
        self._configs = configs
        self._put_in_service(models)
        return True

    def stop(self) -> None:
        """Stops loading new versions. Those that are loaded go on answering."""
        for model in list(self._all):
            model.stop.set()

    def close(self) -> None:
        side_by_side("closing", [self.stop, *(model.close for model in list(self._all))])
        self.supervisors.close()

    @property
    def _has_a_required_model(self) -> bool:
        return any(model.settings.is_required for model in self.models.values())

    def _start(self, model: ManagedModel, after_build: Callable[[], None] = lambda: None) -> None:
        model.start(after_build)
        model.ended.add_done_callback(self._note_ending)

    def _show_readiness(self) -> None:
        """The server is ready while any of its models can answer."""
        with self._lock:
            holds = {each: each.monitor.health.holds() for each in self.models.values()}
            if not (self._has_started or self._has_a_required_model):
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
        undo: contextlib.ExitStack,
    ) -> None:
        """Loads the versions that `config` wants beside those that serve, or raises why not."""
        name, policy = model.router.name, config.version_policy
        if model is self.models.get(name):
            if model.version_policy == policy:
                return
            undo.callback(model.propose, None)
            loaded = model.propose(policy)
        else:
            loaded = self._first_scan(model)
        reasons = [
            f"version {each.step}: {each.reason}"
            for each in model.router.table.statuses
            if policy.admits(each.step) and each.reason and (policy.specific or not loaded)
        ]
        if reason := model.failure or next(iter(reasons), ""):
            raise RequestError(f"model '{name}' cannot be loaded: {reason}", Code.UNKNOWN)
        if not loaded and name in self.models and self.models[name].router.table.default:
            message = f"model '{name}' would be left with no version"
            raise RequestError(message, Code.FAILED_PRECONDITION)
        self._check_labels(name, config, before, loaded)

    def _first_scan(self, model: ManagedModel) -> set[int]:
        """Waits until a new model has tried what is on the disk, and returns the loaded steps."""
        while not model.has_scanned:
            if self._stop.wait(_POLL_SECONDS):
                raise StoppedError("the server is shutting down")
        return set(model.router.table.by_step)

    def _check_labels(
        self, name: str, config: ModelConfig, before: ModelConfig | None, loaded: set[int]
    ) -> None:
        labels, old = config.version_policy.labels, before.version_policy.labels if before else {}
        check_labels(name, labels, old, loaded, self._settings.allows_unavailable_labels)

    def _log_settings(self, config: ModelConfig) -> LogSettings | None:
        return config.request_log or self._settings.request_log

    def _put_in_service(self, models: Mapping[str, ManagedModel]) -> None:
        leaving = [each for each in self.models.values() if each not in models.values()]
        self.models = models
        self._service.routers = {name: model.router for name, model in models.items()}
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

    def _new_model(self, name: str, config: ModelConfig) -> ManagedModel:
        settings = settings_of(name, config, self._settings)
        monitor = self._monitor.part(self._show_readiness, has_own_facts=bool(settings.namespace))
        model = ManagedModel(
            settings, config.version_policy, monitor, self._loads, self.supervisors.of
        )
        self._all.add(model)
        if self._stop.is_set():
            model.stop.set()
        return model

    def _note_ending(self, ended: "futures.Future[None]") -> None:
        if (error := ended.exception()) and not isinstance(error, StoppedError):
            with contextlib.suppress(futures.InvalidStateError):
                self.failed.set_exception(error)


def _request_log(settings: LogSettings | None, model_name: str) -> RequestLogger | None:
    if settings is None:
        return None
    # The log's protocol buffers import TensorFlow.
    from runner.serve.api.tf_serving.request_log import RequestLog

    return RequestLog(settings, model_name)
