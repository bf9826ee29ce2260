"""Every answer comes from one checkpoint, and a failed load leaves the old one serving."""

import contextlib
import ctypes
import gc
import logging
import os
import pathlib
import shutil
import threading
import weakref
from concurrent import futures

import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1

from heartbeat.errors import BadCheckpointError, StoppedError, WrongCheckpointError
from predictor import Predictor
from predictor.checkpoints.finite import FiniteCheck
from predictor.models.graphs.load import load_graph
from tests.predictor import graphs
from tests.processes import wait_for
from tests.runner.serve import servers

ONES = np.ones((1, 4), "f")
both_modes = pytest.mark.parametrize("in_place", [False, True], ids=["standby", "in_place"])


@both_modes
def test_no_answer_mixes_two_checkpoints(predictor_of, tmp_path, in_place):
    names = [f"v{index}" for index in range(12)]

    def build():
        parts = [tf1.get_variable(name, [20_000], use_resource=True)[0] for name in names]
        return {"parts": tf.stack(parts)}, {}

    prefixes = [
        graphs.checkpoint(tmp_path / f"ckpt-{n}", dict.fromkeys(names, np.full(20_000, n, "f")))
        for n in (1, 2)
    ]
    ours = predictor_of(build, checkpoint=prefixes[0], in_place=in_place)
    seen, done = set(), threading.Event()

    def ask():
        while not done.wait(0.0005):
            seen.add(tuple(np.unique(ours.Run("parts"))))

    with futures.ThreadPoolExecutor(3) as pool:
        askers = [pool.submit(ask) for _ in range(3)]
        try:
            for swap in range(1, 16):
                ours.Load(prefixes[swap % 2])
                assert ours.Run("parts")[0] == swap % 2 + 1
        finally:
            done.set()
    assert [asker.exception() for asker in askers] == [None] * 3
    assert seen == {(1,), (2,)}


def spoiled(directory, how):
    good = {"w": np.full((4, 4), 7, "f"), "b": np.full(4, 7, "f")}
    weights = {
        "shape": {**good, "w": np.ones((4, 5), "f")},
        "dtype": {**good, "w": np.ones((4, 4), "d")},
        "missing": {"b": good["b"]},
    }.get(how, good)
    prefix = graphs.checkpoint(directory / "ckpt-00000007", weights)
    data = pathlib.Path(prefix + ".data-00000-of-00001")
    content = data.read_bytes()
    if how in ("short", "flipped"):
        data.write_bytes(content[:-8] if how == "short" else content[:-1] + b"\1")
    elif how == "no data":
        data.unlink()
    return prefix if how != "absent" else prefix + "0"


@both_modes
@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("shape", WrongCheckpointError, r"w has shape \(4, 5\) where the model has \(4, 4\)"),
        ("dtype", WrongCheckpointError, "w is float64"),
        ("missing", tf.errors.NotFoundError, "w is missing"),
        ("short", tf.errors.OutOfRangeError, "cut short"),
        ("flipped", tf.errors.DataLossError, "Checksum does not match"),
        ("no data", BadCheckpointError, "unreadable"),
        ("absent", tf.errors.NotFoundError, "no checkpoint at"),
    ],
)
def test_a_failed_load_leaves_the_old_one_serving(
    predictor_of, layer, steps, tmp_path, in_place, how, kind, message
):
    ours = predictor_of(layer, checkpoint=steps[1], in_place=in_place)
    with pytest.raises(kind, match=message) as error:
        ours.Load(spoiled(tmp_path, how))
    assert isinstance(error.value, BadCheckpointError)
    assert (ours.checkpoint, ours.Run("total", x=ONES)) == (steps[1], 20)


def test_a_load_in_place_that_fails_half_way_is_undone_or_else_refuses_calls(
    layer, steps, tmp_path
):
    class Flaky(Predictor):
        def _LoadCheckpoint(self, sess, checkpoint):
            super()._LoadCheckpoint(sess, checkpoint)
            if checkpoint == steps[3]:
                raise BadCheckpointError("the disk went away")

    first = graphs.layer_checkpoint(tmp_path / "run", 1)
    with Flaky(layer, checkpoint=first, in_place=True) as ours:
        with pytest.raises(BadCheckpointError, match="went away"):
            ours.Load(steps[3])
        assert ours.Run("total", x=ONES) == 20
        shutil.rmtree(tmp_path / "run")
        with pytest.raises(BadCheckpointError, match="went away"):
            ours.Load(steps[3])
        with pytest.raises(BadCheckpointError, match="Load a good checkpoint"):
            ours.Run("total", x=ONES)
        ours.Load(steps[2])
        assert ours.Run("total", x=ONES) == 40


