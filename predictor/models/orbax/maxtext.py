"""MaxText's trees, with their layers scanned or not."""

import re
from collections.abc import Mapping
from typing import Any

from heartbeat.errors import WrongCheckpointError
from predictor.checkpoints.layouts.orbax_arrays import StoredArray
from predictor.layers.causal_lm import CausalLM
from predictor.models.orbax import views
from predictor.models.orbax.views import Conversion, Leaf, Stack

EMBEDDING = "token_embedder/embedding"
OUTPUT_LAYER = "decoder/logits_dense/kernel"

_ENDS = {
    EMBEDDING: Leaf("model.embed_tokens.weight", views.OUT_IN),
    OUTPUT_LAYER: Leaf("lm_head.weight", views.IN_OUT),
    "decoder/decoder_norm/scale": Leaf("model.norm.weight", views.VECTOR),
}
_NORMS = {
    "pre_self_attention_layer_norm": "input_layernorm",
    "pre_self_attention_norm": "input_layernorm",
    "post_self_attention_layer_norm": "post_attention_layernorm",
    "post_self_attention_norm": "post_attention_layernorm",
    "pre_ffw_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "self_attention/query_norm": "self_attn.q_norm",
    "self_attention/key_norm": "self_attn.k_norm",
}
_OF_A_LAYER = {f"{own}/scale": Leaf(f"{name}.weight", views.VECTOR) for own, name in _NORMS.items()}
_OF_A_LAYER["self_attention/out/kernel"] = Leaf("self_attn.o_proj.weight", views.HEADS_OUT)
_OF_A_LAYER["moe_block/gate/kernel"] = Leaf("mlp.gate.weight", views.IN_OUT)
_OF_A_LAYER |= {
    f"self_attention/{own}/{kind}": Leaf(f"self_attn.{own[0]}_proj.{name}", form)
    for own in ("query", "key", "value")
    for kind, name, form in [
        ("kernel", "weight", views.IN_HEADS),
        ("bias", "bias", views.VECTOR_BY_HEAD),
    ]
}
_OF_A_LAYER |= {
    path.format(own): Leaf(f"{block}.{name}_proj.weight", views.IN_OUT)
    for own, name in {"wi_0": "gate", "wi_1": "up", "wo": "down"}.items()
    for path, block in {"mlp/{}/kernel": "mlp", "moe_block/{}": "mlp.experts.*"}.items()
}
_LAYER = re.compile(
    r"decoder/(layers/layers_|layers_remainder/layers_|layers_|layers)(\d{0,4})/(.+)"
)
# Gemma 3 is scanned in blocks of this many layers. Gemma 2 always has a pair of layers as one.
_GEMMA3_BLOCK = 6
_OF_A_PAIR = re.compile(r"_(local|global)(?=/)")
_SCAN_AXIS = 1


def leaves(
    arrays: Mapping[str, StoredArray], model: CausalLM, config: Mapping[str, Any]
) -> dict[str, Leaf | None]:
    """None for a path that is not known."""
    family = config["model_type"]
    if OUTPUT_LAYER not in arrays and not family.startswith(("gemma", "qwen")):
        raise WrongCheckpointError(
            f"it has no {OUTPUT_LAYER}, and does not say whether MaxText's "
            f"normalize_embedding_logits was on, which has no usual value for {family}"
        )
    found = {path: _ENDS.get(path) or _of_a_layer(path, len(model.layers)) for path in arrays}
    return {
        path: leaf and leaf._replace(conversion=_conversion(leaf.names, model, config))
        for path, leaf in found.items()
    }


def _of_a_layer(path: str, count: int) -> Leaf | None:
    match = _LAYER.fullmatch(_OF_A_PAIR.sub("", path).replace("MoeBlock_0", "moe_block"))
    if not match or match[3] not in _OF_A_LAYER:
        return None
    number, in_blocks = int(match[2] or 0), count - count % _GEMMA3_BLOCK
    first, stride = (int(pair[1] == "global"), 2) if (pair := _OF_A_PAIR.search(path)) else (0, 1)
    layers: dict[str, int | Stack] = {
        "layers": Stack(_SCAN_AXIS, range(first, count, stride)),
        "layers_": first + stride * number,
        "layers/layers_": Stack(_SCAN_AXIS, range(number, in_blocks, _GEMMA3_BLOCK)),
        "layers_remainder/layers_": in_blocks + number,
    }
    return _OF_A_LAYER[match[3]]._replace(layer=layers[match[1]])


def _conversion(name: str, model: CausalLM, config: Mapping[str, Any]) -> Conversion | None:
    """MaxText keeps some constants in its weights, which transformers applies as it runs."""
    family = config["model_type"]
    if family.startswith("gemma") and name.endswith("norm.weight"):
        return Conversion(offset=-1.0)
    if family.startswith("gemma") and name == "model.embed_tokens.weight":
        return Conversion(scale=model.hidden_size**-0.5)
    if family.startswith(("qwen", "gemma3")) or not re.search(r"\.[qk]_proj\.", name):
        return None
    scale = 1 / model.attention.scale if ".q_proj." in name else 1.0
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    # Its Llama 3.1 turns neighbouring features together, and not one from either half.
    is_llama3 = rope.get("rope_type", rope.get("type")) == "llama3"
    return Conversion(scale, parts_pairs=is_llama3 and name.endswith(".weight"))
