"""One fixed call on one session, by the cheapest route that keeps its promises.

There are three routes. `Session.run` keeps timeouts and traces on any master, and hands over large
results without a copy. A callable skips its Python work. An inline callable also skips the thread
pool, but cannot be interrupted and runs no branches side by side.
"""

import contextlib
import re
import threading
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from tensorflow.core.protobuf import config_pb2

from predictor import tf_private
from predictor.engines.settings import SessionSettings
from predictor.models.graphs.functions import function_named, with_function_bodies
from predictor.models.graphs.graph import ModelGraph

# A call this short has no parallelism worth the hand-over to the pool and back.
_QUICK_SECONDS = 250e-6
# Quick calls in a row before a call goes inline, and slow ones before it comes back.
_STREAK = 3
# Copying this much costs several times what Session.run adds.
_LARGE_RESULT_BYTES = 4 << 20
# Stateful ops that neither wait nor change anything.
_READS = re.compile(
    r"VarHandleOp|VariableV2|ReadVariableOp|ResourceGather(Nd)?|VariableShape|VarIsInitializedOp"
    r"|(Mutable)?HashTable\w*|LookupTable(Find|Size|Export)\w*|Assert|CheckNumerics\w*"
    r"|VocabTokenToId|VocabIdToToken|TokenInVocab|DisableCopyOnRead|Timestamp"
    r"|Random\w+|TruncatedNormal|Multinomial|TensorArray\w*|Stack\w*|Empty"
    r"|StatefulPartitionedCall|If|Case|While"
)
_UNBOUNDED = re.compile(r"Enter|RefEnter|(Stateless)?While|For|\w*PyFunc\w*|Xla\w+|TPU\w+")
_HEAVY = re.compile(r"\w*(MatMul|Conv[23]D|Conv2d|Einsum)\w*")

_ndarray = np.ndarray
_profiling = threading.Lock()
_NO_TURN = contextlib.nullcontext()


class Call(NamedTuple):
    """What to run, by the graph's own names. No fetch is repeated or also fed."""

    feeds: tuple[str, ...]
    fetches: tuple[str, ...]
    targets: tuple[str, ...] = ()
    connections: tuple[tuple[str, str], ...] = ()
    """Pairs of a tensor and the tensor whose place it takes."""
    options: bytes = b""
    """Serialised RunOptions."""

    def ops(self, graph: ModelGraph) -> list[tf.Operation]:
        roots = (*self.fetches, *self.targets, *(source for source, _ in self.connections))
        return graph.ancestors(roots, {*self.feeds, *(place for _, place in self.connections)})


class Traits(NamedTuple):
    """What the ops of a call may do, with the functions that they call."""

    has_effects: bool
    """It may change state, or wait for something."""
    unbounded: bool
    """It may loop or compile, for however long."""


def traits(graph: ModelGraph, call: Call) -> Traits:
    has_effects = unbounded = False
    for op in with_function_bodies(graph.graph, call.ops(graph)):
        kind = op.type if isinstance(op, tf.Operation) else op.op
        unbounded |= bool(_UNBOUNDED.fullmatch(kind))
        has_effects |= tf_private.is_stateful(kind) and not _READS.fullmatch(kind)
        has_effects |= kind.startswith(("Assign", "Scatter")) and kind != "ScatterNd"
    return Traits(has_effects, unbounded)


def is_chain(graph: ModelGraph, call: Call) -> bool:
    """Whether each product of a call waits for the one before, so that none run side by side."""
    if any(traits(graph, call)):
        return False
    depths: dict[tf.Operation, int] = {}
    products = 0
    for op in call.ops(graph):
        if op.type.endswith(("PartitionedCall", "If", "Case")) or function_named(
            graph.graph, op.type
        ):
            return False
        is_heavy = bool(_HEAVY.fullmatch(op.type))
        products += is_heavy
        depths[op] = is_heavy + max((depths.get(tensor.op, 0) for tensor in op.inputs), default=0)
    return 0 < products == max(depths.values())


def make_callable(session: tf1.Session, call: Call, inline: bool = False) -> Any:
    """Session's private callable: it checks nothing, and its results may alias the model."""
    options = config_pb2.CallableOptions(feed=call.feeds, fetch=call.fetches, target=call.targets)
    options.run_options.MergeFromString(call.options)
    if inline:
        options.run_options.inter_op_thread_pool = -1
    for source, place in call.connections:
        options.tensor_connection.add(from_tensor=source, to_tensor=place)
    return tf_private.make_callable(session, options)


def is_traced(options: tf1.RunOptions) -> bool:
    return bool(
        options.trace_level or options.output_partition_graphs or options.HasField("debug_options")
    )


