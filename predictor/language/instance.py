"""A completer with one checkpoint's weights at a time, for jobs that work through files."""

import functools
from collections.abc import Sequence
from typing import Any

from heartbeat.errors import StoppedError
from heartbeat.monitor import Monitor
from predictor.generation.engine import GenerationEngine, LoadedWeights
from predictor.generation.settings import LanguageSettings
from predictor.language.completion import Completion
from predictor.language.family import Transformer
from predictor.language.requests import Request


class CompleterInstance:
    """An Instance, on the PjrtDevice of `engine_for_steps`. Its caller bounds what waits."""

    def __init__(
        self,
        transformer: Transformer,
        device: Any,
        settings: LanguageSettings,
        monitor: Monitor,
        streams: int | None,
        step_limit: float,
    ) -> None:
        runtime = device.runtimes[0]
        guard = functools.partial(monitor.watchdog.guard, "a step", step_limit)
        self._completer = GenerationEngine(
            transformer, runtime, settings, monitor.metrics, streams, 1 << 20, guard
        )
        self.capacity = self._completer.capacity
        self.weights: LoadedWeights | None = None

    def restore(self, prefix: str | None) -> None:
        # The device may have no room for two checkpoints.
        self.weights = None
        self.weights = self._completer.load(prefix)

    def compile(self, timeout: float) -> None:
        self._completer.start()

    def submit(self, requests: Sequence[Request]) -> list[Completion]:
        if not (weights := self.weights):
            raise StoppedError("the engine holds no weights")
        return self._completer.submit(weights, requests, caller=self)

    def close(self) -> None:
        self.weights = None
        self._completer.close()
