"""The backend for CPUs: the reference's arithmetic, in the forms that XLA's CPU compiler runs best.

The form of a product decides which of XLA's kernels runs it. Each form here was chosen by
`make bench BENCH=language`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from predictor.backends import host_memory, paged_attention, tiles
from predictor.backends.base import BLOCK_SIZE, Array, AttentionConfig, KVCache
from predictor.backends.xla import XlaBackend
from predictor.engines.pjrt.runtime import cpu_features

_LONG_ROW = 2048


class CpuBackend(XlaBackend):
    name = "cpu"
    prompt_sizes = (8, 32, 64, 128)
    tile_sizes = (32, 128)
    values_token_axis = 3

    @property
    def has_matrix_unit(self) -> bool:
        """Whether Intel's AMX multiplies the narrow weights. It takes bfloat16 inputs too."""
        return self.dtype != "float32" and "amx_bf16" in cpu_features().split()

    def matmul(self, weight: Array, scales: Array | None, x: Array) -> Array:
        if self._is_tiled(*x.shape[::-1]):
            y = tiles.product(_widened(weight), x)
            return self.materialize(y if scales is None else y * scales[:, None])
        if self.has_matrix_unit:
            return super().matmul(weight, scales, x)
        y = _widened(weight) @ self.materialize(x)
        return self.materialize(y if scales is None else y * self.materialize(scales[:, None]))

    def _is_tiled(self, tokens: int, in_features: int) -> bool:
        """XLA's library is at its best on long float32 rows, and where it widens no weights."""
        if self.dtype == "float32":
            return tokens <= (16 if in_features < _LONG_ROW else 4)
        if self.has_matrix_unit:
            # A lone stream's drafts are checked in tiles, so that they round as its steps do.
            return tokens <= (16 if self.dtype == "int8" else 8)
        return tokens <= 32

    def materialize(self, x: Array) -> Array:
        # XLA would fuse the work on a product's input into the product, and repeat it for each row.
        return jax.lax.optimization_barrier(x)

    def transposed(self, x: Array) -> Array:
        if x.shape[1] <= 32:
            return x.T
        # Flat, or XLA would only relabel the axes, and read with a stride each time.
        return self.materialize(x.T.ravel()).reshape(x.shape[::-1])

    def compiler_options(self, is_mostly_prompts: bool = False) -> Mapping[str, Any]:
        # With DOT the library widens a matrix a tile at a time, and so leaves AMX unused.
        library = "INDIVIDUAL_DOT" if self.dtype == "float32" or self.has_matrix_unit else "DOT"
        # The first pass would undo `materialize`. The second helps the sums of a prompt's softmax,
        # but would write out the terms of a step's long sums.
        passes = "cse_barrier_expander" + ("" if is_mostly_prompts else ",tree_reduction_rewriter")
        return tiles.COMPILER_OPTIONS | {
            "xla_cpu_experimental_ynn_fusion_type": f"LIBRARY_FUSION_TYPE_{library}",
            "xla_disable_hlo_passes": passes,
            # The default order holds every layer's temporaries at once, in new pages at each step.
            "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        }

    def loops_over_layers(self, tokens: int, in_features: int) -> bool:
        # A loop has less code to fetch and fewer arguments, which a short step feels. Tiles read a
        # layer's matrix where it lies in the stack, but the library would be given a copy.
        return self._is_tiled(tokens, in_features)

    def host_allocator(self, size: int, arrays: int) -> Callable[[Sequence[int], Any], np.ndarray]:
        return host_memory.Arena(size, arrays).empty

    def prepare_cache(self, array: Array) -> None:
        for shard in array.addressable_shards:
            host_memory.gather_into_huge_pages(
                shard.data.unsafe_buffer_pointer(), shard.data.nbytes
            )

    def cache_layout(self, config: AttentionConfig, layers: int, blocks: int) -> KVCache:
        """The last axis of each array is the one that its product sums over."""
        start = blocks, layers, config.num_kv_heads
        dtype = jnp.float32 if self.dtype == "float32" else jnp.uint16
        return KVCache(
            jax.ShapeDtypeStruct((*start, BLOCK_SIZE, config.head_dim), dtype),
            jax.ShapeDtypeStruct((*start, config.head_dim, BLOCK_SIZE), dtype),
        )

    def store(
        self, cache: KVCache, layer: Array, plan: paged_attention.Plan, keys: Array, values: Array
    ) -> KVCache:
        keys, values = (
            _narrowed(paged_attention.finite(x), cache.keys.dtype) for x in (keys, values)
        )
        return KVCache(
            paged_attention.scatter(cache.keys, keys, layer, plan, token_axis=3),
            paged_attention.scatter(cache.values, values, layer, plan, token_axis=4),
        )

    def visits_per_round(self, rows: int, tokens_per_row: int) -> int:
        return max(rows, 3) if tokens_per_row <= 8 else 1 if tokens_per_row < 128 else 2

    def times_keys(self, queries: Array, keys: Array, is_step: bool) -> Array:
        if is_step:
            # A product would need a copy of the blocks, which then goes from core to core.
            right = _widened(keys)
            terms = [queries[:, :, head, None] * right for head in range(queries.shape[2])]
            return jnp.stack(tiles.sums(terms), 2)
        operands = [queries, _widened(keys)]
        # The library is slower with an axis of one visit than with none.
        operands = self.materialize([each[0] for each in operands] if len(keys) == 1 else operands)
        found = self.materialize(jnp.einsum("...qi,...oi->...qo", *operands))
        return found.reshape(*queries.shape[:-1], -1)

    def times_values(self, weights: Array, values: Array, is_step: bool) -> Array:
        # Values are stored transposed, which makes this the same product.
        return self.times_keys(weights, values, is_step)


def _narrowed(x: Array, dtype: Any) -> Array:
    """uint16 stands for bfloat16, since XLA would widen a whole array of that type to index it."""
    return x.astype(jnp.bfloat16).view(dtype) if dtype == jnp.uint16 else x.astype(dtype)


def _widened(x: Array) -> Array:
    if x.dtype == jnp.uint16:
        return (x.astype(jnp.uint32) << 16).view(jnp.float32)
    return x.astype(jnp.float32)
