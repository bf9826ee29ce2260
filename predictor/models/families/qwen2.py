"""Qwen2 and Qwen2.5: a Llama with biases on queries, keys and values, and optional windows."""

from predictor.layers.config import Config
from predictor.models.families import llama

DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}


def from_config(config: Config) -> llama.LlamaForCausalLM:
    attentions = [llama.self_attention(config, each, qkv_bias=True) for each in windows(config)]
    return llama.build(config, attentions)


def windows(config: Config) -> list[int | None]:
    """In spite of its name, `max_window_layers` counts the first layers, which have no window."""
    first = config.count("max_window_layers") if config.get("max_window_layers") else 0
    usual = [layer >= first for layer in config.layers()]
    return config.sliding_windows(usual, is_on=config.flag("use_sliding_window"))
