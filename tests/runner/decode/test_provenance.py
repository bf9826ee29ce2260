"""A directory's scores are of one run, made one way."""

import errno
import hashlib
import json
import os
import shutil

import case_common
import pytest

from heartbeat.errors import BadInputError, TransientError
from predictor import files
from predictor.checkpoints import scores
from runner.cli.main import exit_code
from runner.decode import data_files
from runner.decode.provenance import Provenance
from runner.startup import StartupSettings
from tests import runs
from tests.runner.decode import support
from tests.runner.decode.support import once, qualities, running

TANH = "task.extract.activation:TANH"


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_other_params_are_named_and_refused_and_rescore_sets_the_old_scores_aside(run, expected):
    once(run, keep_best=1, best_metric="accuracy")
    results = run / "decoder_dev"
    before, kept = contents(results), set(results.glob("best/*.index"))
    words = (
        r"task.extract.activation was 'RELU' and is 'TANH'. Pass another --output_dir, or --rescore"
    )
    with pytest.raises(BadInputError, match=words):
        once(run, override=TANH)
    assert contents(results) == before

    options = {"override": TANH, "rescore": True, "keep_best": 1, "best_metric": "max_logit"}
    assert once(run, **options).scored == 4
    assert qualities(run)[91] != expected[91]
    aside = scores.ScoreDirectory(str(results / "superseded-1")).scan()
    assert {step: score.quality for step, score in aside.items()} == expected
    assert "'RELU'" in (results / "superseded-1" / "params.txt").read_text()
    assert kept <= set(results.glob("best/*.index"))
    now = scores.ScoreDirectory(str(results)).scan()[91]
    assert now.engine == "session" and now.params != aside[91].params
    assert once(run, **options).scored == 0


def test_data_that_has_moved_goes_on_and_other_data_is_refused(run, tmp_path, expected):
    def at(path):
        return f"input.path:{path};{support.UNFINISHED}"

    first, moved, other = (tmp_path / name / "digits.npz" for name in ("first", "moved", "other"))
    first.parent.mkdir()
    shutil.copy(case_common.data_file("digits.npz", None), first)
    once(run, override=at(first))
    examples = (run / "decoder_dev" / "examples.tfrecord").stat().st_mtime_ns
    shutil.copytree(first.parent, other.parent)
    other.write_bytes(other.read_bytes() + b"more")
    first.parent.rename(moved.parent)
    with pytest.raises(BadInputError, match=f"input.path was '{first}' and is '{other}'"):
        once(run, override=at(other))
    support.write_checkpoint(run / "train", 100)
    assert once(run, override=at(moved)).scored == 1 and qualities(run)[100] == expected[91]
    assert (run / "decoder_dev" / "examples.tfrecord").stat().st_mtime_ns == examples


@pytest.mark.parametrize(
    "before, now, differs",
    [
        ("task.train.max_steps : 1", "task.train.max_steps : 2", False),
        ("cluster.logdir : '/a'", "cluster.logdir : '/b'", False),
        ("task.f : <function f at 0x7f1>", "task.f : <function f at 0x7f2>", False),
        ("task.old : 1", "task.new : 2", False),
        ("task.train.ema_decay : 0.0", "task.train.ema_decay : 0.9", True),
        (
            "task.decoder.beam_search.num_hyps_per_beam : 4",
            "task.decoder.beam_search.num_hyps_per_beam : 8",
            True,
        ),
        ("task.text : 'a\nb'", "task.text : 'a\nc'", True),
        (
            "input.file_pattern : 'text:/gone/dev-*'",
            "input.file_pattern : 'text:HERE/dev-*'",
            False,
        ),
        (
            "input.file_pattern : 'text:/gone/dev-*'",
            "input.file_pattern : 'text:HERE/test-*'",
            True,
        ),
        ("input.file_pattern : 'text:HERE/test-0'", "input.file_pattern : 'text:HERE/dev-0'", True),
    ],
)
def test_what_counts_as_a_change_in_a_directory_with_only_lingvos_params(
    before, now, differs, tmp_path
):
    for name in ("dev-0", "test-0"):
        (tmp_path / name).write_text(name)
    (tmp_path / "params.txt").write_text(before.replace("HERE", str(tmp_path)))
    assert (
        bool(Provenance(now.replace("HERE", str(tmp_path))).differences(str(tmp_path))) == differs
    )


