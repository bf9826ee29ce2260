"""The decode job beside a trainer that saves in place, and resumes from an earlier step."""

import errno
import json
import os
import shlex
import shutil
import threading
import time
import types

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from heartbeat.monitor import Monitor
from predictor import files
from predictor.checkpoints.layouts.hugging_face import HUGGING_FACE
from predictor.checkpoints.scores import ScoreBook, read_outputs
from predictor.engines.settings import EngineSettings
from predictor.generation.settings import LanguageSettings
from runner.cli.decode import conclude
from runner.decode import arrival
from runner.decode import job as decode_job
from runner.decode.arrival import look_for_run
from runner.decode.scorers import ScoringTask
from runner.decode.scorers.choose import make_scorer
from tests.language import support as language
from tests.predictor.checkpoints import folders
from tests.processes import wait_for
from tests.runner.decode import support as decoding
from tests.runner.decode.scorers.support import PATTERN, examples, save_numbers, scorer

LOSS_IN_A_FILE = """
import os, time
import numpy as np

def score(checkpoint):
    while os.path.exists(os.path.join(os.path.dirname(__file__), "hold")):
        time.sleep(0.01)
    loss = float(np.load(checkpoint.path)["w"])
    return {"loss": loss}, [{"loss": loss}]
"""


@pytest.fixture
def options(tmp_path):
    source = scorer(tmp_path, LOSS_IN_A_FILE)
    return {"scorer": source, "checkpoint_pattern": PATTERN, "best_metric": "loss", "keep_best": 1}


def save(run, losses, age):
    for step, loss in losses.items():
        path = save_numbers(run, {step: loss}) / PATTERN.format(step=step)
        os.utime(path, (when := time.time() - age, when))


def test_an_abandoned_best_stays_the_best_with_its_weights_and_its_score(tmp_path, options):
    run, heard = tmp_path / "run", tmp_path / "heard"
    save(run, {100: 0.5, 200: 0.125, 300: 0.75, 400: 0.75}, age=600)
    decoding.once(run, **options)
    save(run, {200: 0.25}, age=60)
    outcome = decoding.once(run, on_score=f"cat >> {shlex.quote(str(heard))}", **options)
    record = json.loads(heard.read_text())
    assert (outcome.scored, record["is_best"], record["scores_since_best"]) == (1, False, 1)
    assert np.load(run / "decoder_dev/best/model_200.npz")["w"] == 0.125

    book = ScoreBook(str(run))
    assert book.scan()["dev"][200].metrics["loss"] == 0.25 and book.abandoned("dev") == {300, 400}
    (old,) = book.replaced("dev")
    assert (old.step, old.metrics["loss"]) == (200, 0.125)
    assert next(read_outputs(f"{run}/decoder_dev/{old.outputs}"))[1] == {"loss": 0.125}

    (run / "model_400.npz").unlink()
    save(run, {300: 0.0625}, age=30)
    decoding.once(run, **options)
    assert sorted(os.listdir(run / "decoder_dev/best")) == ["model_300.npz", "ranking.json"]
    book = ScoreBook(str(run))
    assert list(book.scan()["dev"]) == [100, 200, 300, 400] and book.abandoned("dev") == {400}


def test_a_waiting_pin_that_is_written_through_is_not_scored(tmp_path, options):
    run, hold = tmp_path / "run", tmp_path / "hold"
    save(run, {1: 0.5, 2: 0.25}, age=60)
    hold.touch()
    with decoding.running(run, parallel_checkpoints=1, **options) as job:
        job.wait_for((run / "decoder_dev/.pinned/.model_2.npz.pin").exists)
        # A trainer that rotates its files writes step 3 into the file that was step 2's.
        (run / "model_2.npz").rename(run / "model_3.npz")
        save(run, {3: 0.125}, age=30)
        hold.unlink()
        job.wait_for_steps(1, 3)
    assert {step: each["loss"] for step, each in decoding.qualities(run).items()} == {
        1: 0.5,
        3: 0.125,
    }


def test_an_abandoned_last_step_does_not_end_the_job(tmp_path):
    run = tmp_path / "run"
    folders.save(run / "checkpoint-1000", folders.weights(1), 1000, age=600)
    folders.save(run / "checkpoint-500", folders.weights(2), 500, age=60)
    source = scorer(tmp_path, "def score(checkpoint):\n    return {'loss': 1}\n")
    with decoding.running(run, scorer=source) as job:
        job.wait_for_steps(500, 1000)
        shutil.rmtree(run / "checkpoint-1000")
        folders.save(run / "checkpoint-1000", folders.weights(3), 1000)
        assert job.outcome().reason.startswith("training has finished")
    assert job.scored_steps == [500, 1000, 1000]


