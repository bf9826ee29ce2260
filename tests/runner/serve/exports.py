"""Small SavedModels, and the text of configs that name them."""

import json
import os

import tensorflow as tf
import tensorflow.compat.v1 as tf1
from google.protobuf import text_format
from tensorflow_serving.apis import model_management_pb2, model_service_pb2_grpc

from tests.processes import PATIENCE


def _signature(inputs, outputs, method="predict"):
    infos = (
        {k: tf1.saved_model.build_tensor_info(v) for k, v in e.items()} for e in (inputs, outputs)
    )
    return tf1.saved_model.build_signature_def(*infos, f"tensorflow/serving/{method}")


def export(base, version, weight=None, change=lambda x, y: y, tags=("serve",), rich=False):
    """y = x * weight, by default its version. `change(x, y)` may spoil it."""
    staging = base.parent / f".staging-{base.name}-{version}"
    with tf.Graph().as_default(), tf1.Session() as session:
        w = tf1.Variable(float(version if weight is None else weight))
        session.run(w.initializer)
        x = tf1.placeholder(tf.float32, [None], "x")
        signatures = {"serving_default": _signature({"x": x}, {"y": change(x, x * w)})}
        builder = tf1.saved_model.Builder(str(staging))
        builder.add_meta_graph_and_variables(session, tags, signatures | (_more(w) if rich else {}))
        builder.save()
    base.mkdir(exist_ok=True)
    return staging.rename(base / str(version))


def _more(w):
    serialized = tf1.placeholder(tf.string, [None])
    features = {
        "x": tf.io.FixedLenFeature([1], tf.float32),
        "count": tf.io.FixedLenFeature([1], tf.int64, [0]),
        "name": tf.io.FixedLenFeature([1], tf.string, ["plain"]),
    }
    parsed = tf.io.parse_example(serialized, features)
    value = parsed["x"] * w + tf.cast(parsed["count"], tf.float32)
    scores = tf.concat([value, -value], 1)
    classes = tf.concat([parsed["name"], tf.fill(tf.shape(value), "other")], 1)
    examples = {"inputs": serialized}
    kinds = (
        "bool float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
    )
    signatures = {
        "value": _signature(examples, {"outputs": value}, "regress"),
        "flat_value": _signature(examples, {"outputs": value[:, 0]}, "regress"),
        "two_values": _signature(examples, {"outputs": scores}, "regress"),
        "double_value": _signature(examples, {"outputs": tf.cast(value, tf.float64)}, "regress"),
        "both": _signature(examples, {"classes": classes, "scores": scores}, "classify"),
        "scores": _signature(examples, {"scores": scores}, "classify"),
        "classes": _signature(examples, {"classes": classes}, "classify"),
        "uneven": _signature(examples, {"classes": classes, "scores": value}, "classify"),
        "flat_scores": _signature(examples, {"scores": value[:, 0]}, "classify"),
        "as_predict": _signature(examples, {"outputs": value}),
    }
    for kind in (*kinds.split(), "string"):
        fed = tf1.placeholder(tf.as_dtype(kind), None)
        signatures[kind] = _signature({"x": fed}, {"y": tf.identity(fed)})
    a, b = (tf1.placeholder(tf.float32, [None]) for _ in range(2))
    return signatures | {"pair": _signature({"a": a, "b": b}, {"sum": a + b, "less": a - b})}


def fails_on_a_tenth(x, y):
    """For whole numbers, on those that end in 7, and only once it has used its weight."""
    check = tf1.assert_none_equal((x + y - y) % 10, 7.0, message="it ends in 7")
    with tf.control_dependencies([check]):
        return tf.identity(y)


def entry(name, base_path, more=""):
    path = json.dumps(str(base_path))
    fields = f'name: "{name}"', f"base_path: {path}", 'model_platform: "tensorflow"', more
    return "config {\n  " + "\n  ".join(fields) + "\n}\n"


def specific(*versions, **labels):
    listed = " ".join(f"versions: {version}" for version in versions)
    named = (f'version_labels {{ key: "{key}" value: {value} }}' for key, value in labels.items())
    return f"model_version_policy {{ specific {{ {listed} }} }} {' '.join(named)}"


def config_text(*entries):
    return f"model_config_list {{\n{''.join(entries)}}}\n"


def write_config(path, *entries):
    (staging := path.with_suffix(".new")).write_text(config_text(*entries))
    os.replace(staging, path)
    return path


def reload(channel, text, **options):
    """The call, once it has ended."""
    request = model_management_pb2.ReloadConfigRequest()
    if names := options.pop("names", ()):
        request.metric_names.extend(names)
    text_format.Parse(text, request.config)
    stub = model_service_pb2_grpc.ModelServiceStub(channel)
    call = stub.HandleReloadConfigRequest.future(request, PATIENCE, **options)
    call.code()
    return call


def times(server, name, where="", x=1.0, **options):
    """The step that answers and its answer, or the status of the refusal."""
    path = f"/v1/models/{name}{where}:predict"
    status, reply, step = server.post({"instances": [x]}, path, **options)
    return (step, reply["predictions"][0]) if status == 200 else status


def available(server, name):
    statuses = server.get(f"/v1/models/{name}")[1].get("model_version_status", ())
    return sorted(int(each["version"]) for each in statuses if each["state"] == "AVAILABLE")
