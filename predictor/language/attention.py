"""Attention over a cache that is kept in blocks, as pure JAX functions.

Its work is a list of visits, one to each block of each row, which a loop takes in rounds. So the
work follows the tokens that are there, and no program is compiled for a length.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from predictor.language import tiles
from predictor.language.architecture import BLOCK, Architecture
from predictor.language.products import Array, Product, narrowed, widened

_NOTHING = -1e30


class Cache(NamedTuple):
    """Both are [block, layer, memory head, ...], and last the axis that their product sums."""

    keys: Array
    values: Array


def cache_shapes(architecture: Architecture, blocks: int) -> Cache:
    start, width = (blocks, architecture.layers, architecture.memory_heads), architecture.head_width
    return Cache((*start, BLOCK, width), (*start, width, BLOCK))


class Places(NamedTuple):
    """Where a pass writes and reads, which is the same in every layer."""

    positions: Array
    own_blocks: Array
    """Each token's, or -1 for padding."""
    rounds: Array
    rows: Array
    """This and the rest are [round, visit]."""
    starts: Array
    blocks: Array


def _visits_in_a_round(count: int, length: int, platform: str) -> int:
    """A round has a fixed cost, and the last is filled with visits to nothing."""
    if platform != "cpu":
        return max(2 * count, 8)
    return max(count, 3) if length <= 8 else 1


def places_of(positions: Array, tables: Array, platform: str) -> Places:
    count, length = positions.shape
    size = _visits_in_a_round(count, length, platform)
    own = jnp.take_along_axis(tables, jnp.maximum(positions, 0) // BLOCK, 1)
    needed = positions.max(1) // BLOCK + 1
    ends = jnp.cumsum(needed)
    index = jnp.arange(-(-tables.size // size) * size).reshape(-1, size)
    # The spare visits of the last round lie past the last row's end, where the mask hides them.
    rows = (index[..., None] >= ends[:-1]).sum(-1)
    nth = index - (ends - needed)[rows]
    blocks = tables.at[rows, nth].get(mode="clip")
    rounds = -(-ends[-1] // size)
    return Places(positions, jnp.where(positions < 0, -1, own), rounds, rows, nth * BLOCK, blocks)


def write(cache: Cache, layer: Array, places: Places, keys: Array, values: Array) -> Cache:
    """`keys` and `values` are [row, memory head, token, width]."""

    def into(old: Array, new: Array, axis: int) -> Array:
        # With an index for every axis, XLA leaves the cache in place and in its own order.
        starts = [places.own_blocks, layer, 0, 0, 0]
        starts[axis] = places.positions % BLOCK
        numbers = jax.lax.ScatterDimensionNumbers((1, 3), (0, 1, axis), (0, 1, 2, 3, 4))
        # A block outlives its sequence, and a NaN in it would get through the next one's mask.
        new = narrowed(jnp.where(jnp.abs(new) < -_NOTHING, new, 0), old.dtype)
        indices = jnp.stack(jnp.broadcast_arrays(*starts), -1)
        return jax.lax.scatter(old, indices, new, numbers, mode="drop")

    return Cache(into(cache.keys, keys, 3), into(cache.values, values, 4))


def copied(cache: Cache, source: Array, target: Array) -> Cache:
    """With one block's content in another's place."""
    return Cache(
        *(jax.lax.dynamic_update_index_in_dim(each, each[source], target, 0) for each in cache)
    )


def attend(
    architecture: Architecture,
    cache: Cache,
    layer: Array,
    window: int,
    places: Places,
    queries: Array,
    distance_bias: Array | None,
    product: Product,
) -> Array:
    """Queries and the result are [row, memory head, head of the group, token, width]."""
    count, memory, group, length, _ = queries.shape
    queries *= architecture.query_scale

    def one_round(index: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best, mass, total = so_far
        rows = places.rows[index]
        # With one index, a CPU copies whole blocks.
        blocks = places.blocks[index] * architecture.layers + layer
        keys, values = (each.reshape(-1, *each.shape[2:]) for each in cache)

        def spread(x: Array) -> Array:
            return _take(x, rows) if count > 1 else jnp.broadcast_to(x, (len(rows), *x.shape[1:]))

        def times(left: Array, stored: Array) -> Array:
            if product.platform == "cpu" and product.is_step:
                # A product would need a copy of the blocks, which then goes from core to core.
                right = widened(_take(stored, blocks))
                by_head = tiles.sums([left[:, :, head] * right for head in range(group)])
                return jnp.stack(by_head, 2)[..., None, :]
            flat = left.reshape(len(rows), memory, group * length, -1)
            both = flat, widened(_take(stored, blocks))
            # A CPU's library is slower with an axis of one visit than with none.
            both = product.once([each[0] for each in both] if len(rows) == 1 else both)
            found = jnp.einsum("...qi,...oi->...qo", *both, precision=product.precision)
            return product.once(found).reshape(*left.shape[:-1], -1)

        def add(sums: Array, x: Array) -> Array:
            return sums.at[rows].add(x) if count > 1 else sums + x.sum(0)

        scores = times(spread(queries), keys)
        ahead = spread(places.positions) - places.starts[index][:, None]
        distance = ahead[..., None] - jnp.arange(BLOCK)
        if distance_bias is not None:
            by_head = distance_bias.reshape(memory, group, -1)
            scores += jnp.moveaxis(by_head[..., distance.clip(0, by_head.shape[-1] - 1)], 2, 0)
        is_seen = (distance >= 0) & (distance < window) if window else distance >= 0
        scores = jnp.where(is_seen[:, None, None], scores, -jnp.inf)
        peaks = scores.max(-1)
        new_best = best.at[rows].max(peaks) if count > 1 else jnp.maximum(best, peaks.max(0))
        weights, fading = jnp.exp(scores - spread(new_best)[..., None]), jnp.exp(best - new_best)
        return (
            new_best,
            add(mass * fading, weights.sum(-1)),
            add(total * fading[..., None], times(weights, values)),
        )

    extra, shape = architecture.extra_logit, queries.shape[:-1]
    start = (
        jnp.full(shape, _NOTHING if extra is None else extra, jnp.float32),
        jnp.full(shape, extra is not None, jnp.float32),
        jnp.zeros_like(queries),
    )
    _, mass, total = jax.lax.fori_loop(0, places.rounds, one_round, start)
    # Only padding has a mass below 1.
    return total / jnp.maximum(mass, 1)[..., None]


def _take(array: Array, indices: Any) -> Array:
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
