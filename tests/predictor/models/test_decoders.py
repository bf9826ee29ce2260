"""Gemma 3, Phi-3, Mixtral and Qwen3-MoE compute what transformers does."""

import json

import numpy as np
import pytest
import safetensors.numpy

from heartbeat.errors import BadInputError, WrongCheckpointError
from predictor.backends import BACKENDS
from predictor.generation.requests import Request
from predictor.models.hugging_face import architecture_at
from tests.language.support import edited, made, model_at, running

pytestmark = pytest.mark.usefixtures("lazy_programs")


def folder(family):
    return made("decoders", "case_decoders")[0] / family


def config_of(family):
    return json.loads((folder(family) / "config.json").read_text())


@pytest.mark.parametrize(
    "family, backend, chips",
    [
        ("gemma3_text", "xla", 1),
        ("phi3", "xla", 2),
        ("mixtral", "xla", 3),
        ("qwen3_moe", "cpu", 1),
    ],
)
def test_logits_and_greedy_tokens_are_those_of_transformers(family, backend, chips, monkeypatch):
    monkeypatch.setattr(BACKENDS[backend], "prompt_sizes", (32,))
    right = made("decoders", "case_decoders")[1][family]
    with running(folder(family), 1, chips, draft_tokens=0, backend=backend) as engine:
        (ours,) = engine.complete(Request(right["ids"], 12, alternatives=5, scored_from=1))
    logprobs = [token.logprob for token in ours.prompt_tokens]
    best = [[logprob for _, logprob in token.alternatives] for token in ours.prompt_tokens]
    np.testing.assert_allclose(logprobs, right["logprobs"], atol=2e-4)
    np.testing.assert_allclose(best, right["best"], atol=2e-4)
    assert ours.ids == right["greedy"]


@pytest.mark.parametrize(
    "family, published", [("mixtral", "block_sparse_moe.experts.0.w1"), ("qwen3_moe", "0.up_proj")]
)
def test_experts_are_read_one_by_one_or_fused(family, published):
    found = []
    for path, name in ((folder(family), published), (folder(f"{family}_fused"), "gate_up_proj")):
        assert any(name in key for key in safetensors.numpy.load_file(path / "model.safetensors"))
        found.append(dict(model_at(path).weights_at(str(path))))
    np.testing.assert_equal(*found)


def test_an_expert_that_is_missing_is_named(tmp_path):
    def drop(tensors):
        name = "model.layers.1.mlp.experts.down_proj"
        tensors[name] = tensors[name][:-1]

    path = edited(folder("mixtral_fused"), tmp_path / "model", drop)
    with pytest.raises(WrongCheckpointError, match=r"lacks .*1\.mlp\.experts\.3\.down_proj"):
        list(model_at(path).weights_at(str(path)))


def test_the_configs_of_published_models_mean_the_same(tmp_path):
    longrope = {k: v for k, v in config_of("phi3")["rope_parameters"].items() if "t_f" in k}
    longrope |= {"type": "su", "long_factor": [2, 8, 30]}
    published = {
        "gemma3_text": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
        | {"rope_local_base_freq": 100, "layer_types": None, "sliding_window_pattern": 2},
        "phi3": {"rope_scaling": longrope, "partial_rotary_factor": 0.5}
        | {"auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}},
        "mixtral": {"rope_theta": 1e6},
        "qwen3_moe": {"num_local_experts": None, "num_experts": 16, "max_window_layers": 1},
    }
    for family, fields in published.items():
        old = edited(folder(family), tmp_path / family, rope_parameters=None, **fields)
        assert architecture_at(str(old)) == architecture_at(str(folder(family))), family


def test_longrope_has_the_context_in_which_transformers_keeps_to_the_short_factors(tmp_path):
    assert architecture_at(str(folder("phi3"))).max_positions == 256
    rope = config_of("phi3")["rope_parameters"]
    same = rope | {"long_factor": rope["short_factor"]}
    path = edited(folder("phi3"), tmp_path / "model", rope_parameters=same)
    assert architecture_at(str(path)).max_positions == 512


@pytest.mark.parametrize(
    "family, config, named",
    [
        ("gemma3_text", {"model_type": "gemma3", "vision_config": {}}, "vision_config.*images"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 1e4}}, "for each layer type"),
        ("phi3", {"rope_scaling": {"type": "linear"}}, "rope_scaling is .*linear"),
        ("phi3", {"rope_scaling": {"type": "su", "short_mscale": 1}}, "short_mscale"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "short_factor must"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 2}}, "partial_rotary_factor"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("mixtral", {"quantization_config": {"bits": 4}}, "quantization_config.*not quantised"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
    ],
)
def test_a_field_that_is_not_implemented_is_named(tmp_path, family, config, named):
    with pytest.raises(BadInputError, match=rf"config\.json, .*{named}"):
        architecture_at(str(edited(folder(family), tmp_path / "model", **config)))
