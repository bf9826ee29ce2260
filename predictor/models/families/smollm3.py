"""SmolLM3: a Llama in which every few layers have no rotary positions."""

from predictor.layers.config import Config
from predictor.models.families import llama

DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 32768,
    "no_rope_layer_interval": 4,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def from_config(config: Config) -> llama.LlamaForCausalLM:
    # In spite of its name, `no_rope_layers` has a 1 for each layer that does rotate.
    rotating = config.by_layer("no_rope_layers") or [
        (layer + 1) % config.count("no_rope_layer_interval") for layer in config.layers()
    ]
    usual = [not rotates for rotates in rotating]
    windows = config.sliding_windows(usual, is_on=config.flag("use_sliding_window"))
    bias = config.flag("attention_bias")
    attentions = [
        llama.self_attention(config, window, qkv_bias=bias, o_bias=bias, rotates=bool(rotates))
        for window, rotates in zip(windows, rotating, strict=True)
    ]
    return llama.build(config, attentions, mlp_bias=config.flag("mlp_bias"))
