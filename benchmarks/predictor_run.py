"""Predictor beside Lingvo's: one call on small, large and looping graphs, and opening a graph."""

import gc
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import tensorflow.compat.v1 as tf1
from google.protobuf import text_format
from lingvo.core import predictor as stock
from lingvo.core import py_utils
from prometheus_client import CollectorRegistry

from benchmarks.harness import Result, interleaved
from predictor import ModelSpec, Predictor
from predictor.models.graphs import exports, registered
from tests import runs
from tests.predictor import graphs

PEER = "Lingvo's Predictor"
_TURNS = 12
_UNITS = {"us": 1e6, "ms": 1e3}


def _seconds_each(call: Callable[[], object], seconds: float) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        for _ in range(batch := count // 8 + 1):
            call()
        count += batch
    return elapsed / count


def compare_calls(work: str, unit: str, ours, theirs, keys, feeds, seconds: float = 0.3) -> Result:
    for _ in range(5):
        for mine, other in zip(ours.Run(keys, **feeds), theirs.Run(keys, **feeds), strict=True):
            np.testing.assert_array_equal(mine, other)

    def timer(predictor):
        return lambda: _seconds_each(lambda: predictor.Run(keys, **feeds), seconds / _TURNS)

    # Short turns, so that both meet the same moods of the machine.
    rounds = [interleaved(_TURNS, timer(ours), timer(theirs)) for _ in range(9)]
    samples = ([_UNITS[unit] * np.median(turns[side]) for turns in rounds] for side in (0, 1))
    return Result(work, PEER, unit, *samples)


def _calls(work: str, unit: str, proto, checkpoint, keys, **feeds) -> Result:
    theirs = stock.Predictor(proto, checkpoint=checkpoint, device_type="cpu")
    with Predictor(proto, None, checkpoint, "cpu", registry=CollectorRegistry()) as ours:
        return compare_calls(f"`Predictor.Run`, {work}", unit, ours, theirs, keys, feeds)


def _memory(proto, checkpoint, **feeds) -> Result:
    with Predictor(proto, None, checkpoint, "cpu", registry=CollectorRegistry()) as ours:

        def megabytes_after(count: int) -> float:
            for _ in range(count):
                ours.Run(["y"], **feeds)
            gc.collect()
            return psutil.Process().memory_info().rss / 1e6

        settled = megabytes_after(20_000)
        later = megabytes_after(1_000_000)
    return Result(
        "Resident memory after a million calls", "its own before them", "MB", [later], [settled]
    )


def _towers():
    """Two branches that the thread pool can run side by side."""
    x = tf1.placeholder(tf1.float32, [None, 512])
    towers = [x, x]
    for index in range(16):
        start = tf1.initializers.glorot_uniform(seed=index)
        weights = tf1.get_variable(f"w{index}", [512, 512], initializer=start, use_resource=True)
        towers[index % 2] = tf1.tanh(towers[index % 2] @ weights)
    return {"y": towers[0] + towers[1]}, {"x": x}


def _beam_search():
    """The MT task has no Inference(), so this wires its encoder to its beam search."""
    params = registered.model_params(ModelSpec("case_mt.Transformer"), "Dev")
    with params.cluster.Instantiate():
        task = params.Instantiate().GetTask()
        ids = tf1.placeholder(tf1.int32, [None, None])
        source = py_utils.NestedMap(ids=ids, paddings=tf1.zeros_like(ids, tf1.float32))
        hyps = task.dec.BeamSearchDecode(task.enc.FPropDefaultTheta(source))
    return {"ids": hyps.topk_ids, "scores": hyps.topk_scores}, {"source": ids}


def _opening(work: str, proto, checkpoint: str, directory: Path) -> Result:
    path = directory / "inference.pbtxt"
    path.write_text(text_format.MessageToString(proto))

    def timer(cls):
        def open_it() -> float:
            start = time.perf_counter()
            predictor = cls(str(path), checkpoint=checkpoint, device_type="cpu")
            elapsed = time.perf_counter() - start
            assert predictor.fetch_keys == sorted(proto.subgraphs["default"].fetches)
            return elapsed * 1e3

        return open_it

    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(directory)):
        timer(Predictor)()
        samples = interleaved(5, timer(Predictor), timer(stock.Predictor))
    size = f"{path.stat().st_size / 1e6:.1f} MB"
    return Result(f"Opening {work} ({size} of text) a second time", PEER, "ms", *samples)


def measure() -> Iterator[Result]:
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        layer = graphs.inference_graph(lambda: graphs.layer(64))
        weights = graphs.layer_checkpoint(directory, 1, 64)
        x = random.random((1, 64), "f")
        yield _calls("one-layer graph, metrics on", "us", layer, weights, ["y"], x=x)
        yield _memory(layer, weights, x=x)

        digits = exports.export(ModelSpec("case_image.Digits"))
        weights = str(runs.checkpoints(runs.trained("case_image.Digits"))[-1])
        image = random.random((8, 8, 1), "f")
        yield _calls("digits model", "us", digits, weights, ["logits"], normalized_image=image)

        towers, x = graphs.inference_graph(_towers), random.random((64, 512), "f")
        yield _calls("two towers of 8 x 512, 64 rows", "ms", towers, None, ["y"], x=x)

        search = graphs.inference_graph(_beam_search)
        weights = str(runs.checkpoints(runs.trained("case_mt.Transformer"))[-1])
        source = random.integers(3, 13, (8, 8), np.int32)
        yield _calls("MT beam search", "ms", search, weights, ["ids", "scores"], source=source)
        yield _opening("the MT inference graph", search, weights, directory)
