"""What a host other than host 0 does: it compiles, loads and runs as it is told.

Each of the three has a thread, so that steps go on during a swap. A compile or a load may fail,
and host 0 then gets the error. A run that fails loses the group.
"""

import contextlib
import logging
import threading
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from heartbeat.errors import DecoderError, ModelError
from predictor.distributed import together
from predictor.distributed.membership import Group
from predictor.distributed.task import Task
from predictor.engines.pjrt.runtime import Runtime, translated
from predictor.layers.module import CHIPS

log = logging.getLogger(__name__)


class Replayer:
    def __init__(self, group: Group, runtime: Runtime) -> None:
        self._group = group
        self._runtime = runtime
        self._mesh = Mesh(np.array(runtime.devices), (CHIPS,))
        self._held: dict[int, Any] = {}
        """Arrays and programs, by their handles."""
        self._digest = together.StepDigest()
        self._running = threading.Lock()
        self._latest: list[Any] = []
        """The handles of the last run's results."""

    def start(self) -> None:
        with Task(self._group, "load") as task:
            task.combine([each.id for each in self._runtime.local_devices])
        self._group.check = self._check
        for channel, act in ("compile", self._compile), ("load", self._load), ("run", self._act):
            self._group.watched(channel, self._obey, channel, act)

    def _obey(self, channel: str, act: Any) -> None:
        while True:
            act(*self._group.receive(channel))

    @contextlib.contextmanager
    def _task(self, channel: str, first: int) -> Any:
        try:
            with Task(self._group, channel) as task:
                yield task
        except (DecoderError, MemoryError) as error:
            log.warning("%s", error)
            for handle in list(self._held):
                if first <= handle < first + together.HANDLES_PER_CALL:
                    del self._held[handle]

    def _compile(self, handle: int, programs: Any, key: Any) -> None:
        with self._task("compile", handle) as task:
            programs = together.on_devices(programs, self._runtime.devices)
            program = next(each for name, each in programs.all() if name == key)
            name = repr((programs.identity, key))
            self._held[handle] = self._runtime.compile_jax(name, program.lower, program.options)
            together.require_same_program(task, name, program.options, self._held[handle])

    def _load(self, first: int, placement: Any, tensors: Any, path: str) -> None:
        with self._task("load", first) as task:
            if together.sees_checkpoint(task, tensors, path):
                placement = together.on_devices(placement, self._runtime.devices)
                self._hold(
                    together.load_share(task, self._runtime, placement, tensors, path), first
                )
                task.combine(None)
                log.info("loaded this host's share of %s", path)

    def _act(self, kind: str, *details: Any) -> None:
        with self._running, translated():
            if kind == "run":
                self._run(*details)
            elif kind == "place":
                self._place(*details)
            elif kind == "drop":
                for handle in details[0]:
                    del self._held[handle]
            else:
                Task(self._group, "run").combine(None)

    def _run(self, first: int, program: int, handles: list, values: list, digest: int) -> None:
        if self._digest.add(program, handles, values) != digest:
            raise ModelError("its next step, or that step's inputs, are not those of host 0")
        compiled, given = self._held[program], iter(values)
        leaves = [next(given) if handle is None else self._held[handle] for handle in handles]
        arguments, _ = compiled.in_tree.unflatten(leaves)
        self._latest = self._hold(compiled(*arguments), first)

    def _place(self, handle: int, shape: Any, axes: Any, pieces: list[np.ndarray]) -> None:
        """There is a piece for each chip, or one for all of them."""
        sharding, chips = (
            NamedSharding(self._mesh, PartitionSpec(*axes)),
            self._runtime.local_devices,
        )
        pieces = pieces * (len(chips) // len(pieces))
        shards = [
            jax.device_put(np.broadcast_to(piece, sharding.shard_shape(shape)), chip)
            for piece, chip in zip(pieces, chips, strict=True)
        ]
        self._held[handle] = jax.make_array_from_single_device_arrays(shape, sharding, shards)

    def _hold(self, results: Any, first: int) -> list[int]:
        named = dict(enumerate(jax.tree.leaves(results), first))
        self._held.update(named)
        return list(named)

    def _check(self) -> None:
        """A program fails after it was started, and nothing on this host waits for its results."""
        self._runtime.probe()
        if self._running.acquire(blocking=False):
            try:
                with translated():
                    for array in map(self._held.get, self._latest):
                        if array is not None and array.is_ready():
                            array.block_until_ready()
            finally:
                self._running.release()
