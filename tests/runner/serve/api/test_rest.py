"""TensorFlow Serving's REST API, against a real server."""

import base64
import gzip
import json
import math
import re
import socket
import subprocess
import urllib.parse

import numpy as np
import pytest

from runner.serve.transport.http import connection
from tests.processes import PATIENCE, get
from tests.runner.serve.servers import MODEL


def test_curl_gets_the_row_form_and_the_step(server):
    command = ["curl", "-si", "-d", '{"instances": [[1, 1], [0, 0.5]]}']
    reply = subprocess.check_output([*command, f"{server.url}{MODEL}:predict"], text=True)
    assert "content-type: application/json\n" in reply and "x-model-version: 2\n" in reply
    assert reply.endswith('{"predictions":[[6.0,6.0],[3.0,3.0]]}')


def test_a_client_that_offers_http2_is_answered_in_http1(server):
    url = f"{server.url}{MODEL}:predict"
    command = ["curl", "-s", "--http2", "-d", '{"inputs": [[1, 1]]}', url, url]
    assert subprocess.check_output(command, timeout=PATIENCE) == b'{"outputs":[[6.0,6.0]]}' * 2


def test_a_gzipped_body_is_read_up_to_the_same_limit(server):
    def post(body, encoding="gzip"):
        return server.post(body, headers={"Content-Encoding": encoding})[:2]

    packed = gzip.compress(b'{"inputs": [[1, 1]]}')
    assert post(packed) == (200, {"outputs": [[6, 6]]})
    assert post(gzip.compress(b" " * 10_000_000))[0] == 413
    for status, reply in (post(packed[:-9]), post(b"{}"), post(packed, "br")):
        assert status == 400 and "gzip" in reply["error"]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_ovmsclient_predicts_and_reads_status_and_metadata(server, protocol):
    # The older stack does not have it, and runs the other tests.
    import ovmsclient

    address = urllib.parse.urlsplit(server.url).netloc if protocol == "http" else server.address
    client = getattr(ovmsclient, f"make_{protocol}_client")(address)
    answer = client.predict({"x": np.ones((1, 2), "f")}, "default", 2, timeout=PATIENCE)
    assert answer.tolist() == [[6, 6]]
    assert client.get_model_status("default", 2)[2]["state"] == "AVAILABLE"
    assert "DT_FLOAT" in str(client.get_model_metadata("default", 2))
    with pytest.raises(ovmsclient.ModelNotFoundError):
        client.predict({"x": np.ones((1, 2), "f")}, "default", 7)


@pytest.mark.parametrize(
    ("body", "reply"),
    [
        ({"instances": [{"x": [1, 1]}]}, {"predictions": [[6, 6]]}),
        ({"inputs": [[1, 1]], "other": 1}, {"outputs": [[6, 6]]}),
        ({"inputs": {"x": [[1, 1]], "surplus": 1}}, {"outputs": [[6, 6]]}),
        ({"inputs": [[1, 1]], "signature_name": ""}, {"outputs": [[6, 6]]}),
        ({"inputs": [[1, 1]], "signature_name": "default"}, {"outputs": [[6, 6]]}),
        ({"inputs": [[1, 1]], "signature_name": "serving_default"}, {"outputs": [[6, 6]]}),
        (
            {"inputs": [[1, 1]], "signature_name": "both"},
            {"outputs": {"y": [[12, 12]], "total": 12}},
        ),
        (
            {"inputs": {"x": [[1, 1]], "scale": 1}, "signature_name": "both"},
            {"outputs": {"y": [[6, 6]], "total": 12}},
        ),
        ({"inputs": 5, "signature_name": "spin"}, {"outputs": 5}),
        ({"inputs": [], "signature_name": "lookup"}, {"outputs": []}),
    ],
)
def test_each_form_of_request_gets_its_form_of_reply(server, body, reply):
    assert server.post(body) == (200, reply, 2)


def test_bytes_strings_and_large_integers_come_back_whole(server):
    raw = {"b64": base64.b64encode(b"\xff\0").decode()}
    instances = [{"text": 'é"[', "count": 2**62}, {"text": raw, "count": -1}]
    assert server.post({"signature_name": "echo", "instances": instances})[1]["predictions"] == [
        {"text": 'é"[', "text_bytes": {"b64": "w6kiWw=="}, "next": 2**62 + 1},
        {"text": raw, "text_bytes": raw, "next": 0},
    ]


