"""The fast routes keep every promise of Session.run."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from lingvo.core import ops as lingvo_ops

from heartbeat.errors import BadInputError
from predictor import BadFeedError
from predictor.engines import calls, instance
from predictor.engines.graphs import has_effects
from predictor.engines.session_instance import SessionInstance
from predictor.models.graphs.load import load_graph
from tests.predictor import graphs

ONES = np.ones((1, 4), "f")


@pytest.fixture
def made(monkeypatch):
    """The callables that get made, as (call, inline), when every call counts as quick."""
    made, make = [], calls.make_callable

    def record(session, call, inline=False):
        made.append((call, inline))
        return make(session, call, inline)

    monkeypatch.setattr(calls, "make_callable", record)
    monkeypatch.setattr(calls, "_QUICK_SECONDS", 1e9)
    return made


def counting_loop():
    n = tf1.placeholder(tf.int64, [])
    loop = tf1.while_loop(lambda i: i < n, lambda i: i + 1, [tf.constant(0, tf.int64)])
    return {"count": loop}, {"n": n}


def loop_in_a_function():
    n = tf1.placeholder(tf.int64, [])
    loop = tf.function(
        lambda n: tf.while_loop(lambda i: i < n, lambda i: [i + 1], [n * 0])[0], autograph=False
    )
    return {"count": loop(n)}, {"n": n}


def counter():
    step = tf1.placeholder(tf.int32, [], name="step")
    count = tf1.get_variable("count", initializer=0, use_resource=True)
    tf.group(count.assign_add(step), name="bump")
    return {"count": tf1.identity(count), "next": count.assign_add(1).read_value()}, {"step": step}


def test_a_quick_call_goes_inline_and_is_built_no_more(predictor_of, layer, steps, made):
    ours = predictor_of(layer, checkpoint=steps[1])
    for _ in range(20):
        assert ours.Run(["y"], x=ONES)[0][0, 0] == 5
        assert ours.Run("y", session_run_options=tf1.RunOptions(), x=ONES)[0, 0] == 5
    assert [inline for _, inline in made] == [False, True]
    assert not tf1.RunOptions.FromString(made[0][0].options).report_tensor_allocations_upon_oom


def test_a_slow_call_keeps_the_thread_pool(predictor_of, layer, steps, made, monkeypatch):
    monkeypatch.setattr(calls, "_QUICK_SECONDS", 0)
    ours = predictor_of(layer, checkpoint=steps[1])
    for _ in range(20):
        ours.Run("y", x=ONES)
    assert [inline for _, inline in made] == [False]


@pytest.mark.parametrize("build", [counting_loop, loop_in_a_function])
@pytest.mark.parametrize("where", ["options", "config"])
def test_a_timeout_fires_however_quick_the_earlier_calls(predictor_of, made, build, where):
    options = tf1.RunOptions(timeout_in_ms=500) if where == "options" else None
    config = tf1.ConfigProto(operation_timeout_in_ms=500) if where == "config" else None
    ours = predictor_of(build, device_type="cpu", session_config=config)
    for _ in range(10):
        assert ours.Run("count", session_run_options=options, n=2) == 2
    with pytest.raises(tf.errors.DeadlineExceededError):
        ours.Run("count", session_run_options=options, n=2**60)


@pytest.mark.parametrize("build", [counting_loop, loop_in_a_function])
def test_a_loop_never_goes_inline(predictor_of, made, build):
    ours = predictor_of(build)
    for _ in range(10):
        ours.Run("count", n=1)
    assert [inline for _, inline in made] == [False]


def test_options_are_keyed_by_content(predictor_of, made):
    ours = predictor_of(counting_loop)
    options = tf1.RunOptions(timeout_in_ms=600_000)
    ours.Run("count", session_run_options=options, n=1)
    options.timeout_in_ms = 50
    with pytest.raises(tf.errors.DeadlineExceededError):
        ours.Run("count", session_run_options=options, n=2**60)


def test_ever_changing_timeouts_build_few_callables(predictor_of, layer, steps, made):
    ours = predictor_of(layer, checkpoint=steps[1])
    for left in range(300):
        options = tf1.RunOptions(timeout_in_ms=600_000 - left)
        assert ours.Run("total", session_run_options=options, x=ONES) == 20
    assert len(made) == 4


def test_the_caches_are_bounded(predictor_of):
    ours = predictor_of(lambda: ({str(n): tf.constant(n) for n in range(80)}, {}))
    assert [ours.Run(str(n)) for n in [*range(80), 0]] == [*range(80), 0]
    caches = ours._prepared, ours._live._examples, ours._live._held.instance._bindings
    assert [len(cache) for cache in caches] == [instance.MAX_CALLS] * 3


def test_run_metadata_gets_step_stats_and_partition_graphs(predictor_of, layer, steps):
    ours = predictor_of(layer, checkpoint=steps[1])
    metadata = tf1.RunMetadata()
    options = tf1.RunOptions(trace_level=tf1.RunOptions.FULL_TRACE, output_partition_graphs=True)
    assert ours.Run("total", True, options, metadata, x=ONES) == 20
    assert "total" in {n.node_name for d in metadata.step_stats.dev_stats for n in d.node_stats}
    assert "total" in {node.name for graph in metadata.partition_graphs for node in graph.node}


@pytest.mark.parametrize("size", [3, 2 << 20])
def test_results_share_no_memory_with_the_model_or_the_feeds(predictor_of, made, size):
    def build():
        x = tf1.placeholder(tf.float32, [size])
        ones = tf1.ones_initializer()
        fetches = {
            "constant": tf.ones([size]),
            "ref": tf1.get_variable("ref", [size], initializer=ones, use_resource=False).value(),
            "resource": tf1.get_variable(
                "new", [size], initializer=ones, use_resource=True
            ).value(),
            "echo": tf1.identity(x),
            "fed": x,
        }
        return fetches, {"x": x}

    ours, x = predictor_of(build), np.ones(size, "f")
    for _ in range(6):
        for result in ours.Run(ours.fetch_keys, x=x):
            assert result.min() == 1
            result[:] = -1
    assert x.min() == 1


def test_a_prepared_call_follows_the_checkpoint(predictor_of, layer, steps):
    ours = predictor_of(layer, checkpoint=steps[1])
    call = ours.prepare(["total", "product:0"], ["x"])
    assert [value.max() for value in call(ONES)] == [20, 4]
    ours.Load(steps[2])
    assert [value.max() for value in call([[1, 1, 1, 1]])] == [40, 8]
    with pytest.raises(BadFeedError, match=r"a value for each of \['x'\], but got 0"):
        call()
    with pytest.raises(BadInputError, match="not in the graph"):
        ours.prepare("absent:0")


def test_a_prepared_call_takes_values_in_its_own_order(predictor_of):
    def build():
        a, b = (tf1.placeholder(tf.int32, [], name=name) for name in "ab")
        return {"difference": a - b}, {"a": a, "b": b}

    assert predictor_of(build).prepare("difference", ["b", "a"])(1, 10) == 9


def test_a_prepared_call_runs_its_targets(predictor_of):
    ours = predictor_of(counter)
    bump = ours.prepare([], ["step"], targets=["bump"])
    assert [bump(2), bump(3)] == [[], []]
    assert ours.Run("count") == 5


def test_a_prepared_call_connects_one_tensor_to_another(predictor_of):
    def build():
        x, code = tf1.placeholder(tf.float32, []), tf1.placeholder(tf.float32, [])
        return {"encoded": x + 1, "decoded": code * 10}, {"x": x, "code": code}

    options, metadata = tf1.RunOptions(trace_level=tf1.RunOptions.FULL_TRACE), tf1.RunMetadata()
    call = predictor_of(build).prepare(
        "decoded", ["x"], connections={"code": "encoded"}, session_run_options=options
    )
    assert call(2.0, run_metadata=metadata) == 30
    assert metadata.step_stats.dev_stats


def test_warming_up_repeats_no_effects(predictor_of, tmp_path):
    ours = predictor_of(counter)
    assert ours.Run("next") == 1
    ours.Load(graphs.checkpoint(tmp_path / "ckpt-1", {"count": 100}))
    assert ours.Run("count") == 100


def test_versions_of_one_graph_run_side_by_side(layer, steps):
    graph = load_graph(layer)
    loaded = [SessionInstance(graph) for _ in steps]
    for version, prefix in zip(loaded, steps.values(), strict=True):
        version.restore(prefix)
    assert [v.run(None, {"x": ONES}, ["total"], 60)["total"] for v in loaded] == [20, 40, 60]
    with pytest.raises(BadInputError, match="needs a value for feed 'x'"):
        loaded[0].run(None, {})
    with pytest.raises(BadInputError, match="no fetch 'z'"):
        loaded[0].run(None, {"x": ONES}, ["z"])
    for version in loaded:
        version.close()


def test_calls_leave_no_python_objects_behind(predictor_of, layer, steps):
    ours = predictor_of(layer, checkpoint=steps[1])
    for _ in range(100):
        ours.Run(["y"], x=ONES)
    tracemalloc.start()
    for _ in range(5000):
        ours.Run(["y"], x=ONES)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 40_000


_A_MILLION_CALLS = """
import gc, sys
import numpy as np, psutil
from predictor import Predictor
from tests.predictor import graphs

