"""Llama 2 and 3, SmolLM and SmolLM2. The families that differ from Llama a little build on this."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from heartbeat.errors import BadInputError
from predictor.backends.base import Array, AttentionConfig
from predictor.layers.attention import SelfAttention
from predictor.layers.causal_lm import CausalLM
from predictor.layers.config import Config
from predictor.layers.experts import SparseMoE
from predictor.layers.linear import Embedding
from predictor.layers.mlp import ACTIVATIONS, GatedMLP
from predictor.layers.module import Module
from predictor.layers.norms import RMSNorm
from predictor.layers.rotary import rotary_from_config

DEFAULTS: dict[str, Any] = {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}


@dataclasses.dataclass(frozen=True)
class LlamaDecoderLayer(Module):
    input_layernorm: RMSNorm
    self_attn: SelfAttention
    post_attention_layernorm: RMSNorm
    mlp: GatedMLP | SparseMoE

    def __call__(self, x: Array) -> Array:
        x += self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


@dataclasses.dataclass(frozen=True)
class LlamaForCausalLM(CausalLM):
    embed_tokens: Embedding
    norm: RMSNorm
    lm_head: Embedding | None
    """None if the output layer is tied to `embed_tokens`."""

    def embed(self, tokens: Array, positions: Array) -> Array:
        return self.embed_tokens(tokens)

    def logits(self, x: Array) -> Array:
        return (self.lm_head or self.embed_tokens).logits(self.norm(x))

    @property
    def tied_tensors(self) -> dict[str, str]:
        return {} if self.lm_head else {"lm_head.weight": "model.embed_tokens.weight"}


def from_config(config: Config) -> LlamaForCausalLM:
    bias = config.flag("attention_bias")
    attentions = [
        self_attention(config, window, qkv_bias=bias, o_bias=bias)
        for window in config.sliding_windows([False for _ in config.layers()], is_on=False)
    ]
    return build(config, attentions, mlp_bias=config.flag("mlp_bias"))


def build(
    config: Config,
    attentions: Iterable[SelfAttention],
    mlp_bias: bool = False,
    mlp: GatedMLP | SparseMoE | None = None,
) -> LlamaForCausalLM:
    """A Llama with the given attention in each of its layers, and with `mlp` if that is given."""
    hidden_size, activation = config.count("hidden_size"), config.choice("hidden_act", ACTIVATIONS)
    norm = RMSNorm(hidden_size, config.number("rms_norm_eps"))
    mlp = mlp or GatedMLP.of(hidden_size, config.count("intermediate_size"), activation, mlp_bias)
    embedding = Embedding(config.count("vocab_size"), hidden_size)
    return LlamaForCausalLM(
        vocab_size=embedding.vocab_size,
        hidden_size=hidden_size,
        max_positions=max_positions(config),
        layers=tuple(LlamaDecoderLayer(norm, attention, norm, mlp) for attention in attentions),
        embed_tokens=embedding,
        norm=norm,
        lm_head=None if config.flag("tie_word_embeddings") else embedding,
    )


def self_attention(
    config: Config,
    sliding_window: int | None,
    qkv_bias: bool = False,
    o_bias: bool = False,
    head_norm: RMSNorm | None = None,
    rotates: bool = True,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> SelfAttention:
    num_heads, head_dim = config.count("num_attention_heads"), head_dim_of(config)
    num_kv_heads = config.count("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads or head_dim % 2:
        raise BadInputError(
            "num_key_value_heads must divide num_attention_heads, and head_dim must be even"
        )
    attention = AttentionConfig(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        scale=scale or head_dim**-0.5,
        sliding_window=sliding_window,
        soft_cap=soft_cap,
    )
    rotary = rotary_from_config(config, head_dim)[0] if rotates else None
    return SelfAttention.of(
        config.count("hidden_size"), attention, rotary, qkv_bias, o_bias, head_norm
    )


def max_positions(config: Config) -> int:
    return rotary_from_config(config, head_dim_of(config))[1]


def head_dim_of(config: Config) -> int:
    return config.count(
        "head_dim", config.count("hidden_size") // config.count("num_attention_heads")
    )
