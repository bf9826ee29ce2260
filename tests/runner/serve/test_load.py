"""Many callers, slow models, impatient callers, and stopping."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tensorflow as tf

from heartbeat.errors import BadInputError
from predictor.batching.scheduler import Scheduler
from runner.serve.manager.hosts import graph
from tests.processes import PATIENCE, wait_for
from tests.runner.serve.servers import MODEL, Gate, Traffic, new_run, request, save, serving

ONES = np.ones((1, 2), "f")


def merged_runs(server, subgraph, rows_alone=1):
    runs = server.metric("batch_size_count", subgraph=subgraph)
    return runs - server.metric("batch_size_bucket", subgraph=subgraph, le=f"{rows_alone}.0")


def test_a_subgraph_whose_rows_affect_each_other_gives_solo_answers(server):
    def ask(number):
        return server.post({"instances": [[2 * number, 1], [0, 1]], "signature_name": "centred"})[1]

    def burst():
        alone = [{"predictions": [[number, 0], [-number, 0]]} for number in range(300)]
        assert list(pool.map(ask, range(300))) == alone
        return merged_runs(server, "centred", rows_alone=2)

    with ThreadPoolExecutor(16) as pool:
        tried = wait_for(burst, "requests to meet in a trial")
        assert burst() == tried


@pytest.mark.parametrize(
    "cores, flags, in_turns",
    [(2, [], True), (8, [], False), (2, ["--notake_turns"], False), (8, ["--take_turns"], True)],
)
def test_it_answers_across_a_swap_in_turns_or_not(tmp_path, monkeypatch, cores, flags, in_turns):
    released, release = threading.Event(), Scheduler.release
    monkeypatch.setattr(Scheduler, "release", lambda self: (released.set(), release(self)))
    monkeypatch.setattr(graph, "cores", lambda: cores)
    run = new_run(tmp_path, 1)
    with serving(f"--ckpt_dir={run}", *flags) as server, Traffic(server, 8) as traffic:
        traffic.await_step(1)
        save(tmp_path / "train", 2)
        traffic.await_step(2)
    assert traffic.steps == {1, 2} and released.is_set() == in_turns


def test_a_request_that_the_model_refuses_fails_nobody_else(server):
    def ask(number):
        status, reply, _ = server.post({"inputs": [number % 4], "signature_name": "lookup"})
        return reply["outputs"] if status == 200 else status

    def burst():
        assert list(pool.map(ask, range(200))) == [[10], [11], [12], 400] * 50
        return merged_runs(server, "lookup") > 10

    with ThreadPoolExecutor(16) as pool:
        wait_for(burst, "merged runs")


def hold(server, gate):
    gate.open.clear()
    gate.calls.clear()
    server.first = server.stub.Predict.future(request(x=ONES))
    wait_for(lambda: gate.calls)


@contextlib.contextmanager
def busy(tmp_path, *flags):
    """A server whose only thread is held by a first request."""
    gate = Gate()
    run = new_run(tmp_path, 1, graph=gate.build)
    with serving(f"--ckpt_dir={run}", "--num_batch_threads=1", *flags) as server:
        hold(server, gate)
        try:
            yield server, gate
        finally:
            gate.open.set()


def send(server):
    connection = server.connect()
    connection.request("POST", MODEL + ":predict", json.dumps({"instances": [[2, 2]]}))
    return connection


def test_sequences_of_length_3_and_18_share_a_batch_and_keep_their_answers(tmp_path):
    random = np.random.default_rng(0)
    with busy(tmp_path) as (server, gate):

        def runs_of_a_pair():
            before = server.metric("batch_size_count", subgraph="sequence") or 0
            sent = [random.integers(1, 99, (1, length), np.int32) for length in (3, 18)]
            asked = [
                request("sequence", ids=ids, paddings=np.zeros(ids.shape, "f")) for ids in sent
            ]
            calls = [server.stub.Predict.future(each) for each in asked]
            wait_for(lambda: server.calls() == 3)
            gate.open.set()
            for ids, call in zip(sent, calls, strict=True):
                outputs = call.result(PATIENCE).outputs
                assert tf.make_ndarray(outputs["running"]).tolist() == (ids + 1).cumsum(1).tolist()
                assert tf.make_ndarray(outputs["sum"]).tolist() == (ids + 1).sum(1).tolist()
            hold(server, gate)
            return server.metric("batch_size_count", subgraph="sequence") - before

        # Three trials, then a merged run with an audit, then merged runs alone.
        assert [runs_of_a_pair() for _ in range(5)] == [3, 3, 3, 2, 1]


def test_overload_is_refused_while_the_model_is_still_busy(tmp_path):
    with busy(tmp_path, "--max_enqueued_requests=2") as (server, gate):
        connections = [send(server) for _ in range(5)]
        wait_for(lambda: server.metric("request_latency_seconds_count", status="UNAVAILABLE") == 3)
        assert server.stub.Predict.future(request(x=ONES)).code() == grpc.StatusCode.UNAVAILABLE
        assert server.is_ready()
        gate.open.set()
        replies = [connection.getresponse() for connection in connections]
        assert sorted(reply.status for reply in replies) == [200, 200, 503, 503, 503]
        assert {reply.getheader("Retry-After") for reply in replies} == {None, "1"}


def test_no_work_is_done_for_callers_who_have_gone(tmp_path):
    with busy(tmp_path, "--max_enqueued_requests=2") as (server, gate):
        connection, call = send(server), server.stub.Predict.future(request(x=2 * ONES))
        wait_for(lambda: server.calls() == 3)
        connection.close()
        call.cancel()
        wait_for(lambda: server.metric("request_latency_seconds_count", status="CANCELLED") == 2)
        gate.open.set()
        assert server.ask() == (1, 1) and gate.calls == [[[3, 3]]] * 2


def test_deadlines_give_429_in_the_queue_and_504_in_the_model(tmp_path):
    with busy(tmp_path, "--rest_api_timeout_in_ms=1500") as (server, gate):
        assert server.post({"instances": [[2, 2]]})[0] == 429
        gate.open.set()
        server.first.result(PATIENCE)
        gate.open.clear()
        assert server.post({"instances": [[0, 0]]})[0] == 504
        assert gate.calls == [[[3, 3]], [[1, 1]]]


def test_a_body_that_never_arrives_is_given_up_on(tmp_path):
    with serving(f"--ckpt_dir={new_run(tmp_path, 1)}", "--rest_api_timeout_in_ms=100") as server:
        assert server.post(b"{", headers={"Content-Length": "50"})[0] == 504


def test_a_drain_gives_up_on_a_request_after_its_timeout(tmp_path):
    with busy(tmp_path, "--drain_timeout=0.2") as (server, _):
        server.stop.set()
        assert server.first.code() == grpc.StatusCode.UNAVAILABLE
        server.ended.result(PATIENCE)


@pytest.mark.parametrize("flag", ["port", "rest_api_port"])
def test_a_port_that_is_taken_is_named(server, tmp_path, flag):
    taken = (server.address if flag == "port" else server.url).rpartition(":")[2]
    flags = f"--ckpt_dir={new_run(tmp_path, 1)}", f"--{flag}={taken}"
    with pytest.raises(BadInputError, match=rf"--{flag}\).*in use"), serving(*flags):
        pass
