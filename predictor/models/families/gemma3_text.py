"""Gemma 3 for text: a Gemma 2 with normed heads, whose windowed layers have their own rotation."""

from predictor.layers.config import Config, not_implemented
from predictor.layers.norms import RMSNorm
from predictor.models.families import gemma2, llama

DEFAULTS = gemma2.DEFAULTS | {
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "rope_local_base_freq": 1e4,
    "rope_theta": 1e6,
    "sliding_window_pattern": 6,
    "vocab_size": 262208,
}


def from_config(config: Config) -> gemma2.Gemma2ForCausalLM:
    bias, pattern = config.flag("attention_bias"), config.count("sliding_window_pattern")
    norm = RMSNorm(config.count("head_dim"), config.number("rms_norm_eps"), offset=1.0)
    full, windowed = _by_layer_type(config)
    usual = [(layer + 1) % pattern != 0 for layer in config.layers()]
    attentions = [
        llama.self_attention(
            windowed if window else full,
            window,
            qkv_bias=bias,
            o_bias=bias,
            head_norm=norm,
            scale=config.number("query_pre_attn_scalar") ** -0.5,
        )
        for window in config.sliding_windows(usual)
    ]
    return gemma2.build(full, attentions)


def _by_layer_type(config: Config) -> tuple[Config, Config]:
    """The config as layers with full attention see it, and as those with a window do.

    transformers 5 has `rope_parameters` for each type. Before that, `rope_scaling` and `rope_theta`
    were for full attention alone.
    """
    given = config.get("rope_parameters") or {}
    if not isinstance(given, dict) or given.keys() - {"full_attention", "sliding_attention"}:
        raise not_implemented("rope_parameters", given, "; it must be given for each layer type")
    return (
        config.replaced(rope_parameters=given.get("full_attention")),
        config.replaced(
            rope_parameters=given.get("sliding_attention"),
            rope_scaling=None,
            rope_theta=config.number("rope_local_base_freq"),
        ),
    )
