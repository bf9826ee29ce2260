"""SavedModels as other people make them, in serve, predict and Predictor."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from prometheus_client import CollectorRegistry
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.eager import context
from tensorflow_serving.apis import get_model_metadata_pb2

from heartbeat.errors import WrongCheckpointError
from predictor import Predictor
from predictor.engines.session_instance import SessionInstance
from tests.processes import wait_for
from tests.runner.predict.support import predict, write_rows
from tests.runner.serve.servers import MODEL, delete, new_run, request, save, serving


@pytest.fixture(autouse=True)
def eager():
    with context.eager_mode():
        yield


def export(path, module, function, *specs, **others):
    """Saves elsewhere and moves it into place, as an exporter should."""
    signatures = {"serving_default": tf.function(function).get_concrete_function(*specs), **others}
    staging = path.with_name(f"staging-{path.name}")
    tf.saved_model.save(module, str(staging), signatures)
    return staging.rename(path)


def weighted(value):
    module = tf.Module()
    module.w = tf.Variable(value)
    return module


def edit(path, change):
    saved = saved_model_pb2.SavedModel.FromString((path / "saved_model.pb").read_bytes())
    change(saved.meta_graphs[0])
    (path / "saved_model.pb").write_bytes(saved.SerializeToString())


def halves(path):
    """y = x / 2 + 2, with x declared as a column."""
    with tf.Graph().as_default(), tf1.Session() as session:
        x, half = tf1.placeholder(tf.float32, [None, 1]), tf.Variable(0.5)
        session.run(half.initializer)
        tf1.saved_model.simple_save(session, str(path), {"x": x}, {"y": half * x + 2})
    return path


def test_a_feed_is_not_held_to_its_declared_shape_and_batching_stays_right(tmp_path):
    def ask(number):
        rows = [number, 2.0] if number % 2 else [[number], [2.0]]
        return server.post({"instances": rows})[1]["predictions"]

    with (
        serving(f"--saved_model={halves(tmp_path / 'model')}") as server,
        ThreadPoolExecutor(8) as pool,
    ):
        assert server.post({"instances": [1.0, 2.0, 5.0]})[1] == {"predictions": [2.5, 3.0, 4.5]}
        assert server.stub.Predict(request(x=[1.0, 2.0])).outputs["y"].float_val == [2.5, 3]
        expected = [[n / 2 + 2, 3] if n % 2 else [[n / 2 + 2], [3]] for n in range(200)]
        assert list(pool.map(ask, range(200))) == expected
        assert server.post({"inputs": 1}, "/V1/Models/default:PREDICT")[1] == {"outputs": 2.5}
        # Large results, and calls with many timeouts, go by another route.
        for _ in range(2):
            assert len(server.post({"inputs": [0] * 1_100_000})[1]["outputs"]) == 1_100_000


def test_one_repeated_example_comes_to_be_merged(tmp_path):
    def doubled(examples):
        x = tf.io.parse_example(examples, {"x": tf.io.FixedLenFeature([], tf.float32)})["x"]
        return {"y": x * module.w}

    def is_merging():
        replies = pool.map(lambda _: server.stub.Predict(asking), range(32))
        assert [list(reply.outputs["y"].float_val) for reply in replies] == [[1.0]] * 32
        return server.metric("batching", state="merging")

    module, example = weighted(2.0), tf.train.Example()
    example.features.feature["x"].float_list.value.append(0.5)
    path = export(tmp_path / "m", module, doubled, tf.TensorSpec([None], tf.string, "examples"))
    asking = request(examples=[example.SerializeToString()])
    with serving(f"--saved_model={path}") as server, ThreadPoolExecutor(32) as pool:
        wait_for(is_merging, "merging")


def test_a_run_that_times_out_is_not_held_against_merging(tmp_path, monkeypatch):
    def run(instance, name, feeds, *rest):
        if len(feeds["x"]) > 1 and faults:
            raise faults.pop()
        return unhurried(instance, name, feeds, *rest)

    def is_merging():
        list(pool.map(lambda x: server.post({"instances": [[x]]}), range(32)))
        assert not server.metric("batching", state="off")
        return server.metric("batching", state="merging")

    faults = [tf.errors.DeadlineExceededError(None, None, "slow")] * 5
    unhurried = SessionInstance.run
    with serving(f"--saved_model={halves(tmp_path / 'm')}") as server:
        monkeypatch.setattr(SessionInstance, "run", run)
        with ThreadPoolExecutor(32) as pool:
            wait_for(is_merging, "merging")
        assert not faults


def test_metadata_has_each_signatures_method_and_defaults_which_are_used(tmp_path):
    def add_defaults(meta):
        signature = meta.signature_def["serving_default"]
        signature.method_name = "tensorflow/serving/regress"
        signature.defaults["b"].CopyFrom(tf.make_tensor_proto(10.0))

    module, specs = weighted(2.0), (tf.TensorSpec([None], name="a"), tf.TensorSpec([], name="b"))
    edit(
        path := export(tmp_path / "m", module, lambda a, b: {"y": a * module.w + b}, *specs),
        add_defaults,
    )
    with serving(f"--saved_model={path}") as server:
        described = server.get(MODEL + "/metadata")[1]["metadata"]["signature_def"]["signature_def"]
        assert described["serving_default"]["method_name"] == "tensorflow/serving/regress"
        assert described["serving_default"]["defaults"]["b"]["float_val"] == [10]
        asking = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec={"name": "default"}, metadata_field=["signature_def"]
        )
        packed = server.stub.GetModelMetadata(asking).metadata["signature_def"]
        found = get_model_metadata_pb2.SignatureDefMap.FromString(packed.value).signature_def[
            "serving_default"
        ]
        assert found.method_name.endswith("regress") and found.defaults["b"].float_val == [10]
        assert server.post({"instances": [1]})[1] == {"predictions": [12]}
        assert server.post({"inputs": {"a": [1], "b": 1}})[1] == {"outputs": [3]}


def test_a_row_form_reply_has_an_entry_for_each_instance(tmp_path):
    module, spec = weighted([1.0, 2.0]), tf.TensorSpec([None], name="x")
    doubled = tf.function(
        lambda x: {"a": tf.repeat(x, 2), "b": tf.tile(x, [2])}
    ).get_concrete_function(spec)
    path = export(
        tmp_path / "m", module, lambda x: {"x": x + 0, "w": module.w + 0}, spec, doubled=doubled
    )
    with serving(f"--saved_model={path}") as server:
        for name in ("serving_default", "doubled"):
            status, reply, _ = server.post({"signature_name": name, "instances": [5, 6]})
            assert status == 400 and "no entry for each of the 2 instances" in reply["error"]
            assert server.post({"signature_name": name, "inputs": [5, 6]})[0] == 200


def test_the_file_guard_follows_the_data(tmp_path):
    (tmp_path / "labels").write_text("short long")
    module, spec = tf.Module(), tf.TensorSpec([], tf.string, "text")
    module.labels, module.kept = tf.saved_model.Asset(str(tmp_path / "labels")), tf.Variable("")
    read = tf.function(lambda path, other: tf.io.read_file(path) + other)

    def by_a_variable(text):
        module.kept.assign(text)
        return read(module.kept, "")

    unsafe = {
        "nested": lambda text: read(text, module.labels),
        "joined": lambda text: read(module.labels.asset_path + text, ""),
        "branch": lambda text: tf.cond(text == "", lambda: text, lambda: tf.io.read_file(text)),
        "stored": by_a_variable,
    }
    others = {name: tf.function(call).get_concrete_function(spec) for name, call in unsafe.items()}
    path = export(tmp_path / "m", module, lambda text: read(module.labels, text), spec, **others)
    with serving(f"--saved_model={path}") as server:
        assert server.post({"inputs": "!"})[1] == {"outputs": "short long!"}
        offered = server.get(MODEL + "/metadata")[1]["metadata"]["signature_def"]["signature_def"]
        assert list(offered) == ["serving_default"]


def counter(path):
    module = weighted(0.0)

    def add(x):
        return {
            "y": module.w.assign_add(tf.reduce_sum(x)) - tf.cumsum(x, exclusive=True, reverse=True)
        }

    return export(path, module, add, tf.TensorSpec([None], name="x"))


def test_a_model_with_state_runs_each_request_and_row_once(tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", [1] * 70)
    (base := tmp_path / "base").mkdir()
    counter(base / "1")
    assert predict("", rows, tmp_path / "out", saved_model=str(base)).outputs("y") == list(
        range(1, 71)
    )
    with serving(f"--saved_model={base}", "--replicas=2") as server, ThreadPoolExecutor(16) as pool:
        assert set(pool.map(lambda _: server.post({"instances": [1]})[0], range(200))) == {200}
        assert server.post({"instances": [0]})[1] == {"predictions": [200]}
        assert server.metric("batching", state="off", reason="the signature may change state")
        counter(base / "2")
        server.await_step(2)
        assert server.post({"instances": [0]})[1] == {"predictions": [0]}


def test_a_changed_contract_is_told_from_broken_weights(tmp_path):
    def version(number, names, weight):
        module = weighted(weight)
        features = {name: tf.io.FixedLenFeature([], tf.float32) for name in names}

        def total(examples):
            added = tf.add_n(list(tf.io.parse_example(examples, features).values()))
            return {"y": tf.debugging.check_numerics(tf.sqrt(module.w * added), "y")}

        export(tmp_path / str(number), module, total, tf.TensorSpec([None], tf.string, "examples"))

    example = tf.train.Example(features={"feature": {"a": {"float_list": {"value": [4]}}}})
    version(1, ["a"], 1.0)
    with serving(f"--saved_model={tmp_path}") as server:
        reply = server.stub.Predict(request(examples=[example.SerializeToString()]))
        assert reply.outputs["y"].float_val == [2]
        version(2, ["a"], -1.0)
        assert "failed a warm-up" in server.rejection(2)
        version(3, ["a", "b"], 1.0)
        server.await_step(3)


@pytest.mark.parametrize("engine", ["session", "pjrt"])
def test_a_keras_3_model_saved_by_tensorflow_gets_its_weights(tmp_path, engine):
    import keras

    model = keras.Sequential(
        [keras.Input([3]), keras.layers.Dense(4), keras.layers.BatchNormalization()]
    )
    tf.saved_model.save(model, str(tmp_path / "m"))
    with serving(
        f"--saved_model={tmp_path}/m", f"--engine={engine}", "--nocompile_cache"
    ) as server:
        found = server.post({"instances": [[1, 2, 3]]})[1]["predictions"]
    np.testing.assert_allclose(found, model(np.float32([[1, 2, 3]])), atol=1e-5)


def test_a_version_that_cannot_answer_does_not_replace_one_that_can(tmp_path):
    with tf.Graph().as_default(), tf1.Session() as session:
        x, saved = tf1.placeholder(tf.float32, [None, 1]), tf.Variable(1.0)
        local = tf1.Variable(1.0, collections=[tf1.GraphKeys.LOCAL_VARIABLES], name="unsaved")
        session.run(saved.initializer)
        tf1.saved_model.simple_save(
            session, str(tmp_path / "bad"), {"x": x}, {"y": x * saved * local}
        )
    halves(tmp_path / "base" / "1")
    with serving(f"--saved_model={tmp_path}/base") as server:
        (tmp_path / "bad").rename(tmp_path / "base" / "2")
        assert "reads unsaved, a variable that is never restored" in server.rejection(2)
        (tmp_path / "base" / "3").mkdir()
        (tmp_path / "base" / "3" / "model.tflite").touch()
        wait_for(
            lambda: "it holds model.tflite; TFLite models are not served" in server.rejection(3)
        )
        assert server.post({"instances": [[2]]})[1:] == ({"predictions": [[3]]}, 1)


def test_infinite_weights_and_a_trainers_failed_mark_take_no_traffic(tmp_path):
    run = new_run(tmp_path, 1, 2)
    with serving(f"--ckpt_dir={run}") as server:
        save(run / "train", 3, np.inf)
        assert "holds Inf in" in server.rejection(3)
        # Lingvo writes the mark after the checkpoint.
        (run / "train" / "ckpt-00000002.failed").touch()
        server.await_step(1)
        delete(run / "train", 3)
        assert "failed its trainer's check" in server.rejection(2) and server.ask() == (1, 1)


def vocabulary(path, scores, feed="word", **others):
    (words := path.with_suffix(".txt")).write_text("\n".join(scores) + "\n")
    module = weighted(list(scores.values()))
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1), 0
    )
    spec = tf.TensorSpec([None], tf.string, feed)
    return export(
        path,
        module,
        lambda word: {"score": tf.gather(module.w, module.table.lookup(word))},
        spec,
        **others,
    )


@pytest.mark.parametrize("engine", ["session", "pjrt"])
def test_predictor_loads_a_saved_model_whole(tmp_path, engine):
    # A further signature moves the names of the tensors.
    extra = tf.function(lambda x: x + 1).get_concrete_function(tf.TensorSpec([]))
    old = vocabulary(tmp_path / "1", {"good": 1.0, "bad": -1.0})
    new = vocabulary(tmp_path / "2", {"bad": -2.0, "new": 0.0, "good": 2.0}, a=extra)
    other = vocabulary(tmp_path / "3", {"good": 3.0, "bad": -3.0}, feed="text")
    options = {"engine": engine, "registry": CollectorRegistry()}
    with Predictor(old, **options) as model, Predictor(old, checkpoint=new, **options) as mixed:
        prepared = model.prepare("score", "word")
        assert prepared(["good", "bad"]).tolist() == [1, -1]
        model.Load(new)
        with pytest.raises(WrongCheckpointError, match="needs another feed, 'text'"):
            model.Load(other)
        assert prepared(["good", "bad"]).tolist() == [2, -2]
        assert mixed.Run("score", word=["good", "bad"]).tolist() == [2, -2]
        model.Load(old / "variables" / "variables")
        assert model.Run("score", word=["good", "bad"]).tolist() == [1, -1]