def test_nan_and_infinity_are_bare_tokens_both_ways(server):
    rows = server.post(b'{"instances": [[NaN, 1], [Infinity, 1], [-Infinity, 1], [0, 0]]}')[1]
    firsts = [row[0] for row in rows["predictions"]]
    assert math.isnan(firsts[0]) and firsts[1:] == [math.inf, -math.inf, 2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_body_saved_on_windows_is_read(server, encoding):
    assert server.post('{"inputs":\r\n[[1, 1]]}\r\n'.encode(encoding))[1] == {"outputs": [[6, 6]]}


def echo(text="a", count=1):
    return {"signature_name": "echo", "instances": [{"text": text, "count": count}]}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"instances": [[1, 1]]', "not valid JSON"),
        (b'{"instances": "\xff"}', "not valid JSON"),
        ([1], "must be a JSON object"),
        ({}, "exactly one of"),
        ({"inputs": 1, "instances": [1]}, "exactly one of"),
        ({"instances": []}, "one item or more"),
        ({"inputs": 1, "signature_name": 3}, "must be a string"),
        ({"inputs": 1, "signature_name": "nope"}, "unknown signature 'nope'"),
        ({"instances": [[1, 1], [1]]}, "feed 'x' is ragged"),
        ({"instances": [[1, 1], 1]}, "feed 'x' is ragged"),
        ({"instances": [1, 1]}, "feed 'x' has shape [2], but must be float32 of shape [None, 2]"),
        ({"instances": [[1, None]]}, "feed 'x' is float32 of shape [None, 2], but holds null"),
        ({"instances": [[1, "1"]]}, "feed 'x' is float32 of shape [None, 2], but holds a string"),
        (
            {"instances": [[1, True]]},
            "feed 'x' is float32 of shape [None, 2], but holds true or false",
        ),
        ({"instances": [[1, 1e39]]}, "feed 'x' holds a number beyond the range of float32"),
        ({"instances": [{"z": [1, 1]}]}, "missing feed 'x'; unknown feed 'z'"),
        ({"instances": [{"x": [1, 1]}, [1, 1]]}, "instance 1 does not name the same feeds"),
        ({"inputs": {"z": 1}}, "missing feed 'x'"),
        ({"inputs": [1], "signature_name": "echo"}, "must be given by name"),
        (
            echo(count=1.0),
            "feed 'count' is int64 of shape [None], but holds a number with a fraction",
        ),
        (echo(count=2**63), "feed 'count' holds a number beyond the range of int64"),
        (echo(text=3), "feed 'text' is string of shape [None], but holds an integer"),
        (echo(text={"b64": "%%"}), "feed 'text' holds invalid base64"),
        (echo(text={"path": "/etc/passwd"}), "feed 'text' holds an object other than"),
        ({"inputs": [2**31], "signature_name": "lookup"}, "beyond the range of int32"),
        ({"inputs": [3], "signature_name": "lookup"}, "is not in [0, 3)"),
        ({"instances": [[1, 1]], "signature_name": "both"}, "there is no row form"),
        (b'{"inputs": ' + b"[" * 50000 + b"]" * 50000 + b"}", "nested more than 32 levels"),
        ({"instances": [[1, 1]] * 6000}, "more than 10000 values"),
        (
            {"inputs": [1] * 10001, "signature_name": "lookup"},
            "of shape [10001] takes the request over 10000",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_a_400_that_says_why(server, body, message):
    status, reply, _ = server.post(body)
    assert status == 400 and message in reply["error"]


def test_punctuation_inside_strings_does_not_count_against_the_limits(server):
    text = '\\"[{,' * 15000 + "\\"
    assert server.post(echo(text))[1]["predictions"][0]["text"] == text


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v1/models/default/versions/2:predict", 200),
        ("/v1/models/default/labels/latest:predict", 200),
        ("/v1/models/%64efault:predict", 200),
        ("/v1/models/default/versions/1:predict", 404),
        ("/v1/models/other:predict", 404),
        ("/v1/models/..%2F..%2Fetc:predict", 404),
        ("/v1/models/default/labels/best:predict", 400),
        ("/v1/models/default/versions/2/labels/latest:predict", 400),
        ("/v1/models/default/versions/x:predict", 400),
        ("/v1/models/default", 400),
        ("/v1/models/default:classify", 400),
        ("/predict", 404),
    ],
)
def test_paths_get_tensorflow_servings_statuses(server, path, status):
    code, reply, _ = server.post({"inputs": [[1, 1]]}, path)
    assert code == status and ("error" in reply) == (status != 200)


