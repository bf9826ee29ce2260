"""Builds the TPU program for one shape of batch, as a graph that names the tensors to run."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from tensorflow.core.protobuf.tpu import compilation_result_pb2

from heartbeat.errors import BadInputError
from predictor import lingvo_ops
from predictor.engines import variables
from predictor.engines.tpu import tf_private
from predictor.xla.lower import Shapes, lower, refused
from predictor.xla.pure import SHARDING, Computation

ENDLESS = -1


@dataclasses.dataclass(frozen=True)
class Placement:
    """The cores that the program runs on, as one replica."""

    assignment: Any
    job: str

    @classmethod
    def each(cls, topology: bytes, partitions: int, replicas: int, job: str) -> list["Placement"]:
        """One for each replica. With no number given, as many as one host has cores for."""
        parsed = tf.tpu.experimental.Topology(serialized=topology)
        cores = parsed.num_tasks * parsed.num_tpus_per_task
        replicas = replicas or max(parsed.num_tpus_per_task // partitions, 1)
        if partitions * replicas > cores:
            copies = f" for each of {replicas} replicas" if replicas > 1 else ""
            raise BadInputError(
                f"the model has {partitions} partitions{copies}, and the TPU {cores} cores"
            )
        if partitions > 1:
            lingvo_ops.require("a partitioned model on the tpu engine")
        try:
            shape = _computation_shape(partitions, parsed)
            whole = tf_private.device_assignment(parsed, shape, num_replicas=replicas)
        except (AssertionError, ValueError) as error:
            mesh = "x".join(map(str, parsed.mesh_shape))
            raise BadInputError(f"{partitions} partitions do not tile a {mesh} TPU") from error
        return [
            cls(tf.tpu.experimental.DeviceAssignment(parsed, own[None]), job)
            for own in whole.core_assignment
        ]

    @property
    def host(self) -> str:
        return self.assignment.host_device(job=self.job)

    @property
    def weights(self) -> str:
        """Partitioned weights wait on the host, since no one core may have room for them."""
        if self.assignment.num_cores_per_replica > 1:
            return self.host
        return self.assignment.tpu_device(job=self.job)


def _computation_shape(partitions: int, topology: Any) -> list[int]:
    """The block of cores that one replica takes, chosen as Lingvo's trainer chooses it."""
    if partitions == 1:
        return [1, 1, 1, 1]
    from lingvo.core import py_utils

    return py_utils.ComputationShape(partitions, topology)


@dataclasses.dataclass(frozen=True)
class Loop:
    """The names that drive an on-device loop."""

    count: str
    """Feed: the number of batches, or ENDLESS."""
    launch: str
    more: str
    """Feed, with each batch: 0 ends the loop after that batch."""
    enqueue: str


@dataclasses.dataclass(frozen=True)
class TpuGraph:
    """Without a `loop`, fetching `outputs` launches the program on `feeds`."""

    graph_def: Any
    compilation: str
    feeds: Sequence[str]
    outputs: Sequence[str]
    loop: Loop | None


def build(
    computation: Computation, shapes: Shapes, placement: Placement, infeed: bool, scope: str
) -> TpuGraph:
    """Every name in the graph starts with `scope`, so that one session can hold several."""
    # This also finds most of what the TPU's compiler would refuse, before the TPU is asked.
    output_shapes = lower(computation, shapes).output_shapes
    with tf.Graph().as_default() as graph, graph.name_scope(scope):
        with tf.device(placement.weights):
            slots = list(computation.slots.values())
            handles = [variables.handle(name, slot) for name, slot in computation.slots.items()]
        for handle, slot in zip(handles, slots, strict=True):
            if slot.sharding:
                tf_private.annotate(handle.op, SHARDING, slot.sharding)

        def step(*batch: tf.Tensor) -> list[tf.Tensor]:
            weights = [
                tf.raw_ops.ReadVariableOp(resource=handle, dtype=slot.weight.dtype)
                for handle, slot in zip(handles, slots, strict=True)
            ]
            outputs = zip(computation(weights, batch), output_shapes, strict=True)
            return [tf.reshape(output, tf.constant(shape, tf.int32)) for output, shape in outputs]

        with tf.device(placement.host):
            feeds = [tf1.placeholder(dtype, shape) for shape, dtype in shapes]
        if infeed:
            compilation, outputs, loop = _looping(step, feeds, placement)
        else:
            loop = None
            compilation, outputs = _on_tpu(step, feeds, placement)
    names = ([tensor.name for tensor in tensors] for tensors in (feeds, outputs))
    return TpuGraph(graph.as_graph_def(), compilation.name, next(names), next(names), loop)


def _on_tpu(program: Any, inputs: Sequence[tf.Tensor], placement: Placement) -> tuple[Any, Any]:
    """The compile op and the outputs. Inputs are split among shards, so each gets one more axis."""
    return tf_private.split_compile_and_shard(
        lambda *shard: program(*(tf.squeeze(value, 0) for value in shard)),
        [tf.expand_dims(value, 0) for value in inputs],
        outputs_from_all_shards=False,
        device_assignment=placement.assignment,
    )


def _looping(step: Any, feeds: Sequence[tf.Tensor], placement: Placement) -> tuple[Any, Any, Loop]:
    ordinal = placement.assignment.tpu_ordinal()
    with tf.device(placement.host):
        count, more = (tf1.placeholder(tf.int32, []) for _ in range(2))
        # The infeed loses the shape of a scalar, so everything travels with one more axis.
        elements = [tf.expand_dims(element, 0) for element in (more, *feeds)]
    infeed = tf_private.InfeedQueue(number_of_tuple_elements=len(elements))
    (enqueue,) = infeed.generate_enqueue_ops(
        [elements], lambda shard: ordinal, lambda shard: placement.host
    )
    results: list[tf.Tensor] = []

    def body(left: tf.Tensor, *dequeued: tf.Tensor) -> list[Any]:
        more, *batch = (tf.squeeze(element, 0) for element in dequeued)
        results[:] = step(*batch)
        with tf.device(tf1.tpu.core(0)):
            sent = tf.raw_ops.OutfeedEnqueueTuple(inputs=results)
        return [tf.maximum(left - 1, ENDLESS) * more, sent]

    @tf_private.on_device_training_loop
    def program(count: tf.Tensor) -> Any:
        return tf_private.while_loop(lambda left: tf.not_equal(left, 0), body, [count], infeed)

    compilation, (launch,) = _on_tpu(program, [count], placement)
    with tf.device(placement.host):
        outputs = tf.raw_ops.OutfeedDequeueTuple(
            dtypes=[result.dtype for result in results],
            shapes=[result.shape for result in results],
            device_ordinal=ordinal,
        )
    return compilation, outputs, Loop(count.name, launch.name, more.name, enqueue.name)


def zeros(shapes: Shapes) -> list[np.ndarray]:
    return [np.zeros(shape, dtype) for shape, dtype in shapes]


def check_compilation(result: bytes) -> None:
    """The compile op does not fail: it returns the compiler's verdict."""
    verdict = compilation_result_pb2.CompilationResultProto.FromString(result)
    if verdict.status_code or verdict.status_error_message:
        raise refused("the TPU compiler", verdict.status_error_message)
