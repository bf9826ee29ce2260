"""The devices of the `pjrt` engine. TensorFlow is imported only for a graph's executor."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from predictor.distributed import group
from predictor.engines.choose import Engine
from predictor.engines.pjrt.runtime import runtimes

if TYPE_CHECKING:
    from predictor.engines.device import Executor, Weights


class PjrtDevice:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        settings = engine.settings
        if group.current:
            self.runtimes = [group.current.runtime]
        else:
            self.runtimes = runtimes(
                engine.platform, engine.partitions, settings.replicas, settings.compile_cache
            )
        self.replicas = len(self.runtimes)

    def probe(self, timeout: float) -> None:
        for runtime in self.runtimes:
            runtime.probe()

    def executor(self, weights: "Weights", loops: bool = True) -> "Executor":
        return self._new_executor(weights)

    def close(self) -> None:
        """JAX keeps its client for as long as the process lives."""

    @functools.cached_property
    def _new_executor(self) -> "Callable[[Weights], Executor]":
        from predictor.engines.pjrt.executor import executors_of

        return executors_of(self.runtimes)
