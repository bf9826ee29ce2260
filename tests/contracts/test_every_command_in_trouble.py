"""What every long-running command promises when its device or its process is in trouble."""

import signal

import pytest

from tests.processes import metric
from tests.runner.serve.cluster import Cluster


def test_a_device_that_is_lost_while_idle_is_missed_and_recovered(lingvo_command):
    command = lingvo_command
    command.make_run()
    command.write(command.train, 1)
    flags = "--heartbeat_interval=0.2", "--heartbeat_timeout=3", "--recovery_timeout=12"
    with (
        Cluster(1, lingvo_ops=True) as cluster,
        command.start(f"--tf_master={cluster.target}", *flags) as job,
    ):
        command.assert_answers_from(1)
        cluster.kill(0)
        command.await_status("/healthz", 503)
        assert command.status("/readyz") == 503
        cluster.start(0)
        command.await_status("/readyz", 200)
        assert command.status("/healthz") == 200
        assert metric(job.url, "decoder_session_rebuilds_total") >= 1
        command.assert_works_on(1)
        cluster.kill(0)
        assert job.wait() == 75


def test_running_out_of_memory_is_called_that_and_blames_nothing_else(lingvo_command):
    command = lingvo_command
    command.make_run(greedy=True)
    command.write(command.train, 1)
    with command.start("--report_oom", *command.greedy_flags) as job:
        command.assert_runs_out_of_memory()
        assert "Current usage from device" in job.output
        assert "lost" not in job.output and "Traceback" not in job.output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_signal_ends_it_with_0(command, number):
    command.make_run()
    command.write(command.train, 1)
    with command.start() as job:
        command.await_status("/readyz", 200)
        job.send(number)
        assert job.wait() == 0
        assert "Traceback" not in job.output
