"""Hugging Face models, saved by Orbax itself in the trees of MaxText, Tunix and Flax's Gemma.

It runs in the environment of requirements/trainers.txt, as `python case_orbax.py FOLDER FAMILIES
DECODERS FINE_TUNE`, with the folders that case_llama.py and case_decoders.py have made.
case_jax_trainers.py has the trainers write these trees themselves.
"""

import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.flax
from jax.sharding import NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 2)


class Model:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        stored = {}
        for path in folder.glob("*.safetensors"):
            stored |= safetensors.flax.load_file(path)
        self.stored = {k.removeprefix("model."): np.asarray(v, "f") for k, v in stored.items()}
        self.width, self.head_dim = self.config["hidden_size"], self.config["head_dim"]
        self.layers = range(self.config["num_hidden_layers"])

    def __call__(self, layer, name):
        return self.stored[f"layers.{layer}.{name}.weight"]

    def heads(self, layer, name):
        """[head, feature, input]."""
        return self(layer, f"self_attn.{name}_proj").reshape(-1, self.head_dim, self.width)

    def out(self, layer):
        return self(layer, "self_attn.o_proj").T.reshape(-1, self.head_dim, self.width)


def maxtext(model, is_scanned):
    def layer(n):
        query, key, value = (model.heads(n, name).transpose(2, 0, 1) for name in "qkv")
        own = {
            "pre_self_attention_layer_norm/scale": model(n, "input_layernorm"),
            "post_self_attention_layer_norm/scale": model(n, "post_attention_layernorm"),
            "self_attention/out/kernel": model.out(n),
        }
        names = {"wi_0": "gate_proj", "wi_1": "up_proj", "wo": "down_proj"}
        if model.config["model_type"] == "llama":
            query, key = (np.stack(np.split(x, 2, -1), -1).reshape(x.shape) for x in (query, key))
            query = query * model.head_dim**-0.5
            own |= {f"mlp/{k}/kernel": model(n, f"mlp.{v}").T for k, v in names.items()}
        else:
            own["self_attention/query_norm/scale"] = model(n, "self_attn.q_norm")
            own["self_attention/key_norm/scale"] = model(n, "self_attn.k_norm")
            own["moe_block/gate/kernel"] = model(n, "mlp.gate").T
            experts = range(len(model(n, "mlp.gate")))
            for k, v in names.items():
                own[f"moe_block/{k}"] = np.stack(
                    [model(n, f"mlp.experts.{e}.{v}").T for e in experts]
                )
        kernels = {"query": query, "key": key, "value": value}
        return own | {f"self_attention/{k}/kernel": v for k, v in kernels.items()}

    flat = {
        "token_embedder/embedding": model.stored["embed_tokens.weight"],
        "decoder/decoder_norm/scale": model.stored["norm.weight"],
        "decoder/logits_dense/kernel": model.stored["lm_head.weight"].T,
    }
    layers = [layer(n) for n in model.layers]
    if is_scanned:
        flat |= {
            f"decoder/layers/{k}": np.stack([each[k] for each in layers], 1) for k in layers[0]
        }
    else:
        flat |= {f"decoder/layers_{n}/{k}": v for n in model.layers for k, v in layers[n].items()}
    weights = {"params": nested(flat)}
    return {"items": {"step": 1, "params": weights, "opt_state": moments(weights)}}


def tunix(model):
    flat = {"embedder/input_embedding": model.stored["embed_tokens.weight"]}
    flat["final_norm/w"] = model.stored["norm.weight"]
    for n in model.layers:
        own = {f"attn/{k}_proj/w": model.heads(n, k).transpose(2, 0, 1) for k in "qkv"}
        own |= {f"mlp/{k}_proj/kernel": model(n, f"mlp.{k}_proj").T for k in ("gate", "up", "down")}
        own |= {f"{k}/w": model(n, k) for k in ("input_layernorm", "post_attention_layernorm")}
        own["attn/o_proj/w"] = model.out(n)
        flat |= {f"layers/{n}/{k}": v for k, v in own.items()}
    weights = nested({f"{k}/value": v for k, v in flat.items()})
    return {"model_params": weights, "optimizer_state": moments(weights)}


