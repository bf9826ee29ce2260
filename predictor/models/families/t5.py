"""T5, T5 1.1 and Flan-T5: no biases, unscaled attention, and positions as a bias by distance."""

import dataclasses
import math
from typing import ClassVar

import numpy as np

from heartbeat.errors import BadInputError
from predictor.backends.base import Array
from predictor.layers.config import Config
from predictor.layers.dense_attention import DenseAttention
from predictor.layers.linear import Embedding, Linear
from predictor.layers.mlp import ACTIVATIONS
from predictor.layers.module import Module, ModuleList, Parameter
from predictor.layers.norms import RMSNorm
from predictor.layers.seq2seq_lm import Layer, Seq2SeqLM, Stack

DEFAULTS = {
    "d_ff": 2048,
    "d_kv": 64,
    "d_model": 512,
    "feed_forward_proj": "relu",
    "layer_norm_epsilon": 1e-6,
    "num_heads": 8,
    "num_layers": 6,
    "relative_attention_max_distance": 128,
    "relative_attention_num_buckets": 32,
    "tie_word_embeddings": True,
    "vocab_size": 32128,
}
# T5 has no limit of its own. This is four times the length that it was trained on.
_MAX_POSITIONS = 2048


@dataclasses.dataclass(frozen=True)
class T5Attention(DenseAttention):
    stored_as: ClassVar = {"q_proj": "q", "k_proj": "k", "v_proj": "v", "o_proj": "o"}


@dataclasses.dataclass(frozen=True)
class T5MLP(Module):
    wi: Linear
    wo: Linear
    activation: str

    def __call__(self, x: Array) -> Array:
        return self.wo(ACTIVATIONS[self.activation](self.wi(x)))


@dataclasses.dataclass(frozen=True)
class T5GatedMLP(Module):
    wi_0: Linear
    wi_1: Linear
    wo: Linear
    activation: str

    def __call__(self, x: Array) -> Array:
        return self.wo(ACTIVATIONS[self.activation](self.wi_0(x)) * self.wi_1(x))


@dataclasses.dataclass(frozen=True)
class T5PositionBias(Module):
    """It is stored with a row for each bucket of distances, and held with a column for each one."""

    num_heads: int
    num_buckets: int
    max_distance: int
    is_bidirectional: bool

    def own_parameters(self) -> dict[str, Parameter]:
        held = Parameter((self.num_heads, 2 * self.max_distance + 1))
        stored = {"weight": (self.num_buckets, self.num_heads)}
        return {"weight": held.made_of(stored, lambda weight: weight[self._buckets()].T)}

    def _buckets(self) -> np.ndarray:
        """Half of a side's buckets have one distance each, and the rest grow geometrically."""
        offsets = np.arange(-self.max_distance, self.max_distance + 1)
        side = self.num_buckets // 2 if self.is_bidirectional else self.num_buckets
        distances, exact = np.abs(offsets), side // 2
        # In float32, as in training, since some distances lie on the edge of a bucket.
        logarithms = np.log(np.maximum(distances, exact) / exact).astype(np.float32)
        shares = logarithms / np.float32(math.log(self.max_distance / exact))
        far = np.minimum(exact + (shares * (side - exact)).astype(int), side - 1)
        buckets = np.where(distances < exact, distances, far)
        return np.where(offsets > 0, buckets + side if self.is_bidirectional else 0, buckets)


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5EncoderLayer(Layer):
    stored_as: ClassVar = {
        "self_norm": "layer.0.layer_norm",
        "self_attention": "layer.0.SelfAttention",
        "mlp_norm": "layer.1.layer_norm",
        "mlp": "layer.1.DenseReluDense",
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5DecoderLayer(Layer):
    stored_as: ClassVar = T5EncoderLayer.stored_as | {
        "cross_norm": "layer.1.layer_norm",
        "cross_attention": "layer.1.EncDecAttention",
        "mlp_norm": "layer.2.layer_norm",
        "mlp": "layer.2.DenseReluDense",
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Stack(Stack):
    stored_as: ClassVar = {
        "layers": "block",
        "position_bias": "block.0.layer.0.SelfAttention.relative_attention_bias",
        "last_norm": "final_layer_norm",
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5ForConditionalGeneration(Seq2SeqLM):
    embedding_names = "shared", "encoder.embed_tokens", "decoder.embed_tokens"
    ignored_tensors = r".*\.EncDecAttention\.relative_attention_bias\.weight"


def from_config(config: Config) -> Seq2SeqLM:
    config.require_class("ConditionalGeneration", "LMHeadModel")
    hidden_size, heads = config.count("d_model"), config.count("num_heads")
    norm = RMSNorm(hidden_size, config.number("layer_norm_epsilon"))
    attention = T5Attention.of(hidden_size, heads, config.count("d_kv"), scale=1.0, bias=False)
    buckets = config.count("relative_attention_num_buckets")
    distance = config.count("relative_attention_max_distance")
    if not 2 <= buckets // 2 < distance <= _MAX_POSITIONS:
        raise BadInputError(
            "relative_attention_num_buckets must be at least 4, and "
            f"relative_attention_max_distance from half of that to {_MAX_POSITIONS}"
        )

    def stack(layer: Layer, count: str) -> Stack:
        return T5Stack(
            layers=ModuleList((layer,) * len(config.layers(count))),
            position_bias=T5PositionBias(heads, buckets, distance, not layer.cross_attention),
            last_norm=norm,
        )

    parts: dict = {"self_norm": norm, "self_attention": attention, "norm_first": True}
    parts |= {"mlp_norm": norm, "mlp": _mlp(config)}
    embedding = Embedding(config.count("vocab_size"), hidden_size)
    is_tied = config.get("tie_word_embeddings")
    is_scaled = config.get("scale_decoder_outputs", is_tied is not False)
    return T5ForConditionalGeneration(
        vocab_size=embedding.vocab_size,
        hidden_size=hidden_size,
        max_positions=_MAX_POSITIONS,
        max_source_positions=_MAX_POSITIONS,
        shared=embedding,
        encoder=stack(T5EncoderLayer(**parts), "num_layers"),
        decoder=stack(
            T5DecoderLayer(**parts, cross_norm=norm, cross_attention=attention),
            "num_decoder_layers" if config.get("num_decoder_layers") else "num_layers",
        ),
        lm_head=None if is_tied else embedding,
        output_scale=hidden_size**-0.5 if is_scaled else 1.0,
    )


def _mlp(config: Config) -> Module:
    kinds = [f"{gate}{name}" for gate in ("", "gated-") for name in ACTIVATIONS]
    kind = config.choice("feed_forward_proj", kinds)
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    if config.get("dense_act_fn"):
        activation = config.choice("dense_act_fn", ACTIVATIONS)
    sizes = config.count("d_model"), config.count("d_ff")
    up, down = Linear(*sizes), Linear(*sizes[::-1])
    if config.get("is_gated_act", kind.startswith("gated-")):
        return T5GatedMLP(up, up, down, activation)
    return T5MLP(up, down, activation)
