"""Reads the first config, and later ones from the file or from reload requests."""

import functools
import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from heartbeat.errors import BadInputError, DecoderError, DeviceLostError, StoppedError
from heartbeat.monitor import Monitor
from heartbeat.threads import holding, in_daemon_thread
from predictor import files
from predictor.batching import OverloadedError
from runner.serve.config import text_protos
from runner.serve.config.models import ModelConfig, models_of
from runner.serve.errors import Code, RequestError
from runner.serve.settings import ServeSettings

log = logging.getLogger(__name__)

_LOOK_UP_SECONDS = 0.05
_MOST_WAITING = 16
_LONGEST_DELAY_SECONDS = 300.0


def first_config(settings: ServeSettings) -> Mapping[str, ModelConfig]:
    """The models that a server starts with. Without a config file, the flags describe one."""
    if path := settings.model_config_file:
        return _parse(text_protos.text_of(path), path, may_be_empty=True)
    return {settings.model_name: ModelConfig(settings.path, is_from_flags=True)}


@functools.lru_cache(maxsize=1)
def _parse(text: str, path: str, may_be_empty: bool = False) -> Mapping[str, ModelConfig]:
    from tensorflow_serving.config import model_server_config_pb2

    config = text_protos.parsed(text, model_server_config_pb2.ModelServerConfig(), path)
    if may_be_empty and not config.ListFields():
        return {}
    try:
        return models_of(config)
    except DecoderError as error:
        raise BadInputError(f"{path}: {error}") from error


class ConfigReloader:
    """Passes each new config to `apply`, which raises DecoderError to refuse it. Thread-safe."""

    def __init__(
        self,
        apply: Callable[[Mapping[str, ModelConfig]], bool],
        settings: ServeSettings,
        monitor: Monitor,
        stop: threading.Event,
    ) -> None:
        self.is_running = False
        self._apply = apply
        self._settings = settings
        self._monitor = monitor
        self._stop = stop
        self._lock = threading.Lock()
        self._waiting = threading.BoundedSemaphore(_MOST_WAITING)
        self._refusal = ""

    def run(self) -> None:
        """Takes reload requests, and polls the config file if there is one, until the stop."""
        self.is_running, path = True, self._settings.model_config_file
        seconds = delay = self._settings.config_poll_seconds if path else 0
        refused, retry_at = None, 0.0
        while not self._stop.wait(seconds or None):
            configs = None
            try:
                configs = _parse(text_protos.text_of(path), path)
                # A refused config is retried, since a missing model may arrive. Retries back off,
                # since each one can load models.
                if configs != refused or time.monotonic() >= retry_at:
                    self._change_to(configs)
                    refused = None
            except (StoppedError, DeviceLostError):
                raise
            except (DecoderError, OSError) as error:
                self._refuse(error)
                delay = min(delay * 2, _LONGEST_DELAY_SECONDS) if configs == refused else seconds
                refused, retry_at = configs, time.monotonic() + delay

    def request(self, config: Any) -> "Future[None]":
        """Starts to apply a ModelServerConfig, which waits for the first config to be in force."""
        if not self._settings.takes_new_config:
            raise RequestError(
                "only a server with --model_config_file or --model_base_path takes a new config",
                Code.UNIMPLEMENTED,
            )
        if not config.HasField("model_config_list"):
            raise RequestError("the config has no model_config_list")
        if not self._waiting.acquire(blocking=False):
            raise OverloadedError(f"{_MOST_WAITING} reloads are waiting")

        def change() -> None:
            try:
                while not self.is_running:
                    if self._stop.wait(_LOOK_UP_SECONDS):
                        raise StoppedError("the server is shutting down")
                self._change_to(models_of(config))
            except DecoderError as error:
                log.warning("refusing a reload: %s", error)
                self._monitor.metrics.config_reloads.labels("refused").inc()
                raise
            finally:
                self._waiting.release()

        return in_daemon_thread("reload", change)

    def _change_to(self, configs: Mapping[str, ModelConfig]) -> None:
        with (
            holding(self._lock, self._stop, "the server is shutting down"),
            files.reading("a base_path"),
        ):
            has_changed = self._apply(configs)
        if has_changed:
            log.info("the new config is in force, with %d models", len(configs))
            self._monitor.metrics.config_reloads.labels("applied").inc()
        if self._refusal:
            self._refusal = ""
            self._monitor.metrics.config_refused.set(0)
            self._monitor.describe(refused_config="")

    def _refuse(self, error: BaseException) -> None:
        if self._refusal != (reason := files.reason(error)):
            self._refusal = reason
            log.warning("keeping the old config: %s", reason)
            self._monitor.metrics.config_reloads.labels("refused").inc()
            self._monitor.metrics.config_refused.set(1)
            self._monitor.describe(refused_config=reason)
