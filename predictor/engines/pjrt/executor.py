"""The `pjrt` engine. Weights and programs are apart, so a new checkpoint compiles nothing."""

import collections
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from heartbeat.errors import StoppedError
from predictor.checkpoints import restore
from predictor.engines.device import Arrays, Executor, Step, Weights
from predictor.engines.pjrt.runtime import Runtime
from predictor.engines.replicas import replicated
from predictor.xla.lower import Shapes, lower, shapes_of
from predictor.xla.pure import Computation

_KEPT_EXECUTABLES = 64
_STARTED_AT_MOST = 2


def executors_of(runtimes: Sequence[Runtime]) -> Callable[[Weights], Executor]:
    """Makes executors over all replicas, which compile once between them."""
    # Each replica compiles for its own devices, from one lowering.
    lowered = functools.lru_cache(len(runtimes) - 1)(lambda *key: lower(*key).hlo)
    compiled = [_Executables(runtime, lowered) for runtime in runtimes]
    return lambda weights: replicated(
        lambda each, index: PjrtExecutor(compiled[index], each), weights, len(runtimes)
    )


class _Executables:
    """The compiled forms of computations, the least recently used dropped. Thread-safe."""

    def __init__(self, runtime: Runtime, lowered: Callable[[Computation, Shapes], bytes]) -> None:
        self.runtime = runtime
        self._lowered = lowered
        self._lock = threading.Lock()
        self._compiling = threading.Lock()
        self._kept: collections.OrderedDict[tuple, Any] = collections.OrderedDict()

    def get(self, computation: Computation, shapes: Shapes) -> Any:
        key = (computation.digest, shapes)
        if (executable := self._find(key)) is not None:
            return executable
        with self._compiling:
            if (executable := self._find(key)) is None:
                executable = self.runtime.compile(
                    repr(key), lambda: self._lowered(computation, shapes)
                )
            with self._lock:
                self._kept[key] = executable
                if len(self._kept) > _KEPT_EXECUTABLES:
                    self._kept.popitem(last=False)
        return executable

    def _find(self, key: tuple) -> Any:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)


class PjrtExecutor:
    def __init__(self, executables: _Executables, weights: Weights) -> None:
        self._executables = executables
        self._runtime = executables.runtime
        self._weights = weights
        self._buffers: Mapping[str, Any] | None = None

    def restore(self, prefix: str | None) -> None:
        """It holds one tensor at a time on the host."""
        # The device may have no room for two checkpoints.
        self._buffers = None
        if prefix is None:
            self._buffers = self._put(self._weights.initial)
            return
        with restore.opened(prefix, self._weights.wanted, casts=True) as checkpoint:
            buffers = self._put(lambda name: checkpoint.reader.get_tensor(name))
        self._buffers = buffers

    def prepare(self, computation: Computation, shapes: Shapes, timeout: float) -> None:
        """A compile cannot be interrupted, so `timeout` is left to the watchdog."""
        self._executables.get(computation, shapes)

    def run(self, computation: Computation, feeds: Arrays) -> list[np.ndarray]:
        return self._runtime.finish(self._start(computation, feeds))

    def stream(self, steps: Sequence[Step]) -> Iterator[list[np.ndarray]]:
        started: collections.deque[list] = collections.deque()
        for step in steps:
            started.append(self._start(*step))
            if len(started) == _STARTED_AT_MOST:
                yield self._runtime.finish(started.popleft())
        yield from map(self._runtime.finish, started)

    def close(self) -> None:
        self._buffers = None

    def _put(self, value_of: Callable[[str], Any]) -> dict[str, Any]:
        return {
            name: self._runtime.put(
                np.asarray(value_of(name), slot.weight.dtype.as_numpy_dtype), slot.sharding
            )
            for name, slot in self._weights.slots.items()
        }

    def _start(self, computation: Computation, feeds: Arrays) -> list:
        if (buffers := self._buffers) is None:
            raise StoppedError("the engine holds no weights")
        executable = self._executables.get(computation, shapes_of(feeds))
        return self._runtime.start(executable, [buffers[name] for name in computation.slots], feeds)
