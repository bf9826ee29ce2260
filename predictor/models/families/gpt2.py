"""GPT-2 and DistilGPT2: learned positions, layer norms, and matrices that are stored transposed."""

import dataclasses

import numpy as np

from heartbeat.errors import BadInputError
from predictor.backends.base import Array, AttentionConfig
from predictor.layers.attention import Attention
from predictor.layers.causal_lm import CausalLM
from predictor.layers.config import Config
from predictor.layers.linear import Embedding, Linear, PositionEmbedding
from predictor.layers.mlp import ACTIVATIONS
from predictor.layers.module import Module, Parameter, Split
from predictor.layers.norms import LayerNorm

DEFAULTS = {
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 12,
    "n_positions": 1024,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
    "vocab_size": 50257,
}


@dataclasses.dataclass(frozen=True)
class Conv1D(Linear):
    """A linear layer whose weight is stored with a row for each input."""

    def own_parameters(self) -> dict[str, Parameter]:
        found, stored = super().own_parameters(), {"weight": (self.in_features, self.out_features)}
        return found | {"weight": found["weight"].made_of(stored, np.transpose)}


@dataclasses.dataclass(frozen=True)
class GPT2Attention(Module):
    attention: Attention
    c_attn: Linear
    c_proj: Linear

    def parameters(self) -> dict[str, Parameter]:
        def regroup(stored: np.ndarray) -> np.ndarray:
            """`c_attn` is stored as all the queries, then all the keys, then all the values."""
            return self.attention.fuse(*np.split(stored.T, 3))

        return {
            name: dataclasses.replace(each, join=regroup) if name.startswith("c_attn.") else each
            for name, each in super().parameters().items()
        }

    def __call__(self, x: Array) -> Array:
        return self.c_proj(self.attention(*self.attention.split_heads(self.c_attn(x))))


@dataclasses.dataclass(frozen=True)
class GPT2MLP(Module):
    c_fc: Linear
    c_proj: Linear
    activation: str

    def __call__(self, x: Array) -> Array:
        return self.c_proj(ACTIVATIONS[self.activation](self.c_fc(x)))


@dataclasses.dataclass(frozen=True)
class GPT2Block(Module):
    ln_1: LayerNorm
    attn: GPT2Attention
    ln_2: LayerNorm
    mlp: GPT2MLP

    def __call__(self, x: Array) -> Array:
        x += self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


@dataclasses.dataclass(frozen=True)
class GPT2LMHeadModel(CausalLM):
    wte: Embedding
    wpe: PositionEmbedding
    ln_f: LayerNorm
    lm_head: Embedding | None

    base_prefix = "transformer"
    layers_name = "h"
    ignored_tensors = r".*\.attn\.(masked_)?bias"

    def embed(self, tokens: Array, positions: Array) -> Array:
        return self.wte(tokens) + self.wpe(positions)

    def logits(self, x: Array) -> Array:
        return (self.lm_head or self.wte).logits(self.ln_f(x))

    @property
    def tied_tensors(self) -> dict[str, str]:
        return {} if self.lm_head else {"lm_head.weight": "transformer.wte.weight"}


def from_config(config: Config) -> GPT2LMHeadModel:
    hidden_size, max_positions = config.count("n_embd"), config.count("n_positions")
    inner = config.count("n_inner", 4 * hidden_size)
    norm = LayerNorm(hidden_size, config.number("layer_norm_epsilon"))
    mlp = GPT2MLP(
        Conv1D(hidden_size, inner, bias=True, split=Split(0, inner)),
        Conv1D(inner, hidden_size, bias=True, split=Split(1, inner)),
        config.choice("activation_function", ACTIVATIONS),
    )
    embedding = Embedding(config.count("vocab_size"), hidden_size)
    return GPT2LMHeadModel(
        vocab_size=embedding.vocab_size,
        hidden_size=hidden_size,
        max_positions=max_positions,
        layers=tuple(
            GPT2Block(norm, _attention(config, n), norm, mlp) for n in config.layers("n_layer")
        ),
        wte=embedding,
        wpe=PositionEmbedding(max_positions, hidden_size),
        ln_f=norm,
        lm_head=None if config.flag("tie_word_embeddings") else embedding,
    )


def _attention(config: Config, layer: int) -> GPT2Attention:
    hidden_size, heads = config.count("n_embd"), config.count("n_head")
    if hidden_size % heads:
        raise BadInputError("n_head must divide n_embd")
    head_dim = hidden_size // heads
    scale = head_dim**-0.5 if config.flag("scale_attn_weights") else 1.0
    if config.flag("scale_attn_by_inverse_layer_idx"):
        scale /= layer + 1
    attention = Attention(
        AttentionConfig(num_heads=heads, num_kv_heads=heads, head_dim=head_dim, scale=scale)
    )
    return GPT2Attention(
        attention,
        attention.qkv_proj(hidden_size, bias=True, kind=Conv1D),
        attention.o_proj(hidden_size, bias=True, kind=Conv1D),
    )
