"""Where a new config comes from: its file, or a request. They take effect one at a time."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from heartbeat.errors import BadInputError, DecoderError, DeviceLostError, StoppedError
from heartbeat.monitor import Monitor
from heartbeat.threads import in_daemon_thread
from predictor import files
from predictor.batching import OverloadedError
from runner.serve.config import text_protos
from runner.serve.config.models import ModelConfig, models_of
from runner.serve.errors import Code, RequestError
from runner.serve.manager.loader import hold
from runner.serve.manager.model_manager import ModelManager
from runner.serve.settings import ServeSettings

log = logging.getLogger(__name__)

_MOST_WAITING = 16
_LONGEST_DELAY_SECONDS = 300.0


class ConfigReloader:
    def __init__(
        self,
        manager: ModelManager,
        settings: ServeSettings,
        monitor: Monitor,
        stop: threading.Event,
    ) -> None:
        self._manager = manager
        self._settings = settings
        self._monitor = monitor
        self._stop = stop
        self._turn = threading.Lock()
        self._waiting = threading.BoundedSemaphore(_MOST_WAITING)
        self._read: tuple[str, dict[str, ModelConfig]] | None = None
        self._refusal = ""
        self._first = self._in_the_file(True) if settings.model_config_file else None

    def follow_the_file(self, after_start: Callable[[], None]) -> None:
        """Applies the first config, whose errors are raised, and then polls until the stop."""
        assert self._first is not None
        self._apply(self._first)
        after_start()
        seconds = delay = self._settings.config_poll_seconds
        refused, retry_at = None, 0.0
        while not self._stop.wait(seconds or None):
            configs = None
            try:
                configs = self._in_the_file(False)
                # What a refused config lacked may arrive, but each try can load models.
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
        """Starts to apply a ModelServerConfig."""
        if not (self._settings.model_config_file or self._settings.base_path):
            raise RequestError(
                "only a server with --model_config_file or --model_base_path takes a new config",
                Code.UNIMPLEMENTED,
            )
        if not config.HasField("model_config_list"):
            raise RequestError("the config has no model_config_list")
        if self._manager.configs is None:
            raise RequestError("the server is still starting", Code.UNAVAILABLE)
        if not self._waiting.acquire(blocking=False):
            raise OverloadedError(f"{_MOST_WAITING} reloads are waiting")

        def change() -> None:
            try:
                self._change_to(models_of(config))
            except DecoderError as error:
                log.warning("refusing a reload: %s", error)
                self._monitor.metrics.config_reloads.labels("refused").inc()
                raise
            finally:
                self._waiting.release()

        return in_daemon_thread("reload", change)

    def _in_the_file(self, may_be_empty: bool) -> dict[str, ModelConfig]:
        from tensorflow_serving.config import model_server_config_pb2

        path = self._settings.model_config_file
        text = text_protos.text_of(path)
        if not (self._read and self._read[0] == text):
            config = text_protos.parsed(text, model_server_config_pb2.ModelServerConfig(), path)
            if may_be_empty and not config.ListFields():
                return {}
            try:
                self._read = text, models_of(config)
            except DecoderError as error:
                raise BadInputError(f"{path}: {error}") from error
        return self._read[1]

    def _change_to(self, configs: Mapping[str, ModelConfig]) -> None:
        if self._apply(configs):
            log.info("the new config is in force, with %d models", len(configs))
            self._monitor.metrics.config_reloads.labels("applied").inc()
        if self._refusal:
            self._refusal = ""
            self._monitor.metrics.config_refused.set(0)
            self._monitor.describe(refused_config="")

    def _apply(self, configs: Mapping[str, ModelConfig]) -> bool:
        with hold(self._turn, self._stop, "the server is shutting down"):
            if is_new := configs != self._manager.configs:
                with files.reading("a base_path"):
                    self._manager.apply(configs)
            return is_new

    def _refuse(self, error: BaseException) -> None:
        if self._refusal != (reason := files.reason(error)):
            self._refusal = reason
            log.warning("keeping the old config: %s", reason)
            self._monitor.metrics.config_reloads.labels("refused").inc()
            self._monitor.metrics.config_refused.set(1)
            self._monitor.describe(refused_config=reason)
