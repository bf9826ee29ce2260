"""`decoder generate` under real faults. In each, every row must land exactly once."""

import json
import random
import resource
import shutil
import signal
import time

import pytest
import tensorflow as tf

from tests import runs
from tests.predictor.graphs import checkpoint
from tests.processes import Daemon, Worker, decoder, free_port, metric, wait_for
from tests.runner.generate.support import LINES, MODEL, QUICK, feed, piped

BEATS = ("--heartbeat_interval=0.2", "--heartbeat_timeout=4")


@pytest.fixture
def run(tmp_path):
    return runs.new_run(MODEL, tmp_path / "run", slice(-1, None))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.tsv"


def send(job, lines):
    job.popen.stdin.write("".join(lines))
    job.popen.stdin.flush()


def finish(*flags):
    done = decoder("generate", "--input=-", *flags, input="".join(LINES))
    assert done.returncode == 0, done.stderr
    assert "resuming after" in done.stderr


def wait_until_unready(job):
    wait_for(lambda: metric(job.url, "decoder_ready") == 0, "readiness to drop")


def test_a_second_writer_a_kill_a_deleted_checkpoint_and_a_full_disk_cost_no_row(
    run, out, expected
):
    flags = (f"--ckpt_dir={run}", f"--output={out}", *QUICK)
    with piped(*flags) as job:
        feed(job, LINES[:70], 70)
        second = decoder("generate", "--input=-", *flags, input="5\n")
        assert second.returncode == 2
        assert f"another process is already writing {out}" in second.stderr
        send(job, LINES[70:80])
    assert not out.exists()

    for path in run.glob("train/ckpt-*"):
        path.unlink()
    runs.copy_checkpoint(runs.checkpoints(runs.trained(MODEL))[0], run / "train", step=999)
    with piped(*flags) as job:
        before = int(job.expect(r"resuming after (\d+)")[1])
        feed(job, LINES[:100], 100 - before)
        # Room for half a row more.
        room = len("".join(expected[:100])) + 5
        resource.prlimit(job.popen.pid, resource.RLIMIT_FSIZE, (room, room))
        send(job, LINES[100:])
        assert job.wait() == 1
        assert "100 rows are done; the same command goes on from there" in job.output
        assert job.output.endswith(f"error: cannot write {out}: File too large\n")
    assert not out.exists()

    finish(*flags)
    assert out.read_text() == "".join(expected)


def test_a_worker_that_is_frozen_and_then_killed_and_restarted_costs_no_row(run, out, expected):
    with Worker(lingvo_ops=False) as worker:
        flags = (f"--ckpt_dir={run}", f"--output={out}", f"--tpu={worker.target}", "--noadd_bos")
        with piped(*flags, "--engine=tpu_on_cpu", *BEATS) as job:
            feed(job, LINES[:40], 40)
            shutil.rmtree(run)
            worker.send(signal.SIGSTOP)
            send(job, LINES[40:70])
            job.expect("the device is lost")
            wait_until_unready(job)
            worker.send(signal.SIGCONT)
            feed(job, [], 70)

            worker.kill()
            wait_until_unready(job)
            with Worker(worker.ports, lingvo_ops=False):
                feed(job, LINES[70:], len(LINES))
                assert metric(job.url, "decoder_session_rebuilds_total") >= 2
                job.popen.stdin.close()
                assert job.wait() == 0
    assert out.read_text() == "".join(expected)


@pytest.mark.slow
def test_a_job_that_recovers_does_not_go_on_with_overwritten_weights(run, out, tmp_path):
    with Worker(lingvo_ops=False) as worker:
        flags = (f"--ckpt_dir={run}", f"--output={out}", f"--tpu={worker.target}", "--noadd_bos")
        with piped(*flags, "--engine=tpu_on_cpu", *BEATS) as job:
            feed(job, LINES[:4], 4)
            newest = str(max(run.glob("train/*.index"))).removesuffix(".index")
            reader = tf.train.load_checkpoint(newest)
            names = reader.get_variable_to_shape_map()
            other = checkpoint(tmp_path / "other", {n: reader.get_tensor(n) * 0 for n in names})
            for suffix in (".data-00000-of-00001", ".index"):
                shutil.copyfile(f"{other}{suffix}", f"{newest}{suffix}")
            worker.kill()
            with Worker(worker.ports, lingvo_ops=False):
                assert job.wait() == 1
    assert "has been overwritten since the job began" in job.output


def test_a_program_that_never_returns_ends_in_the_stacks_and_75(run, out):
    flags = (f"--ckpt_dir={run}", f"--output={out}", "--model=case_engines.CountingForever")
    with piped(*flags, "--engine=pjrt", "--noadd_bos", "--stall_timeout=6") as job:
        send(job, ["13\n"])
        assert job.wait() == 75
    assert "generate did not end within" in job.output
    assert "engines/pjrt/executor.py" in job.output
    assert not out.exists()


@pytest.mark.slow
def test_a_full_device_is_an_error_with_no_traceback(run):
    flags = (f"--ckpt_dir={run}", "--input=-", "--output=/dev/full", *QUICK)
    done = decoder("generate", *flags, input="25\n")
    assert done.returncode == 1
    assert done.stderr.endswith("error: cannot write /dev/full: No space left on device\n")


@pytest.mark.slow
def test_a_signal_and_then_a_lost_second_task_keep_the_rows(run, out, expected):
    flags = (f"--ckpt_dir={run}", f"--output={out}", *QUICK)
    with piped(*flags) as job:
        feed(job, LINES[:5], 5)
        assert job.stop() == 0
        assert "5 rows are done; the same command goes on from there" in job.output

    ports = [free_port(), free_port()]
    with Worker(ports, 0, lingvo_ops=False) as master, Worker(ports, 1, lingvo_ops=False) as other:
        remote = (f"--tf_master={master.target}", "--recovery_timeout=3", *BEATS)
        with piped(*flags, *remote) as job:
            feed(job, LINES[:20], 15)
            other.kill()
            wait_until_unready(job)
            send(job, LINES[20:])
            assert job.wait() == 75
            assert "the device did not come back within 3 s" in job.output
    finish(*flags)
    assert out.read_text() == "".join(expected)


@pytest.mark.slow
def test_kills_at_any_moment(run, out, expected, tmp_path):
    prompts, copies = tmp_path / "in.txt", 12
    prompts.write_text("".join(LINES) * copies)
    flags = (f"--ckpt_dir={run}", f"--input={prompts}", f"--output={out}", "--batch_size=4", *QUICK)
    progress, delays = tmp_path / "out.tsv.partial" / "progress.json", random.Random(0)

    def committed():
        return json.loads(progress.read_bytes())["records"] if progress.exists() else 0

    for _ in range(6):
        before = committed()
        with Daemon("generate", *flags):
            wait_for(lambda before=before: committed() > before, "a commit")
            time.sleep(delays.uniform(0, 0.3))
        assert not out.exists()
    assert decoder("generate", *flags).returncode == 0
    assert out.read_text() == "".join(expected) * copies
