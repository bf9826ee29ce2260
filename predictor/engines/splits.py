"""A graph's calls, each cut into what a compiler takes and what stays on the host."""

import contextlib
import threading
import weakref
from collections.abc import Mapping, Sequence

import tensorflow as tf

from heartbeat.errors import CompileError
from predictor.checkpoints.restore import Weight
from predictor.engines.calls import Call, traits
from predictor.engines.instance import Plan, remember
from predictor.models.graphs.functions import CALLS, flat_outputs
from predictor.models.graphs.graph import ModelGraph
from predictor.tensors.signature import Signature
from predictor.xla import pure
from predictor.xla.names import checkpoint_names
from predictor.xla.split import Split, split

_by_graph: "weakref.WeakKeyDictionary[ModelGraph, _Known]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


class _Known:
    """What the instances of one graph share."""

    def __init__(self, graph: ModelGraph) -> None:
        self.names = checkpoint_names(graph)
        self.splits: dict[tuple, Split | None] = {}
        self.slots: dict[str, pure.Slot] = {}
        for subgraph in graph.subgraphs.values():
            for op in graph.ancestors([spec.name for spec in subgraph.fetches.values()]):
                if op.type.startswith("Mutable"):
                    raise CompileError(f"only a session can restore the table {op.name}")
                if op.name in self.names:
                    weight = Weight(tf.TensorShape(op.get_attr("shape")), op.get_attr("dtype"))
                    self.slots[self.names[op.name]] = pure.Slot(op.name, weight, b"")


def _known(graph: ModelGraph) -> _Known:
    with contextlib.suppress(KeyError):
        return _by_graph[graph]
    with _lock:
        return _by_graph.setdefault(graph, _Known(graph))


def slots_of(graph: ModelGraph) -> Mapping[str, pure.Slot]:
    """The weights that signatures use, by their names in a checkpoint."""
    return _known(graph).slots


def split_call(graph: ModelGraph, call: Call) -> Split | None:
    """None if the call uses no weights. Raises CompileError."""
    known, key = _known(graph), (call.feeds, call.fetches)
    with contextlib.suppress(KeyError):
        return known.splits[key]
    with _lock:
        feeds, fetches = ([*map(graph.graph.get_tensor_by_name, names)] for names in key)
        try:
            found = split(feeds, fetches, known.names)
        except CompileError:
            # A SavedModel's signature is one function, with its text and its numbers together.
            if not any(t.op.type in CALLS for t in fetches) or traits(graph, call).has_effects:
                raise
            found = split(feeds, [_inside(tensor) for tensor in fetches], known.names)
        if found and (unknown := sorted(found.computation.slots.keys() - known.slots.keys())):
            raise CompileError(
                f"the variable {unknown[0]} is not restored whole from a checkpoint, "
                "so a compiled program has no value for it"
            )
        remember(known.splits, key, found)
    return found


def split_signature(
    graph: ModelGraph, signature: Signature, fetches: Sequence[str]
) -> Split | None:
    """The split of a call with the signature's required feeds."""
    feeds = [signature.feeds[key] for key in {*signature.required, *signature.defaults}]
    return split_call(graph, Plan(feeds, [signature.fetches[key] for key in fetches]).call)


def _inside(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.op.type not in CALLS:
        return tensor
    outputs = flat_outputs(tensor.graph, tensor.op, data_only=True)
    return tensor.graph.get_tensor_by_name(outputs[tensor.value_index])