def test_status_has_tensorflow_servings_form(server):
    ok = {"version": "2", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    for where in ("", "/versions/2", "/labels/latest"):
        assert server.get(MODEL + where) == (200, {"model_version_status": [ok]})
    assert server.get(MODEL + "/versions/9")[0] == 404
    assert server.get("/v1/models")[0] == server.get(MODEL + ":predict")[0] == 400


def test_metadata_has_tensorflow_servings_form(server):
    reply = server.get(MODEL + "/metadata")[1]
    assert reply["model_spec"] == {"name": "default", "signature_name": "", "version": "2"}
    signatures = reply["metadata"]["signature_def"]["signature_def"]
    assert signatures["serving_default"] == signatures["default"]
    dims = [{"size": "-1", "name": ""}, {"size": "2", "name": ""}]
    assert signatures["default"]["inputs"] == {
        "x": {
            "dtype": "DT_FLOAT",
            "name": "x:0",
            "tensor_shape": {"dim": dims, "unknown_rank": False},
        }
    }


def test_the_rest_port_also_answers_monitoring(server):
    assert get(server.url + "/healthz") == get(server.url + "/readyz") == (200, "ok\n")
    assert "decoder_served_step 2.0" in get(server.url + "/monitoring/prometheus/metrics")[1]


def raw(server, content, until=b"}"):
    """What the server sends back until it has finished a reply or closed."""
    address = urllib.parse.urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port), PATIENCE) as stream:
        received = b""
        try:
            stream.sendall(content)
            while not received.endswith(until) and (more := stream.recv(65536)):
                received += more
        except ConnectionError:
            pass
        return received


HEAD = f"POST {MODEL}:predict HTTP/1.1\r\nHost: localhost\r\n".encode()


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(server):
    reply = raw(server, HEAD + b"Expect: 100-continue\r\nContent-Length: 99999999999\r\n\r\n")
    assert reply.startswith(b"HTTP/1.1 413") and b"--max_request_bytes" in reply


def test_a_chunked_body_is_read_up_to_the_same_limit(server):
    def chunked(*parts):
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (*parts, b""))
        return raw(server, HEAD + b"Transfer-Encoding: chunked\r\n\r\n" + chunks)

    assert json.loads(chunked(b'{"inputs":', b"[[1,1]]}").partition(b"\r\n\r\n")[2])["outputs"]
    assert chunked(*[b" " * 50000] * 5).startswith(b"HTTP/1.1 413")


def test_pipelined_requests_are_answered_in_order_up_to_a_close(server):
    def predict(value, connection):
        body = b'{"inputs":[[%d,0]]}' % value
        extra = b"Connection: %b\r\nUpgrade: h2c\r\n" % connection
        return HEAD + extra + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)

    look = b"HEAD /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
    sent = predict(1, b"upgrade") + look + predict(2, b"keep-alive") + predict(3, b"upgrade, close")
    received = raw(server, sent, until=b"never")
    assert received.count(b"200 OK") == 4
    assert re.findall(rb"outputs\W+(\d)", received) == [b"4", b"6", b"8"]


@pytest.mark.parametrize(
    "sent", [b"hello\r\n\r\n", b"CONNECT x:1 HTTP/1.1\r\nHost: localhost\r\n\r\n"]
)
def test_what_is_no_request_to_this_server_gets_a_400(server, sent):
    assert raw(server, sent).startswith(b"HTTP/1.1 400")


def test_an_endless_head_is_cut_off(server):
    assert b"200 OK" not in raw(server, b"GET /healthz HTTP/1.1\r\nX: " + b"x" * 2_000_000)
    assert server.ask() == (2, 2)


@pytest.mark.parametrize("sent", [b"", HEAD])
def test_a_connection_that_never_finishes_its_head_is_closed(server, monkeypatch, sent):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.1)
    assert raw(server, sent) == b""
