"""Looks at the tensors inside one call.

A Session cannot fetch from inside a function, which is where a SavedModel keeps everything. So the
first look adds a flat copy of each called function to the graph, reading the same variables.
"""

import dataclasses
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tf1

from heartbeat.errors import BadInputError, excerpt
from predictor.engines.instance import GraphInstance, Plan
from predictor.engines.replicated_instance import ReplicatedInstance
from predictor.engines.session_instance import SessionInstance
from predictor.engines.successor import RenamedInstance
from predictor.models.graphs.functions import CALLS, flat_outputs
from predictor.models.graphs.graph import ModelGraph, spec_of
from predictor.tensors.signature import Signature
from predictor.tensors.specs import TensorSpec

# How each op of TF 1 control flow changes the depth of loops and branches.
_DEPTH_STEPS = {"Enter": 1, "Switch": 1, "Merge": -1, "Exit": -2}


@dataclasses.dataclass(frozen=True)
class NonFinite:
    """Where a NaN or an infinity first appeared."""

    tensor: str
    op_type: str
    kind: str
    """Either NaN or Inf."""
    count: int
    inputs: tuple[str, ...]

    def __str__(self) -> str:
        source = f" from {', '.join(self.inputs)}" if self.inputs else ""
        return f"{self.tensor} ({self.op_type}) made {self.count} {self.kind}{source}"


def watch(
    instance: GraphInstance, subgraph: Signature, feeds: Mapping[str, Any], pattern: str
) -> dict[str, Any]:
    """The values of the tensors that match by their own or their op's name, in graph order."""
    instance = _inspectable(instance)
    subgraph = instance.graph.subgraph(subgraph.name)
    tensors = _tensors(instance.graph, subgraph, feeds)
    matches = [
        tensor
        for tensor in tensors
        if fnmatch.fnmatchcase(tensor.name, pattern) or fnmatch.fnmatchcase(tensor.op.name, pattern)
    ]
    if not matches:
        some = ", ".join(tensor.name for tensor in tensors[-3:])
        raise BadInputError(
            f"no tensor of subgraph {subgraph.name} matches '{excerpt(pattern, 80)}'; "
            f"the last of its {len(tensors)} are {some}"
        )
    return _values(instance, subgraph, feeds, matches)


def first_non_finite(
    instance: GraphInstance, subgraph: Signature, feeds: Mapping[str, Any]
) -> NonFinite | None:
    instance = _inspectable(instance)
    subgraph = instance.graph.subgraph(subgraph.name)
    tensors = _tensors(instance.graph, subgraph, feeds)
    inexact = [tensor for tensor in tensors if tensor.dtype.is_floating or tensor.dtype.is_complex]
    values = _values(instance, subgraph, feeds, inexact)
    counts = {
        name: {"NaN": int(np.isnan(value).sum()), "Inf": int(np.isinf(value).sum())}
        for name, value in values.items()
    }
    fed = {subgraph.feeds[key].name for key in feeds}
    for tensor in inexact:
        inputs = () if tensor.name in fed else tuple(each.name for each in tensor.op.inputs)
        for kind, count in counts[tensor.name].items():
            # An infinite constant is a mask that somebody meant.
            meant = kind == "Inf" and tensor.op.type == "Const"
            passed_on = any(counts[name][kind] for name in inputs if name in counts)
            if count and not meant and not passed_on:
                return NonFinite(tensor.name, tensor.op.type, kind, count, inputs)
    return None


def _inspectable(instance: GraphInstance) -> SessionInstance:
    instance = instance.inner if isinstance(instance, RenamedInstance) else instance
    first = instance.replicas.all[0] if isinstance(instance, ReplicatedInstance) else instance
    if not isinstance(first, SessionInstance):
        raise BadInputError("a compiled program has no tensors to look at; use a session")
    return first


def _values(
    instance: GraphInstance,
    subgraph: Signature,
    feeds: Mapping[str, Any],
    tensors: Sequence[tf.Tensor],
) -> dict[str, Any]:
    arrays = subgraph.convert(feeds)
    specs: list[TensorSpec] = [spec_of(instance.graph.graph, t.name, t.name) for t in tensors]
    plan = Plan([subgraph.feeds[key] for key in arrays], specs)
    values = [arrays[spec.key] for spec in plan.feeds]
    try:
        # With a RunMetadata it goes through Session.run, and so leaves no callable behind.
        results = instance.call(plan.call, values, tf1.RunMetadata())
    except tf.errors.InvalidArgumentError as error:
        plan.explain(instance.graph, subgraph, error)
        raise
    return dict(zip((spec.name for spec in specs), plan.arrange(values, results), strict=True))


def _tensors(graph: ModelGraph, subgraph: Signature, feeds: Mapping[str, Any]) -> list[tf.Tensor]:
    """What can be fetched on the way to the subgraph's fetches, each after its inputs."""
    fed = [subgraph.feeds[key].name for key in subgraph.convert(feeds)]
    ops: dict[tf.Operation, None] = {}
    for op in graph.ancestors([spec.name for spec in subgraph.fetches.values()], fed):
        inside = graph.ancestors(flat_outputs(graph.graph, op), fed) if op.type in CALLS else [op]
        ops.update(dict.fromkeys(inside))
    # A tensor in a loop has many values, and one in a branch may have none.
    depths: dict[tf.Operation, int] = {}
    tensors = {name: graph.graph.get_tensor_by_name(name) for name in fed}
    for op in ops:
        parents = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        in_loop = op.type == "NextIteration" or any(p.type == "NextIteration" for p in parents)
        step = 0 if in_loop else _DEPTH_STEPS.get(op.type.removeprefix("Ref"), 0)
        # Loop bodies come last and in no order, so a parent not yet seen is inside a loop.
        depth = max((depths.get(p, int(p in ops)) for p in parents), default=0)
        depths[op] = max(depth + step, 0)
        if not depths[op] and op.type != "NextIteration":
            tensors.update((t.name, t) for t in op.outputs if t.dtype.is_numpy_compatible)
    return list(tensors.values())
