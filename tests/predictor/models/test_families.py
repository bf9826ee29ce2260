"""Each family computes what transformers does, and what we do not compute is refused by name."""

import json

import numpy as np
import pytest

from heartbeat.errors import BadCheckpointError, BadInputError, WrongCheckpointError
from predictor.generation.requests import Request
from predictor.models import hugging_face
from predictor.models.families import MODEL_TYPES
from tests.language.support import edited, folder, made, model_at, running

pytestmark = pytest.mark.usefixtures("few_programs")

FAMILIES = "llama2", "llama3", "llama_with_biases", "mistral", "qwen2", "qwen3", "smollm3"
FAMILIES += "gemma2", "gpt2"
# `pallas` is slow in its interpreter, so test_pallas.py compares it with `xla`.
BACKENDS = "cpu", "xla"
GATE_UP = "0/mlp.gate_up_proj.weight"


def errors(engine, family):
    """The largest error in a log-probability, and whether the greedy tokens are the same."""
    right = made("families")[1][family]
    (ours,) = engine.complete(Request(right["ids"], 12, alternatives=5, scored_from=1))
    logprobs = [token.logprob for token in ours.prompt_tokens]
    best = [[logprob for _, logprob in token.alternatives] for token in ours.prompt_tokens]
    both = np.subtract(logprobs, right["logprobs"]), np.subtract(best, right["best"])
    return max(np.abs(each).max() for each in both), ours.ids == right["greedy"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_greedy_tokens_are_those_of_transformers(family, backend):
    with running(folder(family), streams=1, cache_mib=2, draft_tokens=0, backend=backend) as engine:
        error, is_same = errors(engine, family)
    assert error < 2e-4 and is_same


def test_every_family_has_a_row_above():
    configs = [json.loads((folder(each) / "config.json").read_text()) for each in FAMILIES]
    # These have parity tests of their own.
    others = {"bert", "distilbert", "roberta", "xlm_roberta", "t5", "bart", "marian", "whisper"}
    others |= {"gemma3_text", "phi3", "mixtral", "qwen3_moe"}
    assert {config["model_type"] for config in configs} == set(MODEL_TYPES) - others


@pytest.mark.parametrize("backend", BACKENDS)
def test_prompts_and_steps_in_one_batch_get_the_logits_of_transformers(backend):
    right, ends = made("families")[1]["gemma2"], [3, 150, 41, 199, 70, 1, 130]
    with running(folder("gemma2"), cache_mib=2, draft_tokens=0, backend=backend) as engine:
        requests = [
            Request(right["ids"][:end], 5, scored_from=1, cache_salt=str(end)) for end in ends
        ]
        together = engine.complete(*requests)
        alone = [engine.complete(request)[0] for request in requests]
    for end, one, other in zip(ends, together, alone, strict=True):
        scored = [token.logprob for token in one.prompt_tokens]
        assert scored == pytest.approx(right["logprobs"][: end - 1], abs=2e-4)
        assert one.tokens[0].logprob == pytest.approx(right["best"][end - 1][0], abs=2e-4)
        assert one.ids == other.ids


@pytest.mark.parametrize(
    "family, chips, backend", [("llama2", 3, "xla"), ("llama_with_biases", 2, "cpu")]
)
def test_sharded_over_chips_they_are_the_same(family, chips, backend):
    """Three chips divide no size of the first model, and two share the second's one KV head."""
    with running(folder(family), streams=1, chips=chips, backend=backend) as engine:
        error, is_same = errors(engine, family)
        stage = engine.weights.arrays.stages[0]
        held = {k: stage[k].size // stage[k].addressable_shards[0].data.size for k in stage}
        on_a_chip = sum(
            array.addressable_shards[0].data.nbytes
            for arrays in (stage, engine.weights.arrays.ends)
            for array in arrays.values()
        )
    assert error < 2e-4 and is_same
    assert {share for name, share in held.items() if name.startswith("0/")} == {chips}
    assert on_a_chip == engine.model.architecture.weight_bytes("float32", chips)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype, size", [("bfloat16", 2), ("int8", 1)])
def test_narrow_weights_stay_close(dtype, size, backend):
    right = made("families")[1]["qwen2"]
    with running(
        folder("qwen2"), dtype=dtype, draft_tokens=0, backend=backend, streams=2
    ) as engine:
        assert 2e-4 < errors(engine, "qwen2")[0] < 0.15
        assert engine.weights.arrays.stages[0][GATE_UP].dtype.itemsize == size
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
    assert hugging_face.architecture_at(str(old)) == hugging_face.architecture_at(
        str(folder("llama3"))
    )


@pytest.mark.parametrize(
    "config, named",
    [
        ({"model_type": "mamba"}, "model_type is 'mamba'"),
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
        ({"num_hidden_layers": 10**9}, "num_hidden_layers may be 1024 at most"),
    ],
)
def test_a_field_that_is_not_implemented_is_named(tmp_path, config, named):
    with pytest.raises(BadInputError, match=rf"config\.json, .*{named}"):
        hugging_face.architecture_at(str(edited(folder("qwen2"), tmp_path / "model", **config)))


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    "change, kind, message",
    [
        (lambda t: t.pop(NORM), WrongCheckpointError, f"it lacks '{NORM}'"),
        (lambda t: t.update(extra=t[NORM]), WrongCheckpointError, "no use for 'extra'"),
        (lambda t: t.update({NORM: t[NORM][1:]}), WrongCheckpointError, r"shape \[47\]"),
        (lambda t: t.update({NORM: t[NORM].astype("i1")}), WrongCheckpointError, "stored as I8"),
        (lambda t: t.update({NORM: t[NORM] * np.nan}), BadCheckpointError, "NaN in norm"),
    ],
)
def test_tensors_that_do_not_go_with_the_config_are_named(tmp_path, change, kind, message):
    path = str(edited(folder("qwen2"), tmp_path / "model", change))
    with pytest.raises(kind, match=message):
        list(model_at(path).weights_at(path))


def test_an_output_layer_of_its_own_is_used_although_the_config_ties_it(tmp_path):
    def untie(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + 1

    path = str(edited(folder("qwen2"), tmp_path / "model", untie))
    found = dict(model_at(path).weights_at(path))
    np.testing.assert_array_equal(found["lm_head.weight"], found["embed_tokens.weight"] + 1)


def test_a_checkpoint_of_another_model_is_told_by_the_field_that_differs(tmp_path):
    other = edited(folder("qwen2"), tmp_path / "other", hidden_act="relu")
    with pytest.raises(WrongCheckpointError, match=r"it differs in layers\.mlp\.activation"):
        list(model_at(str(folder("qwen2"))).weights_at(str(other)))


def test_pickled_weights_are_not_read(tmp_path):
    path = edited(folder("qwen2"), tmp_path / "model")
    (path / "model.safetensors").rename(path / "pytorch_model.bin")
    with pytest.raises(WrongCheckpointError, match="pickled weights are not read"):
        list(model_at(str(path)).weights_at(str(path)))
