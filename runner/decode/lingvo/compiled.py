"""Decodes on an engine that compiles. Input, tokenising and Lingvo's own ops stay in this process.

The graph is the one that Lingvo's decoder builds. All of it that uses weights goes to the engine,
which compiles it once for each shape of batch.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from heartbeat.monitor import Monitor
from heartbeat.threads import side_by_side
from predictor.checkpoints import restore
from predictor.engines.device import Device, Weights
from predictor.engines.variables import initial_value
from predictor.models import ModelSpec
from predictor.models.graphs import decode_graph as graphs
from predictor.models.graphs.decode_split import split_decode
from predictor.xla.lower import Shapes, shapes_of
from predictor.xla.split import Split
from runner.decode.lingvo.program import Batch, DecodeProgram, Examples
from runner.decode.lingvo.session import SessionDecode
from runner.decode.settings import DecodeSettings

log = logging.getLogger(__name__)


def compiled_program(
    spec: ModelSpec, params: Any, settings: DecodeSettings, monitor: Monitor
) -> DecodeProgram:
    built, parts = split_decode(spec, params)
    return DecodeProgram(
        built.task,
        built.graph,
        built.cluster,
        open=lambda device: CompiledDecode(built, parts, device, settings, monitor),
        shuffles=graphs.shuffles(graphs.op_types(built.graph, built.outputs)),
        samples=built.samples,
        inputs=built.inputs,
    )


class CompiledDecode(SessionDecode):
    """A local session for the input, and `device` for the model.

    The graph's own summaries would need the weights in that session, so none are written.
    """

    def __init__(
        self,
        built: graphs.DecodeGraph,
        parts: Split,
        device: Device,
        settings: DecodeSettings,
        monitor: Monitor,
    ) -> None:
        here = dataclasses.replace(settings.session, master="")
        super().__init__(built, dataclasses.replace(settings, session=here), monitor)
        self._parts = parts
        self._replicas = device.replicas
        draw = functools.partial(initial_value, built.graph)
        self._executor = device.executor(Weights(parts.computation.slots, draw))
        self._prepared: set[Shapes] = set()

    def restore(self, prefix: str | None) -> None:
        variable, step = self._built.global_step, 0
        if prefix is None:
            self._executor.restore(None)
        else:
            wanted = {variable.op.name: restore.Weight(variable.shape, variable.dtype.base_dtype)}
            # Inside the block, so that the step and the weights are of one checkpoint.
            with restore.opened(prefix, wanted) as checkpoint:
                step = checkpoint.reader.get_tensor(variable.op.name)
                self._executor.restore(prefix)
        self._session.run(variable.initializer, {variable.initializer.inputs[1]: step})

    def compile(self, timeout: float) -> None:
        super().compile(timeout)
        inputs = self._parts.inputs
        if all(tensor.shape.is_fully_defined() for tensor in inputs):
            shapes = tuple((tuple(t.shape), np.dtype(t.dtype.as_numpy_dtype)) for t in inputs)
            self._executor.prepare(self._parts.computation, shapes, timeout)

    def close(self) -> None:
        self._executor.close()
        super().close()

    def decode(self, examples: Iterator[Examples] | None) -> Generator[Batch, None, None]:
        # An endless input goes on from where it stands, so none of it may be read in vain.
        may_read_ahead = examples is not None or self._built.task.input.params.resettable
        at_once = self._replicas if may_read_ahead else 1
        batches = map(self._before, self.read_input() if examples is None else examples)
        while group := list(itertools.islice(batches, at_once)):
            with self._monitor.phase("fetch", limit=self._startup.stall_limit):
                outputs = side_by_side("replica", [functools.partial(self._run, v) for v in group])
            for each in outputs:
                yield Batch(tf.nest.pack_sequence_as(self._built.outputs, each))

    def _before(self, batch: Examples) -> dict[str, Any]:
        feeds = {self._built.inputs[key].name: value for key, value in batch.items()}
        with self._monitor.watchdog.guard("preparing a batch", self._startup.stall_limit):
            values = self._parts.before(self._session, feeds)
        if (shapes := shapes_of(self._parts.arguments(values))) not in self._prepared:
            with self._monitor.phase("compile", limit=self._startup.compile_limit):
                timeout = self._startup.compile_timeout
                self._executor.prepare(self._parts.computation, shapes, timeout)
            self._prepared.add(shapes)
        return values

    def _run(self, values: dict[str, Any]) -> list[Any]:
        outputs = self._executor.run(self._parts.computation, self._parts.arguments(values))
        return self._parts.after(self._session, values, outputs)
