"""Which checkpoints are decoded, from where, and what becomes of bad ones."""

import gc
import os
import shutil
from pathlib import Path

import pytest
import tensorflow as tf

from heartbeat.errors import BadInputError
from tests import runs
from tests.runner.decode import support
from tests.runner.decode.support import (
    STEPS,
    UNFINISHED,
    data_file,
    delete,
    once,
    qualities,
    running,
)


@pytest.mark.parametrize("name", ["run [1]", "a\\b*?", "ünï 'code' %s\n"])
def test_relative_paths_with_odd_characters_work(tmp_path, monkeypatch, expected, name):
    runs.new_run(support.DIGITS, tmp_path / name, slice(2))
    monkeypatch.chdir(tmp_path)
    assert once(name).scored == 2
    assert qualities(tmp_path / name) == {step: expected[step] for step in STEPS[:2]}
    assert once(name).scored == 0


@pytest.mark.parametrize(
    ("path", "steps"),
    [("train/", STEPS), ("train/ckpt-00000031", [31]), ("train/ckpt-00000061.index", [61])],
)
def test_the_train_directory_or_one_checkpoint_can_be_named(run, path, steps):
    once(f"{run}/{path}")
    assert list(qualities(run)) == steps


def test_a_file_system_other_than_the_local_one_works(run, expected):
    for path in (run / "train").iterdir():
        tf.io.gfile.makedirs("ram://decoded/train")
        tf.io.gfile.copy(str(path), f"ram://decoded/train/{path.name}", overwrite=True)
    assert once("ram://decoded").scored == 4
    assert qualities("ram://decoded") == expected
    tf.io.gfile.rmtree("ram://decoded")


def test_sharded_checkpoints_and_long_steps_work(empty_run, expected):
    reader = tf.train.load_checkpoint(str(support.digits_checkpoints()[-1]))
    weights = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    names = sorted(weights)
    for step in (99_999_999, 1_234_567_890):
        weights["global_step"] = tf.constant(step, tf.int64)
        parts = [f"{empty_run}/part{i}" for i in range(2)]
        for prefix, its in zip(parts, (names[::2], names[1::2]), strict=True):
            tf.raw_ops.SaveV2(
                prefix=prefix,
                tensor_names=its,
                shape_and_slices=[""] * len(its),
                tensors=[weights[name] for name in its],
            )
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts,
            destination_prefix=f"{empty_run}/train/ckpt-{step}",
            delete_old_dirs=False,
        )
    shard = empty_run / "train" / "ckpt-1234567890.data-00001-of-00002"
    shard.rename(empty_run / "aside")
    assert once(empty_run).failed == 1

    (empty_run / "aside").rename(shard)
    assert once(empty_run).failed == 0
    assert qualities(empty_run) == {99_999_999: expected[91], 1_234_567_890: expected[91]}
    assert support.processed(empty_run / "decoder_dev") == [99_999_999, 1_234_567_890]


def test_latest_skips_the_backlog_but_falls_back_from_a_damaged_one(run):
    data_file(runs.checkpoints(run)[-1]).write_bytes(b"")
    once(run, latest_only=True)
    assert list(qualities(run)) == [61]


def test_latest_follows_a_trainer_that_restarts_from_an_earlier_step(run):
    with running(run, override=UNFINISHED, latest_only=True) as job:
        job.wait_for_steps(91)
        runs.copy_checkpoint(support.digits_checkpoints()[1], run / "train", step=40)
        job.wait_for_steps(91, 40)


def test_load_checkpoint_from_names_the_only_one(run):
    prefix = runs.checkpoints(run)[1]
    with running(run, override=f"task.eval.load_checkpoint_from:'{prefix}'") as job:
        assert job.outcome().scored == 1
    assert list(qualities(run)) == [31]
    with pytest.raises(BadInputError, match="load_checkpoint_from names no checkpoint"):
        once(run, override=f"task.eval.load_checkpoint_from:'{prefix}9'")


def test_damaged_checkpoints_are_never_scored_and_block_no_others(run, expected, caplog):
    first, second, third, _ = runs.checkpoints(run)
    data_file(first).write_bytes(data_file(first).read_bytes()[:1000])
    data = bytearray(data_file(second).read_bytes())
    data[::97] = bytes(byte ^ 1 for byte in data[::97])
    data_file(second).write_bytes(data)
    third.with_suffix(".index").write_bytes(b"not an index")

    outcome = once(run)

    assert (outcome.scored, outcome.failed) == (1, 3)
    assert qualities(run) == {91: expected[91]}
    assert support.processed(run / "decoder_dev") == [91]
    for words in ("00000001 is cut short", "00000031 is damaged", "00000061 is unreadable"):
        assert words in caplog.text


def test_rejected_checkpoints_leave_no_file_open(run):
    for prefix in runs.checkpoints(run):
        data_file(prefix).write_bytes(bytes(data_file(prefix).stat().st_size))
    gc.disable()
    try:
        assert once(run).failed == 4
        assert not [fd for fd in Path("/proc/self/fd").iterdir() if str(run) in str(fd.resolve())]
    finally:
        gc.enable()


