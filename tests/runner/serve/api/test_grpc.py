"""TensorFlow Serving's gRPC API, through its own stubs."""

import grpc
import numpy as np
import pytest
import tensorflow as tf
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
)

from tests.processes import PATIENCE, wait_for
from tests.runner.serve.servers import request

ONES = np.ones((1, 2), "f")


def refusal(method, message, **options):
    with pytest.raises(grpc.RpcError) as caught:
        method(message, **options)
    return caught.value.code(), caught.value.details()


def test_a_reply_names_its_step_and_uses_the_typed_fields(server):
    reply = server.stub.Predict(request(x=ONES))
    spec = reply.model_spec
    assert (spec.name, spec.version.value, spec.signature_name) == ("default", 2, "serving_default")
    assert list(reply.outputs["y"].float_val) == [6, 6]
    assert tf.make_ndarray(reply.outputs["y"]).shape == (1, 2)


def test_strings_scalars_and_the_output_filter(server):
    message = request("echo", text=[b"\xff\0"], count=np.array([2**62]))
    message.output_filter.extend(["text", "next"])
    outputs = {
        k: tf.make_ndarray(v).tolist() for k, v in server.stub.Predict(message).outputs.items()
    }
    assert outputs == {"text": [b"\xff\0"], "next": [2**62 + 1]}
    assert tf.make_ndarray(server.stub.Predict(request("both", x=ONES)).outputs["total"]) == 12


def changed(change, **feeds):
    message = request(**(feeds or {"x": ONES}))
    change(message)
    return message


def claim(shape, **fields):
    proto = tf.make_tensor_proto(0.0)
    proto = type(proto)(dtype=fields.pop("dtype", proto.dtype), **fields)
    for size in shape:
        proto.tensor_shape.dim.add(size=size)
    return proto


def with_x(proto):
    return changed(lambda message: message.inputs["x"].CopyFrom(proto))


INVALID = StatusCode.INVALID_ARGUMENT
BAD = {
    "unknown model 'other'": (request(name="other", x=ONES), StatusCode.NOT_FOUND),
    "names no model": (request(name="", x=ONES), INVALID),
    "version 0 is not loaded": (
        changed(lambda m: m.model_spec.version.SetInParent()),
        StatusCode.NOT_FOUND,
    ),
    "unknown version label": (
        changed(lambda m: setattr(m.model_spec, "version_label", "a")),
        INVALID,
    ),
    "unknown signature": (request("nope", x=ONES), StatusCode.FAILED_PRECONDITION),
    "missing feed 'x'; unknown feed 'z'": (request(z=ONES), INVALID),
    "feed 'x' is float32 of shape [None, 2], but was sent as DT_DOUBLE": (
        request(x=np.ones((1, 2))),
        INVALID,
    ),
    "unknown output 'z'": (changed(lambda m: m.output_filter.append("z")), INVALID),
    "an output twice": (changed(lambda m: m.output_filter.extend("yy")), INVALID),
    "over 10000 elements": (with_x(claim([2**60, 2], float_val=[1])), INVALID),
    "[6000, 0] takes the request over 10000": (with_x(claim([6000, 0])), INVALID),
    "[6000, 1] takes the request over": (with_x(claim([6000, 1], float_val=[1])), INVALID),
    "fully known shape": (with_x(claim([-1, 2], float_val=[1])), INVALID),
    "has 3 bytes": (with_x(claim([1, 2], tensor_content=b"abc")), INVALID),
    "has 3 values": (with_x(claim([1, 2], float_val=[1, 2, 3])), INVALID),
    "has 0 values in float_val": (with_x(claim([1, 2], double_val=[1, 2])), INVALID),
    "expands to over 200000 bytes": (
        changed(
            lambda m: m.inputs["text"].CopyFrom(claim([5000], dtype=7, string_val=[b"x" * 9999])),
            signature="echo",
            count=np.array([1]),
        ),
        INVALID,
    ),
    "larger than max": (request(x=np.ones((30000, 2), "f")), StatusCode.RESOURCE_EXHAUSTED),
}


