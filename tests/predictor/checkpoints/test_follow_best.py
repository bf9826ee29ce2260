"""`best` is the best content ever scored, whatever has become of its step in the run."""

import shutil
import zipfile

import pytest

from predictor.checkpoints import scores
from predictor.checkpoints.best import BestCheckpoints
from predictor.checkpoints.choose import Policy
from predictor.checkpoints.find import Finder
from predictor.checkpoints.follow import layout_for, pick
from predictor.checkpoints.layouts.recognise import recognise
from tests.predictor.checkpoints import folders
from tests.runner.serve import servers


def hugging_face(run, step, value):
    folders.save(run / f"checkpoint-{step}", folders.weights(value), step, age=60)


def bundle(run, step, value):
    servers.save(run / "train", step, value)


def keras_file(name):
    def save(run, step, value):
        with zipfile.ZipFile(run / name.format(step=step, value=value), "w") as archive:
            archive.writestr("weights", str(value))

    return save


def orbax(run, step, value):
    folders.write(run / str(step) / "array", value, age=60)
    folders.write(run / str(step) / "_CHECKPOINT_METADATA", {"commit_timestamp_nsecs": 1}, age=60)


def saved_model(run, step, value):
    folders.write(run / str(step) / "variables" / "variables.data-00000-of-00001", value, age=60)
    folders.write(run / str(step) / "saved_model.pb", "graph", age=60)


class ScoredRun:
    """Leaves what a decoder with --keep_best=2 leaves."""

    def __init__(self, run, save):
        self.run, self.save, self.results = run, save, run / "decoder_dev"
        self.results.mkdir()
        self.losses = {}
        """By fingerprint."""

    def add(self, step, loss, keeps_the_record=True):
        self.save(self.run, step, loss)
        layout = recognise(str(self.run))
        found = Finder(layout.locate(str(self.run)).train_dir, None, layout).scan()
        (fingerprint,) = set(map(layout.identify, found)) - set(self.losses)
        self.losses[fingerprint] = loss
        record = self.results / scores.record_file(step)
        if record.exists() and keeps_the_record:
            record.rename(record.with_name(scores.replaced_file(record.name, fingerprint)))
        score = scores.Score(step, step, {"loss": loss, "wer": loss}, fingerprint)
        record.write_text(scores.record_text(score))
        (self.results / scores.score_file(step)).write_text(f"loss: {loss}\nwer: {loss}")
        read = scores.ScoreDirectory(str(self.results))
        best = BestCheckpoints(str(self.results), "loss", None, 2, layout)
        best.update(read.scan(), found, read.replaced)

    def delete_checkpoints(self):
        for path in set(self.run.iterdir()) - {self.results}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def loss_of(self, follow, path=None):
        path, policy = str(path or self.run), Policy.parse(follow)
        layout = layout_for(path, policy)
        return self.losses[layout.identify(pick(path, policy, layout))]


@pytest.mark.parametrize(
    "save",
    [
        *(hugging_face, bundle, orbax, saved_model),
        *(keras_file("epoch-{step}.keras"), keras_file("epoch-{step}-{value}.keras")),
    ],
    ids=["Hugging Face", "bundle", "Orbax", "SavedModel", "Keras", "Keras with a loss"],
)
def test_the_best_is_found_after_it_is_overwritten_and_after_it_is_deleted(tmp_path, save):
    run = ScoredRun(tmp_path, save)
    for step, loss in ((1, 0.5), (2, 0.25), (2, 0.875), (3, 0.75)):
        run.add(step, loss)
    assert run.loss_of("best") == run.loss_of("best:wer") == 0.25
    run.add(2, 0.125)
    run.add(2, 0.625)
    run.delete_checkpoints()
    assert run.loss_of("best") == run.loss_of("best:wer") == 0.125
    assert run.loss_of("best", run.results / "best") == 0.125


def test_the_best_is_found_where_only_the_ranking_still_has_its_score(tmp_path):
    run = ScoredRun(tmp_path, hugging_face)
    run.add(1, 0.5)
    run.add(2, 0.25)
    run.add(2, 0.875, keeps_the_record=False)
    assert run.loss_of("best:loss") == 0.25


def test_a_final_model_left_in_the_root_does_not_hide_the_best(tmp_path):
    run = ScoredRun(tmp_path, hugging_face)
    run.add(1, 0.5)
    run.delete_checkpoints()
    folders.save(tmp_path, folders.weights(9), age=30)
    assert run.loss_of("best") == run.loss_of("1") == 0.5