ours = Predictor(graphs.inference_graph(graphs.layer), checkpoint=sys.argv[1])
ones = np.ones((1, 4), "f")

def resident_after(count):
    for _ in range(count):
        ours.Run(["y"], x=ones)
    gc.collect()
    return psutil.Process().memory_info().rss

settled = resident_after(20_000)
print(resident_after(1_000_000) - settled)
"""


@pytest.mark.slow
def test_memory_is_flat_over_a_million_calls(steps):
    # A process that has run other tests grows once, by tens of megabytes, early in these calls.
    command = [sys.executable, "-c", _A_MILLION_CALLS, steps[1]]
    assert int(subprocess.check_output(command, timeout=300)) < 2 << 20


_NEVER_CLOSED = """
import os, sys
from predictor import Predictor
from tests.predictor import graphs

# Python clears the modules that are still referred to, the newest first.
sys.kept = sys.modules.copy()
os.kept = Predictor(graphs.inference_graph(graphs.layer))
os.kept.Run("y", x=[[1, 2, 3, 4]])
"""


def test_a_predictor_that_is_never_closed_is_silent_at_exit():
    done = subprocess.run([sys.executable, "-c", _NEVER_CLOSED], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert b"Exception ignored" not in done.stderr


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x: tf1.nn.relu(x @ x) @ x + x, True),
        (lambda x: x @ x + (x + 1) @ x, False),
        (lambda x: x + 1, False),
        (lambda x: tf1.while_loop(lambda y: y[0, 0] < 9, lambda y: y @ x, [x @ x]), False),
        (lambda x: tf1.function(lambda y: y @ y + y @ x)(x) @ x, False),
    ],
)
def test_only_products_that_follow_each_other_are_a_chain(build, expected):
    def model():
        x = tf1.placeholder(tf1.float32, [2, 2], name="x")
        return {"y": tf1.identity(build(x), name="y")}, {"x": x}

    graph = load_graph(graphs.inference_graph(model))
    subgraph = graph.subgraph(None)
    call = calls.Call((subgraph.feeds["x"].name,), (subgraph.fetches["y"].name,))
    assert calls.is_chain(graph, call) == expected


def test_looking_words_up_changes_no_state_and_adding_them_does():
    def build():
        words = tf1.placeholder(tf.string, [None])
        vocabulary = ["<S>", "</S>", "<UNK>", "a"]
        ids = lingvo_ops.vocab_token_to_id(words, vocab=vocabulary)
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, -1, checkpoint=False)
        looked_up = {
            "back": lingvo_ops.vocab_id_to_token(ids, vocab=vocabulary),
            "found": table.lookup(words),
            "keys": table.export()[0],
        }
        with tf.control_dependencies([table.insert(words, ids)]):
            added = {"size": table.size()}
        return {"default": (looked_up, {"words": words}), "add": (added, {"words": words})}

    graph = load_graph(graphs.inference_graph(build))
    assert not has_effects(graph, graph.subgraph("default"))
    assert has_effects(graph, graph.subgraph("add"))
