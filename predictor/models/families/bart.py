"""BART: learned positions, and a layer norm after each residual sum."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from heartbeat.errors import BadInputError
from predictor.backends.base import Array
from predictor.layers.config import Config
from predictor.layers.dense_attention import DenseAttention
from predictor.layers.linear import Embedding, Linear, PositionEmbedding
from predictor.layers.mlp import ACTIVATIONS
from predictor.layers.module import Module, ModuleList, Parameter
from predictor.layers.norms import LayerNorm
from predictor.layers.seq2seq_lm import Layer, Seq2SeqLM, Stack

DEFAULTS = {
    "activation_function": "gelu",
    "d_model": 1024,
    "decoder_attention_heads": 16,
    "decoder_ffn_dim": 4096,
    "decoder_layers": 12,
    "encoder_attention_heads": 16,
    "encoder_ffn_dim": 4096,
    "encoder_layers": 12,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
    "vocab_size": 50265,
}
EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class BartAttention(DenseAttention):
    stored_as: ClassVar = {"o_proj": "out_proj"}


@dataclasses.dataclass(frozen=True)
class BartMLP(Module):
    fc1: Linear
    fc2: Linear
    activation: str

    def __call__(self, x: Array) -> Array:
        return self.fc2(ACTIVATIONS[self.activation](self.fc1(x)))


@dataclasses.dataclass(frozen=True)
class BartPositions(PositionEmbedding):
    """It is stored with two unused rows first."""

    def own_parameters(self) -> dict[str, Parameter]:
        stored = {"weight": (self.max_positions + 2, self.hidden_size)}
        return {"weight": super().own_parameters()["weight"].made_of(stored, lambda x: x[2:])}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BartLayer(Layer):
    stored_as: ClassVar = {
        "self_norm": "self_attn_layer_norm",
        "self_attention": "self_attn",
        "cross_norm": "encoder_attn_layer_norm",
        "cross_attention": "encoder_attn",
        "mlp_norm": "final_layer_norm",
        "mlp": "",
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class BartStack(Stack):
    stored_as: ClassVar = {"first_norm": "layernorm_embedding", "last_norm": "layer_norm"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BartForConditionalGeneration(Seq2SeqLM):
    stored_as: ClassVar = {name: f"model.{name}" for name in ("shared", "encoder", "decoder")}
    embedding_names = "model.shared", "model.encoder.embed_tokens", "model.decoder.embed_tokens"
    ignored_tensors = r".*coder\.version"
    optional_tensors: ClassVar[tuple[str, ...]] = ("final_logits_bias",)

    def own_parameters(self) -> dict[str, Parameter]:
        def join(stored: np.ndarray | None = None) -> np.ndarray:
            return np.zeros(self.vocab_size, np.float32) if stored is None else stored[0]

        stored = {"final_logits_bias": (1, self.vocab_size)}
        return {"final_logits_bias": Parameter((self.vocab_size,)).made_of(stored, join)}

    def logits(self, x: Array) -> Array:
        return super().logits(x) + self.weights["final_logits_bias"][:, None]


def from_config(config: Config) -> Seq2SeqLM:
    config.require_class("ConditionalGeneration", "BartModel")
    hidden_size = config.count("d_model")
    return model_of(
        BartForConditionalGeneration,
        config,
        embed_positions=BartPositions(config.count("max_position_embeddings"), hidden_size),
        first_norm=LayerNorm(hidden_size, EPSILON),
    )


def model_of(kind: type[Seq2SeqLM], config: Config, **of_each_stack: Any) -> Seq2SeqLM:
    hidden_size, max_positions = config.count("d_model"), config.count("max_position_embeddings")
    embedding = Embedding(config.count("vocab_size"), hidden_size)
    return kind(
        vocab_size=embedding.vocab_size,
        hidden_size=hidden_size,
        max_positions=max_positions,
        max_source_positions=max_positions,
        shared=embedding,
        encoder=BartStack(layers=layers_of(config, "encoder"), **of_each_stack),
        decoder=BartStack(layers=layers_of(config, "decoder"), **of_each_stack),
        lm_head=None if config.flag("tie_word_embeddings") else embedding,
        embedding_scale=hidden_size**0.5 if config.flag("scale_embedding") else 1.0,
    )


def layers_of(
    config: Config, side: str, norm_first: bool = False, key_bias: bool = True
) -> ModuleList:
    """`side` is "encoder" or "decoder"."""
    hidden_size, heads = config.count("d_model"), config.count(f"{side}_attention_heads")
    if hidden_size % heads:
        raise BadInputError(f"{side}_attention_heads must divide d_model")
    head_dim, inner = hidden_size // heads, config.count(f"{side}_ffn_dim")
    attention = BartAttention.of(hidden_size, heads, head_dim, head_dim**-0.5, key_bias=key_bias)
    norm = LayerNorm(hidden_size, EPSILON)
    layer = BartLayer(
        self_norm=norm,
        self_attention=attention,
        cross_norm=norm if side == "decoder" else None,
        cross_attention=attention if side == "decoder" else None,
        mlp_norm=norm,
        mlp=BartMLP(
            Linear(hidden_size, inner, bias=True),
            Linear(inner, hidden_size, bias=True),
            config.choice("activation_function", ACTIVATIONS),
        ),
        norm_first=norm_first,
    )
    return ModuleList((layer,) * len(config.layers(f"{side}_layers")))