@pytest.mark.parametrize("step", [91, 500], ids=["the same step", "another step"])
def test_a_second_run_is_refused_and_a_moved_one_is_not(run, tmp_path, expected, step):
    out, other = tmp_path / "out", runs.new_run(support.DIGITS, tmp_path / "other", slice(0))
    once(run, output_dir=out)
    support.write_checkpoint(other / "train", step, like=31)
    before = contents(out)
    with pytest.raises(BadInputError, match=f"are of another run, {run}/train"):
        once(other, output_dir=out)
    assert contents(out) == before
    moved = run.rename(tmp_path / "moved")
    support.write_checkpoint(moved / "train", 100)
    assert once(moved, output_dir=out).scored == 1
    assert once(other, output_dir=out, rescore=True).scored == 1
    assert qualities(out) == {step: expected[31]}


def test_a_second_run_that_is_still_empty_is_refused_at_its_first_checkpoint(
    run, tmp_path, expected
):
    out, other = tmp_path / "out", runs.new_run(support.DIGITS, tmp_path / "other", slice(0))
    once(run, output_dir=out)
    with running(other, output_dir=out) as job:
        job.wait_for(lambda: not job.monitor.health.holds() and job.monitor.facts().get("engine"))
        support.write_checkpoint(other / "train", 1)
        with pytest.raises(BadInputError, match="another run"):
            job.outcome()
    assert qualities(out) == expected


def test_data_that_changes_under_its_path_is_refused_at_a_start_and_in_a_running_job(run, tmp_path):
    data = shutil.copy(case_common.data_file("digits.npz", None), tmp_path / "digits.npz")
    override, words = (
        f"input.path:{data};{support.UNFINISHED}",
        "which input.path names, has changed",
    )
    with running(run, override=override) as job:
        job.wait_for_steps(*support.STEPS)
        data.write_bytes(data.read_bytes() + b"more")
        support.write_checkpoint(run / "train", 100)
        with pytest.raises(BadInputError, match=words):
            job.outcome()
    with pytest.raises(BadInputError, match=words):
        once(run, override=override)
    assert list(qualities(run)) == support.STEPS


def scored_with(text, directory):
    provenance = Provenance(text)
    directory.mkdir()
    (directory / "params.txt").write_text(provenance.text)
    (directory / "inputs.json").write_text(provenance.inputs_text)
    return provenance


