"""The backend for CPUs: the reference's arithmetic, in the forms that XLA's CPU compiler runs best.

The form of a product decides which of XLA's kernels runs it. Each form here was chosen by
`make bench BENCH=language`.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from predictor.backends import host_memory, paged_attention, tiles
from predictor.backends.base import BLOCK_SIZE, Array, AttentionConfig, KVCache, widened
from predictor.backends.xla import XlaBackend
from predictor.engines.pjrt.runtime import cpu_features

_LONG_ROW = 2048
_RUNS = 16
_BAND_SIZE = 1 << 21
_BFLOAT16_IN_A_PAGE, _BFLOAT16_IN_A_LINE = 2048, 32
_BFLOAT16_UNITS = {"avx512_bf16", "amx_bf16"}


class CpuBackend(XlaBackend):
    name = "cpu"
    prompt_sizes = (8, 32, 64, 128)
    # Attention costs each token the length of its pack, and products gain little from a longer one.
    pack_sizes = (32, 96, 128)
    # The host's cores are the device. Nothing would be gained, and a stream that ends would cost
    # a whole token more.
    plans_ahead = False
    tile_sizes = (32, 128)
    values_token_axis = 3
    free_tokens = 4

    @property
    def multiplies_bfloat16(self) -> bool:
        """Whether the processor multiplies narrow weights faster than float32 ones.

        It takes bfloat16 on both sides, so the inputs of those products are rounded too.
        """
        return self.dtype != "float32" and bool(_BFLOAT16_UNITS & set(cpu_features().split()))

    @property
    def matrix_dtype(self) -> str:
        return self.dtype if self.multiplies_bfloat16 else self.sliced_dtype

    @property
    def sliced_dtype(self) -> str:
        return self.dtype.replace("bfloat16", "uint16")

    def row_length(self, in_features: int) -> int:
        # The library reads 16 rows of bfloat16 side by side. If those lie whole pages apart, they
        # all fall in one set of the first cache, and drive each other out.
        collides = self.matrix_dtype == "bfloat16" and in_features % _BFLOAT16_IN_A_PAGE == 0
        return in_features + _BFLOAT16_IN_A_LINE * collides

    def matmul(self, weight: Array, scales: Array | None, x: Array) -> Array:
        if self._is_tiled(*x.shape[::-1]):
            y = tiles.product(widened(weight[:, : len(x)]), x)
            return self.materialize(y if scales is None else y * scales[:, None])
        x = jnp.pad(x, [(0, weight.shape[1] - len(x)), (0, 0)])
        x = self.materialize(x.astype(jnp.bfloat16) if self.multiplies_bfloat16 else x)
        if weight.dtype == x.dtype:
            return self.materialize(jnp.dot(weight, x, preferred_element_type=jnp.float32))
        return self.materialize(self._product_in_bands(weight, scales, x))

    def _product_in_bands(self, weight: Array, scales: Array | None, x: Array) -> Array:
        """Widens a band of rows at a time, which then stays in the processor's cache."""
        bands = math.ceil(weight.size / _BAND_SIZE)
        rows = math.ceil(len(weight) / bands)

        def band(number: Array, y: Array) -> Array:
            # The last band overlaps the one before it if it must, as every slice here is clamped.
            def own(whole: Array) -> Array:
                return jax.lax.dynamic_slice_in_dim(whole, number * rows, rows)

            wide = self.materialize(widened(own(weight)).astype(x.dtype))
            part = self.materialize(jnp.dot(wide, x, preferred_element_type=jnp.float32))
            part = part if scales is None else part * own(scales)[:, None]
            return jax.lax.dynamic_update_slice_in_dim(y, part, number * rows, 0)

        return jax.lax.fori_loop(0, bands, band, jax.lax.empty((len(weight), x.shape[1]), "f"))

    def _is_tiled(self, tokens: int, in_features: int) -> bool:
        """XLA's library is at its best on long float32 rows, and where it widens no weights."""
        if self.dtype == "float32":
            return tokens <= (16 if in_features < _LONG_ROW else 4)
        if self.multiplies_bfloat16:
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

    def reduce_rows(
        self, operation: Any, x: Array, terms: Callable[[Array], Array] = jnp.asarray
    ) -> Array:
        if len(x) <= _RUNS**2:
            return operation.reduce(terms(x))
        # XLA would write out all the terms, and then walk down each column with a stride. Whole
        # runs of rows are combined as vectors.
        *runs, rest = map(terms, jnp.split(x, len(x) // _RUNS * np.arange(1, _RUNS + 1)))
        combined = self.materialize(functools.reduce(operation, runs))
        return self.reduce_rows(operation, jnp.concatenate([combined, rest]))

    def compiler_options(self, is_mostly_prompts: bool = False) -> Mapping[str, Any]:
        # The first pass would undo `materialize`. The second helps the sums of a prompt's softmax,
        # but would write out the terms of a step's long sums.
        passes = "cse_barrier_expander" + ("" if is_mostly_prompts else ",tree_reduction_rewriter")
        return tiles.COMPILER_OPTIONS | {
            "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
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
        # XLA shares a round among its threads only if the round is large.
        return max(rows, 3) if tokens_per_row <= 8 else 1 if tokens_per_row < 128 else 4

    def times_keys(self, queries: Array, keys: Array, is_step: bool) -> Array:
        if is_step:
            # A product would need a copy of the blocks, which then goes from core to core.
            right = widened(keys)
            terms = [queries[:, :, head, None] * right for head in range(queries.shape[2])]
            return jnp.stack(tiles.sums(terms), 2)
        operands = [queries, widened(keys)]
        # The library is slower with an axis of one visit than with none.
        operands = self.materialize([each[0] for each in operands] if len(keys) == 1 else operands)
        found = self.materialize(jnp.einsum("...qi,...oi->...qo", *operands))
        return found.reshape(*queries.shape[:-1], -1)

    def times_values(self, weights: Array, values: Array, is_step: bool) -> Array:
        # Values are stored transposed, which makes this the same product.
        return self.times_keys(weights, values, is_step)


def _narrowed(x: Array, dtype: Any) -> Array:
    """Undoes `widened`."""
    return x.astype(jnp.bfloat16).view(dtype) if dtype == jnp.uint16 else x.astype(dtype)
