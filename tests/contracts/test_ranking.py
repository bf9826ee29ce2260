"""Every command means the same by "best", and `best/` loses nothing that may be wanted."""

import errno
import json
import shutil

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from predictor import Predictor, files
from predictor.checkpoints import scores
from predictor.checkpoints.best import BestCheckpoints
from predictor.checkpoints.find import Finder
from predictor.checkpoints.layouts.bundle import BUNDLE, fingerprint
from predictor.checkpoints.rank import RankingError
from runner.report.read import read_report
from tests.processes import decoder
from tests.runner.predict.support import write_rows
from tests.runner.serve.servers import delete, new_run, save, serving

METRICS = {
    1: {"wer": 0.5, "bleu": 0.9},
    2: {"wer": 0.1, "bleu": 0.2},
    3: {"wer": 0.3, "bleu": 0.4},
    4: {"wer": 0.9, "bleu": 0.3},
}


class Scored:
    """A run whose decoder has scored every checkpoint."""

    def __init__(self, directory):
        self.run, self.results = new_run(directory), directory / "decoder_dev"
        self.best = self.results / "best"
        self.results.mkdir()
        self.scores = {}
        for step, metrics in METRICS.items():
            self.add(step, metrics)

    def add(self, step, metrics, value=None):
        prefix = save(self.run / "train", step, value)
        self.scores[step] = score = scores.Score(step, step, metrics, fingerprint(str(prefix)))
        (self.results / scores.record_file(step)).write_text(scores.record_text(score))
        (self.results / scores.score_file(step)).write_text(scores.score_text(metrics.items()))

    def keep(self, metric, count=1, lower=None):
        """What a decoder does at its start. Returns the steps in best/."""
        best = BestCheckpoints(str(self.results), metric, lower, count, BUNDLE)
        best.update(self.scores, Finder(str(self.run / "train")).scan())
        return [each.step for each in Finder(str(self.best)).scan()]

    def clean_up(self, *steps):
        for step in steps:
            delete(self.run / "train", step)


@pytest.fixture
def scored(tmp_path):
    return Scored(tmp_path / "run")


@pytest.mark.parametrize(
    "metric, lower, step",
    [("wer", None, 2), ("bleu", None, 1), ("wer", False, 4), ("bleu", True, 2)],
)
def test_the_direction_that_the_decoder_takes_is_everyones(scored, metric, lower, step):
    assert scored.keep(metric, lower=lower) == [step]
    scored.clean_up(1, 2)
    (curve,) = read_report(str(scored.run), metrics=[metric]).curves
    assert curve.best == step
    for follow in ("best", f"best:{metric}"):
        with serving(f"--ckpt_dir={scored.run}", f"--follow={follow}") as server:
            assert server.ask() == (step, step)
        with Predictor(scored.run, follow=follow, registry=CollectorRegistry()) as predictor:
            assert predictor.Run("y", x=[[1, 1]])[0, 0] == 3 * step


def test_without_a_decoders_word_the_name_decides_aloud_and_a_flag_overrides(scored, caplog):
    caplog.set_level("INFO", "predictor")
    with serving(f"--ckpt_dir={scored.run}", "--follow=best:wer") as server:
        assert server.ask() == (2, 2)
    assert "the lowest wer (to judge by its name; --nobest_lower_is_better" in caplog.text
    with serving(
        f"--ckpt_dir={scored.run}", "--follow=best:wer", "--nobest_lower_is_better"
    ) as server:
        assert server.ask() == (4, 4)


def test_given_the_best_directory_a_job_says_which_is_best_and_can_take_it(scored, tmp_path):
    assert scored.keep("wer", 2) == [2, 3]
    rows = write_rows(tmp_path / "in.jsonl", [[1, 1]])
    graph = scored.run / "inference_graphs" / "inference.pb"
    flags = (
        f"--ckpt_dir={scored.best}",
        f"--inference_graph={graph}",
        f"--input={rows}",
        "--output=-",
    )
    newest, best = decoder("predict", *flags), decoder("predict", *flags, "--follow=best")
    assert "but ckpt-00000002 has the lowest wer; --follow best takes that" in newest.stderr
    assert [json.loads(done.stdout)["outputs"]["y"][0] for done in (newest, best)] == [9, 6]


def test_a_better_checkpoint_displaces_only_what_the_same_rule_kept(scored, caplog):
    caplog.set_level("INFO", "predictor")
    assert scored.keep("wer", 2) == [2, 3]
    scored.add(5, {"wer": 0.2, "bleu": 0})
    assert scored.keep("wer", 2) == [2, 5]
    assert "removed ckpt-00000003" in caplog.text


@pytest.mark.parametrize(
    "rule, steps", [(("bleu", 2), [2, 3, 4]), (("wer", 2, False), [2, 3, 4]), (("wer", 1), [2, 3])]
)
def test_a_changed_rule_deletes_nothing(scored, rule, steps):
    assert scored.keep("wer", 2) == [2, 3]
    scored.clean_up(1, 2, 3)
    assert scored.keep(*rule) == steps
    scored.add(5, {"wer": 0.05 if rule == ("wer", 1) else 2, "bleu": 2})
    assert {2, 3, 5} <= set(scored.keep(*rule))


def test_a_failed_read_or_a_lost_score_deletes_nothing(scored, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    assert scored.keep("wer", 2) == [2, 3]
    scored.clean_up(2, 3)
    with monkeypatch.context() as patches:
        patches.setattr(files, "read_bytes", fail)
        assert scored.keep("wer", 2) == [2, 3]
    del scored.scores[2], scored.scores[3]
    assert scored.keep("wer", 2) == [2, 3]
    (scored.best / "ranking.json").write_text("{")
    with pytest.raises(RankingError, match=r"cannot read .*ranking.json"):
        scored.keep("wer", 2)


def test_whatever_else_lies_in_the_best_directory_stays(scored):
    scored.keep("wer")
    (scored.best / "notes.txt").write_text("mine")
    (scored.best / "decoder_test").mkdir()
    shutil.copy(
        scored.best / "ckpt-00000002.data-00000-of-00001",
        scored.best / "half-7.data-00000-of-00001",
    )
    save(scored.best, 77)
    scored.add(5, {"wer": 0})
    assert scored.keep("wer") == [5, 77]
    assert {"notes.txt", "decoder_test", "half-7.data-00000-of-00001"} < {
        p.name for p in scored.best.iterdir()
    }


def test_worse_weights_under_a_kept_name_do_not_replace_it(scored):
    scored.keep("wer")
    kept = fingerprint(str(scored.best / "ckpt-00000002"))
    scored.add(2, {"wer": 0.2}, value=20)
    assert scored.keep("wer") == [2] and fingerprint(str(scored.best / "ckpt-00000002")) == kept
    scored.add(2, {"wer": 0.05}, value=30)
    assert scored.keep("wer") == [2] and fingerprint(str(scored.best / "ckpt-00000002")) != kept


def test_neither_an_infinite_score_nor_infinite_weights_are_best(scored):
    scored.add(5, {"bleu": np.inf})
    scored.add(6, {"bleu": 1}, value=np.inf)
    assert scored.keep("bleu") == [1]
