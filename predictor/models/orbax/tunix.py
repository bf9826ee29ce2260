"""The trees of Tunix, and those of Flax's Gemma, whose names Tunix's Gemma has taken over."""

import functools
import logging
import re
from collections.abc import Mapping
from typing import Any

from predictor.checkpoints.layouts.orbax_arrays import StoredArray
from predictor.layers.causal_lm import CausalLM
from predictor.models.orbax import views
from predictor.models.orbax.views import Leaf, Stack

log = logging.getLogger(__name__)

EMBEDDING = "embedder/input_embedding"
OUTPUT_LAYER = "lm_head/w"

_ENDS = {
    EMBEDDING: Leaf("model.embed_tokens.weight", views.OUT_IN),
    OUTPUT_LAYER: Leaf("lm_head.weight", views.IN_OUT),
    "final_norm/w": Leaf("model.norm.weight", views.VECTOR),
    "final_norm/scale": Leaf("model.norm.weight", views.VECTOR),
}
_NORMS = {
    "input_layernorm/w": "input_layernorm",
    "pre_attention_norm/scale": "input_layernorm",
    "post_attention_layernorm/w": "post_attention_layernorm",
    "post_attention_norm/scale": "post_attention_layernorm",
    "post_attn_norm/scale": "post_attention_layernorm",
    "pre_ffw_norm/scale": "pre_feedforward_layernorm",
    "post_ffw_norm/scale": "post_feedforward_layernorm",
    "attn/q_norm/w": "self_attn.q_norm",
    "attn/_query_norm/scale": "self_attn.q_norm",
    "attn/k_norm/w": "self_attn.k_norm",
    "attn/_key_norm/scale": "self_attn.k_norm",
}
_Q, _K, _V, _O = (f"self_attn.{each}_proj.weight" for each in "qkvo")
_OF_A_LAYER = {own: Leaf(f"{name}.weight", views.VECTOR) for own, name in _NORMS.items()} | {
    "attn/q_proj/w": Leaf(_Q, views.IN_HEADS),
    "attn/k_proj/w": Leaf(_K, views.IN_HEADS),
    "attn/v_proj/w": Leaf(_V, views.IN_HEADS),
    "attn/o_proj/w": Leaf(_O, views.HEADS_OUT),
    "attn/q_einsum/w": Leaf(_Q, views.IN_WITHIN_HEADS),
    "attn/kv_einsum/w": Leaf(f"{_K} {_V}", views.IN_WITHIN_HEADS),
    "attn/qkv_einsum/w": Leaf(f"{_Q} {_K} {_V}", views.IN_WITHIN_HEADS),
    "attn/attn_vec_einsum/w": Leaf(_O, views.HEADS_OUT),
    "mlp/gating_einsum": Leaf("mlp.gate_proj.weight mlp.up_proj.weight", views.IN_OUT),
    "mlp/linear": Leaf("mlp.down_proj.weight", views.IN_OUT),
    "mlp/router/kernel": Leaf("mlp.gate.weight", views.IN_OUT),
}
_OF_A_LAYER |= {f"attn/{n}_bias": Leaf(f"self_attn.{n}_proj.bias", views.VECTOR) for n in "qkv"}
_OF_A_LAYER |= {
    f"mlp/{name}_proj{end}": Leaf(f"{block}.{name}_proj.weight", views.IN_OUT)
    for name in ("gate", "up", "down")
    for end, block in {"/kernel": "mlp", "": "mlp.experts.*"}.items()
}
_STACKED = "stacked_layers/attention_type_"
_LAYER = re.compile(rf"(layers/|layer_|{_STACKED})(\d{{1,4}})/(.+)")


def leaves(
    arrays: Mapping[str, StoredArray], model: CausalLM, config: Mapping[str, Any]
) -> dict[str, Leaf | None]:
    """None for a path that is not known."""
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    rotation = rope.get("rope_theta"), rope.get("rope_type", "default")
    if config["model_type"] == "llama" and rotation != (1e6, "default"):
        _warn_of_the_rotation()
    matches = {path: match for path in arrays if (match := _LAYER.fullmatch(path))}
    stacks = len({match[2] for match in matches.values() if match[1] == _STACKED})
    found = {path: _ENDS.get(path) for path in arrays}
    for path, match in matches.items():
        # Released checkpoints of Gemma have a `w` after the names of the MLP's arrays too.
        if leaf := _OF_A_LAYER.get(match[3]) or _OF_A_LAYER.get(match[3].removesuffix("/w")):
            number, count = int(match[2]), len(model.layers)
            layer = Stack(0, range(number, count, stacks)) if match[1] == _STACKED else number
            # Most sizes of Gemma store it transposed.
            if "gating_einsum" in path and arrays[path].shape[-1:] == (model.hidden_size,):
                leaf = leaf._replace(form=views.OUT_IN)
            found[path] = leaf._replace(layer=layer)
    return found


@functools.cache
def _warn_of_the_rotation() -> None:
    """Once. A step does not say which release wrote it, so the base's config has the last word."""
    log.warning(
        "Tunix 0.1.8 runs Llama with a rope_theta of 1,000,000 and no rope scaling, unlike "
        "--base_model; for that release's own numbers, pass a base whose config.json says so"
    )
