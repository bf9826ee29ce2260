"""The check of whether rows may share a batch, as `predict` applies it."""

import numpy as np
import pytest
import tensorflow as tf

from predictor.tensors.specs import TensorSpec
from runner.rows.batches import Batching, BatchRunner, RowShapes


def answers(model, values):
    specs = {key: {key: TensorSpec(key, "", tf.float32, (None,))} for key in "xy"}
    batching = Batching(batch_size=4)
    shapes = RowShapes(specs["x"], specs["y"], batching)
    runner = BatchRunner(lambda feeds, keys: {"y": model(feeds["x"])}, shapes, batching, False)
    given, objection = runner.answer([{"x": float(each)} for each in values])
    return [float(each["y"]) for each in given], objection


@pytest.mark.parametrize(
    "values",
    [[5] * 16 + [1, 2, 3, 4], [2, 1, 3, 2] * 4],
    ids=["equal rows come first", "the first and last rows equal the mean"],
)
def test_equal_answers_do_not_hide_rows_that_affect_each_other(values):
    given, objection = answers(lambda x: x - np.mean(x), values)
    assert given == [0] * len(values)
    assert objection == "fetch 'y' is not the same in a batch as alone"


def test_a_model_with_one_answer_for_all_rows_is_still_batched():
    sizes = []
    given, objection = answers(lambda x: sizes.append(len(x)) or np.ones_like(x), range(20))
    assert (given, objection, sizes.count(4)) == ([1] * 20, None, 5)
