"""The event loop and the model taking turns, without a server or TensorFlow."""

import asyncio
import itertools
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import uvloop
from prometheus_client import CollectorRegistry

from heartbeat.metrics import Metrics
from predictor.batching.function import BatchedFunction, BatchSettings
from runner.serve.manager.hosts import turns
from tests.processes import PATIENCE, wait_for


class Rig:
    """A model that records the rows of each run, and ends a run only while `may_end` is set."""

    def __init__(self, **settings):
        settings = BatchSettings(declared_safe=True, **settings)
        self.runs, self.may_end = [], threading.Event()
        self.may_end.set()
        self.scheduler = turns.TurnScheduler(settings)
        self._function = BatchedFunction(
            self._run, "default", settings, Metrics.of(CollectorRegistry())
        )

    def _run(self, feeds, timeout):
        self.runs.append(len(feeds["x"]))
        assert self.may_end.wait(PATIENCE)
        return {"y": 2 * feeds["x"]}

    def submit(self, rows=1):
        return self.scheduler.submit(self._function, {"x": np.ones((rows, 2))}, None)

    def play(self, scene):
        try:
            uvloop.run(asyncio.wait_for(scene(), PATIENCE))
        finally:
            self.scheduler.close()


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It stands still, so that no hold ends by time unless a test moves it."""
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(turns, "time", clock)
    return clock


async def a_slow_pass():
    """Gives the model's threads every chance to start, within one pass of the loop."""
    time.sleep(0.01)
    await asyncio.sleep(0)


def test_a_lone_request_waits_for_no_time_to_pass():
    rig = Rig()

    async def scene():
        assert (await asyncio.wrap_future(rig.submit()))["y"].tolist() == [[2, 2]]

    rig.play(scene)


def test_requests_that_keep_the_loop_busy_share_one_run():
    rig = Rig()

    async def scene():
        for _ in range(8):
            last = rig.submit()
            await a_slow_pass()
        await asyncio.wrap_future(last)

    rig.play(scene)
    assert rig.runs == [8]


def test_callers_who_ask_again_at_once_join_those_who_were_waiting():
    rig = Rig()

    async def scene():
        rig.may_end.clear()
        first = rig.submit(2)
        await asyncio.to_thread(wait_for, lambda: rig.runs)
        rig.submit(3)
        await asyncio.sleep(0.01)
        rig.may_end.set()
        first.result(PATIENCE)
        await a_slow_pass()
        await asyncio.wrap_future(rig.submit(2))

    rig.play(scene)
    assert rig.runs == [2, 5]


@pytest.mark.parametrize("sizes", [[2, 2], [4], [9]])
def test_a_batch_with_no_room_starts_while_the_loop_is_busy(sizes):
    rig = Rig(max_batch_size=4)

    async def scene():
        for future in [rig.submit(rows) for rows in sizes]:
            future.result(PATIENCE)

    rig.play(scene)
    assert rig.runs == [sum(sizes)]


def test_a_loop_that_is_never_idle_holds_a_batch_for_a_limited_time(clock):
    clock.monotonic = itertools.count(0, 0.001).__next__
    rig = Rig()

    async def scene():
        first = rig.submit()
        while not first.done():
            await a_slow_pass()
            rig.submit()

    rig.play(scene)
    assert 1 < rig.runs[0] < 64


def test_unasked_only_a_model_on_few_shared_cores_takes_turns():
    assert turns.takes_turns(None, 1, True) and turns.takes_turns(None, 2, True)
    assert not turns.takes_turns(None, 3, True) and not turns.takes_turns(None, 2, False)
