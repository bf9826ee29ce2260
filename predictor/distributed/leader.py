"""Host 0's runtime, which has every other host do as it does.

Its callers see JAX's own arrays. Each has a handle, under which the other hosts keep their part
until host 0 drops the array. One lock orders the runs, since collectives must start in one order.
"""

import collections
import functools
import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from heartbeat.errors import BadInputError, excerpt
from predictor.distributed import shares, together
from predictor.distributed.membership import Group
from predictor.distributed.task import Task
from predictor.engines.pjrt.runtime import Runtime, translated
from predictor.models.layered import StoredWeights

log = logging.getLogger(__name__)


class GroupRuntime(Runtime):
    def __init__(
        self, group: Group, platform: str, devices: Sequence[Any], compile_cache: bool
    ) -> None:
        super().__init__(platform, devices, compile_cache)
        self._group = group
        self._first_handles = itertools.count(0, together.HANDLES_PER_CALL)
        self._handles: dict[int, int] = {}
        """By the `id` of an array."""
        self._dropped: collections.deque[int] = collections.deque()
        self._digest = together.StepDigest()
        self._locks = {channel: threading.Lock() for channel in ("compile", "load", "run")}
        with Task(group, "load") as task:
            self._chips_of_host = task.combine([each.id for each in self.local_devices])

    def compile_jax(
        self, key: str, lower: Callable[[], Any], options: Mapping[str, Any], origin: Any = None
    ) -> Any:
        if origin is None:
            raise BadInputError("this model has a program that cannot run on several hosts")
        handle, (programs, name) = next(self._first_handles), origin
        with self._locks["compile"]:
            self._group.send("compile", [handle, together.on_devices(programs, ()), name])
            with Task(self._group, "compile") as task:
                compiled = super().compile_jax(key, lower, options)
                together.require_same_program(task, key, options, compiled)
        program = functools.partial(self._run, handle, compiled)
        weakref.finalize(program, self._dropped.append, handle)
        return program

    def place(self, value: np.ndarray, sharding: Any) -> Any:
        """Each host is sent its own part. A value that only repeats one number costs nothing."""
        first, is_constant = next(self._first_handles), value.size and not any(value.strides)
        parts = {d.id: index for d, index in sharding.devices_indices_map(value.shape).items()}
        head = ["place", first, value.shape, tuple(sharding.spec)]
        # A lack of memory here has not yet put the hosts out of step.
        placed = together.place_own_part(value, sharding)
        with self._locks["run"]:
            for host in self._group.peers:
                if is_constant or sharding.is_fully_replicated:
                    pieces = [np.asarray(value.flat[0]) if is_constant else value]
                else:
                    pieces = [value[parts[chip]] for chip in self._chips_of_host[host]]
                self._group.send("run", [*head, pieces], [host])
        return self._named(placed, first)

    def place_weights(self, placement: Any, weights: Iterable[tuple[str, np.ndarray]]) -> Any:
        """It returns only if every host holds its share, so a swap is on all hosts or on none."""
        with self._locks["run"]:
            # The weights that these replace may have to make room.
            self._send_dropped()
        if isinstance(weights, StoredWeights):
            tensors = shares.portable(weights.locate())
            if tensors and (placed := self._load(placement, tensors, weights)):
                return placed
            log.warning(
                "host 0 reads all of %s, and sends each host its share, since %s",
                weights.path,
                "not every host can see it" if tensors else "it is not stored as it is used",
            )
        placed = placement.put(weights, self.place)
        with self._locks["run"]:
            self._group.send("run", ["confirm"])
            Task(self._group, "run").combine(None)
        return placed

    def probe(self) -> None:
        super().probe()
        self._group.probe(self._group.limit)

    def _load(self, placement: Any, tensors: Mapping[str, Any], weights: StoredWeights) -> Any:
        """None if a host cannot see the files."""
        first, path = next(self._first_handles), weights.path
        with self._locks["load"]:
            self._group.send("load", [first, together.on_devices(placement, ()), tensors, path])
            with Task(self._group, "load") as task:
                if not together.sees_checkpoint(task, tensors, path):
                    return None
                placed = together.load_share(task, self, placement, tensors, path)
                # This raises if the model's base has changed meanwhile.
                weights.locate()
                task.combine(None)
        return self._named(placed, first)

    def _run(self, program: int, compiled: Any, *arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        handles = [self._handles.get(id(leaf)) for leaf in leaves]
        values = [leaf for leaf, handle in zip(leaves, handles, strict=True) if handle is None]
        if any(isinstance(each, jax.Array) for each in values):
            raise TypeError("an array that the runtime did not make is on no other host")
        with self._locks["run"]:
            first, digest = next(self._first_handles), self._digest.add(program, handles, values)
            try:
                self._send_dropped()
                self._group.send("run", ["run", first, program, handles, values, digest])
                with translated():
                    return self._named(compiled(*arguments), first)
            except Exception as error:
                # This raises if another host is the cause. If none is, they wait in the program.
                self._group.probe(self._group.limit)
                raise self._group.lose(f"host 0 failed: {excerpt(error, 600)}") from error

    def _named(self, results: Any, first: int) -> Any:
        for handle, array in enumerate(jax.tree.leaves(results), first):
            if self._handles.setdefault(id(array), handle) == handle:
                weakref.finalize(array, self._drop, id(array)).atexit = False
            else:
                # One array is in the results twice.
                self._dropped.append(handle)
        return results

    def _drop(self, identity: int) -> None:
        self._dropped.append(self._handles.pop(identity))

    def _send_dropped(self) -> None:
        if count := len(self._dropped):
            self._group.send("run", ["drop", [self._dropped.popleft() for _ in range(count)]])
