"""Each family computes what transformers does, and what we do not compute is refused by name."""

import json

import numpy as np
import pytest

from heartbeat.errors import BadCheckpointError, BadInputError, WrongCheckpointError
from predictor.language.prompts import PromptSettings
from predictor.language.requests import Request
from predictor.models import llama
from tests.language.support import edited, folder, made, running

pytestmark = pytest.mark.usefixtures("few_programs")

FAMILIES = "llama2", "llama3", "llama_with_biases", "mistral", "qwen2", "qwen3", "smollm3"


def errors(engine, family):
    """The largest error in a log-probability, and whether the greedy tokens are the same."""
    right = made("families")[1][family]
    (ours,) = engine.complete(Request(right["ids"], 12, alternatives=5, scored_from=1))
    logprobs = [token.logprob for token in ours.prompt_tokens]
    best = [[logprob for _, logprob in token.alternatives] for token in ours.prompt_tokens]
    both = np.subtract(logprobs, right["logprobs"]), np.subtract(best, right["best"])
    return max(np.abs(each).max() for each in both), ours.ids == right["greedy"]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_greedy_tokens_are_those_of_transformers(family):
    with running(folder(family), streams=1, cache_mib=2, draft_tokens=0) as engine:
        error, is_same = errors(engine, family)
    assert error < 2e-4 and is_same


@pytest.mark.parametrize("family, chips, share", [("llama2", 4, 4), ("llama_with_biases", 2, 1)])
def test_sharded_over_chips_they_are_the_same(family, chips, share):
    """A lone memory head cannot be divided, so every chip has all of the attention."""
    with running(folder(family), streams=1, chips=chips) as engine:
        error, is_same = errors(engine, family)
        stage = engine.weights.arrays.stages[0]
        held = {k: len(stage[k]) // len(stage[k].addressable_shards[0].data) for k in stage}
        on_a_chip = sum(
            array.addressable_shards[0].data.nbytes
            for arrays in (stage, engine.weights.arrays.ends)
            for array in arrays.values()
        )
    assert error < 2e-4 and is_same
    assert (held["0/up"], held["0/qkv"]) == (chips, share)
    assert on_a_chip == engine.transformer.architecture.weight_bytes("float32", chips)


@pytest.mark.parametrize("dtype, size", [("bfloat16", 2), ("int8", 1)])
def test_narrow_weights_stay_close(dtype, size):
    right = made("families")[1]["qwen2"]
    with running(folder("qwen2"), dtype=dtype, draft_tokens=0) as engine:
        assert 2e-4 < errors(engine, "qwen2")[0] < 0.15
        assert engine.weights.arrays.stages[0]["0/up"].dtype.itemsize == size
        # A step of one row and a step of several have kernels of their own.
        ends = [30, 90, 150]
        requests = [Request(right["ids"][:end], 2, alternatives=1) for end in ends]
        for found in (engine.complete(*requests), [engine.complete(r)[0] for r in requests]):
            ours = [each.tokens[0].logprob for each in found]
            assert ours == pytest.approx([right["best"][end - 1][0] for end in ends], abs=0.15)


def test_a_config_of_transformers_4_means_the_same(tmp_path):
    new = json.loads((folder("llama3") / "config.json").read_text())["rope_parameters"]
    theta = new.pop("rope_theta")
    old = edited(
        *(folder("llama3"), tmp_path / "old"),
        **{"rope_parameters": None, "rope_scaling": new, "rope_theta": theta, "head_dim": None},
        **{"pretraining_tp": 1, "rope_interleaved": False, "torch_dtype": "bfloat16"},
    )
    assert llama.architecture_at(str(old)) == llama.architecture_at(str(folder("llama3")))


@pytest.mark.parametrize(
    "config, named",
    [
        ({"model_type": "gemma2"}, "model_type is 'gemma2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_scaling is .*longrope"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 1}}, r"rope_scaling\.mscale"),
        ({"rope_scaling": {"type": "linear"}}, "factor must be a positive number"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ({"hidden_size": "48"}, "hidden_size must be a positive number"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers at most"),
    ],
)
def test_a_field_that_is_not_implemented_is_named(tmp_path, config, named):
    with pytest.raises(BadInputError, match=rf"config\.json, .*{named}"):
        llama.architecture_at(str(edited(folder("qwen2"), tmp_path / "model", **config)))


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    "change, kind, message",
    [
        (lambda t: t.pop(NORM), WrongCheckpointError, f"it lacks '{NORM}'"),
        (lambda t: t.update(extra=t[NORM]), WrongCheckpointError, "no use for 'extra'"),
        (lambda t: t.update({NORM: t[NORM][1:]}), WrongCheckpointError, r"shape \[47\]"),
        (lambda t: t.update({NORM: t[NORM].astype("i1")}), WrongCheckpointError, "stored as I8"),
        (lambda t: t.update({NORM: t[NORM] * np.nan}), BadCheckpointError, "NaN in final_norm"),
        (
            lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] + 1}),
            WrongCheckpointError,
            "tie_word_embeddings is on",
        ),
    ],
)
def test_tensors_that_do_not_go_with_the_config_are_named(tmp_path, change, kind, message):
    path = str(edited(folder("qwen2"), tmp_path / "model", change))
    with pytest.raises(kind, match=message):
        list(llama.transformer_at(path, PromptSettings()).parts_at(path))


def test_pickled_weights_are_not_read(tmp_path):
    path = edited(folder("qwen2"), tmp_path / "model")
    (path / "model.safetensors").rename(path / "pytorch_model.bin")
    with pytest.raises(WrongCheckpointError, match="pickled weights are not read"):
        list(llama.transformer_at(str(path), PromptSettings()).parts_at(str(path)))
