"""Qwen3-MoE: a Qwen3 whose feed-forward layers are mixtures of experts."""

from predictor.layers.config import Config, not_implemented
from predictor.layers.norms import RMSNorm
from predictor.models.families import llama, mixtral

DEFAULTS = llama.DEFAULTS | {
    "decoder_sparse_step": 1,
    "max_position_embeddings": 32768,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
}


def from_config(config: Config) -> llama.LlamaForCausalLM:
    advice = "; every layer must have experts"
    if (step := config.count("decoder_sparse_step")) != 1:
        raise not_implemented("decoder_sparse_step", step, advice)
    if dense := config.get("mlp_only_layers"):
        raise not_implemented("mlp_only_layers", dense, advice)
    bias = config.flag("attention_bias")
    norm = RMSNorm(llama.head_dim_of(config), config.number("rms_norm_eps"))
    # Unlike Qwen3, it has a window in every layer or in none.
    has_window = config.flag("use_sliding_window") and config.flag("sliding_window")
    window = config.count("sliding_window") if has_window else None
    attention = llama.self_attention(config, window, qkv_bias=bias, o_bias=bias, head_norm=norm)
    size, normalizes = config.count("moe_intermediate_size"), config.flag("norm_topk_prob")
    mlp = mixtral.experts(config, size, usual_count=128, normalizes=normalizes)
    return llama.build(config, [attention for _ in config.layers()], mlp=mlp)
