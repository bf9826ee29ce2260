"""Runs each expert on the tokens that chose it, and on no others.

The tokens of an expert are taken in tiles of a fixed width, by a loop whose length is known only
when it runs. So an expert that no token chose is never read. `jax.lax.ragged_dot` promises that
only on a TPU, and only for weights that need no widening.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from predictor.backends.base import Array, Backend

_WIDE_TILE_STEP = 16


def routed_sum(
    backend: Backend,
    expert: Callable[[Array, Array], Array],
    x: Array,
    chosen: Array,
    gates: Array,
    usual_load: float,
) -> Array:
    """For each token, the sum of `gate * expert(number, token)` over the experts that it chose.

    `chosen` and `gates` are [expert, token]. `usual_load` is the mean of an expert's tokens.
    """
    tokens, by_token = x.shape[1], backend.materialize(backend.transposed(x))
    # [expert, nth]: the tokens that chose each expert come first.
    queues, loads = jnp.argsort(~chosen, 1, stable=True), chosen.sum(1)

    def add_tiles(total: Array, width: int, starts: Array, counts: Array) -> Array:
        """Each expert takes `counts` tiles of its queue, from the place `starts` on."""
        ends = jnp.cumsum(counts)

        def add_tile(tile: Array, total: Array) -> Array:
            number = (ends <= tile).sum()
            places = (starts + (tile - ends + counts) * width)[number] + jnp.arange(width)
            own = queues[number, jnp.minimum(places, tokens - 1)]
            y = expert(number, backend.transposed(by_token[own])) * gates[number, own]
            targets = jnp.where(places < loads[number], own, tokens)
            return total.at[targets].add(backend.transposed(y), mode="drop")

        return jax.lax.fori_loop(0, ends[-1], add_tile, total)

    wide, narrow = tile_widths(tokens, usual_load, backend.free_tokens)
    total, done = jnp.zeros_like(by_token), jnp.zeros_like(loads)
    if wide > narrow:
        # What would leave more than half of a wide tile empty goes in narrow ones.
        counts = (loads + wide - 1 - max(wide // 2, narrow)) // wide
        total, done = add_tiles(total, wide, done, counts), jnp.minimum(counts * wide, loads)
    return backend.transposed(add_tiles(total, narrow, done, -((done - loads) // narrow)))


def tile_widths(tokens: int, usual_load: float, free_tokens: int) -> tuple[int, int]:
    """One that holds most experts' tokens, and one for experts with few and for what is left."""

    def rounded(width: float) -> int:
        step = max(free_tokens, _WIDE_TILE_STEP if width > _WIDE_TILE_STEP else 1)
        return min(math.ceil(width / step) * step, tokens)

    wide = rounded(usual_load + math.sqrt(usual_load))
    return wide, rounded(wide / 4)
