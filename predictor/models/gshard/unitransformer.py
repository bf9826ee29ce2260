"""Lingvo's UniTransformer as modules, with the names that its checkpoints give their variables."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from predictor.backends.base import Array, AttentionConfig
from predictor.layers.attention import SelfAttention
from predictor.layers.causal_lm import CausalLM
from predictor.layers.linear import Embedding, Linear, PositionEmbedding
from predictor.layers.mlp import ACTIVATIONS, GatedMLP, interleave, soft_cap
from predictor.layers.module import Module, Parameter, Split
from predictor.layers.norms import RMSNorm
from predictor.layers.rotary import Rotary

EMBEDDING = "dec_emb/w/embedding"
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu_new", "sqr_relu": "relu2", "silu": "silu"}


@dataclasses.dataclass(frozen=True)
class _MLP(Module):
    up_proj: Linear
    down_proj: Linear
    activation: str

    def __call__(self, x: Array) -> Array:
        return self.down_proj(ACTIVATIONS[self.activation](self.up_proj(x)))


@dataclasses.dataclass(frozen=True)
class _DecoderLayer(Module):
    attention_norm: RMSNorm
    self_attn: SelfAttention
    mlp_norm: RMSNorm
    mlp: GatedMLP | _MLP
    distances: int
    """The length of each head's table of biases by distance, or 0 if there is none."""

    def own_parameters(self) -> dict[str, Parameter]:
        attention = self.self_attn.attention
        shape, split = (attention.config.num_heads, self.distances), attention.by_query_head(0)
        return {"distance_bias": Parameter(shape, split=split)} if self.distances else {}

    def __call__(self, x: Array) -> Array:
        x += self.self_attn(self.attention_norm(x), self.weights.get("distance_bias"))
        return x + self.mlp(self.mlp_norm(x))


@dataclasses.dataclass(frozen=True)
class UniTransformer(CausalLM):
    embedding: Embedding
    positions: PositionEmbedding | None
    norm: RMSNorm
    output_scale: float
    has_softmax_bias: bool
    logit_cap: float | None

    def own_parameters(self) -> dict[str, Parameter]:
        bias = Parameter((self.vocab_size,), split=Split(0, self.vocab_size))
        return {"softmax_bias": bias} if self.has_softmax_bias else {}

    def embed(self, tokens: Array, positions: Array) -> Array:
        x = self.embedding(tokens)
        return x + self.positions(positions) if self.positions else x

    def logits(self, x: Array) -> Array:
        logits = self.embedding.logits(self.norm(x) * self.output_scale)
        if self.has_softmax_bias:
            logits += self.weights["softmax_bias"][:, None]
        return soft_cap(logits, self.logit_cap)


def from_params(task: Any, max_positions: int, has_whole_timescales: bool) -> UniTransformer:
    """Lingvo's own rotation has whole timescales, since it rounds them to its positions' type."""
    builder = task.builder
    hidden_size, head_dim, inner = (
        builder.model_dim,
        builder.attention_key_value_dim,
        builder.ff_dim,
    )
    gate = "gelu" if task.gated_gelu else None
    gate = "silu" if task.gated_ffn_activation == "silu" else gate or task.gated_ffn_activation
    # An activation that is a function gets a guess, which the comparison with Lingvo then judges.
    activation = _ACTIVATIONS.get(gate or task.activation, "silu")
    mlp: GatedMLP | _MLP = GatedMLP.of(hidden_size, inner, activation)
    if not gate:
        mlp = _MLP(Linear(hidden_size, inner, split=Split(0, inner)), mlp.down_proj, activation)

    rotary = None
    if builder.use_rotary_position_emb and task.positional_embedding:
        exponents = np.arange(0, head_dim - 1, 2, dtype=np.float32) / np.float32(head_dim)
        timescales = np.float32(builder.rope_emb_max_timescale) ** exponents
        rotary = Rotary(
            tuple((1 / (np.floor(timescales) if has_whole_timescales else timescales)).tolist())
        )
    attention = AttentionConfig(
        num_heads=builder.attention_num_heads,
        num_kv_heads=builder.attention_num_memory_heads or builder.attention_num_heads,
        head_dim=head_dim,
        scale=1.0,
        sink=builder.attention_extra_logit,
    )
    norm = RMSNorm(hidden_size, builder.layer_norm_epsilon)
    distances = 0 if task.positional_embedding else builder.relative_attention_max_distance + 1
    layer = _DecoderLayer(
        norm, SelfAttention.of(hidden_size, attention, rotary), norm, mlp, distances
    )
    return UniTransformer(
        vocab_size=task.vocab_size,
        hidden_size=hidden_size,
        max_positions=max_positions,
        layers=(layer,) * task.num_transformer_layers,
        embedding=Embedding(task.vocab_size, hidden_size),
        positions=PositionEmbedding(max_positions, hidden_size)
        if task.positional_embedding
        else None,
        norm=norm,
        output_scale=hidden_size**-0.5 if task.scale_decoder_outputs else 1.0,
        has_softmax_bias=bool(task.softmax_bias),
        logit_cap=task.softmax_logit_cap,
    )


