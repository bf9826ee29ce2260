"""Our TPU kernel, in Pallas' interpreters and lowered, and the trial that decides on its use."""

import dataclasses
import logging
import math

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

from predictor.backends import PallasBackend, XlaBackend, candidate_for
from predictor.backends.base import AttentionConfig
from predictor.engines.pjrt.runtime import runtimes
from predictor.generation import model_runner, trial
from predictor.generation.capacity import Capacity
from predictor.generation.placement import Placement
from predictor.generation.programs import Programs
from predictor.generation.trial import Trial, batch_of, compare, run_trial, verdict
from tests.predictor.generation.test_accelerators import SHAPES, llama, logprobs, started

PLAIN = AttentionConfig(num_heads=6, num_kv_heads=2, head_dim=64, scale=0.125)
CAPACITY = Capacity(64, 704, 6, (6, 256))
# Each row's first position and length. The mixed batch leaves its last tile empty.
STEPS = [(0, 1), (63, 1), (64, 1), (255, 1), (700, 1)], 6
MIXED = [(256, 1), (5, 1), (0, 70), (500, 100), (254, 3)], 256
INTERPRETED = PallasBackend("float32", interpret=True)
TINY = llama((16, 8, 4, 2, 20))


@pytest.fixture
def device():
    return runtimes("cpu", 1, 1)[0].devices[0]


@pytest.mark.parametrize(
    "rows, changes, dtype, interpret",
    [
        (STEPS, {}, "float32", True),
        (MIXED, {"head_dim": 128, "sink": 1.5}, "float32", True),
        (MIXED, {"sliding_window": 300, "soft_cap": 3.0}, "float32", True),
        # This interpreter fills new memory with NaN, and refuses a read that is out of bounds.
        (MIXED, {"sliding_window": 10}, "bfloat16", pltpu.InterpretParams()),
    ],
)
def test_the_kernel_computes_what_xla_does(rows, changes, dtype, interpret, device, monkeypatch):
    monkeypatch.setattr(trial, "_TIMED_ROUNDS", 0)
    backends = PallasBackend(dtype, interpret), XlaBackend(dtype)
    config, batch = dataclasses.replace(PLAIN, **changes), batch_of(*rows, CAPACITY)
    found = compare(*backends, config, batch, device)
    assert found.difference < (1e-5 if dtype == "float32" else 1e-2)


def test_a_model_that_is_split_over_chips_gives_the_same_with_the_kernel():
    found = logprobs(started(TINY, 2, INTERPRETED), TINY)
    assert found == pytest.approx(logprobs(started(TINY), TINY), abs=1e-5)


@pytest.mark.parametrize(
    "kind, name, chips, dtype",
    [
        ("TPU v5 lite", "Llama 3 8B", 4, "bfloat16"),
        ("TPU v5 lite", "SmolLM2 135M", 1, "float32"),
        ("TPU v6 lite", "Qwen2.5 7B, with a token added", 1, "int8"),
        ("TPU v6 lite", "SmolLM2 135M", 4, "bfloat16"),
    ],
)
def test_the_layers_lower_for_a_tpu_with_the_kernel(kind, name, chips, dtype):
    described = AbstractMesh((chips,), ("chips",), abstract_device=AbstractDevice(kind, 1, "tpu"))
    placement = Placement(llama(SHAPES[name]), candidate_for("tpu", dtype), range(chips))
    vars(placement)["mesh"] = described
    programs = dict(Programs(placement, Capacity(256, 8192, 32, (1, 512))).all())
    for size in (1, 512):
        with jax.sharding.use_abstract_mesh(described):
            lowered = programs["layers", 0, size].trace().lower(lowering_platforms=("tpu",))
        assert "tpu_custom_call" in lowered.as_text()


@pytest.mark.parametrize(
    "found, dtype, wins, reason",
    [
        (Trial(1e-6, 0.001, 0.002), "float32", True, "is faster: 1 ms against 2 ms"),
        (Trial(1e-2, 0.001, 0.002), "bfloat16", True, "is faster"),
        (Trial(1e-2, 0.001, 0.002), "float32", False, "differ by 0.01"),
        (Trial(math.nan, 0.001, 0.002), "int8", False, "differ by nan"),
        (Trial(0, 0.002, 0.002), "float32", False, "no faster"),
    ],
)
def test_a_candidate_must_agree_and_be_faster(found, dtype, wins, reason):
    assert verdict(found, dtype)[0] == wins and reason in verdict(found, dtype)[1]


def test_the_trial_notices_a_candidate_that_ignores_a_long_window(device):
    class WithoutWindow(XlaBackend):
        def attention(self, config, *rest):
            return super().attention(dataclasses.replace(config, sliding_window=None), *rest)

    config, capacity = dataclasses.replace(PLAIN, sliding_window=4096), Capacity(4, 128, 1, (8,))
    found = run_trial(WithoutWindow("float32"), XlaBackend("float32"), [config], capacity, device)
    assert "differ" in verdict(found, "float32")[1]


@pytest.mark.parametrize(
    "candidate, found, chosen, logged",
    [
        (INTERPRETED, Trial(0, 1, 2), "pallas", "backend: pallas, since"),
        (INTERPRETED, Trial(0, 2, 1), "xla", "backend: xla, and not pallas, since it agrees, but"),
        # A CPU cannot compile the kernel, whether in the trial or in the model's programs.
        (PallasBackend("float32"), None, "xla", "and not pallas, since it failed: Only interpret"),
        (PallasBackend("float32"), Trial(0, 1, 2), "xla", "since it failed: Only interpret"),
    ],
)
def test_the_log_names_the_backend_that_runs(candidate, found, chosen, logged, monkeypatch, caplog):
    if found:
        monkeypatch.setattr(model_runner, "run_trial", lambda *_: found)
    with caplog.at_level(logging.INFO):
        runner = started(TINY, candidate=candidate)
    assert logged in caplog.text
    has_kernel = "paged_attention/" in runner._compiled["layers", 0, 8].as_text()
    assert has_kernel == (chosen == "pallas")
    assert logprobs(runner, TINY) == pytest.approx(logprobs(started(TINY), TINY), abs=1e-5)