def test_a_copy_that_arrives_index_first_is_scored_once_it_is_whole(empty_run, expected):
    source = support.digits_checkpoints()[1]
    data = data_file(source).read_bytes()
    target = empty_run / "train" / data_file(source).name
    with running(empty_run) as job:
        shutil.copy(source.with_suffix(".index"), empty_run / "train")
        job.wait_for_rejection(31, "no data file")
        # The last bytes are the optimizer's, which a decoder never reads.
        target.write_bytes(data[:-4])
        job.wait_for_rejection(31, "cut short")
        assert not qualities(empty_run)
        with target.open("ab") as file:
            file.write(data[-4:])
        job.wait_for_steps(31)
        job.wait_for(lambda: not job.rejections())
    assert qualities(empty_run) == {31: expected[31]}


def test_a_checkpoint_that_becomes_readable_without_changing_is_picked_up(empty_run, expected):
    first, second = support.digits_checkpoints()[:2]
    runs.copy_checkpoint(first, empty_run / "train")
    data = data_file(runs.copy_checkpoint(second, empty_run / "train"))
    content, status = data.read_bytes(), data.stat()

    def rewrite(new):
        with data.open("r+b") as file:
            file.write(new)
        os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))

    rewrite(bytes(len(content)))
    with running(empty_run) as job:
        job.wait_for_rejection(31, "damaged")
        job.wait_for(lambda: job.metric("decoder_checkpoint_lag_steps") == 30)
        assert job.metric("decoder_checkpoints_rejected") == 1
        rewrite(content)
        job.wait_for_steps(1, 31)
        job.wait_for(lambda: job.metric("decoder_checkpoint_lag_steps") == 0)
        assert (
            job.metric("decoder_score", dataset="dev", metric="accuracy")
            == expected[31]["accuracy"]
        )


def test_a_checkpoint_overwritten_under_its_name_is_scored_again(empty_run, expected):
    first, *_, last = support.digits_checkpoints()
    runs.copy_checkpoint(first, empty_run / "train")
    with running(empty_run, override=UNFINISHED) as job:
        job.wait_for_steps(1)
        runs.copy_checkpoint(last, empty_run / "train", step=1)
        job.wait_for_steps(1, 1)
    assert qualities(empty_run) == {1: expected[91]}
    # Touching it changes no weights.
    runs.copy_checkpoint(last, empty_run / "train", step=1)
    assert once(empty_run).scored == 0


@pytest.mark.parametrize("hard_links", [True, False])
def test_waiting_checkpoints_outlive_the_trainers_clean_up_within_the_bound(
    run, trap, expected, monkeypatch, hard_links
):
    def refuse(*_):
        raise PermissionError("this file system has no hard links")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    pinned = STEPS[:3] if hard_links else STEPS[:2]
    trap.write_text("post_process wait")
    with running(run, model="case_decode.Trapped", max_pinned=3) as job:
        job.wait_for(trap.with_suffix(".reached").exists)
        for prefix in runs.checkpoints(run):
            delete(prefix)
        job.wait_for(lambda: job.monitor.backlogs()["dev"].waiting == pinned)
        trap.unlink()
        job.wait_for_steps(*pinned)
        job.wait_for(lambda: not list((run / "decoder_dev" / ".pinned").iterdir()))
    assert qualities(run) == {step: expected[step] for step in pinned}
    assert job.outcome().failed == 4 - len(pinned)


def worst_first(expected):
    """Which step scores best depends on the stack and the processor that trained the model."""
    return sorted(STEPS, key=lambda step: (expected[step]["accuracy"], step))


def test_the_best_checkpoint_stays_loadable_past_clean_up_and_a_restart(empty_run, expected):
    ranked, prefixes = worst_first(expected), support.digits_checkpoints()
    worst, middling, _, best = (prefixes[STEPS.index(step)] for step in ranked)
    arrivals = [worst, best, middling, worst, middling, worst]
    options = {"override": UNFINISHED, "keep_best": 1, "best_metric": "accuracy"}
    for steps in ([1, 2, 3], [4, 5, 6]):
        with running(empty_run, **options) as job:
            for step in steps:
                runs.copy_checkpoint(arrivals[step - 1], empty_run / "train", step)
                job.wait_for(lambda: step in job.scored_steps)  # noqa: B023
                for old in runs.checkpoints(empty_run)[:-2]:
                    delete(old)
        assert job.scored_steps == steps

    kept = empty_run / "decoder_dev" / "best"
    assert [path.name for path in kept.glob("*.index")] == ["ckpt-00000002.index"]
    once(kept, output_dir=empty_run / "again")
    assert qualities(empty_run / "again") == {2: expected[ranked[-1]]}


def test_lower_can_be_better_and_an_unknown_metric_lists_the_real_ones(run, expected):
    with pytest.raises(BadInputError, match=r"use one of: accuracy, .*max_logit"):
        once(run, keep_best=2, best_metric="acuracy")
    once(run, keep_best=2, best_metric="accuracy", best_lower_is_better=True)
    kept = sorted(path.stem for path in (run / "decoder_dev" / "best").glob("*.index"))
    assert kept == sorted(f"ckpt-{step:08d}" for step in worst_first(expected)[:2])
