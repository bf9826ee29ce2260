"""TensorFlow Serving's command line, its other config files, its metrics and its request logs."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
from absl.flags import FlagValues
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tensorflow_serving.apis import prediction_log_pb2, prediction_service_pb2_grpc

from heartbeat.errors import BadInputError
from predictor.checkpoints.choose import Retries
from runner.cli import model_server, serving_options
from runner.cli import serve as command
from runner.serve.api.tf_serving import request_log
from tests.processes import PATIENCE, Process, free_port, get, metric, wait_for
from tests.runner.serve.exports import available, entry, export, times, write_config
from tests.runner.serve.servers import MODEL, Client, parse_flags, request, serving
from tests.runs import ROOT

COMMAND = Path(sys.executable).with_name("tensorflow_model_server")
# Every flag of TensorFlow Serving that needs no file, as its users write them.
FLAGS = """
--grpc_channel_arguments=grpc.max_connection_age_ms=60000,grpc.max_concurrent_streams=99
--grpc_max_threads=8 --rest_api_num_threads=8 --rest_api_timeout_in_ms=20000
--rest_api_enable_cors_support=true --enable_grpc_healthcheck_service=true --enable_profiler=false
--use_alts_credentials=false --model_config_file_poll_wait_seconds=0
--allow_version_labels_for_unavailable_models=true --file_system_poll_wait_seconds=0
--saved_model_tags=serve --platform_config_file=platform.config --num_load_threads=2
--num_unload_threads=2 --max_num_load_retries=0 --load_retry_interval_micros=1000
--flush_filesystem_caches=false --enable_model_warmup=true --num_request_iterations_for_warmup=2
--remove_unused_fields_from_bundle_metagraph=true --enable_batching
--enable_per_model_batching_parameters=1 --tensorflow_session_parallelism=2
--tensorflow_intra_op_parallelism=1 --tensorflow_inter_op_parallelism=1
--tensorflow_session_config_file=session.config --thread_pool_factory_config_file=pool.config
--enable_signature_method_name_check=false --enable_serialization_as_tensor_content=false
--per_process_gpu_memory_fraction=0.5 --xla_cpu_compilation_enabled=true
--xla_gpu_compilation_enabled=false --mixed_precision=bfloat16 --skip_initialize_tpu=true
--prefer_tflite_model=false --num_tflite_pools=1 --num_tflite_interpreters_per_pool=1
"""


def written(tmp_path, text):
    (tmp_path / "config").write_text(text)
    return tmp_path / "config"


def their_settings(*arguments):
    flags = FlagValues()
    model_server.define_flags(flags)
    flags(["tensorflow_model_server", "--model_base_path=/models/a", *arguments])
    return model_server.server_settings(flags)


def test_the_images_own_command_line_serves_with_every_flag(tmp_path):
    export(tmp_path / "half", 1)
    entrypoint = json.loads(
        re.search(r"^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text(), re.M)[1]
    )
    rest, rpc = free_port(), free_port()
    ports = "--host=127.0.0.1", f"--rest_api_port={rest}", f"--port={rpc}"
    environment = {
        **os.environ,
        "PATH": f"{COMMAND.parent}:{os.environ['PATH']}",
        "MODEL_NAME": "half",
        "MODEL_BASE_PATH": str(tmp_path),
    }
    with Process([*entrypoint, *ports, *shlex.split(FLAGS)], env=environment) as process:

        def is_open():
            assert process.popen.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", rest)) == 0

        wait_for(is_open)
        server = Client(f"http://127.0.0.1:{rest}", f"127.0.0.1:{rpc}")
        assert times(server, "half") == (1, 1), "an open port means a loaded model"
        process.expect("gRPC at")
        check = health_pb2.HealthCheckRequest(service="PredictionService")
        assert health_pb2_grpc.HealthStub(server.channel).Check(check, PATIENCE).status == 1
        process.send(signal.SIGTERM)
        assert process.wait() == 0
    assert len(re.findall(r"^--\w+ is not used: ", process.output, re.M)) == 18


def test_the_command_has_their_defaults_and_decoder_serve_keeps_ours():
    theirs, ours = their_settings(), command.serve_settings(parse_flags("--model_base_path=/a"))
    assert (theirs.wire.host, theirs.wire.grpc_port, theirs.wire.rest_port) == (
        "0.0.0.0",
        8500,
        None,
    )
    assert (theirs.batching.max_batch_size, theirs.poll_seconds) == (1, 1)
    assert theirs.retries == Retries(5, 60) and theirs.wire.limits.request_bytes == 2**31 - 1
    assert (ours.wire.host, ours.batching.max_batch_size, ours.retries) == ("127.0.0.1", 64, None)
    assert their_settings("--rest_api_port=8500").wire.rest_port is None
    assert their_settings("--port=0", "--rest_api_port=8501").wire.grpc_port is None
    assert (
        command.serve_settings(parse_flags("--ckpt_dir=a", "--batch_size=9999")).batch_size == 9999
    )


@pytest.mark.parametrize(
    "flag, word", [("use_alts_credentials", "ALTS"), ("prefer_tflite_model", "TFLite")]
)
def test_alts_and_tflite_are_refused(flag, word):
    ended = subprocess.run(
        [COMMAND, "--model_base_path=/a", "--host=127.0.0.1", f"--{flag}"],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert ended.returncode == 2 and word in ended.stderr and len(ended.stderr.splitlines()) == 1


def test_the_thread_flags_reach_tensorflow(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    serving_options.apply(
        parse_flags("--tensorflow_session_parallelism=3", "--tensorflow_inter_op_parallelism=1")
    )
    assert os.environ == {"TF_NUM_INTRAOP_THREADS": "3", "TF_NUM_INTEROP_THREADS": "1"}


def test_a_batching_file_sets_the_batcher(tmp_path):
    def settings(text):
        path = written(tmp_path, text)
        return their_settings("--enable_batching", f"--batching_parameters_file={path}")

    given = settings(
        "max_batch_size { value: 128 } batch_timeout_micros { value: 5000 }\n"
        "max_enqueued_batches { value: 10 } num_batch_threads { value: 2 }\n"
        "thread_pool_name { value: 'a' } enable_large_batch_splitting { value: true }\n"
        "max_execution_batch_size { value: 8 } allowed_batch_sizes: [2, 8]\n"
        "pad_variable_length_inputs: true"
    )
    batching = given.batching
    assert (batching.max_batch_size, batching.allowed_batch_sizes, batching.threads) == (
        8,
        (2, 8),
        2,
    )
    assert batching.max_queued_requests == 80 and given.pads_all
    split = "max_batch_size { value: 32 } enable_large_batch_splitting { value: true }\n"
    for execution, sizes in (("8", (2, 8)), ("5", (2, 8)), ("9", (2, 8, 32)), ("", (2, 8, 32))):
        execution = execution and f"max_execution_batch_size {{ value: {execution} }}"
        batching = settings(f"{split} allowed_batch_sizes: [2, 8, 32] {execution}").batching
        assert (batching.max_batch_size, batching.allowed_batch_sizes) == (sizes[-1], sizes)
    for text, reason in (
        ("max_batch_size: 8", "not a BatchingParameters"),
        ("max_batch_size { value: 8 } allowed_batch_sizes: 4", "must rise"),
        ("num_batch_threads { value: 0 }", "at least 1"),
        (f"{split} allowed_batch_sizes: [8, 2, 32]", "must rise"),
        (f"{split} allowed_batch_sizes: 32 max_execution_batch_size {{}}", "at least 1"),
    ):
        with pytest.raises(BadInputError, match=reason):
            settings(text)


def test_a_version_may_bring_its_own_batching(tmp_path):
    (export(tmp_path / "base", 1) / "batching_params.pbtxt").write_text(
        "allowed_batch_sizes: [4, 8]"
    )
    flags = "--enable_per_model_batching_parameters", "--batch_safe=serving_default"
    with serving(f"--model_base_path={tmp_path}/base", *flags) as server:
        assert times(server, "default") == (1, 1) and server.metric("batch_size_sum") == 4


def test_tags_choose_the_graph_and_a_poll_of_0_looks_once(tmp_path):
    base = export(tmp_path / "base", 1, tags=["serve", "gpu"]).parent
    export(base, 2)
    flags = f"--model_base_path={base}", "--saved_model_tags=gpu,serve"
    with serving(*flags, "--file_system_poll_wait_seconds=0") as once, serving(*flags) as polling:
        assert "no graph tagged gpu,serve; its tags are: serve" in once.rejection(2)
        export(base, 3, tags=["serve", "gpu"])
        polling.await_step(3)
        assert available(once, "default") == [1]


def test_a_rejected_version_gets_as_many_further_tries_as_asked(tmp_path):
    base = export(tmp_path / "base", 1).parent
    export(base, 2, weight=np.nan)
    flags = "--max_num_load_retries=2", "--load_retry_interval_micros=1"
    with serving(f"--model_base_path={base}", *flags) as server:
        wait_for(lambda: server.metric("phase_duration_seconds_count", phase="restore") == 4)
        export(base, 3)
        server.await_step(3)
        assert server.metric("phase_duration_seconds_count", phase="restore") == 5


def test_the_ssl_file_guards_grpc_on_its_port_and_its_socket(tmp_path, rich_base, keys, capsys):
    cert, key = (path.read_text() for path in keys)
    text = f"server_key: {json.dumps(key)} server_cert: {json.dumps(cert)}"
    config = written(tmp_path, f"{text} custom_ca: {json.dumps(cert)} client_verify: true")
    flags = f"--model_base_path={rich_base}", f"--grpc_socket_path={tmp_path}/s"

    def code(address, *own):
        credentials = grpc.ssl_channel_credentials(cert.encode(), *(each.encode() for each in own))
        options = [("grpc.ssl_target_name_override", "127.0.0.1")]
        with grpc.secure_channel(address, credentials, options) as channel:
            stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
            return stub.Predict.future(request(x=[1.0]), PATIENCE).code().name

    with serving(*flags, f"--ssl_config_file={config}") as server:
        for address in (server.address, f"unix:{tmp_path}/s"):
            assert (code(address, key, cert), code(address)) == ("OK", "UNAVAILABLE")
        assert times(server, "default") == (3, 3)
        with pytest.raises(BadInputError, match="is in use"), serving(*flags):
            pass
    for bad, reason in (
        (f'server_key: "{keys[1]}" server_cert: "{keys[0]}"', "PEM text, not paths"),
        (f"{text} client_verify: true", "no custom_ca"),
        (f"server_keys: {json.dumps(key)}", "see line 1$"),
    ):
        with pytest.raises(BadInputError, match=reason):
            their_settings(f"--ssl_config_file={written(tmp_path, bad)}")


def test_cors_is_answered_only_when_asked_for(rich_base):
    def preflight(server, **headers):
        connection = server.connect()
        connection.request("OPTIONS", MODEL + ":predict", headers=headers)
        reply = connection.getresponse()
        connection.close()
        return reply.status, reply.getheader("Access-Control-Allow-Origin")

    origin = {"Origin": "http://localhost:3000"}
    with serving(f"--model_base_path={rich_base}") as server:
        assert preflight(server, **origin) == (403, None)
    with serving(f"--model_base_path={rich_base}", "--rest_api_enable_cors_support") as server:
        assert preflight(server, **origin) == (200, "*") and preflight(server)[0] == 400
        pages = subprocess.check_output(["curl", "-si", server.url + MODEL, server.url + "/"])
        assert pages.count(b"access-control-allow-origin: *") == 1


def test_their_metrics_count_requests_under_their_names(tmp_path, rich_base):
    config = written(tmp_path, 'prometheus_config { enable: true, path: "/v1/stats" }')
    with serving(f"--model_base_path={rich_base}", f"--monitoring_config_file={config}") as server:
        assert [times(server, name) for name in ("default", "other")] == [(3, 3), 404]
        server.stub.Predict(request(x=[1.0]), PATIENCE)
        server.post({"signature_name": "value", "examples": [{"x": 1.0}] * 3}, MODEL + ":regress")

        def value(name, **labels):
            return metric(server.url, f":tensorflow:serving:{name}", "/v1/stats", **labels)

        assert value("request_count", model_name="default", status="OK") == 3
        assert value("request_count", model_name="", status="NOT_FOUND") == 1
        for api, entrypoint in (("predict", "REST"), ("Predict", "GRPC"), ("regress", "REST")):
            assert value("request_latency_count", API=api, entrypoint=entrypoint) == 1
        assert value("request_latency_bucket", le="+Inf") == 3
        ours = server.metric("request_latency_seconds_sum", status="OK")
        assert value("request_latency_sum") == pytest.approx(ours * 1e6)
        assert value("runtime_latency_count", API="Predict", runtime="TF1") == 2
        assert value("request_example_count_total", model="default") == 3
        wait_for(lambda: value("batching_session:queuing_latency_count") == 3)
        assert ":tensorflow:serving:request_count{" in get(server.url + "/v1/stats")[1]
        assert ":tensorflow:" not in get(server.url + "/metrics")[1]
    config.write_text("prometheus_config { enable: false }")
    with serving(f"--model_base_path={rich_base}", f"--monitoring_config_file={config}") as server:
        assert [get(server.url + path)[0] for path in ("/metrics", "/", "/readyz")] == [
            404,
            404,
            200,
        ]


def records(directory):
    paths = sorted(map(str, directory.glob("*.tfrecord")))
    found = (r for path in paths for r in tf.compat.v1.io.tf_record_iterator(path))
    return list(map(prediction_log_pb2.PredictionLog.FromString, found))


def test_logged_requests_hold_their_answers_and_can_warm_a_version(tmp_path, rich_base):
    logging = (
        f'logging_config {{ log_collector_config {{ filename_prefix: "{tmp_path}/logs/r" }} '
        "sampling_config { sampling_rate: 1 } }"
    )
    config = write_config(tmp_path / "c", entry("a", rich_base, logging), entry("b", rich_base))
    with serving(f"--model_config_file={config}") as server:
        assert times(server, "a", x=2) == times(server, "b", x=2) == (3, 6)
        server.post({"signature_name": "both", "examples": [{"x": 1.0}]}, "/v1/models/a:classify")
    first, second = records(tmp_path / "logs")
    assert tf.make_ndarray(first.predict_log.request.inputs["x"]) == [2]
    assert tf.make_ndarray(first.predict_log.response.outputs["y"]) == [6]
    assert first.log_metadata.model_spec.version.value == 3
    assert second.classify_log.response.result.classifications[0].classes[0].score == 3
    (path,) = (tmp_path / "logs").glob("r-a-v1-*")
    with serving(f"--model_base_path={rich_base}", f"--warmup_file={path}") as server:
        assert times(server, "default") == (3, 3)


def test_a_log_takes_its_share_and_keeps_its_newest_files(tmp_path, rich_base, monkeypatch):
    flags = f"--model_base_path={rich_base}", f"--request_log={tmp_path}/r"
    with serving(*flags, "--request_log_rate=0.5") as server, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: times(server, "default", x=x), range(100)))
    assert 10 < len(records(tmp_path)) < 90
    monkeypatch.setattr(request_log, "FILE_BYTES", 1)
    monkeypatch.setattr(request_log, "FILES_KEPT", 3)
    with serving(*flags) as server:
        for x in range(6):
            times(server, "default", x=x)
    kept = [tf.make_ndarray(each.predict_log.request.inputs["x"])[0] for each in records(tmp_path)]
    assert kept == [3, 4, 5]
