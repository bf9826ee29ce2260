"""The TPU program: what is in its graph, and how it runs against a real worker."""

import collections
import json
import re
import signal
import threading

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.tpu import compilation_result_pb2

from heartbeat.beat import HeartbeatSettings
from heartbeat.errors import BadInputError, CompileError, DeviceLostError
from predictor.engines.connect import connect
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.engines.tpu import graph, on_cpu, system
from predictor.models import ModelSpec
from predictor.models.gshard.shapes import SearchShapes
from predictor.models.gshard.task import GShardTask, prompt_shapes
from runner.startup import StartupSettings
from tests import runs
from tests.predictor.engines.support import (
    ENGINES,
    engine_of,
    generating,
    scaling,
    started,
    supervised,
    vector,
)
from tests.processes import PATIENCE, Worker, wait_for

LOOP_THREADS = {"tpu-loop", "infeed", "outfeed"}


@pytest.fixture(scope="module")
def sharded():
    return GShardTask(ModelSpec("case_gshard.CountingSharded"))


@pytest.fixture(scope="module")
def worker():
    """Like a TPU worker, it has none of Lingvo's ops."""
    with Worker(job="tpu_worker", lingvo_ops=False) as process:
        yield process


def loop_threads():
    return {thread for thread in threading.enumerate() if thread.name in LOOP_THREADS}


def nodes_of(graph_def):
    return [*graph_def.node, *(n for f in graph_def.library.function for n in f.node_def)]


def test_the_graph_is_a_partitioned_tpu_loop_and_the_cpu_changes_only_its_edges(sharded):
    shapes = prompt_shapes(4, 8)
    placement = graph.Placement.each(on_cpu.topology(4), 4, 1, "tpu_worker")[0]
    built = graph.build(sharded.computation(shapes, True), shapes, placement, True, "p").graph_def

    (metadata,) = (node for node in built.node if node.op == "TPUReplicateMetadata")
    assert metadata.attr["num_replicas"].i == 1
    assert metadata.attr["use_spmd_for_xla_partitioning"].b
    assert len(metadata.attr["device_assignment"].list.i) == 4 * 4
    (loop,) = (node for node in built.node if node.op == "While")
    assert "_tpu_replicate" in loop.attr
    assert not any("_lower_using_switch_merge" in node.attr for node in nodes_of(built))
    assert not any(n.op == "Placeholder" and "_tpu_replicate" in n.attr for n in built.node)
    assert any(n.op == "VarHandleOp" and "_XlaSharding" in n.attr for n in built.node)

    converted = on_cpu.convert(built, placement.host, "p")
    before, after = (collections.Counter(n.op for n in nodes_of(g)) for g in (built, converted))
    assert set(before - after) == {
        *("InfeedEnqueueTuple", "InfeedDequeueTuple", "OutfeedEnqueueTuple", "OutfeedDequeueTuple"),
        *("TPUReplicateMetadata", "TPUReplicatedInput", "TPUReplicatedOutput"),
        *("TPUCompilationResult", "XlaSharding"),
    }


@pytest.mark.parametrize("infeed", [True, False])
def test_tensorflows_tpu_bridge_makes_one_program_of_it_with_the_weights_split(sharded, infeed):
    """These are the passes that a TPU worker starts with. The later ones are not in the wheel."""
    shapes, placement = prompt_shapes(4, 8), graph.Placement.each(on_cpu.topology(4), 4, 1, "w")[0]
    computation = sharded.computation(shapes, True)
    built = graph.build(computation, shapes, placement, infeed, "p")
    names = ["CPU:0", "TPU_SYSTEM:0", *(f"TPU:{core}" for core in range(4))]
    devices = json.dumps([f"/job:w/replica:0/task:0/device:{name}" for name in names])
    module = tf.mlir.experimental.convert_graph_def(built.graph_def, pass_pipeline="").replace(
        "module attributes {", f"module attributes {{tf.devices = {devices}, ", 1
    )
    module = tf.mlir.experimental.run_pass_pipeline(module, "tf-replicated-clustering-bridge-v2")

    (program,) = (line for line in module.splitlines() if "tf_device.cluster_func" in line)
    assert "num_cores_per_replica = 4" in program
    assert "_xla_outside_compilation" not in module
    shardings = re.search(r"input_sharding_configuration = \[(.*?)\]", program)[1].split(", ")
    split = sum(bool(slot.sharding) for slot in computation.slots.values())
    assert sum(sharding != '""' for sharding in shardings) == split > 0


@pytest.mark.parametrize("cores, partitions", [(1, 1), (8, 1), (8, 4), (8, 8), (16, 16)])
def test_partitions_get_a_core_each(cores, partitions):
    placement = graph.Placement.each(on_cpu.topology(cores), partitions, 1, "tpu_worker")[0]
    assert placement.assignment.num_cores_per_replica == partitions
    assert placement.host == "/job:tpu_worker/task:0/device:CPU:0"
    assert ("TPU" in placement.weights) == (partitions == 1)


