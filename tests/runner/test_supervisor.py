"""The init sequence and the recovery of a lost device, on an engine that does as it is told."""

import threading
import types

import pytest
import tensorflow as tf

from heartbeat.beat import HeartbeatSettings
from heartbeat.errors import (
    BadCheckpointError,
    BadInputError,
    DeviceError,
    DeviceLostError,
    StoppedError,
)
from heartbeat.monitor import Monitor
from runner.startup import StartupSettings
from runner.supervisor import Supervised, Supervisor
from tests.processes import PATIENCE, wait_for

LOST = tf.errors.UnavailableError(None, None, "the worker has gone")


class Scripted:
    """Notes each call, then does what `script` has under the method's name."""

    def __init__(self, calls, script):
        self._calls, self._script = calls, script

    def __getattr__(self, name):
        def method(*arguments):
            self._calls.append((name, *arguments))
            self._script.get(name, lambda: None)()

        return method


@pytest.fixture(autouse=True)
def scripted_engines(monkeypatch):
    monkeypatch.setattr("runner.supervisor.connect", lambda engine: engine.device)


def device_with(stop=None, settings=None, **script):
    calls, monitor = [], Monitor()
    probe = Scripted(calls, script).probe
    device = types.SimpleNamespace(probe=probe, close=lambda: None, replicas=1)
    supervisor = Supervisor(
        types.SimpleNamespace(device=device, label="scripted", reason=""),
        settings or StartupSettings(),
        monitor,
        stop or threading.Event(),
    )
    return Supervised(supervisor, lambda connection: Scripted(calls, script)), calls, monitor


def raises(*errors):
    """Raises each of `errors` in turn, or nothing for None, and then nothing."""
    left = list(errors)

    def call():
        if left and (error := left.pop(0)):
            raise error

    return call


def test_restore_and_compile_overlap_while_the_heartbeat_beats():
    both, daemons = threading.Barrier(2, timeout=PATIENCE), []

    def restore():
        daemons.append(threading.current_thread().daemon)
        both.wait()

    def compile_until_three_beats():
        wait_for(lambda: calls.count(("probe", 30)) >= 3)
        assert monitor.health.holds() == ["starting"]
        both.wait()

    settings = StartupSettings(HeartbeatSettings(interval=0.01))
    device, calls, monitor = device_with(
        None, settings, restore=restore, compile=compile_until_three_beats
    )
    assert device.run("a", lambda engine: "done") == "done"
    device.close()
    assert calls[0] == ("probe", 30)
    assert ("compile", 24 * 3600) in calls
    assert daemons == [True]


@pytest.mark.parametrize("method", ["restore", "compile", "work"])
def test_an_error_in_any_thread_reaches_the_caller(method):
    device, _, _ = device_with(**{method: raises(ZeroDivisionError(method))})
    with pytest.raises(ZeroDivisionError, match=method):
        device.run("a", lambda engine: engine.work())
    device.close()


def test_a_bad_checkpoint_costs_no_second_compile():
    device, calls, _ = device_with(restore=raises(BadCheckpointError("damaged")))
    with pytest.raises(BadCheckpointError):
        device.run("a", id)
    device.run("b", id)
    device.run("b", id)
    device.close()
    assert sorted(call for call in calls if call[0] in ("restore", "compile")) == [
        ("compile", 86400),
        ("restore", "a"),
        ("restore", "b"),
    ]


def test_random_weights_must_be_asked_for():
    with pytest.raises(BadInputError, match="--random_weights"):
        device_with()[0].run(None, id)


def test_a_lost_device_is_rebuilt_and_gets_its_weights_again():
    device, calls, monitor = device_with(work=raises(LOST), probe=raises(None, LOST))
    device.run("a", lambda engine: engine.work())
    assert [call[0] for call in calls if call[0] in ("restore", "work", "close")] == [
        *("restore", "work", "close"),
        *("restore", "work"),
    ]
    assert not monitor.health.holds()
    device.close()


def test_only_a_failed_probe_says_that_the_device_is_lost():
    device, calls, monitor = device_with(work=raises(LOST))
    with pytest.raises(DeviceError, match="the model failed with UnavailableError"):
        device.run("a", lambda engine: engine.work())
    assert ("close",) not in calls and not monitor.health.holds()


def test_recovery_has_a_budget():
    settings = StartupSettings(recovery_timeout=0.3)
    device, _, monitor = device_with(None, settings, probe=raises(*[LOST] * 100))
    with pytest.raises(DeviceLostError, match=r"within 0\.3 s: .*the worker has gone"):
        device.run("a", id)
    assert monitor.health.faults()


def test_a_stop_is_heard_during_a_compile_that_never_ends():
    stop, closed = threading.Event(), threading.Event()

    def stuck():
        stop.set()
        closed.wait(PATIENCE)

    device, _, _ = device_with(stop, compile=stuck, close=closed.set)
    with pytest.raises(StoppedError):
        device.run("a", id)
    assert closed.is_set()
