"""Every engine gives the ids of Lingvo's own graph."""

import functools

import numpy as np
import pytest

from predictor.engines.settings import SessionSettings
from predictor.models import ModelSpec
from predictor.models.gshard.shapes import SearchShapes
from predictor.models.gshard.task import GShardTask
from tests import runs
from tests.predictor.engines.support import ENGINES, REPLICATED, generating
from tests.runner.generate.plain import PlainDecoder, save_random_weights

PROMPTS = [[25, 26, 27], [29], [*range(3, 11)], [30, 31], [22, 23, 24, 25], [9, 2, 30]]


@pytest.fixture(scope="module")
def checkpoint():
    return runs.checkpoints(runs.trained("case_gshard.Counting"))[-1]


@pytest.fixture(scope="module")
def expected(checkpoint):
    found = PlainDecoder("case_gshard.Counting", checkpoint, 8).decode(PROMPTS)
    assert found[0][0][0] == [28, 29, 30, 31, 1]
    return found


@functools.cache
def model(name):
    return GShardTask(ModelSpec(name))


def continuations(name, engine_name, checkpoint):
    shapes = SearchShapes(model(name), 8, (ENGINES | REPLICATED)[engine_name], SessionSettings())
    with generating(shapes, checkpoint) as beams_of:
        return shapes, beams_of(PROMPTS)


def assert_same(found, expected):
    assert [[b.ids for b in beams] for beams in found] == [[i for i, _ in e] for e in expected]
    scores = [[beam.score for beam in beams] for beams in found]
    np.testing.assert_allclose(scores, [[score for _, score in e] for e in expected], atol=1e-4)


@pytest.mark.parametrize("engine", [*ENGINES, "pjrt, replicated"])
def test_on_one_partition(engine, checkpoint, expected):
    assert_same(continuations("case_gshard.Counting", engine, checkpoint)[1], expected)


@pytest.mark.parametrize("engine", ["pjrt", "tpu_on_cpu", "tpu_on_cpu without infeed"])
def test_on_four_partitions(engine, checkpoint, expected):
    shapes, found = continuations("case_gshard.CountingSharded", engine, checkpoint)
    assert shapes.engine.partitions == 4
    assert (
        sum(bool(slot.sharding) for slot in shapes.weights.slots.values())
        > len(shapes.weights.slots) / 2
    )
    assert_same(found, expected)


def test_a_session_runs_a_partitioned_model_whole(checkpoint, expected):
    shapes, found = continuations("case_gshard.CountingSharded", "session", checkpoint)
    assert shapes.engine.partitions == 1
    assert_same(found, expected)


def test_in_bfloat16_the_model_still_counts(checkpoint, expected):
    _, found = continuations("case_engines.CountingBfloat16", "pjrt", checkpoint)
    sure = [0, 1, 3]
    assert [found[n][0].ids for n in sure] == [expected[n][0][0] for n in sure]
    assert found[0][0].score != pytest.approx(expected[0][0][1], abs=1e-6)


@pytest.mark.slow
def test_a_mixture_of_experts_with_relative_positions(tmp_path):
    name = "case_engines.CountingExperts"
    save_random_weights(name, tmp_path / "ckpt-1")
    assert model(name).rows_interact
    _, plain = continuations(name, "session", tmp_path / "ckpt-1")
    for engine in ("pjrt", "tpu_on_cpu"):
        _, found = continuations(name, engine, tmp_path / "ckpt-1")
        assert_same(found, [[(beam.ids, beam.score) for beam in beams] for beams in plain])