@pytest.mark.parametrize("text", BAD)
def test_a_bad_request_gets_tensorflow_servings_code(server, text):
    message, expected = BAD[text]
    code, details = refusal(server.stub.Predict, message)
    assert code == expected and text in details


def test_the_last_value_stands_for_those_left_out(server):
    reply = server.stub.Predict(with_x(claim([2, 2], float_val=[0, 1])))
    assert list(reply.outputs["y"].float_val) == [4, 4, 6, 6]


def test_bytes_that_are_no_message_are_an_invalid_argument(server):
    method = server.channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
    assert refusal(method, b"\xff\xff\xff")[0] == INVALID


def test_a_long_message_is_cut_to_what_grpc_carries(server):
    names = {"é" * 500 + str(number): ONES for number in range(50)}
    code, details = refusal(server.stub.Predict, request(**names))
    assert code == INVALID and len(details.encode()) <= 1024


def test_a_deadline_ends_the_run_too(server):
    endless = request("spin", rounds=np.int64(2**60))
    assert refusal(server.stub.Predict, endless, timeout=1)[0] == StatusCode.DEADLINE_EXCEEDED
    assert server.ask() == (2, 2)
    wait_for(lambda: server.metric("predict_errors_total", error="DeadlineExceededError"))


def test_metadata_and_status(server):
    asked = get_model_metadata_pb2.GetModelMetadataRequest(model_spec={"name": "default"})
    assert refusal(server.stub.GetModelMetadata, asked)[0] == INVALID
    asked.metadata_field.append("signature_def")
    reply, signatures = (
        server.stub.GetModelMetadata(asked),
        get_model_metadata_pb2.SignatureDefMap(),
    )
    assert (
        reply.metadata["signature_def"].Unpack(signatures) and reply.model_spec.version.value == 2
    )
    x = signatures.signature_def["serving_default"].inputs["x"]
    assert (x.name, tf.TensorShape(x.tensor_shape).as_list()) == ("x:0", [None, 2])

    models = model_service_pb2_grpc.ModelServiceStub(server.channel)
    asked = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "default"})
    (status,) = models.GetModelStatus(asked).model_version_status
    assert (status.version, status.state, status.status.error_code) == (2, status.AVAILABLE, 0)


def test_no_request_can_point_the_server_of_a_run_at_another_model(server, tmp_path):
    reload = model_management_pb2.ReloadConfigRequest()
    reload.config.model_config_list.config.add(name="x", base_path=str(tmp_path))
    models = model_service_pb2_grpc.ModelServiceStub(server.channel)
    assert refusal(models.HandleReloadConfigRequest, reload)[0] == StatusCode.UNIMPLEMENTED


def test_grpc_health_follows_readiness(server):
    health, verdicts = health_pb2_grpc.HealthStub(server.channel), health_pb2.HealthCheckResponse
    watch = health.Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == verdicts.SERVING
    server.monitor.health.set_fault("test", "unwell")
    assert next(watch).status == verdicts.NOT_SERVING
    assert health.Check(health_pb2.HealthCheckRequest()).status == verdicts.NOT_SERVING
    server.monitor.health.set_fault("test", None)
    assert next(watch).status == verdicts.SERVING
    watch.cancel()
    assert (
        refusal(health.Check, health_pb2.HealthCheckRequest(service="x"))[0] == StatusCode.NOT_FOUND
    )


def test_an_unknown_method_and_a_call_with_no_message_get_a_status(server):
    assert server.channel.unary_unary("/a.B/C").future(b"").code() == StatusCode.UNIMPLEMENTED
    predict = server.channel.stream_unary("/tensorflow.serving.PredictionService/Predict")
    assert predict.future(iter([]), PATIENCE).code() == StatusCode.INTERNAL


def test_more_calls_at_once_than_were_invited_and_compressed_ones_are_answered(server):
    asked = request(x=np.ones((1, 2), "f"))
    calls = [server.stub.Predict.future(asked, PATIENCE) for _ in range(400)]
    calls.append(server.stub.Predict.future(asked, PATIENCE, compression=grpc.Compression.Gzip))
    assert {tuple(call.result().outputs["y"].float_val) for call in calls} == {(6, 6)}
