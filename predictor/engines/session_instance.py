"""A graph in a TensorFlow session of its own, just as it was exported."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf1

from heartbeat.errors import BadInputError, StoppedError
from predictor import sessions
from predictor.engines.calls import Binding, Call, is_chain, traits
from predictor.engines.instance import GraphInstance, remember
from predictor.engines.settings import SessionSettings
from predictor.models.graphs.graph import VARIABLE_OPS, ModelGraph

log = logging.getLogger(__name__)

# Each callable costs a pass of the graph optimiser, so a timeout that differs on every call must
# not get one of its own.
_MAX_OPTIONS_PER_CALL = 4


def default_config() -> tf1.ConfigProto:
    """Equal to Lingvo's `SessionConfig()`, so that a model gives the numbers that it does there."""
    config = tf1.ConfigProto(allow_soft_placement=True, share_cluster_devices_in_session=True)
    config.graph_options.optimizer_options.do_function_inlining = True
    rewrites = config.graph_options.rewrite_options
    rewrites.layout_optimizer = rewrites.OFF
    return config


class SessionInstance(GraphInstance):
    """Weights in a TensorFlow session of their own, in this process or on a worker.

    `restore_with(session, prefix)` stands in for the graph's own checked restore. A caller that
    keeps deadlines by itself can pass `inline_chains`: a call with nothing to run side by side then
    runs in the calling thread, to its end.
    """

    def __init__(
        self,
        graph: ModelGraph,
        settings: SessionSettings | None = None,
        config: tf1.ConfigProto | None = None,
        restore_with: Callable[[tf1.Session, str], None] | None = None,
        inline_chains: bool = False,
    ) -> None:
        settings = settings or SessionSettings()
        super().__init__(graph, settings.report_oom)
        config = default_config() if config is None else config
        self._restore_with = restore_with or graph.restore
        # Over gRPC a callable ignores its timeout, and hangs with a dead worker.
        self._local = not settings.master
        self._may_inline = not config.operation_timeout_in_ms
        self._session: tf1.Session | None = sessions.open_session(graph.graph, settings, config)
        self._inline_chains = inline_chains
        self._started = False
        self._lock = threading.Lock()
        self._bindings: dict[Call, Binding] = {}

    @property
    def session(self) -> tf1.Session:
        if (session := self._session) is None:
            raise StoppedError("this instance of the model is closed")
        return session

    def restore(self, prefix: str | None) -> None:
        session, setup = self.session, self.graph.setup
        for name in () if self._started else setup.before_restore:
            session.run(name)
        if prefix is not None:
            self._restore_with(session, prefix)
        elif setup.instead_of_restore:
            session.run(setup.instead_of_restore)
        for name in () if self._started else setup.after_restore:
            session.run(name, dict(setup.assets))
        if prefix is None and any(
            op.type in VARIABLE_OPS for op in self.graph.graph.get_operations()
        ):
            state = "random" if setup.instead_of_restore else "not initialised"
            log.warning("there is no checkpoint: the weights are %s until one is loaded", state)
        self._started, self.checkpoint = True, prefix

    def call(self, call: Call, values: Sequence[np.ndarray], run_metadata: Any = None) -> list:
        return (self._bindings.get(call) or self._bind(call)).run(values, run_metadata)

    def warm(self, call: Call, values: Sequence[np.ndarray] | None) -> None:
        binding = self._bind(call)
        binding.build()
        # Running it again would repeat its effects: a counter's step, a Python function's work.
        if values is not None and not traits(self.graph, call).has_effects:
            direct = binding.direct
            binding.run(values)
            if binding.direct != direct:
                binding.run(values)

    def close(self) -> None:
        with self._lock:
            session, self._session, self._bindings = self._session, None, {}
        if session is not None:
            sessions.close_session(session)

    def _bind(self, call: Call) -> Binding:
        if call.connections and not self._local:
            raise BadInputError("tensor connections need a local session, not a tf_master")
        with self._lock:
            if call not in self._bindings:
                kin = [b for c, b in self._bindings.items() if c[:-1] == call[:-1] and b.direct]
                direct = self._local and (not call.options or len(kin) < _MAX_OPTIONS_PER_CALL)
                inline = direct and self._inline_chains and is_chain(self.graph, call)
                binding = Binding(self.session, self.graph, call, direct, self._may_inline, inline)
                if not binding.direct:
                    # It holds nothing costly, so it must not push out one that does.
                    return binding
                remember(self._bindings, call, binding)
            return self._bindings[call]
