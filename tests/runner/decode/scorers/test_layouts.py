"""Each format is recognised, and taken only when it is whole."""

import shutil

import pytest
import tensorflow as tf

from heartbeat.errors import BadCheckpointError, BadInputError
from predictor import Predictor
from predictor.checkpoints.follow import pick
from predictor.checkpoints.layouts.keras import KerasLayout
from predictor.checkpoints.layouts.recognise import recognise
from runner.report.read import read_report
from tests import runs
from tests.runner.decode.scorers import support
from tests.runner.decode.support import DIGITS, digits_checkpoints, once, qualities, running


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("epoch-03.keras", 3),
        ("model.12-0.45.keras", 12),
        ("0.45-12.keras", 12),
        ("resnet50_epoch7_step700.keras", 700),
        ("resnet50-0009.keras", 9),
        ("Epoch=4-val_loss=1.5.keras", 4),
        ("ckpt20.keras", 20),
        ("resnet50.keras", None),
        ("best-0.93.keras", None),
    ],
)
def test_the_step_is_found_in_a_keras_name(name, step):
    assert KerasLayout(".keras").step_of(name) == step


def test_two_series_in_one_directory_are_not_mixed(tmp_path):
    for name in ("student-1.keras", "teacher-2.keras"):
        (tmp_path / name).touch()
    with pytest.raises(BadInputError, match=r"several series.*--checkpoint_pattern"):
        recognise(str(tmp_path))


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
def test_no_part_of_a_keras_file_is_taken_for_the_whole(keras_run, tmp_path, suffix):
    import keras

    model, path = (
        keras.models.load_model(max(keras_run[0].glob("*.keras"))),
        tmp_path / f"1{suffix}",
    )
    (model.save if suffix == ".keras" else model.save_weights)(path)
    whole, layout = path.read_bytes(), recognise(str(tmp_path))
    assert pick(tmp_path, layout=layout).step == 1
    for size in (0, 10, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(BadCheckpointError):
            pick(tmp_path, layout=layout)


def test_an_open_hdf5_file_is_not_whole(tmp_path):
    import h5py

    with h5py.File(tmp_path / "1.weights.h5", "w") as file:
        file["w"] = [1.0] * 100
        file.flush()
        with pytest.raises(BadCheckpointError):
            pick(tmp_path, layout=recognise(str(tmp_path)))


def test_a_directory_of_something_else_says_what_it_holds(tmp_path, caplog):
    caplog.set_level("INFO", "runner")
    (run := tmp_path / "run").mkdir()
    (run / "model_5.pt").touch()
    words = r"holds 'model_5.pt'; expected ckpt-STEP.index.*--checkpoint_pattern"
    with pytest.raises(BadInputError, match=words):
        once(run, scorer=support.scorer(tmp_path))
    with running(run, scorer=support.scorer(tmp_path)) as job:
        job.wait_for(lambda: "holds 'model_5.pt'; expected" in caplog.text)


def test_a_run_that_is_not_lingvos_says_how_to_score_it(keras_run, tmp_path):
    with pytest.raises(BadInputError, match=r"to score Keras .keras files, pass --scorer"):
        once(keras_run[0], output_dir=tmp_path)


def test_a_checkpoint_manager_is_followed_while_it_deletes(tmp_path):
    scorer = support.scorer(
        tmp_path,
        """
        import os, time

        def score(checkpoint):
            while not os.path.exists(os.path.dirname(__file__) + "/go"):
                time.sleep(0.01)
            with open(checkpoint.path + ".data-00000-of-00001", "rb") as file:
                return {"w": file.read(1)[0]}
        """,
    )
    (run := tmp_path / "run").mkdir()
    state = tf.train.Checkpoint(w=tf.Variable(0, dtype=tf.int32))
    manager = tf.train.CheckpointManager(state, run, max_to_keep=1)
    with running(run, scorer=scorer, keep_best=1, best_metric="w") as job:
        for step, value in {10: 3, 20: 9, 30: 4}.items():
            state.w.assign(value)
            manager.save(step)
            job.wait_for((run / "decoder_dev" / ".pinned" / f"ckpt-{step}.index").exists)
        (tmp_path / "go").touch()
        job.wait_for_steps(10, 20, 30)
    assert qualities(run) == {10: {"w": 3}, 20: {"w": 9}, 30: {"w": 4}}
    state.restore(str(run / "decoder_dev" / "best" / "ckpt-20")).assert_consumed()
    assert state.w.numpy() == 9


def test_saved_models_are_followed_while_their_exporter_deletes_a_file_at_a_time(tmp_path, caplog):
    rows = support.write_rows(tmp_path / "dev.jsonl", [{"x": x, "target": 2 * x} for x in (1, 3)])
    (run := tmp_path / "run").mkdir()
    options = {"examples": support.examples(rows, "mae"), "keep_best": 1, "best_metric": "mae"}
    with running(run, **options) as job:
        for step in (1, 2, 3):
            support.export(support.Line(step), run / str(step))
            job.wait_for(lambda step=step: step in job.scored_steps)
            if step > 1:
                shutil.rmtree(run / str(step - 1) / "variables")
                support.export(support.Line(0), run / "not-a-version")
                shutil.rmtree(run / str(step - 1))
    assert qualities(run) == {1: {"mae": 2}, 2: {"mae": 0}, 3: {"mae": 2}}
    assert job.scored_steps == [1, 2, 3]
    assert tf.saved_model.load(str(run / "decoder_dev" / "best" / "2")).w.numpy() == 2
    assert [
        r.message for r in caplog.records if r.levelname == "WARNING" and "runner" in r.name
    ] == []


def test_a_format_that_does_not_say_when_it_is_whole_is_left_to_settle(tmp_path):
    (run := tmp_path / "run").mkdir()
    source = "def score(c):\n    return {'size': len(open(c.path).read())}"
    options = {"scorer": support.scorer(tmp_path, source), "checkpoint_pattern": "w{step}.txt"}
    (run / "w7.txt").write_text("abc")
    assert once(run, **options).scored == 1
    assert qualities(run) == {7: {"size": 3}}


def test_a_stray_file_does_not_make_a_young_lingvo_run_keras(tmp_path):
    run = runs.new_run(DIGITS, tmp_path / "run", slice(0))
    (run / "embeddings.h5").write_bytes(b"x")
    with running(run) as job:
        job.wait_for((run / "decoder_dev").exists)
        runs.copy_checkpoint(digits_checkpoints()[0], run / "train")
        job.wait_for_steps(1)


def test_a_run_called_train_is_reported_and_called_from_python(tmp_path):
    rows = support.write_rows(tmp_path / "dev.jsonl", [{"x": 1, "target": 1}])
    for step in (1, 2):
        run = support.export(support.Line(step), tmp_path / "train" / str(step)).parent
    once(run, examples=support.examples(rows, "mae"))
    assert read_report(str(run)).curves[0].best == 1
    with Predictor(run, follow="best:mae") as best, Predictor(run) as newest:
        assert (best.Run("y", x=[1])[0], newest.Run("y", x=[1])[0]) == (1, 2)
        support.export(support.Line(3), run / "3")
        newest.Load(run)
        assert newest.Run("y", x=[1])[0] == 3