def test_weights_that_fail_a_real_request_never_take_over(predictor_of, steps):
    def build():
        fetches, feeds = graphs.layer()["default"]
        return {"log": tf.debugging.check_numerics(tf.math.log(30 - fetches["total"]), "")}, feeds

    ours = predictor_of(build, checkpoint=steps[1])
    before = ours.Run("log", x=ONES)
    with pytest.raises(tf.errors.InvalidArgumentError, match="NaN"):
        ours.Load(steps[2])
    assert ours.Run("log", x=ONES) == before


def test_a_callers_timeout_cannot_fail_a_warm_up(predictor_of, tmp_path):
    def build():
        rounds = tf1.get_variable("rounds", [], tf.int64, use_resource=True).read_value()
        return {"count": tf1.while_loop(lambda i: i < rounds, lambda i: i + 1, [rounds * 0])}, {}

    quick, endless = (
        graphs.checkpoint(tmp_path / str(n), {"rounds": np.int64(n)}) for n in (1, 2**60)
    )
    ours = predictor_of(build, checkpoint=quick)
    assert ours.Run("count", session_run_options=tf1.RunOptions(timeout_in_ms=1000)) == 1
    ours.Load(endless)
    assert ours.checkpoint == endless


@pytest.fixture
def gated():
    """A graph whose call stops half way, between reading w and reading b, until it is let go."""
    entered, release, kept = threading.Event(), threading.Event(), []

    def wait(value):
        entered.set()
        assert release.wait(120)
        return value

    def build():
        kept.append(tf1.get_default_graph())
        subgraphs = graphs.layer()
        w, b = tf1.global_variables()
        first = tf1.py_func(wait, [w[0, 0]], tf.float32)
        with tf.control_dependencies([first]):
            subgraphs["gated"] = {"both": tf.stack([first, b.read_value()[0]])}, {}
        return subgraphs

    yield graphs.inference_graph(build), entered, release
    release.set()


@both_modes
def test_a_running_call_ends_on_its_own_checkpoint(predictor_of, gated, steps, in_place):
    proto, entered, release = gated
    ours = predictor_of(proto, checkpoint=steps[1], in_place=in_place)
    with futures.ThreadPoolExecutor(3) as pool:
        running = pool.submit(ours.Run, "both", subgraph_name="gated")
        assert entered.wait(120)
        old = ours._live._held
        loading = pool.submit(ours.Load, steps[2])
        wait_for(lambda: not old.open)
        later = pool.submit(ours.Run, "total", x=ONES)
        if in_place:
            with pytest.raises(tf.errors.DeadlineExceededError, match="in place"):
                ours.Run("y", session_run_options=tf1.RunOptions(timeout_in_ms=100), x=ONES)
            assert not later.done()
        else:
            assert later.result() == 40
        assert not loading.done()
        release.set()
        assert (running.result().tolist(), loading.result(), later.result()) == ([1, 1], None, 40)


def test_load_takes_directories_paths_and_awkward_names(predictor_of, layer, steps, tmp_path):
    ours = predictor_of(layer, checkpoint=pathlib.Path(steps[1]))
    ours.Load(pathlib.Path(steps[1]).parent)
    assert ours.checkpoint == steps[3]
    ours.Load(steps[2] + ".index")
    assert ours.checkpoint == steps[2]
    graphs.layer_checkpoint(tmp_path / "run" / "train", 4)
    ours.Load((tmp_path / "run").rename(tmp_path / "run [1]"))
    assert ours.Run("total", x=ONES) == 80


def test_the_same_path_is_read_again_only_if_it_changed(predictor_of, layer, tmp_path):
    prefix = graphs.layer_checkpoint(tmp_path, 1)
    ours = predictor_of(layer, checkpoint=prefix)
    held = ours._live._held
    ours.Load(prefix)
    assert ours._live._held is held
    graphs.checkpoint(prefix, {"w": np.zeros((4, 4), "f"), "b": np.ones(4, "f")})
    ours.Load(prefix)
    assert ours.Run("total", x=ONES) == 4


