"""Qwen3: a Qwen2 that normalises each head of its queries and keys."""

from predictor.layers.config import Config
from predictor.layers.norms import RMSNorm
from predictor.models.families import llama, qwen2

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def from_config(config: Config) -> llama.LlamaForCausalLM:
    bias = config.flag("attention_bias")
    norm = RMSNorm(config.count("head_dim"), config.number("rms_norm_eps"))
    attentions = [
        llama.self_attention(config, window, qkv_bias=bias, o_bias=bias, head_norm=norm)
        for window in qwen2.windows(config)
    ]
    return llama.build(config, attentions)
