"""Mixtral: a Mistral whose feed-forward layers are mixtures of experts."""

from heartbeat.errors import BadInputError
from predictor.layers.config import Config
from predictor.layers.experts import SparseMoE
from predictor.layers.mlp import ACTIVATIONS
from predictor.models.families import llama, mistral

DEFAULTS = mistral.DEFAULTS | {
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
}

_MOST_EXPERTS = 4096


def from_config(config: Config) -> llama.LlamaForCausalLM:
    windows = config.sliding_windows([True for _ in config.layers()])
    attentions = [llama.self_attention(config, window) for window in windows]
    mlp = experts(config, config.count("intermediate_size"), usual_count=8, normalizes=True)
    return llama.build(config, attentions, mlp=mlp)


def experts(
    config: Config, intermediate_size: int, usual_count: int, normalizes: bool
) -> SparseMoE:
    # transformers takes either name for the number of experts.
    count = config.count("num_local_experts", config.count("num_experts", usual_count))
    if not (per_token := config.count("num_experts_per_tok")) <= count <= _MOST_EXPERTS:
        raise BadInputError(
            f"the number of experts must be from num_experts_per_tok to {_MOST_EXPERTS}, "
            f"and is {count}"
        )
    hidden_size, activation = config.count("hidden_size"), config.choice("hidden_act", ACTIVATIONS)
    return SparseMoE(hidden_size, intermediate_size, count, per_token, activation, normalizes)
