"""Mistral: a Llama whose layers attend within a sliding window."""

from predictor.layers.config import Config
from predictor.models.families import llama

DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}


def from_config(config: Config) -> llama.LlamaForCausalLM:
    windows = config.sliding_windows([True for _ in config.layers()])
    return llama.build(config, [llama.self_attention(config, window) for window in windows])