def released_gemma(model, is_stacked):
    norms = {"pre_attention_norm": "input_layernorm", "pre_ffw_norm": "pre_feedforward_layernorm"}
    norms |= {"post_attention_norm": "post_attention_layernorm"}
    norms |= {"post_ffw_norm": "post_feedforward_layernorm"}
    norms |= {"attn/_query_norm": "self_attn.q_norm", "attn/_key_norm": "self_attn.k_norm"}

    def layer(n):
        query, key, value = (model.heads(n, name).swapaxes(1, 2) for name in "qkv")
        matrices = {
            "attn/q_einsum": query,
            "attn/kv_einsum": np.stack([key, value]),
            "attn/attn_vec_einsum": model.out(n),
            "mlp/gating_einsum": np.stack([model(n, "mlp.gate_proj"), model(n, "mlp.up_proj")]),
            "mlp/linear": model(n, "mlp.down_proj").T,
        }
        scales = {k: {"scale": model(n, v)} for k, v in norms.items()}
        return scales | {k: {"w": v} for k, v in matrices.items()}

    layers = {f"layer_{n}": layer(n) for n in model.layers}
    if is_stacked:
        stacked = jax.tree.map(lambda *each: np.stack(each), *layers.values())
        layers = {"stacked_layers/attention_type_0": stacked}
    return {f"transformer/{n}/{k}": v for n, own in layers.items() for k, v in own.items()} | {
        "transformer/embedder": {"input_embedding": model.stored["embed_tokens.weight"]},
        "transformer/embedder/mm_input_projection": {"w": np.ones((2, 2), "f")},
        "transformer/final_norm": {"scale": model.stored["norm.weight"]},
        "SigLiPFromPatches_0/siglip_encoder": {"pos_embedding": np.ones(2, "f")},
    }


def nested(flat):
    tree = {}
    for path, value in flat.items():
        *parents, last = path.split("/")
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = value
    return tree


def moments(weights):
    return {"mu": jax.tree.map(lambda x: x * np.nan, weights)}


def save(run, step, items, **form):
    """Each array is split over two devices, and so into two chunks."""
    halves = NamedSharding(jax.make_mesh((2,), ("x",)), PartitionSpec("x"))
    items = jax.tree.map(lambda x: jax.device_put(x, halves) if np.ndim(x) else x, items)
    handlers = {name: ocp.PyTreeCheckpointHandler(**form) for name in items}
    with ocp.CheckpointManager(run, item_handlers=handlers) as manager:
        arguments = {name: ocp.args.PyTreeSave(tree) for name, tree in items.items()}
        manager.save(step, args=ocp.args.Composite(**arguments))


def main(target, families, decoders, fine_tune):
    def case(name, source):
        shutil.copytree(source, target / name / "base")
        return target / name / "run", Model(source)

    run, model = case("maxtext", families / "llama3")
    save(run / "checkpoints", 1, maxtext(model, True), use_zarr3=True)
    for name, is_scanned in {"maxtext_experts": True, "maxtext_unscanned": False}.items():
        run, model = case(name, decoders / "qwen3_moe")
        save(run, 1, maxtext(model, is_scanned), use_ocdbt=False, use_zarr3=is_scanned)
    for name, is_stacked in {"gemma": False, "gemma_stacked": True}.items():
        run, model = case(name, decoders / "gemma3_text")
        with ocp.StandardCheckpointer() as saver:
            saver.save(run, released_gemma(model, is_stacked))
    run, _ = case("tunix", fine_tune / "run" / "checkpoint-80")
    for step in (160, 240):
        save(run, step, tunix(Model(fine_tune / "run" / f"checkpoint-{step}")))
    factors = {f"layers/0/mlp/gate_proj/kernel_lora_{k}/value": np.ones((2, 2), "f") for k in "ab"}
    save(target / "lora", 1, {"model_params": nested(factors)})
    save(target / "unknown", 1, {"state": {"params": {"Dense_0": {"kernel": np.ones((2, 2))}}}})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
