"""`Predictor(engine="pjrt")`."""

import logging

import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from prometheus_client import CollectorRegistry
from tensorflow.python.eager import context

from heartbeat.errors import BadInputError, CompileError
from predictor import ModelSpec, Predictor
from predictor.engines.pjrt import runtime
from predictor.engines.session_instance import default_config
from tests import runs
from tests.predictor import graphs

ROW = np.ones((1, 4), "f")


def predictor_of(source, engine="pjrt", **options):
    return Predictor(source, engine=engine, registry=CollectorRegistry(), **options)


@pytest.mark.parametrize("in_place", [False, True])
def test_only_a_new_shape_compiles_and_a_bad_checkpoint_changes_nothing(
    in_place, compiles, tmp_path
):
    first, second, cut = (graphs.layer_checkpoint(tmp_path, step) for step in (1, 2, 3))
    (tmp_path / "ckpt-00000003.data-00000-of-00001").write_bytes(b"1")
    layer = graphs.inference_graph(graphs.layer)
    with predictor_of(layer, checkpoint=first, in_place=in_place) as predictor:
        assert predictor.Run("total", x=ROW).tolist() == [20]
        predictor.Load(second)
        with pytest.raises(tf.errors.OpError, match="cut short"):
            predictor.Load(cut)
        assert (predictor.Run("total", x=ROW).tolist(), len(compiles)) == ([40], 1)
        assert (predictor.Run("total", x=[ROW[0]] * 2).tolist(), len(compiles)) == ([40, 40], 2)
        predictor.Run("b", subgraph_name="weights")[:] = 0
        assert predictor.Run("b", subgraph_name="weights").tolist() == [2] * 4
        with pytest.raises(tf.errors.InvalidArgumentError, match="needs a value for feed 'x'"):
            predictor.Run("total")


def test_a_lingvo_run_answers_as_in_a_session_with_its_averaged_weights(caplog):
    run = runs.trained("case_image.DigitsEma")
    image = np.random.default_rng(0).random((8, 8, 1), "f")

    def logits(source, engine, **options):
        with predictor_of(source, engine, **options) as predictor:
            return predictor.Run("logits", normalized_image=image)

    averaged = logits(run, "pjrt")
    np.testing.assert_allclose(averaged, logits(run, "session"), atol=1e-4)
    with caplog.at_level(logging.WARNING, "predictor"):
        raw = logits(ModelSpec("case_image.Digits"), "pjrt", checkpoint=run)
    assert "holds EMA weights" in caplog.text
    assert not np.allclose(raw, averaged, atol=1e-2)


def test_tables_and_strings_stay_on_the_host(tmp_path):
    def build():
        words = tf1.placeholder(tf.string, [None])
        ids = tf1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [0, 1]), 0)
        rows = tf1.get_variable("rows", [2, 2], use_resource=True)
        sums = tf.reduce_sum(tf.gather(rows, ids.lookup(words)), -1)
        return {"sums": sums, "text": tf.as_string(tf.cast(sums, tf.int32))}, {"words": words}

    prefix = graphs.checkpoint(tmp_path / "ckpt-1", {"rows": np.float32([[1, 2], [3, 4]])})
    with predictor_of(graphs.inference_graph(build), checkpoint=prefix) as predictor:
        sums, text = predictor.Run(["sums", "text"], words=["b", "a"])
    assert (sums.tolist(), text.tolist()) == ([7, 3], [b"7", b"3"])


def test_a_keras_model_answers_as_it_does_itself():
    import keras

    with context.eager_mode():
        model = keras.Sequential([keras.Input([4], name="x"), keras.layers.Dense(3, "tanh")])
        expected = model(ROW).numpy()
        with predictor_of(model) as predictor:
            (found,) = predictor.Run(predictor.fetch_keys, x=ROW)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_graph_that_does_not_compile_names_the_ops_in_the_way(tmp_path):
    def build():
        x, w = tf1.placeholder(tf.float32, [1, 4]), tf1.get_variable("w", [], use_resource=True)
        return {"y": tf.numpy_function(np.sqrt, [x * w], tf.float32) * w}, {"x": x}

    prefix = graphs.checkpoint(tmp_path / "ckpt-1", {"w": np.float32(4)})
    with (
        predictor_of(graphs.inference_graph(build), checkpoint=prefix) as predictor,
        pytest.raises(CompileError, match="the ops in the way are: PyFunc"),
    ):
        predictor.Run("y", x=ROW)


def test_a_tpu_is_asked_of_jax_and_not_of_tensorflow(monkeypatch, tmp_path):
    """The CPU's devices stand where the TPU's would be. Nothing here runs on a TPU."""
    asked, real = [], runtime._open
    monkeypatch.setattr(runtime, "_open", lambda kind, n: asked.append(kind) or real("cpu", n))
    layer, prefix = graphs.inference_graph(graphs.layer), graphs.layer_checkpoint(tmp_path, 1)
    with predictor_of(layer, checkpoint=prefix, device_type="tpu") as predictor:
        assert predictor.Run("total", x=ROW).tolist() == [20]
    assert set(asked) == {"tpu"}


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"engine": "xla"}, "unknown engine 'xla'"),
        ({"tf_master": "grpc://localhost:1"}, "tf_master needs a session"),
        ({"devices": ["cpu:0"]}, "devices needs a session"),
    ],
)
def test_what_needs_a_session_is_refused(options, cause):
    with pytest.raises(BadInputError, match=cause):
        predictor_of(graphs.inference_graph(graphs.layer), **options)


def test_a_session_is_configured_as_lingvos_is():
    from lingvo.core import py_utils

    assert default_config() == py_utils.SessionConfig()
