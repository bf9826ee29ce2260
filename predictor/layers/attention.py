"""Causal self-attention over the KV cache."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from predictor.backends.base import Array, AttentionConfig, Backend, Batch
from predictor.layers.linear import Linear
from predictor.layers.module import CHIPS, Module, Parameter, Split
from predictor.layers.norms import RMSNorm
from predictor.layers.rotary import Rotary


@dataclasses.dataclass(frozen=True)
class HeadSplit(Split):
    """A split by KV heads, which gives each chip the heads of `AttentionConfig.on_each_of`."""

    config: AttentionConfig
    has_keys_and_values: bool = False
    """Whether each group of query heads is followed by its key head and its value head."""

    def indices(self, size: int, chips: int) -> np.ndarray:
        def padded(heads: np.ndarray, axis: int, length: int) -> np.ndarray:
            widths = [(0, length - heads.shape[n] if n == axis else 0) for n in range(3)]
            return np.pad(heads, widths, constant_values=-1)

        group_size, copies = self.config.group_size, self.config.kv_copies(chips)
        own = self.config.on_each_of(chips)
        heads = np.arange(size).reshape(self.units, group_size + 2 * self.has_keys_and_values, -1)
        queries = padded(heads[:, :group_size], 1, copies * own.group_size)
        queries = queries.reshape(self.units * copies, own.group_size, -1)
        groups = np.concatenate([queries, heads[:, group_size:].repeat(copies, 0)], 1)
        return padded(groups, 0, chips * own.num_kv_heads).ravel()


@dataclasses.dataclass(frozen=True)
class Attention(Module):
    """The part of attention that has no weights, and what fits it to the products round it.

    Queries, keys and values come from one product. Its rows are grouped by KV head, so that a split
    over chips keeps each group together.
    """

    config: AttentionConfig

    def qkv_proj(self, hidden_size: int, bias: bool, kind: type[Linear] = Linear) -> Linear:
        c = self.config
        rows = (c.num_heads + 2 * c.num_kv_heads) * c.head_dim
        return kind(hidden_size, rows, bias, HeadSplit(0, c.num_kv_heads, c, True))

    def o_proj(self, hidden_size: int, bias: bool, kind: type[Linear] = Linear) -> Linear:
        c = self.config
        return kind(c.num_heads * c.head_dim, hidden_size, bias, self.by_query_head(1))

    def by_query_head(self, axis: int) -> Split:
        return HeadSplit(axis, self.config.num_kv_heads, self.config)

    def fuse(self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The weight or the bias of `qkv_proj`, from those of three separate projections."""
        rest = queries.shape[1:]
        groups = [x.reshape(self.config.num_kv_heads, -1, *rest) for x in (queries, keys, values)]
        return np.concatenate(groups, 1).reshape(-1, *rest)

    def split_heads(self, qkv: Array) -> tuple[Array, Array, Array]:
        """Queries, keys and values, each as [KV head, token, head of the group, head_dim]."""
        c = self.config.on_each_of(self.context.chips)
        by_token = self.context.backend.transposed(qkv)
        heads = by_token.reshape(len(by_token), -1, c.group_size + 2, c.head_dim).swapaxes(0, 1)
        return tuple(jnp.split(heads, [c.group_size, c.group_size + 1], 2))

    def precompute(self, backend: Backend, batch: Batch) -> Any:
        return backend.plan_attention(self.config, batch)

    def __call__(
        self, queries: Array, keys: Array, values: Array, distance_bias: Array | None = None
    ) -> Array:
        """Gives the input of `o_proj`."""
        context, qkv = self.context, (queries, keys, values)
        attend = functools.partial(context.backend.attention, self.config.on_each_of(context.chips))
        if context.chips > 1:
            # Each chip attends with its own heads, so no backend needs to know of the others.
            whole, by_head = PartitionSpec(), PartitionSpec(CHIPS)
            of_cache = PartitionSpec(None, None, CHIPS)
            attend = jax.shard_map(
                attend,
                mesh=context.mesh,
                in_specs=(whole, of_cache, whole, by_head, by_head),
                out_specs=(of_cache, by_head),
                check_vma=False,
            )
        assert context.cache is not None
        context.cache, heads = attend(
            context.precomputed[self], context.cache, context.layer, qkv, distance_bias
        )
        return heads.transpose(0, 2, 3, 1).reshape(-1, heads.shape[1])


@dataclasses.dataclass(frozen=True)
class SelfAttention(Module):
    """The usual form, stored as `q_proj`, `k_proj`, `v_proj` and `o_proj`."""

    attention: Attention
    qkv_proj: Linear
    o_proj: Linear
    rotary: Rotary | None
    q_norm: RMSNorm | None = None
    k_norm: RMSNorm | None = None

    @classmethod
    def of(
        cls,
        hidden_size: int,
        config: AttentionConfig,
        rotary: Rotary | None,
        qkv_bias: bool = False,
        o_bias: bool = False,
        head_norm: RMSNorm | None = None,
    ) -> "SelfAttention":
        attention = Attention(config)
        projections = (
            attention.qkv_proj(hidden_size, qkv_bias),
            attention.o_proj(hidden_size, o_bias),
        )
        return cls(attention, *projections, rotary, head_norm, head_norm)

    def parameters(self) -> dict[str, Parameter]:
        found, c = super().parameters(), self.attention.config
        heads = {"q_proj": c.num_heads, "k_proj": c.num_kv_heads, "v_proj": c.num_kv_heads}
        for kind, fused in self.qkv_proj.parameters().items():
            sources = {
                f"{n}.{kind}": (count * c.head_dim, *fused.shape[1:]) for n, count in heads.items()
            }
            found[f"qkv_proj.{kind}"] = fused.made_of(sources, self.attention.fuse)
        return found

    def __call__(self, x: Array, distance_bias: Array | None = None) -> Array:
        queries, keys, values = self.attention.split_heads(self.qkv_proj(x))
        if self.q_norm and self.k_norm:
            queries, keys = self.q_norm(queries, -1), self.k_norm(keys, -1)
        if self.rotary:
            queries, keys = self.rotary(queries), self.rotary(keys)
        return self.o_proj(self.attention(queries, keys, values, distance_bias))
