"""Seeded fuzzing: a request is read exactly, or refused as the caller's error."""

import contextlib
import json

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis.predict_pb2 import PredictRequest

from predictor.tensors.signature import Signature
from predictor.tensors.specs import TensorSpec
from runner.serve.api.http import error_body
from runner.serve.api.tf_serving import predict, protos
from runner.serve.errors import RequestError, message_of
from runner.serve.settings import Limits, ServeSettings, WireSettings

thorough = settings(max_examples=300, suppress_health_check=list(HealthCheck))
LIMITS = Limits(request_bytes=10_000, tensor_elements=500)
SETTINGS = ServeSettings(ckpt_dir="run", wire=WireSettings(limits=LIMITS))
JSON_TYPES = "?", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u4", "u8"
PROTO_TYPES = (*JSON_TYPES, "u2", "f2", "c8", "c16")
DTYPES = st.sampled_from([tf.string, *(tf.as_dtype(np.dtype(name)) for name in PROTO_TYPES)])

LEAVES = (
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats()
    | st.text(st.characters(), max_size=5)
    | st.fixed_dictionaries({"b64": st.text("AQ=-\n%é", max_size=6)})
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["x", "y", "b64"]), inner, max_size=2)
    ),
    max_leaves=8,
)
EDITS = st.lists(st.tuples(st.integers(0, 200), st.binary(max_size=2)), max_size=3)


def tensors(types):
    shapes = arrays.array_shapes(min_dims=0, max_dims=3, max_side=3)
    return arrays.arrays(st.sampled_from(types), shapes)


def signature(dtype):
    return Signature("s", {"x": TensorSpec("x", "x:0", tf.as_dtype(dtype), None)}, {})


def read(body, dtype):
    return predict.read(body, {}, LIMITS)[0].feeds(signature(dtype), SETTINGS)


def read_proto(proto, dtype):
    request = PredictRequest(inputs={"x": proto})
    return protos.predict_request_of(request, LIMITS).feeds(signature(dtype), SETTINGS)


def edited(content, edits):
    for place, new in edits:
        place %= len(content) + 1
        content = content[:place] + new + content[place + 1 :]
    return content


@thorough
@given(tensors(JSON_TYPES))
def test_a_tensor_survives_json_in_both_directions(tensor):
    body = json.dumps({"inputs": tensor.tolist()}).encode()
    np.testing.assert_array_equal(read(body, tensor.dtype)["x"], tensor, strict=True)
    written = json.loads(predict.columns({"y": tensor}))["outputs"]
    np.testing.assert_array_equal(np.array(written, tensor.dtype), tensor)


@thorough
@given(st.lists(st.binary(max_size=9), min_size=1, max_size=3), st.sampled_from(["y", "y_bytes"]))
def test_any_bytes_survive_json_in_both_directions(items, name):
    reply = predict.columns({name: np.array(items, object)})
    assert read(reply.replace(b"outputs", b"inputs", 1), tf.string)["x"].tolist() == items


@thorough
@given(st.sampled_from(["inputs", "instances"]), VALUES, DTYPES, EDITS)
def test_any_body_is_read_as_the_right_type_or_refused(form, value, dtype, edits):
    for body in (plain := json.dumps({form: value}).encode(), edited(plain, edits)):
        try:
            feeds = read(body, dtype)
        except RequestError as error:
            assert error.code.http in (400, 501)
            assert json.loads(error_body(message_of(error)))["error"]
        else:
            assert feeds["x"].dtype == dtype.as_numpy_dtype


@thorough
@given(tensors(PROTO_TYPES), st.booleans())
def test_a_tensor_proto_agrees_with_tensorflows_own_conversions(tensor, as_content):
    ours = TensorProto()
    protos.fill(ours, "y", tensor, as_content)
    np.testing.assert_array_equal(tf.make_ndarray(ours), tensor, strict=True)
    for proto in (ours, tf.make_tensor_proto(tensor)):
        feeds = read_proto(proto, tensor.dtype)
        np.testing.assert_array_equal(feeds["x"], tensor, strict=True)


@thorough
@given(tensors(PROTO_TYPES), st.booleans(), st.lists(st.integers(-2, 2**62), max_size=3), EDITS)
def test_any_tensor_proto_is_read_within_the_limits_or_refused(tensor, as_content, more, edits):
    proto = TensorProto()
    protos.fill(proto, "x", tensor, as_content)
    for size in more:
        proto.tensor_shape.dim.add(size=size)
    with contextlib.suppress(DecodeError, RequestError):
        proto = TensorProto.FromString(edited(proto.SerializeToString(), edits))
        value = read_proto(proto, tensor.dtype)["x"]
        assert value.dtype == tensor.dtype and value.size <= LIMITS.tensor_elements