def stored_parameters(task: Any, model: UniTransformer) -> dict[str, Parameter]:
    """Each parameter, made of Lingvo's variables. They are named as within the task."""
    return {
        name: model.all_parameters[name].made_of(sources, join)
        for name, sources, join in _recipes(task, model)
    }


def _recipes(task: Any, model: UniTransformer) -> Iterator[tuple[str, dict[str, Any], Any]]:
    width, vocab_size = model.hidden_size, model.vocab_size
    yield "embedding.weight", {EMBEDDING: (vocab_size, width)}, np.asarray
    yield "norm.weight", {"decoder/final_layer_norm/w/scale": (width,)}, np.asarray
    if task.softmax_bias:
        yield "softmax_bias", {"softmax_bias": (vocab_size,)}, np.asarray
    if task.positional_embedding and task.sinusoid_positional_embedding:
        yield "positions.weight", {}, lambda: _sinusoids(model, task.pos_emb_max_timescale)
    elif task.positional_embedding:
        # Lingvo gives zeros to a position beyond its table.
        beyond = (0, model.max_positions - task.max_length), (0, 0)
        table = {"dec_pos_emb/w/embedding": (task.max_length, width)}
        yield "positions.weight", table, lambda learnt: np.pad(learnt, beyond)
    for number, layer in enumerate(model.layers):
        for name, sources, join in _layer_recipes(task.builder, number, layer):
            yield f"{number}/{name}", sources, join


def _layer_recipes(
    builder: Any, number: int, layer: _DecoderLayer
) -> Iterator[tuple[str, dict[str, Any], Any]]:
    attention, width, inner = layer.self_attn.attention, builder.model_dim, builder.ff_dim
    config = attention.config

    def heads(count: int) -> tuple[int, ...]:
        return (
            (count * config.head_dim,)
            if builder.attention_combine_dims
            else (count, config.head_dim)
        )

    def rows(matrix: np.ndarray) -> np.ndarray:
        return matrix.reshape(width, -1).T

    first, second = (f"decoder/layer_{2 * number + half:03d}" for half in (0, 1))
    attend, dense = f"{first}/dec_self_attention/w/w", f"{second}/dense_relu_dense/w/w"
    counts = {"q": config.num_heads, "k": config.num_kv_heads, "v": config.num_kv_heads}
    qkv = {attend + letter: (width, *heads(count)) for letter, count in counts.items()}
    out = {f"{attend}o": (*heads(config.num_heads), width)}
    yield "attention_norm.weight", {f"{first}/ln/w/scale": (width,)}, np.asarray
    yield "self_attn.qkv_proj.weight", qkv, lambda *each: attention.fuse(*map(rows, each))
    yield "self_attn.o_proj.weight", out, lambda matrix: matrix.reshape(-1, width).T
    yield "mlp_norm.weight", {f"{second}/ln/w/scale": (width,)}, np.asarray
    if isinstance(layer.mlp, GatedMLP):
        both = dict.fromkeys([f"{dense}i_0", f"{dense}i_1"], (width, inner))
        yield "mlp.gate_up_proj.weight", both, lambda gate, up: interleave(gate.T, up.T)
    else:
        yield "mlp.up_proj.weight", {f"{dense}i": (width, inner)}, np.transpose
    yield "mlp.down_proj.weight", {f"{dense}o": (inner, width)}, np.transpose
    if layer.distances:
        is_shared = builder.relative_attention_type == "bias_shared"
        owner = "decoder/layer_000" if is_shared else first
        name = f"{owner}/dec_self_attention/wrb{'_dec_self_attention_shared_var' * is_shared}"
        table = {f"{name}/wrb": (config.num_heads, builder.relative_attention_num_buckets)}
        yield "distance_bias", table, functools.partial(_by_distance, layer.distances)


def _by_distance(distances: int, by_bucket: np.ndarray) -> np.ndarray:
    """Half of the buckets hold one distance each, and the rest ever more, as in T5."""
    count, distance = by_bucket.shape[1], np.arange(distances, dtype=np.float32)
    near = count // 2
    far = np.log(np.maximum(distance, near) / near) / np.log(distance[-1] / near) * (count - near)
    return by_bucket[:, np.minimum(np.minimum(distance, near) + far // 1, count - 1).astype(int)]


def _sinusoids(model: UniTransformer, longest: float) -> np.ndarray:
    rates = np.geomspace(1, 1 / longest, model.hidden_size // 2)
    angles = np.arange(model.max_positions)[:, None] * rates
    return np.concatenate([np.sin(angles), np.cos(angles)], 1)
