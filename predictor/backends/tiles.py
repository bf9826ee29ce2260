"""A CPU's product of a matrix and a few columns, as one loop that XLA writes.

The loop reads several rows at once, far apart and at their stored width, and keeps the sum for each
row and column in a register. Memory serves a few long runs faster than one, or than the short ones
of a library's product.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from predictor.backends.base import Array
from predictor.engines.pjrt.runtime import cpu_features

COMPILER_OPTIONS = {
    # Several sums in one loop are vectorised only if they may be reordered. No more is allowed.
    "xla_cpu_enable_fast_math": True,
    "xla_cpu_fast_math_honor_nans": True,
    "xla_cpu_fast_math_honor_infs": True,
    "xla_cpu_fast_math_honor_division": True,
    "xla_cpu_fast_math_honor_functions": True,
    # XLA would use half of each register of AVX-512.
    "xla_cpu_prefer_vector_width": 512,
}


def sums(terms: Sequence[Array]) -> Sequence[Array]:
    """Of each over its last axis, in one loop, which reads only once what they share."""

    def add(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [one + other for one, other in zip(left, right, strict=True)]

    return jax.lax.reduce(list(terms), [0.0] * len(terms), add, [terms[0].ndim - 1])


def product(matrix: Array, columns: Array) -> Array:
    """`matrix @ columns`, in float32."""
    width, count = columns.shape
    # Flat, or XLA would only relabel the axes.
    flat = jax.lax.optimization_barrier(columns.T.ravel())
    # Twelve sums, three weights and one input fill the sixteen registers of AVX2, in this order.
    rows = 4 if count == 1 or "avx512f" in cpu_features().split() else 3
    bands, groups = _split(matrix, rows), _split(flat.reshape(count, width), 4)
    found = sums([band[:, None] * group for group in groups for band in bands])
    by_band = [_joined(found[nth :: len(bands)], count, 1) for nth in range(len(bands))]
    # One join at a time is a plain copy.
    return _joined(jax.lax.optimization_barrier(by_band), len(matrix), 0)


def _split(array: Array, most: int) -> list[Array]:
    """Runs of rows, all of one length. The last overlaps the one before if it must."""
    size = -(-len(array) // most)
    return [array[min(start, len(array) - size) :][:size] for start in range(0, len(array), size)]


def _joined(runs: Sequence[Array], length: int, axis: int) -> Array:
    """Undoes `_split`."""
    *whole, last = runs
    overlap = len(runs) * last.shape[axis] - length
    return jnp.concatenate([*whole, jax.lax.slice_in_dim(last, overlap, None, axis=axis)], axis)