def test_a_partitioned_variable_is_checked_as_a_whole(predictor_of, tmp_path):
    def build():
        v = tf1.get_variable("v", [4, 2], partitioner=tf1.fixed_size_partitioner(2))
        return {"sum": tf.reduce_sum(v)}, {}

    ours = predictor_of(
        build, checkpoint=graphs.checkpoint(tmp_path / "a", {"v": np.ones((4, 2), "f")})
    )
    with pytest.raises(WrongCheckpointError, match=r"where the model has \(4, 2\)"):
        ours.Load(graphs.checkpoint(tmp_path / "b", {"v": np.ones((6, 2), "f")}))
    assert ours.Run("sum") == 8


def test_tables_are_ready_in_every_session(predictor_of, steps):
    def build():
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7]), 0)
        return {**graphs.layer(), "table": ({"a": table.lookup(tf.constant("a"))}, {})}

    ours = predictor_of(build, checkpoint=steps[1], subgraph_name="table")
    assert ours.Run("a") == 7
    ours.Load(steps[2])
    assert ours.Run("a") == 7


@pytest.mark.parametrize("value, word", [(np.nan, "NaN"), (-np.inf, "Inf")])
def test_a_weight_that_is_not_finite_is_named(layer, steps, tmp_path, value, word):
    weights = {"w": np.ones((4, 4), "f"), "b": np.float32([1, 1, value, 1])}
    prefix, wanted = graphs.checkpoint(tmp_path / "ckpt-1", weights), load_graph(layer).weights
    with contextlib.closing(FiniteCheck(60)) as check:
        check(steps[1], wanted)
        with pytest.raises(BadCheckpointError, match=f"ckpt-1 holds {word} in b"):
            check(prefix, wanted)


def test_memory_threads_and_descriptors_level_off_over_200_swaps(predictor_of, tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    width, process = 512, psutil.Process()
    prefixes = [graphs.layer_checkpoint(tmp_path, step, width) for step in (1, 2)]
    ours = predictor_of(lambda: graphs.layer(width), checkpoint=prefixes[1])

    sessions = weakref.WeakSet()

    def usage_after(swaps):
        for swap in range(swaps):
            ours.Load(prefixes[swap % 2])
            sessions.add(ours._live._held.instance.session)
            assert ours.Run("y", x=np.zeros((1, width), "f"))[0, 0] == swap % 2 + 1
        # What earlier tests have freed would otherwise hide a leak.
        ctypes.CDLL(None).malloc_trim(0)
        return np.array([process.memory_info().rss >> 20, process.num_threads(), process.num_fds()])

    # A daemon must not depend on a full collection to free a model. A leak would be 180 MB.
    gc.disable()
    try:
        settled = usage_after(20)
        assert (usage_after(180) - settled <= [40, 2, 2]).all()
        wait_for(lambda: len(sessions) == 1, "the old sessions to be freed", timeout=30)
    finally:
        gc.enable()


def test_closing_frees_the_session_and_refuses_further_work(layer, steps):
    with Predictor(layer, checkpoint=steps[1]) as ours:
        call = ours.prepare("y", "x")
        call(ONES)
        session = weakref.ref(ours._live._held.instance.session)
    wait_for(lambda: session() is None, "the session to be freed", timeout=30)
    for work in (lambda: call(ONES), lambda: ours.Run("y", x=ONES), lambda: ours.Load(steps[2])):
        with pytest.raises(StoppedError, match="closed"):
            work()
    ours.close()


def test_closing_cancels_a_call_that_would_never_end(predictor_of):
    ours = predictor_of(lambda: ({"item": tf.queue.FIFOQueue(1, tf.int32, []).dequeue()}, {}))
    with futures.ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(ours.Run, "item")
        wait_for(lambda: ours._live._held.calls)
        ours.close()
        assert isinstance(stuck.exception(60), tf.errors.CancelledError | StoppedError)


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 10)])
def test_a_run_gives_its_newest_whole_checkpoint(predictor_of, tmp_path, damage):
    run = servers.new_run(tmp_path, 1, 2)
    damage(run / "train" / "ckpt-00000002.data-00000-of-00001")
    ours = predictor_of(run)
    assert ours.checkpoint.endswith("ckpt-00000001")
    servers.save(run / "train", 3)
    damage(f"{servers.save(run / 'train', 4)}.data-00000-of-00001")
    ours.Load(run)
    assert ours.Run("y", x=[[1, 1]]).tolist() == [[9, 9]]