def test_too_small_a_tpu_is_refused():
    with pytest.raises(BadInputError, match="8 partitions, and the TPU 4 cores"):
        graph.Placement.each(on_cpu.topology(4), 8, 1, "worker")[0]


def test_the_compile_ops_verdict_is_quoted():
    verdict = compilation_result_pb2.CompilationResultProto(
        status_code=8, status_error_message="Ran out of memory in memory space hbm"
    )
    with pytest.raises(CompileError, match="TPU compiler refused the program: Ran out of memory"):
        graph.check_compilation(verdict.SerializeToString())


def test_only_a_name_is_looked_up_in_the_cloud(monkeypatch):
    asked = []

    def resolver(*arguments):
        asked.append(arguments)
        raise ValueError("no such node")

    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", resolver)
    assert system.find(EngineSettings("tpu", tpu="local")).master == ""
    assert system.find(EngineSettings("tpu", tpu="grpc://localhost:1")).cluster is None
    pod = system.find(EngineSettings("tpu", tpu="grpc://localhost:1,grpc://localhost:2"))
    assert dict(pod.cluster.job[0].tasks) == {0: "localhost:1", 1: "localhost:2"}
    for settings in ({"tpu": "localhost:8470"}, {"tpu": "mine", "is_cloud_tpu_node": False}):
        with pytest.raises(BadInputError, match="--tpu must be"):
            system.find(EngineSettings("tpu", **settings))
    assert not asked
    with pytest.raises(BadInputError, match="Cloud TPU 'mine': no such node"):
        system.find(EngineSettings("tpu", tpu="mine", tpu_zone="z", gcp_project="p"))
    assert asked == [("mine", "z", "p", "worker")]


def test_the_tpu_engine_never_falls_back_to_a_cpu(worker):
    for tpu in (worker.target, "local"):
        with pytest.raises(BadInputError, match=r"has no TPU.*--engine=tpu_on_cpu"):
            connect(engine_of(EngineSettings("tpu", tpu=tpu)))
    with pytest.raises(BadInputError, match="--worker_job can be: tpu_worker"):
        connect(engine_of(EngineSettings("tpu", tpu=worker.target, worker_job="trainer")))


def test_the_language_model_runs_on_a_worker_without_lingvos_ops(worker, sharded):
    settings = EngineSettings("tpu_on_cpu", tpu=worker.target)
    shapes = SearchShapes(sharded, 8, settings, SessionSettings())
    prompts = [[25, 26, 27]]
    checkpoint = runs.checkpoints(runs.trained("case_gshard.Counting"))[-1]
    with generating(shapes, checkpoint) as beams_of:
        endless, counted = beams_of(prompts), beams_of(prompts * 9)
    assert [beams[0].ids for beams in endless + counted] == [[28, 29, 30, 31, 1]] * 10


def test_closing_ends_an_endless_loop():
    before = loop_threads()
    with started(scaling(), ENGINES["tpu_on_cpu"], None) as engine:
        engine.run(vector(1, 2))
        assert {thread.name for thread in loop_threads() - before} == LOOP_THREADS
    wait_for(lambda: not loop_threads() - before, "the loop's threads to end")


def test_a_frozen_worker_and_then_a_killed_one_end_the_loop():
    """TensorFlow would wait out the hour's timeout for either of them."""
    batches = [[np.zeros(2, np.float32)]] * 20_000
    startup = StartupSettings(HeartbeatSettings(0.1, 4), recovery_timeout=1e-6, random_weights=True)
    with Worker(lingvo_ops=False) as doomed:
        on_worker = engine_of(ENGINES["tpu_on_cpu"], doomed.target, timeout=3600)
        for fault in (signal.SIGSTOP, signal.SIGKILL):
            received, released = [], threading.Event()

            def stream(engine, fault=fault, received=received, released=released):
                try:
                    for outputs in engine.stream(batches):
                        received.append(outputs)
                        if len(received) == 5:
                            doomed.send(fault)
                finally:
                    released.set()

            with (
                pytest.raises(DeviceLostError),
                supervised(on_worker, scaling().open, startup) as toy,
            ):
                toy.run(None, stream)
            assert released.wait(PATIENCE)
            assert 5 <= len(received) < len(batches)
            doomed.send(signal.SIGCONT)


@pytest.mark.parametrize("cores, partitions, replicas", [(4, 1, 4), (8, 4, 2), (8, 8, 1)])
def test_replicas_fill_a_host_and_share_no_core(cores, partitions, replicas):
    placements = graph.Placement.each(on_cpu.topology(cores), partitions, 0, "w")
    used = [
        each.assignment.tpu_ordinal(0, core) for each in placements for core in range(partitions)
    ]
    assert len(placements) == replicas and sorted(used) == list(range(cores))
