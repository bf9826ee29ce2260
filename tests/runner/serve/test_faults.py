"""Real processes and real signals: stopping, lost workers, hung kernels and restores."""

import os
import signal
import threading

import grpc
import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1

from heartbeat.errors import DeviceLostError
from heartbeat.threads import in_daemon_thread
from predictor.engines.session import SessionDevice
from predictor.engines.session_instance import SessionInstance
from tests.predictor.graphs import unavailable
from tests.processes import PATIENCE, get, wait_for
from tests.runner.serve.cluster import Cluster
from tests.runner.serve.servers import (
    build,
    delete,
    new_run,
    on_task,
    request,
    save,
    serving,
    serving_process,
)

ONES = {"instances": [[1, 1]]}


def blocked_by(pipe):
    """A model with a kernel that TensorFlow cannot interrupt, until `pipe` has a reader."""
    os.mkfifo(pipe)

    def graph():
        x = tf1.placeholder(tf.float32, [], name="number")
        with tf.control_dependencies([tf.io.write_file(str(pipe), "")]):
            y = x + 1
        return {"default": build()["default"], "slow": ({"y": y}, {"x": x})}

    return graph


def test_sigterm_drops_readiness_refuses_new_work_and_finishes_the_slow_request(tmp_path):
    run = new_run(tmp_path / "run", 1, graph=blocked_by(tmp_path / "pipe"))
    with serving_process(f"--ckpt_dir={run}") as server:
        assert "<html" in get(server.url + "/")[1]
        slow = in_daemon_thread(
            "caller", lambda: server.post({"signature_name": "slow", "inputs": 0})
        )
        wait_for(lambda: server.metric("batch_size_count", subgraph="slow"))
        server.process.send(signal.SIGTERM)
        wait_for(lambda: get(server.url + "/readyz") == (503, "shutting down\n"))
        wait_for(lambda: server.post(ONES)[0] == 503)
        refused = server.stub.Predict.future(request(x=np.ones((1, 2), "f")))
        assert refused.code() == grpc.StatusCode.UNAVAILABLE and not slow.done()
        (tmp_path / "pipe").read_bytes()
        assert slow.result(PATIENCE) == (200, {"outputs": 1}, 1)
        assert server.process.wait() == 0
        assert "Traceback" not in server.process.output


def test_a_hung_kernel_drops_readiness_and_then_exits_75_with_the_stacks(tmp_path):
    run = new_run(tmp_path / "run", 1, graph=blocked_by(tmp_path / "pipe"))
    flags = "--stall_timeout=8", "--heartbeat_timeout=2", "--rest_api_timeout_in_ms=1000"
    with serving_process(f"--ckpt_dir={run}", *flags) as server:
        assert server.post({"signature_name": "slow", "inputs": 0})[0] == 504
        wait_for(lambda: "ignoring its timeout" in get(server.url + "/readyz")[1])
        assert server.process.wait() == 75
        assert "a run of 'slow' did not end" in server.process.output
        assert "most recent call first" in server.process.output


def test_a_hung_restore_leaves_the_old_version_answering_and_then_exits_75(tmp_path):
    run = new_run(tmp_path / "run", 1)
    source = save(tmp_path / "elsewhere", 2)
    with serving_process(f"--ckpt_dir={run}", "--stall_timeout=8") as server:
        os.mkfifo(run / "train" / "ckpt-00000002.data-00000-of-00001")
        source.with_suffix(".index").rename(run / "train" / "ckpt-00000002.index")
        wait_for(lambda: server.states().get(2, {}).get("state") == "LOADING")
        assert server.ask() == (1, 1)
        assert server.process.wait() == 75
        assert "restore ckpt-00000002 did not end" in server.process.output
        assert "most recent call first" in server.process.output


def test_after_sigkill_it_serves_the_same_checkpoint_though_that_is_deleted(tmp_path):
    run = new_run(tmp_path, 1, 2)
    with serving_process(f"--ckpt_dir={run}") as server:
        assert server.ask() == (2, 2)
        server.process.kill()
    delete(run / "train", 2)
    with serving(f"--ckpt_dir={run}") as server:
        assert server.ask() == (2, 2)


