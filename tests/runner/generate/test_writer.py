"""Each row lands exactly once."""

import contextlib
import itertools
import os
import resource
import subprocess
import sys

import pytest

from heartbeat.errors import BadInputError, OutputError
from predictor import files
from runner.rows.writer import ResumableRows

RECORDS = [f"{number}".encode() for number in range(7)]
WHOLE = b"".join(record + b"\n" for record in RECORDS)


def write(paths, records=RECORDS, job=None, restart=False, finish=True):
    with contextlib.closing(ResumableRows([str(path) for path in paths], restart)) as rows:
        rows.require_job(job or {"model": ("a", 1)})
        for record in rows.pending(records, bytes):
            rows.commit([record], [record + b"\n", b"!"][: len(paths)])
        if finish:
            rows.finish()


_KILLED_AT_A_CALL = """
import os, signal, sys
from tests.runner.generate.test_writer import write

def arm(calls):
    def profile(frame, event, function):
        if event == "c_return" and function.__name__ in (
            "open", "write", "flush", "replace", "unlink", "rmdir", "mkdir", "truncate"
        ) and next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(profile)

for count in range(1000):
    if not (child := os.fork()):
        arm(iter(range(count)))
        write([f"{sys.argv[1]}/{count}/out", f"{sys.argv[1]}/{count}/errors"])
        os._exit(0)
    if not os.waitpid(child, 0)[1]:
        break
"""


def test_a_kill_after_any_file_operation_loses_and_doubles_nothing(tmp_path):
    subprocess.run([sys.executable, "-c", _KILLED_AT_A_CALL, tmp_path], check=True, timeout=240)
    killed = list(tmp_path.iterdir())
    assert len(killed) > 50
    for directory in killed:
        out, errors = directory / "out", directory / "errors"
        if out.exists():
            assert (out.read_bytes(), errors.read_bytes()) == (WHOLE, b"!" * 7)
        write([out, errors])
        assert (out.read_bytes(), errors.read_bytes()) == (WHOLE, b"!" * 7)
        assert sorted(os.listdir(directory)) == ["errors", "out"]


def test_the_old_output_stays_until_the_new_one_is_whole(tmp_path):
    (out := tmp_path / "out").write_bytes(b"old")
    write([out], RECORDS[:3], finish=False)
    assert out.read_bytes() == b"old"
    write([out])
    assert out.read_bytes() == WHOLE


def test_a_second_writer_is_refused_and_harms_nothing(tmp_path):
    (tmp_path / "alias").symlink_to(tmp_path / "out")
    first = ResumableRows([str(tmp_path / "out")])
    first.commit([b"0"], [b"0\n"])
    for name, restart in itertools.product(("out", "alias"), (False, True)):
        with pytest.raises(BadInputError, match="another process is already writing"):
            write([tmp_path / name], restart=restart)
    first.finish()
    assert (tmp_path / "out").read_bytes() == b"0\n"


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"job": {"model": ("b", 1)}}, "differs in: model"),
        ({"records": RECORDS[1:]}, "input no longer starts as it did"),
        ({"records": RECORDS[:2]}, "input no longer starts as it did"),
    ],
)
def test_rows_of_two_jobs_are_never_mixed(change, cause, tmp_path):
    write([out := tmp_path / "out"], RECORDS[:3], finish=False)
    with pytest.raises(BadInputError, match=f"{cause}.*--restart"):
        write([out], **change)
    write([out], restart=True, **change)
    assert out.read_bytes().split() == change.get("records", RECORDS)


@pytest.mark.parametrize("name, content", [("rows-0", b"0"), ("progress.json", b"[1")])
def test_damaged_work_is_not_resumed(name, content, tmp_path):
    write([out := tmp_path / "out"], RECORDS[:3], finish=False)
    (tmp_path / "out.partial" / name).write_bytes(content)
    with pytest.raises(BadInputError, match="--restart"):
        write([out])


def test_a_directory_of_someone_elses_is_left_alone(tmp_path):
    (tmp_path / "out.partial").mkdir()
    (tmp_path / "out.partial" / "notes").touch()
    with pytest.raises(BadInputError, match="in the way"):
        write([tmp_path / "out"], restart=True)
    assert os.listdir(tmp_path / "out.partial") == ["notes"]


_WITH_LITTLE_ROOM = """
import sys
from heartbeat.errors import OutputError
from tests.runner.generate.test_writer import write
try:
    write([sys.argv[1]], [b"x" * 300] * 5)
except OutputError as error:
    print(error)
"""


def test_after_a_write_that_ran_out_of_room_the_job_resumes(tmp_path):
    done = subprocess.run(
        [sys.executable, "-B", "-c", _WITH_LITTLE_ROOM, out := tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.stdout == f"cannot write {out}: File too large\n", done.stderr
    assert (tmp_path / "out.partial" / "rows-0").stat().st_size == 1000
    write([out], [b"x" * 300] * 5)
    assert out.read_bytes() == (b"x" * 300 + b"\n") * 5


def test_an_output_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OutputError, match="cannot write"):
        write([tmp_path / "file" / "out"])
    with pytest.raises(BadInputError, match="is a directory"):
        write([tmp_path])


def test_another_file_system_gets_the_finished_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write(["ram://rows/out"], RECORDS[:3], finish=False)
    assert not files.exists("ram://rows/out")
    write(["ram://rows/out"])
    assert files.read_bytes("ram://rows/out") == WHOLE


def test_a_job_resumes_under_the_longer_fingerprint_of_its_checkpoint_and_no_other(tmp_path):
    def commit_one(fingerprint):
        with contextlib.closing(ResumableRows([str(tmp_path / "out")], False)) as rows:
            rows.require_job({"checkpoint": fingerprint})
            rows.commit([b"key"], [b"row\n"])
            return rows.done

    assert [commit_one("samples"), commit_one("samples.content")] == [1, 2]
    with pytest.raises(BadInputError, match="differs in: checkpoint"):
        commit_one("samples.other")
