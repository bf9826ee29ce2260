"""Small random models that MaxText, Tunix and Flax's Gemma each run and save with their own code.

It runs in the environment of requirements/jax-trainers.txt, as `python case_jax_trainers.py
TRAINER FOLDER`. Each case gets a run, the config.json of its base, and the trainer's own answers.
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

VOCABULARY, HIDDEN, INNER, HEADS, KV_HEADS, HEAD_DIM, LENGTH, WINDOW = 96, 32, 48, 4, 2, 8, 48, 20
IDS = np.random.default_rng(0).integers(1, VOCABULARY, (1, LENGTH))
POSITIONS = np.arange(LENGTH)[None]
CAUSAL = np.tri(LENGTH, dtype=bool)[None]
SIZES = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": INNER}
SIZES |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM}
SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-6}
SIZES |= {"rope_theta": 1e4}
GEMMA = {"query_pre_attn_scalar": HEAD_DIM, "sliding_window": WINDOW}
GEMMA2 = GEMMA | {"model_type": "gemma2"}
GEMMA3 = GEMMA | {"model_type": "gemma3_text", "num_hidden_layers": 7, "rope_theta": 1e6}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
QWEN3_MOE = EXPERTS | {"model_type": "qwen3_moe", "moe_intermediate_size": INNER}
QWEN3_MOE |= {"norm_topk_prob": True}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 8192}


def disturbed(weights):
    """Norms and biases start with all values equal, which would hide a mix-up among them.

    The values fit in bfloat16, to which MaxText always rounds a tied output layer.
    """
    random = np.random.default_rng(0)

    def moved(x):
        values = np.asarray(x) + random.normal(0, 0.1, x.shape)
        return jnp.asarray(values.astype(jnp.bfloat16).astype(x.dtype))

    return jax.tree.map(moved, weights)


def with_optimizer(model):
    nnx.update(model, disturbed(nnx.state(model, nnx.Param)))
    return nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)


def note(case, config, logits):
    (case / "base").mkdir()
    (case / "base" / "config.json").write_text(json.dumps(SIZES | config))
    logprobs = np.asarray(jax.nn.log_softmax(logits[0]))[range(LENGTH - 1), IDS[0, 1:]]
    answers = {"ids": IDS[0].tolist(), "logprobs": logprobs.tolist()}
    (case / "answers.json").write_text(json.dumps(answers))


def maxtext(directory):
    from maxtext.common import checkpointing, train_state_nnx
    from maxtext.configs import pyconfig
    from maxtext.utils import model_creation_utils

    experts = EXPERTS | {"base_moe_mlp_dim": INNER, "sparse_matmul": False}
    gemma3 = GEMMA3 | {"num_hidden_layers": 13, "rope_scaling": {"type": "linear", "factor": 8}}
    cases = {
        "llama3": ("llama3.1-8b", {}, {"model_type": "llama", "rope_scaling": LLAMA_3}),
        "mistral": ("mistral-7b", {"scan_layers": False}, {"model_type": "mistral"}),
        "mixtral": ("mixtral-8x7b", experts, EXPERTS | {"model_type": "mixtral"}),
        "qwen2": ("qwen2.5-1.5b", {}, {"model_type": "qwen2"}),
        "qwen3_moe": ("qwen3-30b-a3b", experts | {"scan_layers": False}, QWEN3_MOE),
        "gemma2": ("gemma2-2b", {"base_num_decoder_layers": 2}, GEMMA2 | {"num_hidden_layers": 4}),
        "gemma3": ("gemma3-4b", {}, gemma3),
    }
    for name, (model_name, own, base) in cases.items():
        settings = {
            "model_name": model_name,
            "override_model_config": True,
            "base_output_directory": str(directory / name),
            "run_name": "run",
            "vocab_size": VOCABULARY,
            "base_emb_dim": HIDDEN,
            "base_mlp_dim": INNER,
            "base_num_query_heads": HEADS,
            "base_num_kv_heads": KV_HEADS,
            "head_dim": HEAD_DIM,
            "base_num_decoder_layers": (SIZES | base)["num_hidden_layers"],
            "rope_max_timescale": int((SIZES | base)["rope_theta"]),
            "normalization_layer_epsilon": 1e-6,
            "sliding_window_size": base.get("sliding_window", 0),
            "max_target_length": LENGTH,
            "max_prefill_predict_length": 4,
            "per_device_batch_size": 1,
            "dtype": "float32",
            "attention": "dot_product",
            "skip_jax_distributed_system": True,
            "log_config": False,
        }
        defaults = Path(pyconfig.__file__).with_name("base.yml")
        config = pyconfig.initialize(["", str(defaults)], **settings | own)
        model = model_creation_utils.from_config(config, rngs=nnx.Rngs(0))
        state = train_state_nnx.TrainStateNNX(model, with_optimizer(model))
        saver = checkpointing.create_orbax_checkpoint_manager(config.checkpoint_dir, True, False, 1)
        checkpointing.save_checkpoint(saver, 5, state, config, force=True)
        checkpointing.wait_until_finished(saver)
        logits = nnx.jit(lambda m: m(IDS, POSITIONS, np.ones_like(IDS), enable_dropout=False))(
            model
        )
        note(directory / name, base, logits)


def tunix(directory):
    from tunix.models.gemma import model as gemma2
    from tunix.models.gemma3 import model as gemma3
    from tunix.models.llama3 import model as llama3
    from tunix.models.qwen2 import model as qwen2
    from tunix.models.qwen3 import model as qwen3
    from tunix.sft.checkpoint_manager import CheckpointManager

    sizes = {"embed_dim": HIDDEN, "hidden_dim": INNER, "num_heads": HEADS, "head_dim": HEAD_DIM}
    sizes |= {"num_kv_heads": KV_HEADS, "num_layers": 2}
    usual = sizes | {"vocab_size": VOCABULARY, "rope_theta": 10_000, "norm_eps": 1e-6}
    gemma = sizes | {"num_embed": VOCABULARY, "sliding_window_size": WINDOW}
    of_gemma2 = {"final_logit_softcap": 30.0, "attn_logits_soft_cap": 50.0}
    of_gemma2 |= {"use_post_attn_norm": True, "use_post_ffw_norm": True}
    of_gemma2["attention_types"] = gemma2.AttentionType.LOCAL_SLIDING, gemma2.AttentionType.GLOBAL
    of_gemma3 = {"num_layers": 7, "global_base_frequency": 10**6, "param_dtype": jnp.float32}
    cases = {
        # Its Llama turns by this theta, whatever its own config says.
        "llama3": (
            llama3.Llama3,
            llama3.ModelConfig(**usual),
            {"model_type": "llama", "rope_theta": 1e6},
        ),
        "qwen2": (
            qwen2.Qwen2,
            qwen2.ModelConfig(**usual, use_tied_embedding=True),
            {"model_type": "qwen2", "tie_word_embeddings": True},
        ),
        "qwen3_moe": (qwen3.Qwen3, qwen3.ModelConfig(**usual, **EXPERTS), QWEN3_MOE),
        "gemma2": (gemma2.Gemma, gemma2.ModelConfig(**gemma, **of_gemma2), GEMMA2),
        "gemma3": (gemma3.Gemma3, gemma3.ModelConfig(**gemma | of_gemma3), GEMMA3),
    }
    for name, (kind, config, base) in cases.items():
        model = kind(config, rngs=nnx.Rngs(0))
        saver = CheckpointManager(str(directory / name / "run"))
        saver.save(5, model, with_optimizer(model), force=True)
        saver.close()
        note(directory / name, base, nnx.jit(lambda m: m(IDS, POSITIONS, None, CAUSAL)[0])(model))

    import qwix

    provider = qwix.LoraProvider(module_path=".*gate_proj", rank=2, alpha=4.0)
    inputs = IDS, POSITIONS, None, CAUSAL
    model = llama3.Llama3(cases["llama3"][1], rngs=nnx.Rngs(0))
    model = qwix.apply_lora_to_model(model, provider, *inputs, rngs=nnx.Rngs(0))
    saver = CheckpointManager(str(directory / "lora" / "run"))
    saver.save(5, model, save_only_lora_params=True, force=True)
    saver.close()


def gemma(directory):
    from gemma import gm
    from gemma.gm.ckpts import _checkpoint
    from kauldron import kd

    local, whole = gm.nn.AttentionType.LOCAL_SLIDING, gm.nn.AttentionType.GLOBAL
    sizes = {"num_embed": VOCABULARY, "embed_dim": HIDDEN, "hidden_dim": INNER}
    sizes |= {"num_heads": HEADS, "head_dim": HEAD_DIM, "sliding_window_size": WINDOW}
    sizes |= {"use_post_attn_norm": True, "use_post_ffw_norm": True}
    gemma2 = {"num_kv_heads": HEADS, "attention_types": (local, whole)}
    gemma2 |= {"final_logit_softcap": 30.0, "attn_logits_soft_cap": 50.0}
    gemma3 = {"num_kv_heads": KV_HEADS, "attention_types": (*[local] * 5, whole, local)}
    gemma3 |= {"final_logit_softcap": None, "use_qk_norm": True, "transpose_gating_einsum": True}
    gemma3 |= {"global_base_frequency": 10**6}
    cases = {
        "gemma2": (gemma2, GEMMA2 | {"num_key_value_heads": HEADS}),
        "gemma3": (gemma3, GEMMA3),
        "released": (gemma3, GEMMA3),
    }
    for name, (own, base) in cases.items():
        config, run = gm.nn.config.TransformerConfig(**sizes, **own), directory / name / "run"
        model = gm.nn.Transformer(config=config, dtype=jnp.float32)
        weights = disturbed(jax.jit(model.init)(jax.random.key(0), IDS)["params"])
        if name == "gemma3":
            moments = optax.adam(1e-3).init(weights)
            state = kd.train.TrainState(step=5, params=weights, collections={}, opt_state=moments)
            saver = kd.ckpts.Checkpointer(workdir=run, save_interval_steps=1)
            saver.save(state, step=5, force=True)
            saver.wait_until_finished()
        else:
            tree = _checkpoint._nested_to_flat(weights) if name == "released" else weights
            gm.ckpts.save_params(tree, run, wait_until_finished=True)
        note(directory / name, base, jax.jit(model.apply)({"params": weights}, IDS).logits)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
