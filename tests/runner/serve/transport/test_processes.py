"""Front processes, the helpers for large bodies, and large requests in slices."""

import asyncio
import gzip
import json
import signal
import socket
import subprocess
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tensorflow as tf
from grpc_health.v1 import health_pb2, health_pb2_grpc

from heartbeat.errors import BadInputError
from heartbeat.threads import in_daemon_thread
from predictor.batching import Batcher, BatchSettings
from predictor.batching.function import ExpiredInQueueError
from runner.serve.api import json_body
from runner.serve.errors import RequestError
from runner.serve.transport.http import workers
from tests.processes import PATIENCE, get, wait_for
from tests.runner.serve.exports import times
from tests.runner.serve.servers import MODEL, Gate, new_run, request, serving


def children(module):
    found = psutil.Process().children(recursive=True)
    return [
        each for each in found if each.status() != "zombie" and module in " ".join(each.cmdline())
    ]


def test_front_processes_answer_every_route_and_share_one_set_of_metrics(rich_base):
    with serving(f"--model_base_path={rich_base}", "--processes=2") as server:
        fronts = children("frontend.process")
        assert len(fronts) == 2
        assert not any("tensorflow" in m.path for front in fronts for m in front.memory_maps())
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(lambda x: times(server, "default", x=x), range(100)))
        assert answers == [(3, 3 * x) for x in range(100)]
        assert server.stub.Predict(request(x=[1.0]), PATIENCE).outputs["y"].float_val == [3]
        body = {"signature_name": "value", "examples": [{"x": 1.0}]}
        assert server.post(body, MODEL + ":regress")[1] == {"results": [3]}
        assert server.post({"inputs": [1.0] * 100_000})[1] == {"outputs": [3] * 100_000}
        assert [server.post(b"{")[0], times(server, "other"), times(server, "default", x="a")] == [
            *(400, 404, 400)
        ]
        assert server.stub.Predict.future(request("none")).code().name == "FAILED_PRECONDITION"
        assert server.post({}, "/v1/completions")[0] == 400 and server.get(MODEL)[0] == 200
        assert get(server.url + "/readyz") == (200, "ok\n")
        watch = health_pb2_grpc.HealthStub(server.channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == 1 and watch.cancel()
        assert server.metric("request_latency_seconds_count", status="OK") == 103
        wait_for(lambda: server.metric("request_latency_seconds_count") == 108)

        fronts[0].kill()
        wait_for(lambda: fronts[0] not in children("frontend.process"))
        assert {times(server, "default") for _ in range(20)} == {(3, 3)}
        for flag, taken in (("rest_api_port", server.url), ("port", server.address)):
            port = f"--{flag}={taken.rpartition(':')[2]}"
            with (
                pytest.raises(BadInputError, match="cannot listen"),
                serving(f"--model_base_path={rich_base}", "--processes=2", port),
            ):
                pass
    assert not children("runner.serve.transport")


def test_through_a_front_a_caller_who_leaves_is_dropped_and_a_stop_drains(tmp_path):
    gate, body = Gate(), b'{"instances": [[7, 7]]}'
    with serving(f"--ckpt_dir={new_run(tmp_path, 1, graph=gate.build)}", "--processes=2") as server:
        gate.open.clear()
        try:
            first = in_daemon_thread("caller", server.ask)
            wait_for(lambda: gate.calls)
            address = urllib.parse.urlsplit(server.url)
            with socket.create_connection((address.hostname, address.port), PATIENCE) as caller:
                head = f"POST {MODEL}:predict HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
                caller.sendall(head.encode() + body)
                wait_for(lambda: server.calls() == 2)
            wait_for(lambda: server.metric("request_latency_seconds_count", status="CANCELLED"))
            for front in children("frontend.process"):
                front.send_signal(signal.SIGTERM)
            server.stop.set()
            wait_for(lambda: not server.is_ready())
            assert server.post(body)[0] == 503
        finally:
            gate.open.set()
        assert first.result(PATIENCE) == (1, 1)
    assert len(gate.calls) == 1


def test_front_processes_keep_tls_and_the_token(rich_base, keys, monkeypatch):
    monkeypatch.setenv("DECODER_TOKEN", "sesame")
    monkeypatch.chdir(keys[0].parent)
    tls = "--tls_cert_file=cert.pem", "--tls_key_file=key.pem"
    with serving(f"--model_base_path={rich_base}", "--processes=2", *tls) as server:

        def curl(path, *options):
            command = ["curl", "-s", "--cacert", keys[0], *options, server.url + path]
            return subprocess.check_output(command, text=True, timeout=PATIENCE)

        asked = MODEL + ":predict", "-d", '{"inputs": [1]}'
        assert curl(*asked, "--oauth2-bearer", "sesame") == '{"outputs":[3.0]}'
        assert all("token" in curl(*each) for each in (asked, [MODEL], ["/metrics"]))


def test_large_bodies_are_read_and_written_by_another_process(rich_base, monkeypatch):
    rows = np.arange(200_000, dtype="f")
    body = json.dumps({"instances": rows.tolist()}).encode()
    with serving(f"--model_base_path={rich_base}") as server:
        assert times(server, "default") == (3, 3) and not children("http.workers")
        monkeypatch.setattr(json_body, "loads", None)
        assert server.post(body)[1]["predictions"] == (rows * 3).tolist()
        packed = gzip.compress(b'{"inputs": [1]%b}' % (b" " * 1_000_000))
        assert server.post(packed, headers={"Content-Encoding": "gzip"})[1] == {"outputs": [3]}
        assert "not valid JSON" in server.post(body[:-1])[1]["error"]
        (helper,) = children("http.workers")
        helper.kill()
        wait_for(lambda: not children("http.workers"))
        assert server.post(body)[0] == 200
        reply = server.stub.Predict(request(x=rows), PATIENCE)
        np.testing.assert_array_equal(tf.make_ndarray(reply.outputs["y"]), rows * 3)
    wait_for(lambda: not children("http.workers"))


def test_a_helper_that_dies_or_overruns_fails_only_its_own_work():
    async def scene():
        pool, later = workers.WorkerPool(100), time.monotonic() + PATIENCE
        with pytest.raises(RequestError, match="was ended by signal 9"):
            await pool.run(0, later, signal.raise_signal, 9)
        assert await pool.run(0, later, abs, -1) == 1
        with pytest.raises(ExpiredInQueueError):
            await pool.run(0, time.monotonic() + 0.2, time.sleep, 1000)
        assert await pool.run(0, later, abs, -2) == 2
        pool.close()

    asyncio.run(scene())


@pytest.mark.parametrize(
    "model, is_sliced",
    [
        (lambda x: 2 * x, True),
        (lambda x: x - x.mean(), False),
        (np.cumsum, False),
        (lambda x: np.argsort(np.argsort(x, kind="stable")), False),
        (lambda x: np.sum(x), False),
        (lambda x: x.reshape(100) * 2, False),
    ],
    ids=["by row", "centred", "running", "ranked", "total", "of a fixed size"],
)
@pytest.mark.parametrize("x", [np.arange(100.0) % 7, np.ones(100)], ids=["varied", "all equal"])
def test_a_large_request_is_sliced_only_if_that_keeps_its_answer(model, is_sliced, x):
    sizes = []

    def run(feeds):
        sizes.append(len(feeds["x"]))
        return {"y": model(feeds["x"])}

    with Batcher(run, BatchSettings(max_batch_size=4, slices_large_requests=True)) as batcher:
        np.testing.assert_array_equal(batcher({"x": x}, PATIENCE)["y"], model(x))
    assert (100 not in sizes) == is_sliced
