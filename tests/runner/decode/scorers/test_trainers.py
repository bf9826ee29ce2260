"""transformers', PyTorch's and Orbax's own writers, while they train and delete."""

import json
import os
import subprocess

import pytest

from heartbeat.errors import BadInputError
from predictor.checkpoints.follow import pick
from predictor.checkpoints.layouts.hugging_face import HUGGING_FACE
from tests import runs
from tests.predictor.checkpoints.folders import found_in
from tests.processes import PATIENCE, Daemon, decoder
from tests.runner.average.test_average import averaged
from tests.runner.decode.support import once, qualities, running

pytestmark = pytest.mark.trainers

PYTHON = str(runs.ROOT / ".cache" / "env-trainers" / "bin" / "python")


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def there(*arguments):
    command = [PYTHON, runs.MODELS / "case_torch.py", *map(str, arguments)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, env=offline)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize("shard_size", ["1GB", "10KB"])
def test_a_hugging_face_run_is_scored_kept_and_compared_as_the_readme_shows(tmp_path, shard_size):
    (run := tmp_path / "run").mkdir()
    (tmp_path / "scoring.py").write_text("from case_torch import score\n")
    command = "--ckpt_dir run --scorer scoring:score --keep_best 2 --best_metric loss"
    assert f"decoder {command}" in (runs.ROOT / "README.md").read_text()
    with Daemon(*command.split(), f"--scorer_python={PYTHON}", cwd=tmp_path) as daemon:
        daemon.expect("waiting for a training run")
        printed = there("train_transformers", run, shard_size)
        assert daemon.wait() == 0
    assert "run holds Hugging Face checkpoints" in daemon.output
    assert daemon.output.endswith("training has finished, at max_steps=120: 4 scored\n")
    assert "warning: " not in daemon.output
    own = {int(step): loss for step, loss in json.loads(printed.rpartition("losses")[2]).items()}
    assert {step: each["loss"] for step, each in qualities(run).items()} == pytest.approx(own, 1e-4)

    assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-120"]
    best = sorted(own, key=own.get)[:2]
    kept = [run / "decoder_dev" / "best" / f"checkpoint-{step}" for step in best]
    assert (len(list(kept[0].glob("*.safetensors"))) > 1) == (shard_size == "10KB")
    compared = decoder("report", "--ckpt_dir", run, "--compare", "first,best").stdout
    assert f"step {best[0]} is better than step 30" in compared
    there("check_transformers_mean", averaged(run, "best:2", tmp_path / "mean").prefix, *kept)


def test_a_pattern_follows_torch_save(tmp_path):
    options = {"scorer": "case_torch:score_torch", "checkpoint_pattern": "model_{step}.pt"}
    with running(tmp_path, scorer_python=PYTHON, **options) as job:
        there("train_torch", tmp_path)
        job.wait_for_steps(1, 2, 3)
    assert qualities(tmp_path) == {step: {"w": step} for step in (1, 2, 3)}


@pytest.mark.parametrize("ocdbt", [True, False])
def test_orbax_steps_are_scored_and_averaged(tmp_path, ocdbt):
    os.mkdir(run := tmp_path / "run")
    options = {"scorer": "case_torch:score_orbax", "scorer_python": PYTHON}
    with running(run, keep_best=3, best_metric="w", **options) as job:
        assert "kept [4]" in there("train_orbax", run, ocdbt)
        job.wait_for_steps(1, 2, 4)
    assert {step: each["w"] for step, each in qualities(run).items()} == {1: 1, 2: 2, 4: 4}
    averaged(run, "1,4", tmp_path / "mean")
    once(tmp_path / "mean", **options)
    assert qualities(tmp_path / "mean") == {
        4: {"w": 2.5, "half": 2.5, "zeros": 0, "slot": 4, "step": 4}
    }


def test_a_chunk_that_is_lost_from_orbaxs_own_step_is_not_averaged_as_zeros(tmp_path):
    there("save_orbax", run := tmp_path / "run", "gemma-2b")
    assert averaged(run, "last:2", tmp_path / "mean").name == "gemma-2b_3"
    (chunk,) = run.glob("gemma-2b_1/default/params.w/[0-9c]*")
    chunk.unlink()
    with pytest.raises(BadInputError, match=r"gemma-2b_1 is damaged: params\.w"):
        averaged(run, "last:2", tmp_path / "other")


def test_a_trainers_final_model_is_last_unless_it_repeats_the_last_checkpoint(tmp_path):
    there("train_and_save", tmp_path)
    names = {run.name: [each.name for each in found_in(run)] for run in tmp_path.iterdir()}
    assert names == {
        "last": ["checkpoint-2", "checkpoint-3"],
        "changed": ["checkpoint-2", "checkpoint-3", "final.step-4"],
    }
    assert pick(tmp_path / "changed", layout=HUGGING_FACE).path == str(tmp_path / "changed")
