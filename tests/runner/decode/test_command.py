"""The `decoder` command, as a process."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import pytest

from runner.cli.main import COMMANDS
from tests import runs
from tests.processes import PATIENCE, Daemon, decoder, get, metric, wait_for
from tests.runner.decode import support
from tests.runner.decode.support import data_file, qualities


def test_help_imports_no_tensorflow():
    program = (
        "import sys; from runner.cli import main\n"
        "for name in set(main.COMMANDS) - {'lingvo'}: assert main.run([name, '--help']) == 0\n"
        "assert 'tensorflow' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for words in ("--ckpt_dir", "--keep_best", *COMMANDS):
        assert words in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["decoed"], "unknown command 'decoed'; use one of: decode, serve"),
        (["--once"], "--ckpt_dir is needed"),
        (["--ckpt_dir=x", "--checkpoints=some"], "all|latest"),
        (["--ckpt_dir=x", "--idle_timeout=-1"], "positive number of seconds"),
        (["--flagfile=absent"], "absent"),
        (["--ckpt_dir=x", "--datset=dev"], "unknown flag --datset; did you mean --dataset?"),
        (["--ckpt_dir=.", "--once", "--model=case_image.Digit"], "case_image.DigitsEma"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(tmp_path, arguments, message):
    done = decoder(*arguments, cwd=tmp_path)
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_a_pipe_gets_a_few_plain_lines_and_a_failure_exits_with_1(run, expected, tmp_path):
    data_file(runs.checkpoints(run)[1]).write_bytes(b"")
    flags = tmp_path / "saved by Notepad.flags"
    flags.write_text(f"--ckpt_dir={run}\r\n# Only what is there.\r\n--once\r\n")
    environment = {**os.environ, "PYTHONPATH": str(runs.ROOT)}
    # Importing TensorFlow set this in the test's own process.
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)

    done = decoder(f"--flagfile={flags}", f"--model_path={runs.MODELS}", env=environment)

    assert done.returncode == 1, done.stderr
    lines = [line.split() for line in done.stdout.splitlines()]
    assert [int(words[2]) for words in lines] == [1, 61, 91]
    assert float(lines[-1][4]) == pytest.approx(expected[91]["accuracy"], abs=1e-4)
    assert "dev step 31 is not scored: ckpt-00000031 is cut short" in done.stderr
    assert done.stderr.endswith("handled what was there: 3 scored, 1 not scored\n")
    assert done.stderr.startswith(f"{run}/train holds Lingvo checkpoints\n")
    assert len(done.stderr.splitlines()) == 5, done.stderr
    assert "\x1b" not in done.stderr


def test_a_terminal_gets_a_progress_bar(run):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with subprocess.Popen([*runs.DECODER, f"--ckpt_dir={run}"], stdout=theirs, stderr=theirs) as it:
        os.close(theirs)
        shown = b""
        # Reading a terminal whose other end is closed is an error.
        with contextlib.suppress(OSError):
            while part := os.read(ours, 4096):
                shown += part
        assert it.wait(PATIENCE) == 0
    os.close(ours)
    assert re.search(rb"\rdev step 31: +\d+%.*/297", shown)
    assert shown.count(b"(297 examples in") == 4
    assert b"training has finished, at max_steps=91: 4 scored" in shown


def test_killed_during_the_third_of_five_it_records_each_once_in_order(empty_run, trap, expected):
    steps = [10, 20, 30, 40, 50]
    # The best comes before the kill.
    worst, middling, _, best = sorted(expected, key=lambda step: expected[step]["accuracy"])
    for step, like in zip(steps, (worst, best, middling, worst, middling), strict=True):
        support.write_checkpoint(empty_run / "train", step, like)
    flags = f"--ckpt_dir={empty_run}", "--model=case_decode.Trapped", "--metrics_port=0"
    flags += "--keep_best=1", "--best_metric=accuracy", "--heartbeat_interval=0.1"
    directory = empty_run / "decoder_dev"
    trap.write_text("finalize-30 wait")
    with Daemon(*flags) as first:
        wait_for(trap.with_suffix(".reached").exists)
        with pytest.raises(ValueError, match="another decoder is writing to"):
            support.once(empty_run)
        first.kill()
    assert list(qualities(empty_run)) == [10, 20]
    trap.unlink()

    with Daemon(*flags) as second:
        second.expect("step 50 ")
        assert get(f"{second.url}/healthz")[0] == get(f"{second.url}/readyz")[0] == 200
        wait_for(lambda: metric(second.url, "decoder_heartbeat_latency_seconds_count") > 3)
        assert second.stop() == 0
    assert "stopped by a signal: 3 scored" in second.output
    assert support.processed(directory) == support.event_steps(directory) == steps
    assert qualities(empty_run)[30] == expected[middling]
    assert [path.stem for path in (directory / "best").glob("*.index")] == ["ckpt-00000020"]
    assert not list(directory.glob("*.partial"))
