"""Gemma 2: norms on both sides of each block, capped scores and logits, and alternating windows."""

import dataclasses
from collections.abc import Iterable

from predictor.backends.base import Array
from predictor.layers.attention import SelfAttention
from predictor.layers.config import Config
from predictor.layers.linear import Embedding
from predictor.layers.mlp import ACTIVATIONS, GatedMLP, soft_cap
from predictor.layers.module import Module
from predictor.layers.norms import RMSNorm
from predictor.models.families import llama

DEFAULTS = {
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "vocab_size": 256000,
}


@dataclasses.dataclass(frozen=True)
class Gemma2DecoderLayer(Module):
    input_layernorm: RMSNorm
    self_attn: SelfAttention
    post_attention_layernorm: RMSNorm
    pre_feedforward_layernorm: RMSNorm
    mlp: GatedMLP
    post_feedforward_layernorm: RMSNorm

    def __call__(self, x: Array) -> Array:
        x += self.post_attention_layernorm(self.self_attn(self.input_layernorm(x)))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


@dataclasses.dataclass(frozen=True)
class Gemma2ForCausalLM(llama.LlamaForCausalLM):
    final_logit_softcapping: float | None

    def embed(self, tokens: Array, positions: Array) -> Array:
        return self.embed_tokens(tokens) * self.hidden_size**0.5

    def logits(self, x: Array) -> Array:
        return soft_cap(super().logits(x), self.final_logit_softcapping)


def from_config(config: Config) -> Gemma2ForCausalLM:
    bias = config.flag("attention_bias")
    attentions = [
        llama.self_attention(
            config,
            window,
            qkv_bias=bias,
            o_bias=bias,
            scale=config.number("query_pre_attn_scalar") ** -0.5,
            soft_cap=config.optional_number("attn_logit_softcapping"),
        )
        for window in config.sliding_windows([layer % 2 == 0 for layer in config.layers()])
    ]
    return build(config, attentions)


def build(config: Config, attentions: Iterable[SelfAttention]) -> Gemma2ForCausalLM:
    """A Gemma with the given attention in each of its layers."""
    hidden_size = config.count("hidden_size")
    norm = RMSNorm(hidden_size, config.number("rms_norm_eps"), offset=1.0)
    activation = config.choice("hidden_activation", ACTIVATIONS)
    mlp = GatedMLP.of(hidden_size, config.count("intermediate_size"), activation)
    embedding = Embedding(config.count("vocab_size"), hidden_size)
    return Gemma2ForCausalLM(
        vocab_size=embedding.vocab_size,
        hidden_size=hidden_size,
        max_positions=llama.max_positions(config),
        layers=tuple(Gemma2DecoderLayer(norm, each, norm, norm, mlp, norm) for each in attentions),
        embed_tokens=embedding,
        norm=norm,
        lm_head=None if config.flag("tie_word_embeddings") else embedding,
        final_logit_softcapping=config.optional_number("final_logit_softcapping"),
    )
