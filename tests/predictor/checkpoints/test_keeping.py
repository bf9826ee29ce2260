"""What is kept is ours, and a pin that the trainer has written through is never used."""

import errno
import json
import os
import shutil
import time

import pytest

from heartbeat.errors import BadCheckpointError
from predictor import files
from predictor.checkpoints import best
from predictor.checkpoints.layouts.hugging_face import HUGGING_FACE
from predictor.checkpoints.pin import Pins, place, shared_files
from predictor.checkpoints.pin_store import PinStore
from predictor.checkpoints.scores import Score
from tests.predictor.checkpoints.folders import found_in, save, weights


class Run:
    """A trainer that saves in place, and a decoder that keeps the best of what it saves."""

    def __init__(self, path):
        self.path, self.results = path, path / "decoder_dev"
        self.scores, self.replaced = {}, []

    def save(self, step, loss):
        for old in (self.path / f"checkpoint-{step}").glob("*.safetensors"):
            # safetensors may write a new file, so this stands for a writer that does not.
            fresh = save(self.path / ".fresh", weights(loss)) / old.name
            shutil.copyfile(fresh, old)
            (old.parent / "trainer_state.json").touch()
            break
        else:
            save(self.path / f"checkpoint-{step}", weights(loss), step, age=60)
        (checkpoint,) = (each for each in found_in(self.path) if each.step == step)
        self.replaced += [self.scores[step]] if step in self.scores else []
        self.scores[step] = Score(step, step, {"loss": loss}, HUGGING_FACE.identify(checkpoint))
        return checkpoint

    def keep(self, count):
        """What a decoder does at its start. Returns the true loss of each kept checkpoint."""
        best.make_safe(str(self.results), HUGGING_FACE)
        kept = best.BestCheckpoints(str(self.results), "loss", None, count, HUGGING_FACE)
        kept.update(self.scores, found_in(self.path), self.replaced)
        losses = {s.fingerprint: s.metrics["loss"] for s in (*self.scores.values(), *self.replaced)}
        copies = best.checkpoints_in(str(self.results), HUGGING_FACE)
        assert not any(map(shared_files, copies))
        return {
            os.path.relpath(each.path, self.results / "best"): losses[HUGGING_FACE.identify(each)]
            for each in copies
        }

    def ranking(self):
        return {each.path: each.value for each in best.read_ranking(f"{self.results}/best").kept}


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")


def test_a_step_that_is_used_again_competes_with_its_first_holder(run):
    for step, loss, kept in [
        (100, 0.5, {"checkpoint-100": 0.5}),
        (200, 0.2, {"checkpoint-100": 0.5, "checkpoint-200": 0.2}),
        (200, 0.9, {"checkpoint-100": 0.5, "checkpoint-200": 0.2}),
        (200, 0.3, {"checkpoint-200": 0.2, "resumed-1/checkpoint-200": 0.3}),
        (200, 0.1, {"checkpoint-200": 0.2, "resumed-2/checkpoint-200": 0.1}),
        (300, 0.15, {"checkpoint-200": 0.1, "checkpoint-300": 0.15}),
    ]:
        run.save(step, loss)
        assert run.keep(2) == run.ranking() == kept
    assert sorted(os.listdir(run.results / "best")) == [*kept, "ranking.json"]


def test_a_copy_that_fails_loses_nothing_and_is_made_later(run, monkeypatch):
    def full(source, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    run.save(100, 0.5)
    run.keep(1)
    run.save(100, 0.1)
    with monkeypatch.context() as patches, pytest.raises(OSError, match="No space"):
        patches.setattr(files, "copy", full)
        run.keep(1)
    assert run.ranking() == {"checkpoint-100": 0.5}
    assert (run.results / "best/checkpoint-100/model.safetensors").exists()
    assert run.keep(1) == run.ranking() == {"checkpoint-100": 0.1}


def test_a_kill_between_any_two_writes_leaves_the_best_kept(run, tmp_path, monkeypatch):
    run.save(100, 0.5)
    run.keep(1)
    run.save(100, 0.1)
    left_by_a_kill, move = [], files.move

    def copy_and_move(source, target):
        left_by_a_kill.append(shutil.copytree(run.path, tmp_path / str(len(left_by_a_kill))))
        move(source, target)

    with monkeypatch.context() as patches:
        patches.setattr(files, "move", copy_and_move)
        run.keep(1)
    assert len(left_by_a_kill) > 4
    for run.path in left_by_a_kill:
        run.results = run.path / "decoder_dev"
        assert best.checkpoints_in(str(run.results), HUGGING_FACE)
        assert set(run.keep(1).values()) == set(run.ranking().values()) == {0.1}


def test_hard_links_become_copies_and_one_that_was_written_through_loses_its_rank(run, caplog):
    directory, kept = run.results / "best", []
    for step, loss in ((100, 0.1), (200, 0.2)):
        name = place(run.save(step, loss), str(directory), HUGGING_FACE).name
        samples = run.scores[step].fingerprint.partition(".")[0]
        entry = {"name": name, "step": step, "value": loss, "fingerprint": samples}
        kept.append(entry | {"is_ours": True})
    rule = {"metric": "loss", "lower_is_better": True}
    stored = {"version": 1, "ranking": rule, "count": 2, "kept": kept}
    (directory / "ranking.json").write_text(json.dumps(stored))
    run.save(100, 0.9)

    best.make_safe(str(run.results), HUGGING_FACE)
    assert "the weights that scored 0.1 are lost" in caplog.text
    assert run.ranking() == {"checkpoint-200": 0.2}
    assert (directory / "overwritten-1/checkpoint-100/model.safetensors").exists()
    run.save(200, 0.8)
    assert run.keep(2) == run.ranking() == {"checkpoint-200": 0.2, "resumed-1/checkpoint-200": 0.8}


@pytest.mark.parametrize("has_its_note", [True, False])
def test_a_pin_that_was_written_through_is_dropped_at_the_next_start(run, tmp_path, has_its_note):
    pins = Pins(directory := str(tmp_path / "pins"), HUGGING_FACE)
    for step in (100, 200):
        pins.pin(run.save(step, 0.1))
        if not has_its_note:
            (tmp_path / "pins" / f".checkpoint-{step}.pin").unlink()
    time.sleep(0.03)  # File times advance in ticks.
    run.save(100, 0.9)
    shutil.rmtree(run.path)
    assert pins.is_written_through("checkpoint-100")
    assert not pins.is_written_through("checkpoint-200")
    assert [pin.step for pin in Pins(directory, HUGGING_FACE).all()] == [200]
    assert not (tmp_path / "pins" / "checkpoint-100").exists()


def test_pins_that_were_copied_with_new_times_are_kept(run, tmp_path):
    Pins(str(tmp_path / "pins"), HUGGING_FACE).pin(run.save(100, 0.1))
    shutil.copytree(tmp_path / "pins", tmp_path / "moved", copy_function=shutil.copy)
    assert Pins(str(tmp_path / "moved"), HUGGING_FACE).get("checkpoint-100")


def test_a_server_is_refused_its_pin_once_that_is_written_through(run, tmp_path):
    store = PinStore(directory := str(tmp_path / "pins"), HUGGING_FACE)
    first, second = (store.pin(run.save(step, 0.1)) for step in (100, 200))
    assert store.pin(first) == first
    run.save(100, 0.9)
    with pytest.raises(BadCheckpointError, match="checkpoint-100 has been overwritten in place"):
        store.pin(first)
    assert store.all() == [second]
    run.save(200, 0.9)
    assert PinStore(directory, HUGGING_FACE).all() == [] == os.listdir(directory)
