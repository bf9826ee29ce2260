"""The reference backend: plain JAX, which XLA compiles for any device."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from predictor.backends import paged_attention
from predictor.backends.base import BLOCK_SIZE, Array, AttentionConfig, Backend, Batch, KVCache


class XlaBackend(Backend):
    name = "xla"
    # An accelerator waits for memory below a few hundred tokens, so padding costs it little.
    prompt_sizes: ClassVar[tuple[int, ...]] = (8, 128, 512)
    values_token_axis = 2
    tile_sizes: tuple[int, ...] = (128,)

    @property
    def precision(self) -> Any:
        # An accelerator would otherwise round float32 to fewer bits.
        return jax.lax.Precision.HIGHEST if self.dtype == "float32" else None

    def matmul(self, weight: Array, scales: Array | None, x: Array) -> Array:
        dtype = jnp.float32 if self.dtype == "float32" else jnp.bfloat16
        operands = weight.astype(dtype), self.materialize(x.astype(dtype))
        y = jnp.dot(*operands, precision=self.precision, preferred_element_type=jnp.float32)
        return self.materialize(y if scales is None else y * self.materialize(scales[:, None]))

    def cache_layout(self, config: AttentionConfig, layers: int, blocks: int) -> KVCache:
        shape = blocks, layers, config.num_kv_heads, BLOCK_SIZE, config.head_dim
        spec = jax.ShapeDtypeStruct(shape, jnp.float32 if self.dtype == "float32" else jnp.bfloat16)
        return KVCache(spec, spec)

    def plan_attention(self, config: AttentionConfig, batch: Batch) -> paged_attention.Plan:
        return paged_attention.plan(self, config, batch)

    def attention(
        self,
        config: AttentionConfig,
        plan: paged_attention.Plan,
        cache: KVCache,
        layer: Array,
        qkv: tuple[Array, Array, Array],
        distance_bias: Array | None,
    ) -> tuple[KVCache, Array]:
        queries, keys, values = qkv
        cache = self.store(cache, layer, plan, keys[:, :, 0], values[:, :, 0])
        attention = paged_attention.PagedAttention(self, config, cache, layer, distance_bias)
        return cache, attention(plan, queries)

    def store(
        self, cache: KVCache, layer: Array, plan: paged_attention.Plan, keys: Array, values: Array
    ) -> KVCache:
        """Writes a batch's keys and values, which are [KV head, token, head_dim]."""
        keys, values = (paged_attention.finite(x).astype(cache.keys.dtype) for x in (keys, values))
        return KVCache(
            paged_attention.scatter(cache.keys, keys, layer, plan, token_axis=3),
            paged_attention.scatter(cache.values, values, layer, plan, token_axis=3),
        )

    def visits_per_round(self, rows: int, tokens_per_row: int) -> int:
        return max(2 * rows, 8)

    def times_keys(self, queries: Array, keys: Array, is_step: bool) -> Array:
        return jnp.einsum("vhqd,vhkd->vhqk", queries, keys, precision=self.precision)

    def times_values(self, weights: Array, values: Array, is_step: bool) -> Array:
        return jnp.einsum("vhqk,vhkd->vhqd", weights, values, precision=self.precision)
