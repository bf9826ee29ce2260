"""`decoder average` reads the right tensors, notices damage, and keeps private files private."""

import os
import shutil

import numpy as np
import pytest
import tensorstore

from heartbeat.errors import BadInputError
from predictor.checkpoints.layouts.hugging_face import HUGGING_FACE
from predictor.checkpoints.layouts.tensors import model_tensors
from tests.predictor.checkpoints.folders import found_in, save, weights, write
from tests.runner.average.test_average import averaged
from tests.runner.decode.scorers.support import scorer
from tests.runner.decode.support import once


def values(folder):
    return {k: np.unique(v.read()).tolist() for k, v in model_tensors(str(folder)).items()}


def test_stale_weights_are_neither_averaged_nor_handed_on(tmp_path):
    run = tmp_path / "run"
    for step in (1, 3):
        write(run / f"checkpoint-{step}" / "model-00003-of-00003.safetensors", weights(100))
        write(run / f"checkpoint-{step}" / "pytorch_model.bin", "a pickle")
        save(run / f"checkpoint-{step}", weights(step), step, sharded=step == 3)
    mean = averaged(run, "last:2", tmp_path / "mean")
    assert values(mean.path) == {"a": [2], "b": [2]}
    assert not [name for name in os.listdir(mean.path) if "00003" in name or ".bin" in name]
    HUGGING_FACE.require_whole(found_in(tmp_path / "mean")[0])


def test_the_last_steps_are_not_those_that_a_resumed_trainer_abandoned(tmp_path):
    for step, age in {10: 900, 30: 700, 20: 60}.items():
        save(tmp_path / "run" / f"checkpoint-{step}", weights(step), step, age=age)
    assert values(averaged(tmp_path / "run", "last:2", tmp_path / "mean").path)["a"] == [15]


def test_the_best_are_averaged_after_the_runs_own_checkpoints_are_deleted(tmp_path):
    run = tmp_path / "run"
    for step in (1, 3):
        save(run / f"checkpoint-{step}", weights(step), step)
    source = "def score(checkpoint): return {'accuracy': checkpoint.step}"
    once(run, scorer=scorer(tmp_path, source), keep_best=2, best_metric="accuracy")
    for folder in list(run.glob("checkpoint-*")):
        shutil.rmtree(folder)
    assert values(averaged(run, "best:2", tmp_path / "mean").path)["a"] == [2]


def test_the_final_model_and_the_roots_tokenizer_go_into_a_mean(tmp_path):
    save(tmp_path / "run" / "checkpoint-1", weights(1), 1, age=60, tokenizer=False)
    save(tmp_path / "run", weights(3), 5)
    mean = averaged(tmp_path / "run", "last:2", tmp_path / "mean")
    assert (mean.step, values(mean.path)) == (5, {"a": [2], "b": [2]})
    assert sorted(os.listdir(mean.path)) == ["config.json", "model.safetensors", "tokenizer.json"]


@pytest.mark.parametrize(
    "name, older, newest, words",
    [
        ("adapter_model.bin", "a pickle", "a pickle", "adapter_model.bin is a pickle"),
        ("model.safetensors", weights() | {"c": np.ones(1)}, weights(), "has 'c', which"),
        (
            *("model.safetensors", weights() | {"q": np.ones((2, 2), "i1")}),
            *(weights() | {"q": np.eye(2, dtype="i1")}, "q is quantised to int8"),
        ),
    ],
    ids=["a pickled adapter", "a tensor too many", "quantised"],
)
def test_weights_that_would_be_left_out_of_the_mean_are_refused(
    tmp_path, name, older, newest, words
):
    for step, content in enumerate((older, newest), 1):
        write(save(tmp_path / f"checkpoint-{step}", weights(), age=60) / name, content, age=60)
        write(tmp_path / f"checkpoint-{step}" / "trainer_state.json", {})
    with pytest.raises(BadInputError, match=words):
        averaged(tmp_path, "1,2", tmp_path / "mean")


@pytest.mark.parametrize("private", ["checkpoint-1/model.safetensors", "checkpoint-1", ".", None])
def test_a_mean_is_no_more_readable_than_any_of_its_sources(tmp_path, private):
    run, umask = tmp_path / "run", os.umask(0o022)
    try:
        for step in (1, 2):
            (save(run / f"checkpoint-{step}", weights(), step) / "model.safetensors").chmod(0o644)
        if private:
            (run / private).chmod(0o700)
        mean = averaged(run, "1,2", tmp_path / "mean")
    finally:
        os.umask(umask)
    assert os.stat(f"{mean.path}/model.safetensors").st_mode & 0o777 == (
        0o600 if private else 0o644
    )


def orbax_array(step, name, database, driver="zarr", **options):
    base = {"driver": "file", "path": f"{step}/default/"}
    store = tensorstore.KvStore.open(
        {"driver": "ocdbt", "base": base} if database else base
    ).result()
    spec = {"driver": driver, "store_data_equal_to_fill_value": True}
    return tensorstore.open(spec, kvstore=store / f"{name}/", **options).result()


def save_orbax(run, names, database, driver="zarr"):
    for step in (1, 3):
        for name in names:
            chunks = tensorstore.ChunkLayout(chunk_shape=[2])
            options = {"dtype": "float32", "shape": [4], "chunk_layout": chunks, "create": True}
            orbax_array(run / str(step), name, database, driver, **options).write(step).result()
        metadata = {"store_array_data_equal_to_fill_value": True}
        write(run / str(step) / "default" / "_METADATA", metadata)
        write(run / str(step) / "_CHECKPOINT_METADATA", {"commit_timestamp_nsecs": 1})


@pytest.mark.parametrize("database", [False, True])
@pytest.mark.parametrize("driver, chunk", [("zarr", "1"), ("zarr3", "c/1")])
@pytest.mark.parametrize("step, name", [(1, "params.w"), (3, "opt_state.w")])
def test_a_lost_orbax_chunk_is_damage(tmp_path, database, driver, chunk, step, name):
    save_orbax(tmp_path / "run", ["params.w", "opt_state.w"], database, driver)
    store = orbax_array(tmp_path / "run" / str(step), name, database, driver, open=True).kvstore
    del store[chunk]
    with pytest.raises(BadInputError, match=f"{step} is damaged: {name}"):
        averaged(tmp_path / "run", "1,3", tmp_path / "mean")


@pytest.mark.parametrize("database", [False, True])
def test_orbax_weights_are_averaged_whatever_their_names(tmp_path, database):
    wanted = {"params.block/dense.w": 2, "params.opt.w": 2, "opt_state.mu.params.w": 3}
    save_orbax(tmp_path / "run", wanted, database)
    mean = averaged(tmp_path / "run", "1,3", tmp_path / "mean")
    for name, value in wanted.items():
        assert (
            orbax_array(mean.path, name, database, open=True).read().result().tolist()
            == [value] * 4
        )
