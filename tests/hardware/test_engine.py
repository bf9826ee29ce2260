"""The language engine on this machine's best device. It needs JAX, and not TensorFlow or Lingvo."""

import contextlib

import pytest

from benchmarks.accelerator import STREAMS, RandomModel, config_of
from predictor.engines.pjrt import devices
from predictor.generation.requests import Request, Sampling

pytestmark = pytest.mark.hardware


@pytest.mark.parametrize(
    "dtype, changes",
    [("float32", {"model_type": "mistral", "sliding_window": 70}), ("bfloat16", {}), ("int8", {})],
    ids=["float32 with a window", "bfloat16", "int8"],
)
def test_streams_that_come_and_go_agree_with_the_reference(dtype, changes):
    with contextlib.closing(RandomModel(config_of("small", **changes), dtype, 4)) as model:
        requests = [
            Request(model.prompt(length), 20 + 13 * n, Sampling(n % 2, seed=n), scored_from=1)
            for n, length in enumerate([2, 700, 63, 64, 130, 9])
        ]
        for completion in model.complete(requests):
            model.require_agreement(completion)

        # The device also applies biases, and the bits that ban tokens.
        how = Sampling(logit_bias={1999: 100})
        (biased,) = model.complete([Request([5], 9, how, ends=[1999], min_tokens=3)])
        assert biased.ids.index(1999) == 3


def test_a_step_of_a_real_shape_agrees_and_its_share_of_the_floor_is_shown(capsys):
    shape = "small" if devices.platform() == "cpu" else "1B"
    with contextlib.closing(RandomModel(config_of(shape), "bfloat16", STREAMS)) as model:
        model.require_agreement(*model.complete([Request(model.prompt(70), 16, scored_from=1)]))
        result = model.against_the_floor(shape, STREAMS)
    with capsys.disabled():
        print(f"\n{result.work}: {result.gain:.0%} of {result.peer}")