@pytest.mark.parametrize("tasks", [1, 2])
def test_a_lost_worker_is_rebuilt_from_the_pin_until_the_budget_is_spent(tmp_path, tasks):
    last = tasks - 1
    run = new_run(tmp_path, 3, 7, graph=on_task(last))
    flags = "--heartbeat_interval=0.3", "--heartbeat_timeout=3", "--recovery_timeout=20"

    def await_loss():
        wait_for(lambda: not server.is_ready(), "readiness to drop")
        wait_for(lambda: get(server.url + "/healthz")[0] == 503, "health to drop")
        assert server.post(ONES)[0] == 503

    def await_answer(step):
        reply = wait_for(lambda: (reply := server.post(ONES))[0] == 200 and reply, "recovery")
        assert reply == (200, {"predictions": [[3 * step] * 2]}, step)
        wait_for(server.is_ready)

    with (
        Cluster(tasks) as cluster,
        serving_process(f"--ckpt_dir={run}", f"--tf_master={cluster.target}", *flags) as server,
    ):
        await_answer(7)
        delete(run / "train", 7)

        cluster.freeze(last)
        assert server.post(ONES)[0] == 503
        await_loss()
        cluster.thaw(last)
        await_answer(7)

        # With no request to find it out, only the heartbeat can.
        cluster.kill(last)
        await_loss()
        cluster.start(last)
        await_answer(7)

        # Back before the next beat, but without its variables.
        cluster.kill(last)
        cluster.start(last)
        await_answer(7)
        assert server.metric("session_rebuilds_total") >= 3

        save(run / "train", 8)
        server.await_step(8)
        await_answer(8)

        cluster.kill(last)
        assert server.process.wait() == 75
        assert "did not come back within 20 s" in server.process.output
        assert "not serving step" not in server.process.output


def test_a_device_that_is_busy_past_the_heartbeat_timeout_is_not_declared_dead(tmp_path):
    flags = "--heartbeat_interval=0.5", "--heartbeat_timeout=5", "--num_batch_threads=8"
    run = new_run(tmp_path / "run", 1, graph=blocked_by(tmp_path / "pipe"))
    with serving(f"--ckpt_dir={run}", *flags) as server:
        # Each of these takes a thread of TensorFlow's pool, until there is none left.
        calls = [server.stub.Predict.future(request("slow", x=0.0)) for _ in range(8)]
        wait_for(lambda: server.metric("batch_size_count", subgraph="slow") == 8)
        beats = server.metric("heartbeat_latency_seconds_count")
        wait_for(lambda: server.metric("heartbeat_latency_seconds_count") > beats + 11)
        try:
            assert server.is_ready() and not any(call.done() for call in calls)
        finally:
            with open(tmp_path / "pipe", "r+b", buffering=0):
                codes = {call.code() for call in calls}
        assert codes == {grpc.StatusCode.OK} and not server.metric("heartbeat_failures_total")


def test_a_lost_device_does_not_count_against_merging(tmp_path, monkeypatch):
    run = new_run(tmp_path, 1)
    go_on, real = threading.Event(), SessionInstance.run
    sizes, hung = [], []

    def hang_until_closed(self, signature, feeds, fetches, timeout):
        sizes.append(len(feeds["x"]))
        if len(feeds["x"]) == 1:
            assert go_on.wait(PATIENCE)
        elif not hung:
            hung.append(self)
            wait_for(lambda: self._session is None)
            raise tf.errors.CancelledError(None, None, "Session has been closed.")
        return real(self, signature, feeds, fetches, timeout)

    def probe(self, timeout):
        if hung and hung[0]._session:
            raise DeviceLostError("no answer")

    def burst():
        go_on.clear()
        sizes.clear()
        calls = [server.stub.Predict.future(request(x=np.ones((1, 2), "f")))]
        wait_for(lambda: sizes)
        calls += [server.stub.Predict.future(request(x=np.ones((1, 2), "f"))) for _ in range(4)]
        wait_for(lambda: server.calls() == 5)
        go_on.set()
        return [call.code() for call in calls[1:]], sizes[1:]

    flags = "--batch_safe=default", "--heartbeat_interval=0.1", "--noenable_model_warmup"
    monkeypatch.setattr(SessionDevice, "probe", probe)
    with serving(f"--ckpt_dir={run}", *flags) as server:
        monkeypatch.setattr(SessionInstance, "run", hang_until_closed)
        assert burst() == ([grpc.StatusCode.UNAVAILABLE] * 4, [4])
        wait_for(lambda: server.is_ready() and server.metric("session_rebuilds_total"))
        assert burst() == ([grpc.StatusCode.OK] * 4, [4])


def test_an_op_that_raises_unavailable_fails_only_its_own_request(tmp_path):
    def graph():
        fetches, feeds = build()["default"]
        return {"y": unavailable(fetches["y"])}, feeds

    with serving(
        f"--ckpt_dir={new_run(tmp_path, 1, graph=graph)}", "--noenable_batching"
    ) as server:
        status, reply, _ = server.post({"instances": [[1, 1]] * 8})
        assert status == 503 and "queue" in reply["error"] and "lost" not in reply["error"]
        assert server.ask() == (1, 1) and server.is_ready()
        assert not server.metric("session_rebuilds_total")
