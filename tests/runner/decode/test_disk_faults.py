"""Kills, full disks and poor file systems: no score is wrong, half written or written twice."""

import contextlib
import errno
import os
import resource
import shutil

import pytest

from heartbeat.errors import BadInputError
from predictor import files
from predictor.checkpoints import restore
from runner.decode.lingvo import session
from tests import runs
from tests.runner.decode import support
from tests.runner.decode.support import STEPS, UNFINISHED, once, qualities, running


def assert_recorded_once(log_dir, expected):
    directory = log_dir / "decoder_dev"
    assert qualities(log_dir) == expected
    assert support.processed(directory) == support.event_steps(directory) == list(expected)
    for step in expected:
        assert len(support.pickled_outputs(directory, step)) == 297
        assert len(support.output_keys(directory, step)) == 297
    assert not list(directory.glob("*.partial"))


def test_a_kill_between_any_two_writes_is_made_good_by_a_restart(tmp_path, expected, monkeypatch):
    log_dir = runs.new_run(support.DIGITS, tmp_path / "run", slice(1))
    once(log_dir)
    runs.copy_checkpoint(support.digits_checkpoints()[1], log_dir / "train")
    left_by_a_kill, move = [], files.move

    def copy_and_move(source, target):
        left_by_a_kill.append(shutil.copytree(log_dir, tmp_path / str(len(left_by_a_kill))))
        move(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(files, "move", copy_and_move)
        once(log_dir)

    assert len(left_by_a_kill) == 7
    for copy in left_by_a_kill:
        assert list(qualities(copy)) == [1]
        assert once(copy).scored == 1
        assert_recorded_once(copy, {step: expected[step] for step in STEPS[:2]})


@contextlib.contextmanager
def files_no_longer_than(size):
    """The kernel then fails writes part of the way through, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_holds_a_checkpoint_until_there_is_room(empty_run, expected, tmp_path):
    first, second, third, _ = support.digits_checkpoints()
    runs.copy_checkpoint(first, empty_run / "train")
    staged = runs.copy_checkpoint(second, tmp_path / "staged")
    with running(empty_run) as job:
        job.wait_for_steps(1)
        with files_no_longer_than(20_000):
            for path in (support.data_file(staged), staged.with_suffix(".index")):
                path.rename(empty_run / "train" / path.name)
            job.wait_for_rejection(31, "cannot write to")
            assert list(qualities(empty_run)) == [1]
            support.delete(empty_run / "train" / second.name)
        runs.copy_checkpoint(third, empty_run / "train")
        job.wait_for_steps(1, 31, 61)
    assert_recorded_once(empty_run, {step: expected[step] for step in STEPS[:3]})


def test_with_an_output_dir_the_run_is_only_read(run, expected, tmp_path):
    def state():
        return {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))}

    before = state()
    for path in before:
        path.chmod(0o555)
    once(run, output_dir=tmp_path / "out", keep_best=1, best_metric="accuracy")
    assert state() == before
    assert_recorded_once(tmp_path / "out", expected)


def test_an_output_that_cannot_be_written_suggests_another(run):
    (run / "decoder_dev").touch()
    with pytest.raises(BadInputError, match=r"cannot write to .* pass another --output_dir"):
        once(run)


def test_a_file_system_without_links_or_rename_works(run, expected, monkeypatch):
    def no_rename(*_, **__):
        raise OSError(errno.ENOSYS, "rename")

    def no_link(*_):
        raise PermissionError("link")

    monkeypatch.setattr(os, "replace", no_rename)
    monkeypatch.setattr(os, "link", no_link)
    once(run, keep_best=1, best_metric="accuracy")
    assert_recorded_once(run, expected)
    assert len(list((run / "decoder_dev" / "best").glob("*.index"))) == 1

    # There, a kill can leave half a score file.
    score = run / "decoder_dev" / "score-00000091.txt"
    score.write_bytes(score.read_bytes()[:-2])
    assert list(qualities(run)) == STEPS[:3]
    assert once(run).scored == 1
    assert_recorded_once(run, expected)


@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_a_checkpoint_that_changes_during_its_restore_is_not_scored(run, monkeypatch, change):
    first, second, *_ = runs.checkpoints(run)

    @contextlib.contextmanager
    def opened_then_changed(prefix, wanted, casts):
        with restore.opened(prefix, wanted) as checkpoint:
            if prefix.endswith("31"):
                support.delete(second)
                if change == "replaced":
                    runs.copy_checkpoint(first, run / "train", step=31)
            yield checkpoint

    monkeypatch.setattr(session, "opened", opened_then_changed)
    assert once(run, max_pinned=0).failed == 1
    assert list(qualities(run)) == [1, 61, 91]


def test_a_trainer_that_restarts_from_an_earlier_step_is_scored_again(run, expected):
    with running(run, override=UNFINISHED) as job:
        job.wait_for_steps(*STEPS)
        for step in (45, 61):
            support.write_checkpoint(run / "train", step, like=1)
        job.wait_for_steps(*STEPS, 45, 61)
    assert qualities(run) == {**expected, 45: expected[1], 61: expected[1]}
    assert sorted(support.processed(run / "decoder_dev")) == [1, 31, 45, 61, 91]
