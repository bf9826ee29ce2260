"""A model without its weights: the graph, its subgraphs, and how to fill a session."""

import dataclasses
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tf1

from heartbeat.errors import BadInputError, excerpt
from predictor.checkpoints.restore import EMA_SUFFIX, Weight, opened
from predictor.tensors.signature import Signature
from predictor.tensors.specs import TensorSpec

log = logging.getLogger(__name__)

VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")


@dataclasses.dataclass(frozen=True)
class Setup:
    """The ops that fill a new session, by name. Any may be absent."""

    before_restore: tuple[str, ...] = ()
    restore: str = ""
    prefix_feed: str = ""
    instead_of_restore: str = ""
    after_restore: tuple[str, ...] = ()
    assets: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The path to feed to each tensor that names an asset file."""


@dataclasses.dataclass(frozen=True, eq=False)
class ModelGraph:
    """Everything about a model but its weights. Sessions and threads may share one."""

    graph: tf.Graph
    subgraphs: Mapping[str, Signature]
    default_subgraph: str
    setup: Setup
    weights: Mapping[str, Weight]
    """What a checkpoint must hold."""
    checkpoint: str | None = None
    """The weights that came with the model, if any."""
    keeps_alive: Any = None
    """The temporary directory that holds them, if they were exported on the fly."""
    directory: str | None = None
    """That of a SavedModel, whose graph, assets and weights belong together."""

    def subgraph(self, name: str | None = None) -> Signature:
        name = name or self.default_subgraph
        if name not in self.subgraphs:
            raise BadInputError(
                f"Subgraph {excerpt(name, 80)} not defined. "
                f"Valid subgraphs: {sorted(self.subgraphs)}"
            )
        return self.subgraphs[name]

    def ancestors(self, names: Iterable[str], fed: Collection[str] = ()) -> list[tf.Operation]:
        """The ops that run to give the tensors or ops `names`, each after its inputs."""
        return ancestors(self.graph, names, fed)

    def unrestored(self, subgraph: Signature) -> str | None:
        """A variable that `subgraph` uses, and to which nothing gives a value."""
        setup = self.setup
        filling = filter(None, (*setup.before_restore, setup.restore, *setup.after_restore))
        filled = set(self.ancestors(filling))
        fed = {spec.name for spec in subgraph.feeds.values()}
        used = self.ancestors([spec.name for spec in subgraph.fetches.values()], fed)
        return next((op.name for op in used if op.type in VARIABLE_OPS and op not in filled), None)

    def restore(self, session: tf1.Session, prefix: str) -> None:
        """Runs the restore op, checked. After an error the session may hold mixed weights."""
        if not self.setup.restore:
            raise BadInputError("this graph has no saver, so it cannot load a checkpoint")
        misplaced = None
        with opened(prefix, self.weights) as checkpoint:
            feeds = {**self.setup.assets, self.setup.prefix_feed: checkpoint.prefix}
            try:
                session.run(self.setup.restore, feeds)
            except tf.errors.InvalidArgumentError as error:
                misplaced = error
        if misplaced:
            # Names and shapes were checked, so the fault is the graph's: an absent device, say.
            raise misplaced
        self.warn_of_unused_averages(prefix, checkpoint.stored)

    def warn_of_unused_averages(self, prefix: str, stored: Collection[str]) -> None:
        """`stored` are the names in the checkpoint at `prefix`."""
        # A graph that reads any average was exported with EMA, and knows which ones it wants.
        if not any(name.endswith(EMA_SUFFIX) for name in self.weights):
            unused = sum(name + EMA_SUFFIX in stored for name in self.weights)
            if unused:
                log.warning(
                    "%s holds EMA weights for %d variables, but this graph reads the raw ones; "
                    "export it from a model with train.ema_decay set",
                    os.path.basename(prefix),
                    unused,
                )

    def verify(self, prefix: str) -> None:
        """Reads each weight from disk, one at a time. Raises BadCheckpointError."""
        with opened(prefix, self.weights, casts=True) as checkpoint:
            for name, weight in self.weights.items():
                if weight.dtype.is_numpy_compatible:
                    checkpoint.reader.get_tensor(name)


def spec_of(graph: tf.Graph, key: str, name: str) -> TensorSpec:
    """Describes the tensor or op `name`."""
    try:
        element = graph.as_graph_element(name)
    except (KeyError, ValueError) as error:
        raise BadInputError(
            f"'{excerpt(key, 80)}' stands for '{excerpt(name, 120)}', which is not in the graph"
        ) from error
    if isinstance(element, tf.Operation):
        return TensorSpec(key, element.name, None, None)
    shape = None if element.shape.rank is None else tuple(element.shape.as_list())
    has_default = element.op.type == "PlaceholderWithDefault"
    return TensorSpec(key, element.name, element.dtype.base_dtype, shape, has_default)


def subgraph_of(
    graph: tf.Graph, name: str, feeds: Mapping[str, str], fetches: Mapping[str, str]
) -> Signature:
    def specs(names: Mapping[str, str]) -> dict[str, TensorSpec]:
        return {key: spec_of(graph, key, names[key]) for key in sorted(names)}

    return Signature(name, specs(feeds), specs(fetches))


def ancestors(
    graph: tf.Graph, names: Iterable[str], fed: Collection[str] = ()
) -> list[tf.Operation]:
    def parents(op: tf.Operation) -> Iterator[tf.Operation]:
        yield from (tensor.op for tensor in op.inputs if tensor.name not in fed)
        yield from op.control_inputs

    roots = (graph.get_operation_by_name(n.partition(":")[0]) for n in names if n not in fed)
    ordered, seen = [], set()
    # Graphs can be deeper than Python's stack.
    stack: list[tuple[Any, Iterator[tf.Operation]]] = [(None, roots)]
    while stack:
        op, pending = stack[-1]
        parent = next(pending, None)
        if parent is None:
            stack.pop()
            ordered.append(op)
        elif parent not in seen:
            seen.add(parent)
            # Without a loop's back edge, an order exists.
            stack.append((parent, iter(()) if parent.type == "NextIteration" else parents(parent)))
    ordered.pop()
    for op in ordered:  # It grows: loop bodies come last.
        if op.type == "NextIteration":
            pending_ops = list(parents(op))
            while pending_ops:
                if (body := pending_ops.pop()) not in seen:
                    seen.add(body)
                    ordered.append(body)
                    pending_ops.extend(parents(body))
    return ordered


def restored_weights(graph: tf.Graph, restore_op: str) -> dict[str, Weight]:
    """What the saver behind `restore_op` reads, with the shapes of the variables that it fills."""
    weights = {}
    for op in ancestors(graph, [restore_op]):
        if op.type != "RestoreV2":
            continue
        names, slices = (tf.get_static_value(tensor) for tensor in op.inputs[1:])
        if names is None or slices is None:
            continue
        for name, part, output in zip(names, slices, op.outputs, strict=True):
            # A slice is written as the whole's dimensions and then the extent: "10 4 0,5:-".
            shape = [int(size) for size in part.split()[:-1]] if part else _assigned_shape(output)
            weights[name.decode()] = Weight(tf.TensorShape(shape), output.dtype)
    return weights


def _assigned_shape(tensor: tf.Tensor) -> Any:
    for consumer in tensor.consumers():
        if consumer.type in ("Identity", "Cast"):
            return _assigned_shape(consumer.outputs[0])
        if consumer.type in ("AssignVariableOp", "Assign"):
            variable = consumer.inputs[0].op
            if variable.type in VARIABLE_OPS:
                return variable.get_attr("shape")
    return None


def all_nodes(graph_def: tf1.GraphDef) -> Iterator[tf1.NodeDef]:
    """The nodes of a graph and of its functions."""
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def import_graph(graph_def: tf1.GraphDef, device: str = "") -> tf.Graph:
    """A new graph. `device` goes to the nodes that name none."""
    graph = tf.Graph()
    try:
        with graph.as_default():
            if device:
                with tf.device(device):
                    tf.import_graph_def(graph_def, name="")
            else:
                tf.import_graph_def(graph_def, name="")
    except (ValueError, tf.errors.OpError) as error:
        raise BadInputError(f"the graph cannot be imported: {excerpt(error, 600)}") from error
    return graph