def test_examples_wait_for_the_first_whole_checkpoint(tmp_path):
    settings = decoding.settings(tmp_path, examples=examples("dev.jsonl", "loss"))
    folders.save(tmp_path / "checkpoint-25", folders.weights(), tokenizer=False)
    status = look_for_run(settings)
    assert status.layout is None and "has no trainer_state.json" in status.contents
    folders.save(tmp_path / "checkpoint-25", folders.weights(), 25)
    assert look_for_run(settings).layout is HUGGING_FACE


def test_a_checkpoint_whose_tokenizer_comes_last_is_waited_for(tmp_path):
    source, folder = language.checkpoint(80), tmp_path / "run" / "checkpoint-80"
    small = {"batch_size": 4, "language": LanguageSettings(cache_mib=1)}
    dev = examples(language.made("fine_tune")[0] / "dev.jsonl", "loss", **small)
    with decoding.running(folder.parent, examples=dev) as job:
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*token*", "*.jinja"))
        job.wait_for_rejection(80, "tokenizer")
        shutil.copytree(source, folder, dirs_exist_ok=True)
        job.wait_for_steps(80)
    assert job.outcome().failed == 0


def test_a_directory_of_scores_keeps_the_type_that_it_began_with(tmp_path):
    source, directory = language.made("fine_tune")[0], tmp_path / "decoder_dev"
    run = tmp_path / "run"
    run.mkdir()
    language.edited(language.checkpoint(80), run / "checkpoint-80", dtype="bfloat16")

    def params(device, dtype=None, rescore=False):
        dev = examples(source / "dev.jsonl", "loss", language=LanguageSettings(dtype))
        engine = EngineSettings(device=device)
        settings = decoding.settings(run, examples=dev, engine=engine, rescore=rescore)
        found = HUGGING_FACE.locate(str(run)), HUGGING_FACE
        task = ScoringTask(
            settings.dataset_names[0], str(directory), *found, settings.model, settings
        )
        return make_scorer(task, Monitor(CollectorRegistry()), threading.Event()).params

    on_cpu, on_tpu = params("cpu"), params("tpu")
    assert "scorer.dtype : float32" in on_cpu and "scorer.dtype : bfloat16" in on_tpu
    directory.mkdir()
    (directory / "params.txt").write_text(on_cpu)
    assert params("tpu") == on_cpu
    assert params("tpu", rescore=True) == params("tpu", "bfloat16") == on_tpu


def test_a_new_runs_checkpoints_are_held_while_its_scorer_is_built(tmp_path, monkeypatch):
    run, build, waits = tmp_path / "run", decode_job.make_scorer, threading.Event()

    def build_while_the_trainer_goes_on(*arguments):
        # It appears whole, or its pin could be of a file that was still being written.
        (second,) = save_numbers(tmp_path / "staging", {2: 2}).iterdir()
        second.rename(run / second.name)
        wait_for(lambda: len(list(run.glob(".pinned-for-dev/*.npz"))) == 2)
        for step in (1, 2):
            (run / PATTERN.format(step=step)).unlink()
        save_numbers(run, {3: 3})
        return build(*arguments)

    monkeypatch.setattr(decode_job, "make_scorer", build_while_the_trainer_goes_on)
    monkeypatch.setattr(arrival, "check_ahead", lambda settings, stop: waits.set())
    with decoding.running(run, checkpoint_pattern=PATTERN, scorer=scorer(tmp_path)) as job:
        wait_for(waits.is_set)
        save_numbers(run, {1: 1})
        job.wait_for_steps(1, 2, 3)
    assert not (run / ".pinned-for-dev").exists()


def test_a_job_that_could_not_keep_the_best_fails_and_the_next_one_keeps_it(
    tmp_path, options, monkeypatch
):
    def no_room(source, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(run := tmp_path / "run", {100: 0.5, 200: 0.125}, age=600)
    with monkeypatch.context() as full_disk:
        full_disk.setattr(files, "copy", no_room)
        conclude(daemon := types.SimpleNamespace(), decoding.once(run, **options))
    assert daemon.exit_code == 1 and "the best could not be kept" in daemon.summary
    (run / PATTERN.format(step=200)).unlink()
    assert not decoding.once(run, **options).is_best_behind
    assert [path.name for path in run.glob("decoder_dev/best/*.npz")] == ["model_200.npz"]
