"""What the server does with more than it can read. benchmarks/overload.py has the times."""

import asyncio
import json
import socket
import time
import types
import urllib.parse

import pytest

from heartbeat.threads import in_daemon_thread
from predictor.batching import OverloadedError
from runner.serve.api import json_body
from runner.serve.api.tf_serving import predict
from runner.serve.errors import RequestError
from runner.serve.settings import Limits
from runner.serve.transport import admission
from runner.serve.transport.http import connection
from tests.processes import PATIENCE, wait_for
from tests.runner.serve.servers import MODEL, Gate, new_run, request, serving


def connect(server):
    address = urllib.parse.urlsplit(server.url)
    return socket.create_connection((address.hostname, address.port), PATIENCE)


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def test_bodies_take_turns_with_other_work_and_only_so_many_wait(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(admission, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(admission, "_LEAST_WAITING_BYTES", 0)

    async def parse(gate, name):
        try:
            if not gate.may_go_now():
                await gate.turn(40)
        except OverloadedError:
            name += " refused"
        else:
            now[0] += 1
        order.append(name)

    async def probe():
        await asyncio.sleep(0)
        order.append("probe")

    async def both():
        gate = admission.Admission(largest_body=60, most_waiting=9)
        await asyncio.gather(*(parse(gate, name) for name in "abcde"), probe())

    asyncio.run(both())
    assert order[:3] == ["a", "e refused", "probe"] and sorted(order[3:]) == ["b", "c", "d"]


def test_the_bodies_of_callers_who_have_left_are_not_parsed(tmp_path, monkeypatch):
    parsed, real, count = [], predict.load_object, 40

    def slowly(body, *rest):
        parsed.append(body)
        time.sleep(0.1)
        return real(body, *rest)

    body = json.dumps({"instances": [[1, 1]]}).encode()
    with serving(f"--ckpt_dir={new_run(tmp_path, 1)}") as server:
        monkeypatch.setattr(predict, "load_object", slowly)
        callers = [connect(server) for _ in range(count)]
        for caller in callers:
            caller.sendall(head(MODEL + ":predict", len(body)) + body)
            caller.close()
        wait_for(lambda: server.metric("request_latency_seconds_count") == count)
        assert len(parsed) < count / 2 and server.ask() == (1, 1)


def test_in_a_flood_bodies_are_thrown_away_and_probes_answered(tmp_path, monkeypatch):
    body = b'{"instances": [[7, 7]]}' + b" " * 100_000
    with serving(f"--ckpt_dir={new_run(tmp_path, 1)}") as server, connect(server) as caller:
        with monkeypatch.context() as patch:
            for limit in ("_FLOOD_BYTES", "_FLOOD_CONNECTIONS", "_FLOOD_SECONDS"):
                patch.setattr(admission, limit, -1)
            caller.sendall(head(MODEL + ":predict", len(body)) + body)
            assert b" 503 " in caller.recv(4096) and server.is_ready()
        caller.sendall(head(MODEL + ":predict", len(body)) + body)
        assert b" 200 " in caller.recv(4096)


@pytest.mark.parametrize("padding", [0, 100_000])
def test_a_queued_request_is_dropped_when_its_caller_leaves(tmp_path, padding):
    gate, body = Gate(), b'{"instances": [[7, 7]]}' + b" " * padding
    with serving(f"--ckpt_dir={new_run(tmp_path, 1, graph=gate.build)}") as server:
        gate.open.clear()
        try:
            first = in_daemon_thread("caller", server.ask)
            wait_for(lambda: gate.calls)
            with connect(server) as caller:
                for part in (head(MODEL + ":predict", len(body)), body):
                    caller.sendall(part)
                    assert server.is_ready()
            wait_for(lambda: server.metric("request_latency_seconds_count") == 1, timeout=20)
        finally:
            gate.open.set()
        assert first.result(PATIENCE) == server.ask() == (1, 1)
    assert len(gate.calls) == 2


@pytest.mark.parametrize(
    "path, length, status",
    [
        ("/none", 9, b"404"),
        (MODEL + ":predict", 10**9, b"413"),
        (MODEL + ":predict", 9, b"504"),
        ("/none", 2, b"404"),
    ],
)
def test_one_more_byte_after_a_refusal_does_not_keep_the_connection(
    tmp_path, monkeypatch, path, length, status
):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 2)
    with (
        serving(f"--ckpt_dir={new_run(tmp_path, 1)}", "--rest_api_timeout_in_ms=200") as server,
        connect(server) as caller,
    ):
        caller.sendall(head(path, length) + b"{")
        assert status in caller.recv(4096)
        caller.sendall(b" ")
        caller.settimeout(60)
        while caller.recv(4096):
            pass


def test_lists_count_towards_the_limit():
    limits = Limits(tensor_elements=1000)
    assert json_body.loads(b'{"inputs": [%b0]}' % (b"0," * 999), limits)
    with pytest.raises(RequestError, match="more than 1000 values and lists"):
        json_body.loads(b'{"inputs": [%b[]]}' % (b"[]," * 600), limits)


def test_requests_that_never_reach_a_model_are_counted(tmp_path, monkeypatch):
    monkeypatch.setenv("DECODER_TOKEN", "secret")
    with serving(f"--ckpt_dir={new_run(tmp_path, 1)}") as server:
        assert server.post({})[0] == 401
        assert server.post({}, MODEL + ":guess", {"Authorization": "Bearer secret"})[0] == 400
        assert server.stub.Predict.future(request()).code().name == "UNAUTHENTICATED"
        counts = [
            server.monitor.registry.get_sample_value(
                "decoder_request_latency_seconds_count", {"subgraph": "none", "status": status}
            )
            for status in ("UNAUTHENTICATED", "INVALID_ARGUMENT")
        ]
    assert counts == [2, 1]
