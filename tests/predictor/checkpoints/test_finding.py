"""Finding and choosing checkpoints."""

import math

from predictor import files
from predictor.checkpoints import choose
from predictor.checkpoints.find import Finder
from predictor.checkpoints.layouts import Checkpoint
from predictor.checkpoints.rank import Ranking


def touch(directory, step):
    for suffix in ("index", "data-00000-of-00001"):
        (directory / f"ckpt-{step:08d}.{suffix}").touch()


def test_only_checkpoints_are_found_and_in_the_order_of_their_steps(tmp_path):
    for step in (100_000_000, 99_999_999, 2):
        touch(tmp_path, step)
    for name in ("checkpoint", "ckpt-7.meta", "._ckpt-8.index", "ckpt-9.index.tempstate1"):
        (tmp_path / name).touch()
    (tmp_path / "ckpt-00000010_temp").mkdir()
    assert [found.step for found in Finder(str(tmp_path)).scan()] == [2, 99_999_999, 100_000_000]


def test_a_further_scan_looks_at_few_files_however_many_there_are(tmp_path, monkeypatch):
    for step in range(500):
        touch(tmp_path, step)
    finder, looked_at, stamp = Finder(str(tmp_path)), [], files.stamp
    finder.scan()
    monkeypatch.setattr(files, "stamp", lambda path: looked_at.append(path) or stamp(path))
    touch(tmp_path, 500)
    assert len(finder.scan()) == 501
    assert len(looked_at) < 100

    (tmp_path / "ckpt-00000250.index").write_text("rewritten in place")
    assert any(finder.scan()[250].stamps[1][1] for _ in range(50))


def test_a_rejected_checkpoint_waits_ever_longer_unless_it_changes():
    seen, changed = Checkpoint(1, "ckpt-1"), Checkpoint(1, "ckpt-1", (("index", 1, 1),))
    rejection, delays = None, []
    for _ in range(60):
        rejection = choose.reject(seen, "damaged", 0, rejection)
        delays.append(rejection.retry_at)
    assert (delays[:3], delays[-2:]) == ([1, 2, 4], [1800, math.inf])
    assert [rejection.bars(each, 1e9) for each in (seen, changed)] == [True, False]


def test_the_earlier_step_wins_a_tie_and_only_finite_values_rank():
    scores = {1: 0.5, 2: math.nan, 3: 0.9, 4: 0.9, 5: math.inf, 6: -math.inf}
    assert Ranking("m", False).best_first(scores) == [3, 4, 1]
    assert Ranking("m", True).best_first(scores) == [1, 3, 4]