@pytest.mark.parametrize("value", ["text:DATA/shards/dev-*", "DATA/shards/dev@20", "DATA"])
def test_one_byte_anywhere_in_the_data_counts_even_if_the_time_is_put_back(value, tmp_path):
    (shards := tmp_path / "data" / "shards").mkdir(parents=True)
    for number in range(20):
        (last := shards / f"dev-{number:02}").write_bytes(bytes(2 << 20 if number == 19 else 9))
    text, out = (
        f"input.file_pattern : '{value.replace('DATA', str(shards.parent))}'",
        tmp_path / "out",
    )
    provenance, before = scored_with(text, out), last.stat()
    last.touch()
    provenance.confirm(str(out))
    assert Provenance(text).differences(str(out)) is None

    last.write_bytes(last.read_bytes()[:-1] + b"1")
    os.utime(last, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "has changed" in Provenance(text).differences(str(out))
    with pytest.raises(BadInputError, match="has changed"):
        provenance.confirm(str(out))


def test_data_too_large_to_read_is_known_by_its_times(tmp_path, monkeypatch):
    monkeypatch.setattr(data_files, "_BYTES_READ_AT_MOST", 3)
    (data := tmp_path / "dev.txt").write_text("four")
    scored_with(text := f"input.path : '{data}'", out := tmp_path / "out")
    assert Provenance(text).differences(str(out)) is None
    os.utime(data, (1, 1))
    assert "has changed" in Provenance(text).differences(str(out))


def test_data_that_was_absent_at_one_start_is_still_known_at_the_next(tmp_path):
    (data := tmp_path / "dev.txt").write_text("old")
    scored_with(text := f"input.path : '{data}'", out := tmp_path / "out")
    data.unlink()
    meanwhile = Provenance(text)
    assert meanwhile.differences(str(out)) is None
    (out / "inputs.json").write_text(meanwhile.inputs_text)
    data.write_text("new")
    assert "has changed" in Provenance(text).differences(str(out))


@pytest.mark.parametrize(
    "param", ["input.separator : '.'", "input.root : 'HERE'", "input.cache_dir : 'HERE/cache'"]
)
def test_what_the_job_itself_writes_is_not_data(param, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cache").mkdir()
    (written := tmp_path / "cache" / "file").write_text("before")
    text = f"cluster.logdir : 'HERE/out'\n{param}".replace("HERE", str(tmp_path))
    scored_with(text, tmp_path / "out")
    written.write_text("after")
    assert Provenance(text).differences(str(tmp_path / "out")) is None


def test_version_1_of_the_inputs_file_still_tells_moved_data_from_other_data(tmp_path):
    digests = {"input.path": hashlib.sha256(b"3:old").hexdigest()[:32]}
    (tmp_path / "inputs.json").write_text(json.dumps({"version": 1, "digests": digests}))
    (tmp_path / "params.txt").write_text(f"input.path : '{tmp_path}/dev.txt'")
    for name in ("dev.txt", "moved.txt"):
        for content, differs in (("old", False), ("new", True)):
            (tmp_path / name).write_text(content)
            found = Provenance(f"input.path : '{tmp_path / name}'").differences(str(tmp_path))
            assert bool(found) == differs


def test_a_directory_of_version_1_goes_on_and_is_then_guarded_whole(run, tmp_path, expected):
    data = shutil.copy(case_common.data_file("digits.npz", None), tmp_path / "digits.npz")
    content = data.read_bytes()
    override = f"input.path:{data}"
    once(run, override=override)
    stored = run / "decoder_dev" / "inputs.json"
    sampled = hashlib.sha256(b"%d:%b" % (len(content), content[: 1 << 20])).hexdigest()[:32]
    stored.write_text(json.dumps({"version": 1, "digests": {"input.path": sampled}}))

    assert once(run, override=override).scored == 0
    assert qualities(run) == expected
    migrated = json.loads(stored.read_text())
    assert migrated["version"] == 2 and migrated["digests"]["input.path"] != sampled
    assert once(run, override=override).scored == 0
    stored.write_text(json.dumps(migrated | {"version": 3}))
    with pytest.raises(BadInputError, match="has a newer format"):
        once(run, override=override)


def test_an_address_in_a_param_is_never_opened(monkeypatch):
    monkeypatch.setattr(files, "glob", pytest.fail)
    assert json.loads(Provenance("task.hub : 'http://127.0.0.1/a'").inputs_text)["digests"] == {}


def test_a_checkpoint_that_its_trainer_marked_as_failed_is_not_scored(run, caplog):
    (run / "train" / "ckpt-00000091.failed").write_text("Checkpoint sanity check failed")
    assert (once(run).failed, list(qualities(run))) == (1, [1, 31, 61])
    assert "ckpt-00000091 failed its trainer's check" in caplog.text


def test_a_score_that_cannot_be_read_is_not_taken_for_absent(run, monkeypatch):
    once(run)
    before, real = contents(run / "decoder_dev"), files.open_to_read

    def failing(path):
        if path.endswith("record-00000091.json"):
            raise OSError(errno.EIO, "Input/output error")
        return real(path)

    monkeypatch.setattr(files, "open_to_read", failing)
    with pytest.raises(TransientError, match="Input/output error") as raised:
        once(run)
    assert exit_code(raised.value) == 75 and contents(run / "decoder_dev") == before


@pytest.mark.parametrize(
    "name, number", [("write_atomically", errno.ENOSPC), ("names_in", errno.EIO)]
)
def test_a_start_waits_out_a_full_disk_and_an_unreadable_run(run, monkeypatch, name, number):
    def fail(*arguments):
        raise OSError(number, "for now")

    with monkeypatch.context() as patches:
        patches.setattr(files, name, fail)
        with pytest.raises(TransientError):
            support.decode(support.settings(run, startup=StartupSettings(recovery_timeout=0.1)))
        with running(run) as job:
            job.wait_for(lambda: any("for now" in each for each in job.monitor.health.holds()))
            patches.undo()
            assert job.outcome().scored == 4


def test_the_only_copy_of_a_waiting_checkpoint_outlasts_a_failed_read(empty_run, monkeypatch):
    real, prefix = files.read_bytes, empty_run / "train" / "ckpt-00000005"

    def failing(path):
        if path.endswith(".index"):
            raise OSError(errno.EIO, "Input/output error")
        return real(path)

    with running(empty_run, override=support.UNFINISHED) as job:
        with monkeypatch.context() as patches:
            patches.setattr(files, "read_bytes", failing)
            support.write_checkpoint(empty_run / "train", 5)
            job.wait_for_rejection(5, "Input/output error")
            support.delete(prefix)
        job.wait_for_steps(5)
    assert json.loads((empty_run / "decoder_dev/record-00000005.json").read_text())["step"] == 5
