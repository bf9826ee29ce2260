"""A graph on an engine that compiles. Strings, tables and custom ops stay in a host session."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf1

from heartbeat.errors import BadInputError, StoppedError
from predictor import sessions
from predictor.checkpoints.restore import opened
from predictor.engines import splits
from predictor.engines.calls import Call
from predictor.engines.device import Device, Weights
from predictor.engines.instance import GraphInstance
from predictor.engines.settings import SessionSettings
from predictor.models.graphs.graph import ModelGraph
from predictor.xla.lower import shapes_of


class CompiledInstance(GraphInstance):
    """Compiles each call once for each shape of its feeds. A run cannot be timed out or traced."""

    def __init__(self, graph: ModelGraph, device: Device, config: tf1.ConfigProto) -> None:
        super().__init__(graph)
        self._timeout = device.engine.session.timeout
        # Calls differ in shape and outputs, so a loop would be stopped as often as it is fed.
        self._executor = device.executor(Weights(splits.slots_of(graph)), loops=False)
        on_host = tf1.ConfigProto()
        on_host.CopyFrom(config)
        on_host.device_count["GPU"] = 0
        self._session = sessions.open_session(
            graph.graph, SessionSettings("", self._timeout), on_host
        )
        self._started = False
        self._closed = False

    def restore(self, prefix: str | None) -> None:
        setup = self.graph.setup
        if not self._started:
            for name in (*setup.before_restore, *setup.after_restore):
                self._session.run(name, dict(setup.assets))
            self._started = True
        self.checkpoint = None
        if prefix is not None:
            with opened(prefix, {}) as checkpoint:
                self._executor.restore(prefix)
            self.graph.warn_of_unused_averages(prefix, checkpoint.stored)
        self.checkpoint = prefix

    def call(self, call: Call, values: Sequence[np.ndarray], run_metadata: Any = None) -> list:
        if self._closed:
            raise StoppedError("this instance of the model is closed")
        if call.targets or call.connections:
            raise BadInputError("a compiled program runs no targets and connects no tensors")
        feeds = dict(zip(call.feeds, values, strict=True))
        parts = splits.split_call(self.graph, call) if call.fetches else None
        if parts is None:
            return self._session.run(list(call.fetches), feeds)
        if self.checkpoint is None:
            raise BadInputError("a compiled program has no weights until a checkpoint is loaded")
        return parts.run(
            self._session, feeds, functools.partial(self._executor.run, parts.computation)
        )

    def warm(self, call: Call, values: Sequence[np.ndarray] | None) -> None:
        """Without `values` it compiles for one row, if that settles every shape."""
        if not call.fetches or not (parts := splits.split_call(self.graph, call)):
            return
        if values is not None:
            feeds = dict(zip(call.feeds, values, strict=True))
            shapes = shapes_of(parts.arguments(parts.before(self._session, feeds)))
        elif all(
            t.shape.rank is not None and None not in t.shape.as_list()[1:] for t in parts.inputs
        ):
            shapes = tuple(
                (tuple(1 if n is None else n for n in t.shape), np.dtype(t.dtype.as_numpy_dtype))
                for t in parts.inputs
            )
        else:
            return
        self._executor.prepare(parts.computation, shapes, self._timeout)
        super().warm(call, values)

    def close(self) -> None:
        self._closed = True
        self._executor.close()
        sessions.close_session(self._session)
