"""MaxText, Tunix and Flax's Gemma save with their own code, and we compute what they do."""

import functools
import json
import os
import subprocess

import numpy as np
import pytest

from heartbeat.errors import BadInputError
from predictor.backends import XlaBackend
from predictor.generation.requests import Request
from tests import runs
from tests.language.support import model_at, running

pytestmark = pytest.mark.jax_trainers

PYTHON = runs.ROOT / ".cache" / "env-jax-trainers" / "bin" / "python"
CASES = {
    "maxtext": ["llama3", "mistral", "mixtral", "qwen2", "qwen3_moe", "gemma2", "gemma3"],
    "tunix": ["llama3", "qwen2", "qwen3_moe", "gemma2", "gemma3"],
    "gemma": ["gemma2", "gemma3", "released"],
}


@functools.cache
def saved_by(trainer):
    def save(path):
        command = PYTHON, runs.MODELS / "case_jax_trainers.py", trainer, path
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1", "XLA_FLAGS": ""}
        done = subprocess.run(command, capture_output=True, text=True, timeout=550, env=environment)
        assert done.returncode == 0, done.stderr[-4000:]

    return runs.cached(f"saved-by-{trainer}", "case_jax_trainers", save)


@pytest.mark.parametrize("trainer, name", [(k, name) for k in CASES for name in CASES[k]])
def test_the_logits_are_the_trainers_own(trainer, name, monkeypatch):
    monkeypatch.setattr(XlaBackend, "prompt_sizes", (64,))
    case = saved_by(trainer) / name
    right, settings = (
        json.loads((case / "answers.json").read_text()),
        {"base_model": f"{case}/base"},
    )
    step = model_at(case / "run", **settings).folder
    with running(step, streams=1, draft_tokens=0, backend="xla", **settings) as engine:
        (ours,) = engine.complete(Request(right["ids"], 0, scored_from=1))
    logprobs = [token.logprob for token in ours.prompt_tokens]
    np.testing.assert_allclose(logprobs, right["logprobs"], atol=2e-4)


def test_the_adapters_that_tunix_saves_are_told_from_a_model():
    with pytest.raises(BadInputError, match=r"LoRA factors such as .*gate_proj/kernel_lora_a"):
        model_at(saved_by("tunix") / "lora" / "run")
