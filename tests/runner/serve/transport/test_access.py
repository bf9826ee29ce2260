"""TLS, tokens, and what a request cannot reach."""

import json
import subprocess

import grpc
import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tensorflow_serving.apis import prediction_service_pb2_grpc

from heartbeat.errors import BadInputError, excerpt
from runner.cli import serve as command
from tests.processes import PATIENCE, get
from tests.runner.serve.servers import MODEL, build, new_run, parse_flags, request, serving

ASKED = request(x=np.ones((1, 2), "f"))
TOKEN = [("authorization", "Bearer sesame")]


def curl(url, *options):
    command = ["curl", "-s", "-d", '{"inputs": [[1, 1]]}', *options, f"{url}{MODEL}:predict"]
    output = subprocess.run(command, capture_output=True, timeout=PATIENCE).stdout
    return json.loads(output) if output else None


def predict(address, credentials, **options):
    with grpc.secure_channel(address, credentials) as channel:
        stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        return stub.Predict.future(ASKED, PATIENCE, **options).code()


def test_tls_and_a_token_guard_both_protocols(tmp_path, keys):
    cert, key = keys
    (tmp_path / "token").write_text("sesame\r\n", "utf-8-sig")
    flags = f"--tls_cert_file={cert}", f"--tls_key_file={key}", f"--token_file={tmp_path}/token"
    with serving(f"--ckpt_dir={new_run(tmp_path, 1)}", *flags) as server:
        trust = "--cacert", cert
        assert curl(server.url, *trust, "--oauth2-bearer", "sesame") == {"outputs": [[3, 3]]}
        assert "token" in curl(server.url, *trust, "--oauth2-bearer", "sesam")["error"]
        assert curl(server.url.replace("https", "http"), "--oauth2-bearer", "sesame") is None

        trusting = grpc.ssl_channel_credentials(cert.read_bytes())
        assert predict(server.address, trusting, metadata=TOKEN) == grpc.StatusCode.OK
        assert predict(server.address, trusting) == grpc.StatusCode.UNAUTHENTICATED
        plain = server.stub.Predict.future(ASKED, PATIENCE, metadata=TOKEN)
        assert plain.code() == grpc.StatusCode.UNAVAILABLE


def test_a_client_certificate_can_be_required(tmp_path, keys):
    cert, key = keys
    flags = f"--tls_cert_file={cert}", f"--tls_key_file={key}", f"--tls_client_ca_file={cert}"
    with serving(f"--ckpt_dir={new_run(tmp_path, 1)}", *flags) as server:
        assert curl(server.url, "--cacert", cert) is None
        assert curl(server.url, "--cacert", cert, "--cert", cert, "--key", key)["outputs"]
        pems = cert.read_bytes(), key.read_bytes(), cert.read_bytes()
        assert predict(server.address, grpc.ssl_channel_credentials(*pems)) == grpc.StatusCode.OK
        assert predict(server.address, grpc.ssl_channel_credentials(pems[0])) != grpc.StatusCode.OK


def test_a_key_that_is_no_key_is_named(tmp_path, keys):
    flags = f"--tls_cert_file={keys[0]}", f"--tls_key_file={keys[0]}"
    with (
        pytest.raises(BadInputError, match="not a PEM certificate and its unencrypted key"),
        serving(f"--ckpt_dir={new_run(tmp_path, 1)}", *flags),
    ):
        pass


def test_a_token_from_the_environment_guards_all_but_the_probes(tmp_path, monkeypatch):
    monkeypatch.setenv("DECODER_TOKEN", "sesame")
    with serving(f"--ckpt_dir={new_run(tmp_path, 1)}") as server:
        for path in (MODEL, MODEL + "/metadata", "/metrics", "/monitoring/prometheus/metrics"):
            assert get(server.url + path)[0] == 401
            assert get(server.url + path, dict(TOKEN))[0] == 200
        assert server.post({"inputs": [[1, 1]]})[0] == 401 and server.is_ready()
        verdict = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
        assert verdict.status == verdict.SERVING


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ([], None),
        (["--host=0.0.0.0"], "without TLS (--tls_cert_file) or a token (--token_file)"),
        (["--host=::", "--tls_cert_file=c", "--tls_key_file=k"], "without a token (--token_file)"),
    ],
)
def test_leaving_loopback_unprotected_brings_a_warning(flags, warning):
    wire = command.serve_settings(parse_flags("--ckpt_dir=x", *flags)).wire
    message = wire.exposure
    assert message.endswith(warning) if warning else (message, wire.host) == (None, "127.0.0.1")


def test_quoted_text_cannot_break_a_reply_or_steer_a_terminal(server):
    assert excerpt("a\udc80 \x1b[2J\né🙂") == r"a\udc80 \x1b[2J é🙂"
    error = server.post({"signature_name": "\x1b", "inputs": [[1, 1]]})[1]["error"]
    assert r"unknown signature '\x1b'" in error
    # A pair of surrogates is one character, also for the parser that reads NaN.
    assert server.post({"inputs": [[float("nan"), 1]], "note": "🙂"})[0] == 200
    server.monitor.health.set_hold("test", "no directory /runs/\udcff")
    try:
        assert get(server.url + "/readyz") == (503, "no directory /runs/\\udcff\n")
    finally:
        server.monitor.health.set_hold("test", None)
    with pytest.raises(BadInputError, match="UTF-8"):
        command.serve_settings(parse_flags("--ckpt_dir=x", "--model_name=\udcff"))


def reads_a_file():
    path = tf1.placeholder(tf.string, [], name="path")
    inside = tf.function(lambda name: tf.io.read_file(name + ".txt"))
    return {
        "default": build()["default"],
        "direct": ({"content": tf.io.read_file(tf.strings.strip(path))}, {"path": path}),
        "in a function": ({"content": inside(path)}, {"path": path}),
        "own file": ({"content": tf.io.read_file(__file__) + path}, {"path": path}),
    }


def test_a_subgraph_that_would_open_a_callers_path_is_not_served(tmp_path):
    with serving(f"--ckpt_dir={new_run(tmp_path, 1, graph=reads_a_file)}") as server:
        offered = server.get(MODEL + "/metadata")[1]["metadata"]["signature_def"]["signature_def"]
        assert set(offered) == {"default", "serving_default", "own file"}
        assert server.post({"signature_name": "direct", "inputs": __file__})[0] == 400