@contextlib.contextmanager
def _profiler(timeout: float) -> Iterator[None]:
    """TensorFlow fails a full trace that overlaps another, so they take turns."""
    if not _profiling.acquire(timeout=timeout if timeout > 0 else SessionSettings().timeout):
        raise tf.errors.DeadlineExceededError(None, None, "timed out behind another traced call")
    try:
        yield
    finally:
        _profiling.release()


class Binding:
    """A call bound to a session. Thread-safe: a race can only pick a slower route.

    It goes inline once it has proved quick, if nothing in it can loop or wait and it has no timeout
    to keep, and then only for feeds no larger than those that proved quick. With `always_inline`
    its caller vouches for both.
    """

    def __init__(
        self,
        session: tf1.Session,
        graph: ModelGraph,
        call: Call,
        direct: bool,
        may_inline: bool,
        always_inline: bool = False,
    ) -> None:
        self._session, self._graph, self._call = session, graph, call
        self._options = options = tf1.RunOptions.FromString(call.options)
        # Only a callable can connect tensors, and only Session.run can run nothing.
        direct = bool(call.connections) or (direct and not is_traced(options))
        self.direct = direct and bool(call.fetches or call.targets)
        self._may_inline = may_inline and not (
            options.timeout_in_ms or options.inter_op_thread_pool or is_traced(options)
        )
        self._always_inline = always_inline
        self._is_local = not session.sess_str
        self._lock = threading.Lock()
        self._pooled: Any = None
        self._inline: Any = None
        self._inline_owner: Any = None
        self._inline_up_to = -1
        self._streak = 0

    def run(self, values: Sequence[np.ndarray], run_metadata: Any = None) -> list:
        size = 0
        for value in values:
            size += value.size
        if size > self._inline_up_to or run_metadata is not None:
            return self._run_in_pool(values, size, run_metadata)
        start = perf_counter()
        results = self._inline(values, None)
        if perf_counter() - start < _QUICK_SECONDS:
            self._streak = 0
        else:
            self._streak -= 1
            if self._streak <= -_STREAK:
                self._inline_up_to, self._streak = -1, 0
        copies = []
        for result in results:  # Quicker than a comprehension, before Python 3.12.
            copies.append(result.copy() if type(result) is _ndarray else result)
        return copies

    def build(self) -> None:
        """Does now what the first run would do: prunes, optimises and places the graph."""
        if self.direct:
            self._build()

    def _fit(self, values: Sequence[np.ndarray]) -> bool:
        tensors = map(self._graph.graph.get_tensor_by_name, self._call.feeds)
        return all(
            t.shape.is_compatible_with(v.shape) for t, v in zip(tensors, values, strict=True)
        )

    def _build(self) -> None:
        if self._pooled is None:
            with self._lock:
                self._pooled = self._pooled or make_callable(
                    self._session, self._call, self._always_inline
                )

    def _run_in_pool(self, values: Sequence[np.ndarray], size: int, run_metadata: Any) -> list:
        call = self._call
        # Session.run holds a feed to its tensor's declared shape, which a callable does not.
        direct = self.direct or (self._is_local and not self._fit(values))
        if not direct or (run_metadata is not None and not call.connections):
            feeds = dict(zip(call.feeds, values, strict=True))
            wanted = [*call.fetches, *call.targets]
            with self._turn_to_trace():
                results = self._session.run(wanted, feeds, self._options, run_metadata)
            return results[: len(call.fetches)]
        self._build()
        start = perf_counter()
        with self._turn_to_trace():
            results = self._pooled(*values, run_metadata=run_metadata)
        quick = perf_counter() - start < _QUICK_SECONDS
        if sum(getattr(result, "nbytes", 0) for result in results) > _LARGE_RESULT_BYTES:
            self.direct = bool(call.connections)
        elif self._may_inline:
            self._streak = max(self._streak, 0) + 1 if quick else 0
            if self._streak >= _STREAK:
                self._go_inline(size)
        return [result.copy() if type(result) is np.ndarray else result for result in results]

    def _turn_to_trace(self) -> contextlib.AbstractContextManager:
        profiles = self._options.trace_level >= tf1.RunOptions.HARDWARE_TRACE
        return _profiler(self._options.timeout_in_ms / 1000) if profiles else _NO_TURN

    def _go_inline(self, size: int) -> None:
        with self._lock:
            if self._inline is None:
                if any(traits(self._graph, self._call)):
                    self._may_inline = False
                    return
                self._inline_owner = make_callable(self._session, self._call, inline=True)
                self._inline = tf_private.unwrapped(self._session, self._inline_owner)
            self._inline_up_to, self._streak = max(size, self._inline_up_to), 0
