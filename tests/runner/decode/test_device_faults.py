"""Workers that die or freeze, and work that never returns."""

import contextlib
import os
import signal
from concurrent import futures

import pytest
import tensorflow.compat.v1 as tf1

from heartbeat.beat import HeartbeatSettings
from heartbeat.threads import in_daemon_thread
from predictor.engines.settings import SessionSettings
from predictor.sessions import DeviceProbe, open_session
from runner.startup import StartupSettings
from tests import runs
from tests.processes import PATIENCE, Worker, decoder, free_port, wait_for
from tests.runner.decode import support
from tests.runner.decode.support import qualities, running


@pytest.mark.parametrize("tasks", [1, 2])
def test_the_work_goes_on_after_a_worker_is_frozen_or_killed(empty_run, trap, expected, tasks):
    ports = [free_port() for _ in range(tasks)]
    first, second, third, _ = support.digits_checkpoints()
    train = empty_run / "train"
    with contextlib.ExitStack() as stack:
        workers = [Worker(ports, task) for task in range(tasks)]
        for worker in workers:
            stack.enter_context(worker)
        job = stack.enter_context(
            running(
                empty_run,
                model="case_decode.Trapped",
                session=SessionSettings(workers[0].target),
                startup=StartupSettings(HeartbeatSettings(interval=0.2, timeout=3)),
            )
        )
        health = job.monitor.health
        runs.copy_checkpoint(first, train)
        job.wait_for_steps(1)

        workers[-1].send(signal.SIGSTOP)
        job.wait_for(lambda: health.faults() and health.holds(), "readiness to drop")
        runs.copy_checkpoint(second, train)
        workers[-1].send(signal.SIGCONT)
        job.wait_for_steps(1, 31)

        # Killed in the middle of a checkpoint, which the trainer then deletes.
        trap.write_text("post_process wait")
        runs.copy_checkpoint(third, train)
        job.wait_for(trap.with_suffix(".reached").exists)
        workers[-1].kill()
        support.delete(train / third.name)
        job.wait_for(health.faults, "health to drop")
        trap.unlink()
        stack.enter_context(Worker(ports, tasks - 1))
        job.wait_for_steps(1, 31, 61)
        job.wait_for(lambda: not health.holds(), "readiness to return")
        assert job.metric("decoder_session_rebuilds_total") >= 1
        assert job.metric("decoder_heartbeat_failures_total") >= 2
        assert not job.rejections()
    assert qualities(empty_run) == {step: expected[step] for step in (1, 31, 61)}


def test_a_worker_that_stays_away_ends_the_process_with_75(run):
    master = f"--tf_master=grpc://localhost:{free_port()}"
    done = decoder(f"--ckpt_dir={run}", master, "--heartbeat_timeout=1", "--recovery_timeout=2")
    assert done.returncode == 75
    assert "the device did not come back within 2 s" in done.stderr
    assert "Traceback" not in done.stderr


@contextlib.contextmanager
def all_threads_taken(master, tmp_path):
    """Blocks every thread of the session's pool in a kernel that opens a named pipe."""
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with tf1.Graph().as_default() as graph:
        path = tf1.placeholder(tf1.string, [])
        reads = [tf1.read_file(path + f"{'/.' * n}/pipe") for n in range(os.cpu_count())]
    with open_session(graph, SessionSettings(master, PATIENCE)) as session:
        calls = [
            in_daemon_thread("busy", lambda: session.run(reads, {path: str(tmp_path)}))
            for _ in range(2)
        ]
        try:
            yield
        finally:
            with pipe.open("r+b", buffering=0):
                for call in calls:
                    call.exception(PATIENCE)


def fails(probe):
    try:
        probe(2)
    except tf1.errors.DeadlineExceededError:
        return True
    return False


def test_a_busy_worker_is_not_declared_dead_until_its_patience_is_spent(tmp_path):
    with Worker(lingvo_ops=False) as worker:
        patient, impatient = DeviceProbe(worker.target), DeviceProbe(worker.target, patience=0)
        for probe in (patient, impatient):
            probe(PATIENCE)
        with all_threads_taken(worker.target, tmp_path):
            wait_for(lambda: fails(impatient))
            assert not fails(patient)
            worker.send(signal.SIGSTOP)
            is_noticed = fails(patient)
            worker.send(signal.SIGCONT)
            assert is_noticed
        for probe in (patient, impatient):
            probe(PATIENCE)
            probe.close()


def test_a_busy_local_device_still_answers(tmp_path):
    with tf1.Graph().as_default() as graph:
        fed = tf1.placeholder(tf1.float32)
        doubled = fed * 2
    with (
        open_session(graph, SessionSettings()) as session,
        contextlib.closing(DeviceProbe("")) as probe,
        all_threads_taken("", tmp_path),
    ):
        waiting = []

        def an_ordinary_run_starves():
            waiting.append(in_daemon_thread("run", lambda: session.run(doubled, {fed: 1})))
            return not futures.wait(waiting[-1:], 1).done

        wait_for(an_ordinary_run_starves)
        probe(PATIENCE)
        assert not waiting[-1].done()


@pytest.mark.parametrize(
    ("how", "in_the_stack"),
    [
        ("kernel wait", "_trap"),
        ("post_process wait", "PostProcessDecodeOut"),
        ("post_process hold_the_interpreter_lock", "PostProcessDecodeOut"),
        ("restore", "restore"),
    ],
)
def test_the_watchdog_shows_the_stacks_and_exits_with_75(run, trap, how, in_the_stack):
    if how == "restore":
        data = support.data_file(runs.checkpoints(run)[0])
        data.unlink()
        os.mkfifo(data)
    trap.write_text(how)
    limits = "--stall_timeout=3", "--compile_timeout=8"
    done = decoder(f"--ckpt_dir={run}", "--model=case_decode.TrappedKernel", *limits)
    assert done.returncode == 75, done.stderr
    assert f" in {in_the_stack}\n" in done.stderr
    assert not qualities(run)
