"""A model with an encoder and a decoder, whatever its family."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

from predictor.backends.base import BLOCK_SIZE, Array, AttentionConfig
from predictor.layers.architecture import ITEM_SIZES, Architecture
from predictor.layers.dense_attention import DenseAttention
from predictor.layers.linear import Embedding
from predictor.layers.module import Module, ModuleList

Attend = Callable[[DenseAttention, Array], Array]
"""Runs an attention for some hidden states. The caller knows where its keys and values are."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer(Module):
    """A family's subclass says in `stored_as` what its checkpoints call the parts."""

    self_norm: Any
    self_attention: DenseAttention
    cross_norm: Any = None
    cross_attention: DenseAttention | None = None
    """Only a decoder's layer has one."""
    mlp_norm: Any
    mlp: Any
    norm_first: bool
    """Whether each part is given a normalised input. Otherwise each residual sum is normalised."""

    def __call__(self, x: Array, to_self: Attend, to_source: Attend | None = None) -> Array:
        def residual(x: Array, norm: Any, part: Callable[[Array], Array]) -> Array:
            # Several products read a norm's output, which must not be computed for each.
            kept = self.context.backend.materialize
            return kept(x + part(kept(norm(x))) if self.norm_first else norm(kept(x + part(x))))

        x = residual(x, self.self_norm, lambda x: to_self(self.self_attention, x))
        if to_source and (attention := self.cross_attention):
            x = residual(x, self.cross_norm, lambda x: to_source(attention, x))
        return residual(x, self.mlp_norm, self.mlp)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stack(Module):
    """An encoder or a decoder. Its layers are all equal."""

    layers: ModuleList
    embed_positions: Any = None
    position_bias: Module | None = None
    """Its `weight` is added to the scores of every self-attention. It has a row for each head, and
    a column for each distance from query to key, with 0 in the middle. The two columns at the ends
    also serve all greater distances."""
    first_norm: Any = None
    last_norm: Any = None

    def begin(self, x: Array, positions: Array) -> Array:
        x = x + self.embed_positions(positions) if self.embed_positions else x
        return self.first_norm(x) if self.first_norm else x

    def finish(self, x: Array) -> Array:
        return self.last_norm(x) if self.last_norm else x


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seq2SeqLM(Architecture):
    """`max_positions` is the decoder's. The engine compiles one layer of each stack."""

    max_source_positions: int
    shared: Embedding
    encoder: Stack
    decoder: Stack
    lm_head: Embedding | None
    embedding_scale: float = 1.0
    output_scale: float = 1.0
    num_mel_bins: int = 0
    """Above 0, a source is a spectrogram with two frames for each of `max_source_positions`."""

    kind = "seq2seq"
    embedding_names: ClassVar[tuple[str, ...]]
    """Every name under which a writer may store `shared`, its own first."""

    def embed_source(self, source: Array, positions: Array) -> Array:
        return self.encoder.begin(self.shared(source) * self.embedding_scale, positions)

    def embed(self, tokens: Array, positions: Array) -> Array:
        return self.decoder.begin(self.shared(tokens) * self.embedding_scale, positions)

    def logits(self, x: Array) -> Array:
        return (self.lm_head or self.shared).logits(self.decoder.finish(x) * self.output_scale)

    @property
    def tied_tensors(self) -> dict[str, str]:
        own, *others = self.embedding_names
        if not self.lm_head:
            others.append(self.stored_as.get("lm_head", "lm_head"))
        return {f"{name}.weight": f"{own}.weight" for name in others}

    @property
    def attention(self) -> AttentionConfig:
        """The decoder's. Its two attentions have the same heads, and so share one cache."""
        return self.decoder.layers.items[0].self_attention.config

    def block_bytes(self, dtype: str) -> int:
        width = self.attention.num_heads * self.attention.head_dim
        return 2 * BLOCK_SIZE * len(self.decoder.layers.items) * width * max(ITEM_SIZES[dtype], 2)
