"""Predictor on a real gRPC worker that freezes, dies and comes back."""

import signal
from concurrent import futures

import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1

from heartbeat.errors import BadCheckpointError, BadInputError, DeviceLostError
from tests.predictor import graphs
from tests.processes import Worker
from tests.runner.serve.cluster import Cluster

ONES = np.ones((1, 4), "f")


def test_a_worker_that_freezes_dies_and_returns(predictor_of, layer, steps, tmp_path):
    with Worker(lingvo_ops=False) as worker:

        def remote(checkpoint, **options):
            return predictor_of(layer, checkpoint=checkpoint, tf_master=worker.target, **options)

        patient, hasty = remote(steps[1]), remote(steps[3], retry_timeout=0.5)
        in_place, rewritten = (
            remote(steps[1], in_place=True),
            remote(graphs.layer_checkpoint(tmp_path, 1)),
        )
        patient.Load(steps[2])
        assert [each.Run("total", x=ONES) for each in (patient, hasty)] == [40, 60]

        metadata, traced = tf1.RunMetadata(), tf1.RunOptions(trace_level=tf1.RunOptions.FULL_TRACE)
        assert patient.Run(["total", "total"], True, traced, metadata, x=ONES) == [40, 40]
        assert metadata.step_stats.dev_stats
        with pytest.raises(BadInputError, match="local session"):
            patient.prepare("total", connections={"x": "b/Read/ReadVariableOp:0"})()

        # Lingvo would retry this for ever.
        bare = type(layer)(graph_def=layer.graph_def, subgraphs=layer.subgraphs)
        next(n for n in bare.graph_def.node if n.name == "init_all_variables").name = "unused"
        with pytest.raises(tf.errors.FailedPreconditionError):
            predictor_of(bare, tf_master=worker.target).Run("y", x=ONES)

        brief = tf1.RunOptions(timeout_in_ms=300)
        worker.send(signal.SIGSTOP)
        with pytest.raises(tf.errors.DeadlineExceededError):
            patient.Run("y", session_run_options=brief, x=ONES)

    with pytest.raises(DeviceLostError, match="did not come back") as error:
        hasty.Run("y", x=ONES)
    assert isinstance(error.value, tf.errors.UnavailableError)
    with pytest.raises(tf.errors.DeadlineExceededError):
        patient.Run("y", session_run_options=brief, x=ONES)

    graphs.checkpoint(rewritten.checkpoint, {"w": np.zeros((4, 4), "f"), "b": np.ones(4, "f")})
    with futures.ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(patient.Run, "total", x=ONES) for _ in range(2)]
        with Worker(worker.ports, lingvo_ops=False):
            assert [each.result() for each in waiting] == [40, 40]
            assert hasty.Run("total", x=ONES) == 60
            in_place.Load(steps[2])
            assert in_place.Run("total", x=ONES) == 40
            with pytest.raises(BadCheckpointError, match="has changed since it was loaded"):
                rewritten.Run("total", x=ONES)
            rewritten.Load(rewritten.checkpoint)
            assert rewritten.Run("total", x=ONES) == 4
            for each in (patient, hasty, in_place, rewritten):
                each.close()


def test_an_op_that_raises_unavailable_is_not_taken_for_a_lost_worker(predictor_of, steps, caplog):
    def build():
        fetches, feeds = graphs.layer()["default"]
        return {"y": graphs.unavailable(fetches["y"])}, feeds

    with Cluster(1) as cluster:
        ours = predictor_of(build, checkpoint=steps[1], tf_master=cluster.target)
        with pytest.raises(tf.errors.UnavailableError, match="queue"):
            ours.Run("y", x=np.ones((8, 4), "f"))
        assert ours.Run("y", x=np.ones((1, 4), "f"))[0, 0] == 5
        ours.close()
    assert "the worker is lost" not in caplog.text
