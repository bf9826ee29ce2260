"""`decoder average`, checked by each framework's own loader."""

import json
import os

import numpy as np
import pytest
import tensorflow as tf

from heartbeat.errors import BadInputError
from predictor import Predictor
from predictor.checkpoints.choose import Policy
from runner.average.job import AverageSettings, average
from tests import runs
from tests.processes import decoder
from tests.runner.decode import support as decoding
from tests.runner.decode.scorers import support
from tests.runner.serve.servers import new_run, save


def averaged(run, steps, output_dir, **rest):
    return average(
        AverageSettings(ckpt_dir=str(run), steps=steps, output_dir=str(output_dir), **rest)
    )


def tensors(prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def test_a_lingvo_average_is_scored_and_served_like_any_run(tmp_path):
    run, out = runs.trained("case_image.DigitsEma"), tmp_path / "mean"
    done = decoder("average", "--ckpt_dir", run, "--steps", "last:2", "--output_dir", out)
    assert (done.returncode, done.stdout) == (0, f"{out}/train/ckpt-00000091\n"), done.stderr
    mean = tensors(tf.train.latest_checkpoint(str(out / "train")))
    older, newest = map(tensors, runs.checkpoints(run)[-2:])
    assert mean.keys() == newest.keys()
    weights = {name for name in mean if name.endswith(("/var", "/ExponentialMovingAverage"))}
    assert any("Adam" in name for name in mean.keys() - weights)
    for name, value in mean.items():
        is_real = name in weights and value.dtype.kind == "f"
        wanted = (older[name] + newest[name]) / 2 if is_real else newest[name]
        np.testing.assert_allclose(value, wanted, 1e-6, err_msg=name)
    assert [s["step"] for s in json.loads((out / "average.json").read_text())["sources"]] == [
        61,
        91,
    ]
    assert decoding.once(out).scored == 1
    with Predictor(out) as model:
        assert model.checkpoint == f"{out}/train/ckpt-00000091"


def test_the_last_ones_are_those_of_a_resumed_trainer(tmp_path):
    run = new_run(tmp_path / "run", 1, 8, 9)
    for path in (run / "train").iterdir():
        os.utime(path, (1e9, 1e9))
    save(run / "train", 3)
    with Predictor(run) as model:
        assert model.checkpoint == f"{run}/train/ckpt-00000003"
    assert tensors(averaged(run, "last:2", tmp_path / "mean").prefix)["b"].tolist() == [2, 2]


def test_the_best_are_found_after_the_trainer_has_deleted_them(tmp_path):
    run = runs.new_run(decoding.DIGITS, tmp_path / "run")
    decoding.once(run, keep_best=2, best_metric="accuracy", best_lower_is_better=True)
    scores = decoding.qualities(run)
    worst = sorted(sorted(scores, key=lambda step: scores[step]["accuracy"])[:2])
    for prefix in runs.checkpoints(run)[:-1]:
        decoding.delete(prefix)
    assert averaged(run, "best:2", tmp_path / "a", policy=Policy("best")).step == worst[-1]
    sources = json.loads((tmp_path / "a" / "average.json").read_text())["sources"]
    assert [source["step"] for source in sources] == worst


def test_a_keras_models_weights_are_told_from_its_optimizers_in_a_checkpoint(tmp_path):
    import case_keras
    import keras

    model, adam = case_keras.build(), keras.optimizers.Adam()
    adam.build(model.trainable_variables)
    state = tf.train.Checkpoint(model=model, adam=adam)
    manager = tf.train.CheckpointManager(state, tmp_path / "run", None)
    for value in (1, 3):
        for variable in (*model.weights, *adam.variables):
            variable.assign(np.full(variable.shape, value))
        manager.save()
    state.restore(averaged(tmp_path / "run", "1,2", tmp_path / "mean").prefix)
    assert {float(np.mean(each)) for each in model.get_weights()} == {2}
    assert {float(np.mean(each.numpy())) for each in adam.variables} == {3}


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5", ".h5"])
def test_keras_loads_the_mean(keras_run, tmp_path, suffix):
    import keras

    models = [keras.models.load_model(path) for path in sorted(keras_run[0].glob("*.keras"))]
    (run := tmp_path / "run").mkdir()
    for step, model in enumerate(models):
        (model.save_weights if "weights" in suffix else model.save)(run / f"epoch{step}{suffix}")
    each_ones, slots = [m.get_weights() for m in models], models[-1].optimizer.variables
    models[0].load_weights(averaged(run, "last:3", tmp_path / "mean").prefix)
    for mean, *parts in zip(models[0].get_weights(), *each_ones, strict=True):
        np.testing.assert_allclose(mean, np.mean(parts, 0), atol=1e-6)
    if suffix == ".weights.h5":
        np.testing.assert_array_equal(models[0].optimizer.variables[-1], slots[-1])


def test_keras_bfloat16(tmp_path):
    import keras

    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2, dtype="bfloat16")])
    (tmp_path / "run").mkdir()
    for step in (1, 4):
        model.set_weights([np.full((2, 2), step), np.full(2, step)])
        model.save(tmp_path / "run" / f"{step}.keras")
    mean = keras.models.load_model(averaged(tmp_path / "run", "1,4", tmp_path / "mean").prefix)
    assert mean.get_weights()[1].astype(float).tolist() == [2.5, 2.5]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    run = tmp_path_factory.mktemp("exports")
    for step in (1, 4, 7):
        support.export(module := support.Line(step), run / str(step))
    module.w.assign(np.nan)
    return support.export(module, run / "0").parent


def test_saved_models_keep_their_integers(exports, tmp_path):
    mean = tf.saved_model.load(averaged(exports, "1, 4", tmp_path).prefix)
    assert (mean([2.0])["y"].numpy().tolist(), mean.calls.numpy()) == ([5], 4)
    with pytest.raises(BadInputError, match="already holds a checkpoint"):
        averaged(exports, "1,7", tmp_path)


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ("last:5", "only 4 whole ones"),
        ("best:2", "only 0 scored ones"),
        ("1,5", "no whole step 5; the newest are: 0, 1, 4, 7"),
        ("4,4", "at least two"),
        ("newest", "is like last:5"),
        ("0,1", "0 holds NaN in w"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(exports, tmp_path, steps, words):
    with pytest.raises(BadInputError, match=words):
        averaged(exports, steps, tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_unknown_format_is_not_opened(tmp_path):
    run = support.save_numbers(tmp_path / "run", {1: 1, 2: 2})
    with pytest.raises(BadInputError, match="cannot be averaged"):
        averaged(run, "1,2", tmp_path / "mean", checkpoint_pattern=support.PATTERN)
