"""The probe loop, the watchdog and the health endpoints."""

import os
import threading

import pytest

from heartbeat.beat import Heartbeat, HeartbeatSettings
from heartbeat.endpoints import Endpoints
from heartbeat.monitor import Monitor
from heartbeat.threads import cores
from heartbeat.watchdog import Watchdog
from tests.processes import PATIENCE, wait_for


def heartbeat_of(probe, **settings):
    monitor = Monitor()
    return Heartbeat(probe, HeartbeatSettings(**settings), monitor.health, monitor.metrics), monitor


def statuses(monitor):
    return [Endpoints(monitor).get(path, None).status for path in ("/healthz", "/readyz")]


def test_a_beat_passes_its_timeout_and_records_its_latency():
    timeouts = []
    heartbeat, monitor = heartbeat_of(timeouts.append)
    heartbeat.beat()
    assert (HeartbeatSettings().interval, timeouts) == (10, [30])
    assert monitor.registry.get_sample_value("decoder_heartbeat_latency_seconds_count") == 1
    assert statuses(monitor) == [200, 200]


def test_the_loop_outlives_a_failure_and_health_follows_it():
    is_well = threading.Event()

    def probe(timeout):
        if not is_well.is_set():
            raise RuntimeError("no device")

    heartbeat, monitor = heartbeat_of(probe, interval=0.01)
    heartbeat.start()
    wait_for(lambda: statuses(monitor) == [503, 503])
    assert b"no device" in Endpoints(monitor).get("/healthz", None).body
    is_well.set()
    wait_for(lambda: statuses(monitor) == [200, 200])
    heartbeat.stop()
    assert monitor.registry.get_sample_value("decoder_heartbeat_failures_total") >= 1


def test_a_probe_that_ignores_its_timeout_fails_and_is_not_doubled():
    release, calls = threading.Event(), []

    def probe(timeout):
        calls.append(timeout)
        release.wait(PATIENCE)

    heartbeat, _ = heartbeat_of(probe, timeout=0.01)
    heartbeat.beat()
    heartbeat.beat()
    release.set()
    assert "no answer" in heartbeat.failure
    assert wait_for(lambda: calls) == [0.01]


def test_a_job_that_is_starting_is_healthy_but_not_ready():
    monitor = Monitor()
    monitor.health.set_hold("job", "starting")
    assert statuses(monitor) == [200, 503]


@pytest.fixture
def watched():
    now, hangs, backstops = [0.0], [], []
    return Watchdog(hangs.append, backstops.append, lambda: now[0]), now, hangs, backstops


def test_the_watchdog_reports_only_what_outlives_its_limit_and_once(watched):
    watchdog, now, hangs, backstops = watched
    with watchdog.guard("ended", 1):
        pass
    with watchdog.guard("compile", 100), watchdog.guard("restore", 5):
        now[0] = 6
        watchdog.check()
        watchdog.check()
        assert backstops[-1] == 94
    watchdog.check()
    assert hangs == ["restore did not end within 5 s"]
    assert backstops[-1] is None


def test_an_abandoned_thread_is_no_hang(watched):
    watchdog, now, hangs, _ = watched
    with watchdog.guard("restore", 5):
        watchdog.forget(threading.current_thread())
        now[0] = 6
        watchdog.check()
    assert not hangs


@pytest.mark.parametrize(
    "files, expected",
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_cores_stay_within_a_containers_quota(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert cores(tmp_path) == expected
