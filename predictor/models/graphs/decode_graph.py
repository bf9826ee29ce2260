"""Builds a task's decode graph as Lingvo's decoder does, and finds out what is in it."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tf1
from lingvo.core import cluster_factory, datasource, py_utils

from heartbeat.errors import BadInputError
from predictor.checkpoints.restore import Restorer
from predictor.models import ModelSpec
from predictor.models.graphs.functions import with_function_bodies
from predictor.models.graphs.graph import ancestors
from predictor.models.user_code import model_code

_VARIABLE_OPS = ("ReadVariableOp", "ResourceGather", "VariableV2")


class DecodeGraph:
    """Input, model and decode in one graph. For an evaler's cluster, the loss instead."""

    def __init__(self, spec: ModelSpec, params: Any) -> None:
        self.evaluates = params.cluster.job == "evaler"
        self.graph = tf.Graph()
        self.cluster = cluster_factory.Cluster(params.cluster)
        with model_code(f"building the decode graph of {spec.name}"), self._building():
            self.global_step = py_utils.GetOrCreateGlobalStepVar()
            self.model = params.Instantiate()
            self.task = self.model.GetTask(spec.task)
            _turn_autotuning_off(self.task.input_generator)
            self.input_batch, self.outputs = self._loss() if self.evaluates else self._decode(spec)
            # A scalar for each batch at one step would only confuse; the metrics give the totals.
            self.summaries = [
                summary
                for summary in tf1.get_collection(tf1.GraphKeys.SUMMARIES)
                if summary.op.type != "ScalarSummary"
            ]
            self.restorer = Restorer()
            self.randomize = tf1.global_variables_initializer()
            self.initializers = [tf1.tables_initializer(), tf1.local_variables_initializer()]
            if tf1.get_collection(py_utils.ENQUEUE_OPS):
                raise BadInputError(f"the input of {spec.name} uses queues, which decoders cannot")
        self.inputs = input_tensors(self.input_batch, [self.outputs, self.summaries])

    @property
    def samples(self) -> int:
        """How many examples score a checkpoint. 0 means one pass over the input."""
        params = self.task.params.eval
        own = None if self.evaluates else params.decoder_samples_per_summary
        return params.samples_per_summary if own is None else own

    def _decode(self, spec: ModelSpec) -> tuple[Any, Any]:
        require_decoder_metrics(spec, self.task)
        batch, outputs = self.model.ConstructDecodeGraph(spec.task)
        for key in self.task.input_generator.GetCpuPassthroughKeys():
            if key in batch and key not in outputs:
                outputs[key] = batch[key]
        return batch, outputs

    def _loss(self) -> tuple[Any, Any]:
        # The task fetches its own batch, which it must be seen doing for the batch to be fed.
        batches, get_batch = [], self.task.GetInputBatch

        def noted() -> Any:
            batches.append(get_batch())
            return batches[-1]

        self.task.GetInputBatch = noted
        self.model.ConstructFPropGraph()
        return py_utils.NestedMap(batches=batches), dict(self.task.eval_metrics)

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        with self.graph.as_default(), self.cluster, tf.device(self.cluster.GetPlacer()):
            yield


def _turn_autotuning_off(input_generator: Any) -> None:
    """Rewinding or closing a tuned iterator waits for its tuner, which sleeps up to a minute."""
    source = input_generator.children.get("datasource")
    if isinstance(source, datasource.TFDatasetSource):
        options, get_dataset = tf.data.Options(), source.GetDataset
        options.autotune.enabled = False
        source.GetDataset = lambda: get_dataset().with_options(options)


def require_decoder_metrics(spec: ModelSpec, task: Any) -> None:
    metrics = task.CreateDecoderMetrics()
    method = f"{type(task).__name__}.CreateDecoderMetrics()"
    if not metrics:
        raise BadInputError(
            f"{spec.name} has nothing to score: {method} returns no metrics; "
            "for its loss, pass --dataset= --eval_dataset=dev"
        )
    if "num_samples_in_batch" not in metrics:
        raise BadInputError(f"{method} lacks num_samples_in_batch, by which examples are counted")


def input_tensors(input_batch: Any, fetches: Any) -> dict[str, tf.Tensor]:
    """The tensors that, when fed, keep `fetches` from reading the input."""
    inputs = {}
    items = (
        input_batch.FlattenItems() if hasattr(input_batch, "FlattenItems") else [("", input_batch)]
    )
    for key, value in items:
        parts = _tensors(value)
        for index, part in enumerate(parts):
            inputs[key if len(parts) == 1 else f"{key}/{index}"] = part
    readers = {op for op in _ancestors(inputs.values()) if _is_stateful(op)}
    inputs = {key: tensor for key, tensor in inputs.items() if _can_feed(tensor)}
    # A task may also reach its input generator's tensors by a way that avoids the batch.
    for op in sorted(
        readers & _ancestors(_tensors(fetches), inputs.values()), key=lambda o: o.name
    ):
        if op.type not in _VARIABLE_OPS and all(map(_can_feed, op.outputs)):
            inputs.update({output.name: output for output in op.outputs})
    return inputs


def _can_feed(tensor: tf.Tensor) -> bool:
    return tensor.graph.is_feedable(tensor) and tensor.dtype not in (tf.resource, tf.variant)


def _is_stateful(op: tf.Operation) -> bool:
    return bool(op.op_def and op.op_def.is_stateful)


def _tensors(structure: Any) -> list[tf.Tensor]:
    flat = tf.nest.flatten(structure, expand_composites=True)
    return [item for item in flat if isinstance(item, tf.Tensor)]


def _ancestors(tensors: Collection[tf.Tensor], fed: Iterable[tf.Tensor] = ()) -> set[tf.Operation]:
    if not tensors:
        return set()
    graph = next(iter(tensors)).graph
    return set(ancestors(graph, (t.name for t in tensors), {t.name for t in fed}))


def op_types(graph: tf.Graph, fetches: Any) -> set[str]:
    """The types of op that `fetches` may run, with those of the datasets and of all functions."""
    reached = {op.name for op in _ancestors(_tensors(fetches))}
    graph_def = graph.as_graph_def()
    types = {n.op for n in _effective(graph_def.node) if n.name in reached or "Dataset" in n.op}
    for function in graph_def.library.function:
        types.update(node.op for node in _effective(function.node_def))
    return types


def op_types_when_fed(built: DecodeGraph) -> set[str]:
    """The types of op that a decode may run when it is given its examples."""
    ops = _ancestors(_tensors([built.outputs, built.summaries]), built.inputs.values())
    nodes = with_function_bodies(built.graph, ops)
    return {node.op for node in nodes if not isinstance(node, tf.Operation)}


def _effective(nodes: Sequence[Any]) -> list[Any]:
    """Leaves out shuffles with a buffer of one, which is how Lingvo's inputs keep their order."""
    constants = {node.name: node for node in nodes if node.op == "Const"}

    def keeps_order(node: Any) -> bool:
        size = constants.get(node.input[1].partition(":")[0])
        return size is not None and tf.make_ndarray(size.attr["value"].tensor) == 1

    return [n for n in nodes if not (n.op.startswith("ShuffleDataset") and keeps_order(n))]


def shuffles(types: Iterable[str]) -> bool:
    return any("Shuffle" in op_type for op_type in types)


def keeps_state_between_runs(types: Iterable[str]) -> bool:
    """Whether results may depend on what ran before: by Python code, or a random stream."""
    marks = ("PyFunc", "Random", "Multinomial", "TruncatedNormal", "Shuffle")
    return any(
        mark in op_type and not op_type.startswith("Stateless")
        for op_type in types
        for mark in marks
    )
