"""Attention for a flat batch over a cache that is kept in blocks, in plain JAX.

The work is a list of visits, each of some queries to one block. A loop takes the visits in rounds
and keeps a running softmax. So the cost follows the tokens that are there, and no program is
compiled for a length. Rows of one token share their rounds. A longer row is cut into tiles, and
each tile has rounds of its own, in which its tokens read a block together.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from predictor.backends.base import BLOCK_SIZE, Array, AttentionConfig, Batch, KVCache

_HUGE = 1e30
_BEYOND_ANY_POSITION = 1 << 30


class Kernels(Protocol):
    """The choices that are left to a backend."""

    tile_sizes: tuple[int, ...]
    """How many tokens of a row attend together, rising. A row takes the last that it half fills."""
    values_token_axis: int
    """Which axis of [visit, KV head, ...] has the tokens of a stored block of values."""

    def visits_per_round(self, rows: int, tokens_per_row: int) -> int:
        """A round has a fixed cost, but the last one is filled up with visits to nothing."""

    def times_keys(self, queries: Array, keys: Array, is_step: bool) -> Array:
        """[visit, KV head, query, head_dim] by a stored block for each visit, giving scores."""

    def times_values(self, weights: Array, values: Array, is_step: bool) -> Array:
        """[visit, KV head, query, token of the block] by a stored block for each visit."""


class Visits(NamedTuple):
    rows: Array
    blocks: Array
    first_positions: Array
    """The position of the first token in each block."""


class Tiles(NamedTuple):
    """Runs of tokens that belong to one row each."""

    total: Array
    rows: Array
    starts: Array
    ends: Array


class Plan(NamedTuple):
    """Where a batch writes and reads, which is the same in every layer."""

    batch: Batch
    own_blocks: Array
    """The block that each token is stored in, or -1 for padding."""
    step_rounds: Array
    step_visits: Visits
    """Those of the rows of one token, as [round, visit]."""
    tiles: dict[int, Tiles]
    """Those of the longer rows, by their size."""


def plan(kernels: Kernels, config: AttentionConfig, batch: Batch) -> Plan:
    positions, tables, lengths = batch.positions, batch.block_tables, jnp.diff(batch.row_starts)
    own = tables[batch.rows, jnp.maximum(positions, 0) // BLOCK_SIZE]

    last = positions[: len(tables)]
    first_blocks = _first_block(config, last)
    counts = jnp.where(lengths == 1, last // BLOCK_SIZE + 1 - first_blocks, 0)
    size = kernels.visits_per_round(len(tables), 1)
    index = jnp.arange(_ceil_div(tables.size, size) * size).reshape(-1, size)
    rows, nth = _ungroup(counts, index)
    nth += first_blocks[rows]
    visits = Visits(
        rows,
        tables.at[rows, nth].get(mode="clip"),
        jnp.where(index < counts.sum(), nth * BLOCK_SIZE, _BEYOND_ANY_POSITION),
    )

    sizes = sorted({min(each, len(positions)) for each in kernels.tile_sizes} - {1})
    bounds = [1, *(each // 2 for each in sizes[1:]), len(positions)]
    tiles = {
        tile_size: _tiles(batch, tile_size, (lengths > shortest) & (lengths <= longest))
        for tile_size, shortest, longest in zip(sizes, bounds, bounds[1:], strict=False)
    }
    return Plan(
        batch, jnp.where(positions < 0, -1, own), _ceil_div(counts.sum(), size), visits, tiles
    )


def _tiles(batch: Batch, size: int, is_chosen: Array) -> Tiles:
    """Cuts the chosen rows into runs of `size` tokens."""
    counts = jnp.where(is_chosen, _ceil_div(jnp.diff(batch.row_starts), size), 0)
    rows, nth = _ungroup(counts, jnp.arange(len(batch.positions) // size + len(counts)))
    starts = batch.row_starts[rows] + nth * size
    return Tiles(counts.sum(), rows, starts, jnp.minimum(starts + size, batch.row_starts[rows + 1]))


def finite(x: Array) -> Array:
    """A block outlives its stream, and a NaN in it would get through the next stream's mask."""
    return jnp.where(jnp.abs(x) < _HUGE, x, 0)


def scatter(stored: Array, new: Array, layer: Array, plan: Plan, token_axis: int) -> Array:
    """Puts `new`, which is [KV head, token, head_dim], into one array of a cache."""
    # With an index for every axis, XLA leaves the cache in place and in its own order.
    starts = [plan.own_blocks, layer, 0, 0, 0]
    starts[token_axis] = plan.batch.positions % BLOCK_SIZE
    numbers = jax.lax.ScatterDimensionNumbers((0, 2), (0, 1, token_axis), (0, 1, 2, 3, 4))
    indices = jnp.stack(jnp.broadcast_arrays(*starts), -1)
    return jax.lax.scatter(stored, indices, new, numbers, mode="drop")


@dataclasses.dataclass(frozen=True)
class PagedAttention:
    """One layer's attention, over a cache that already holds the batch's own keys and values."""

    kernels: Kernels
    config: AttentionConfig
    cache: KVCache
    layer: Array
    distance_bias: Array | None

    def __call__(self, plan: Plan, queries: Array) -> Array:
        """Queries and the result are [KV head, token, head of the group, head_dim]."""
        queries *= self.config.scale
        tokens, rows = len(plan.batch.positions), len(plan.batch.block_tables)
        steps = self._softmax_sums(
            queries[:, :rows, None].swapaxes(0, 1),
            plan.batch.positions[:rows, None],
            plan.step_rounds,
            lambda index: Visits(*(_take(each, index) for each in plan.step_visits)),
        )
        result = jnp.pad(
            steps[:, :, 0].swapaxes(0, 1), [(0, 0), (0, tokens - rows), (0, 0), (0, 0)]
        )
        for size, tiles in plan.tiles.items():
            with_tile = functools.partial(self._with_tile, plan.batch, queries, tiles, size)
            result = jax.lax.fori_loop(0, tiles.total, with_tile, result)
        return result

    def _with_tile(
        self, batch: Batch, queries: Array, tiles: Tiles, size: int, number: Array, result: Array
    ) -> Array:
        row, start, end = (_take(each, number) for each in tiles[1:])
        # A slice has a fixed size, so it may also cover tokens of other rows, which keep theirs.
        at = jnp.minimum(start, len(batch.positions) - size)
        is_own = (at + jnp.arange(size) >= start) & (at + jnp.arange(size) < end)
        position = _take(batch.positions, start)
        first_block = _first_block(self.config, position)
        blocks = (position + end - start - 1) // BLOCK_SIZE + 1 - first_block
        per_round = self.kernels.visits_per_round(1, size)

        def visits(index: Array) -> Visits:
            nth = first_block + index * per_round + jnp.arange(per_round)
            return Visits(None, batch.block_tables.at[row, nth].get(mode="clip"), nth * BLOCK_SIZE)

        (new,) = self._softmax_sums(
            jax.lax.dynamic_slice_in_dim(queries, at, size, 1)[None],
            (position + at - start + jnp.arange(size))[None],
            _ceil_div(blocks, per_round),
            visits,
        )
        old = jax.lax.dynamic_slice_in_dim(result, at, size, 1)
        return jax.lax.dynamic_update_slice_in_dim(
            result, jnp.where(is_own[:, None, None], new, old), at, 1
        )

    def _softmax_sums(
        self, queries: Array, positions: Array, rounds: Array, visits: Callable[[Array], Visits]
    ) -> Array:
        """Queries and the result are [row, KV head, token, head of the group, head_dim]."""
        row_count, kv_heads, length, group_size, _ = queries.shape
        kernels, layers = self.kernels, self.cache.keys.shape[1]
        # The blocks of a tile's round are one run of keys, which makes for fewer, larger products.
        is_joined = length > 1

        def one_round(index: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, ...]:
            peak, mass, total = so_far
            rows, blocks, first_positions = visits(index)
            # With one index for a block and its layer, a CPU copies whole blocks. If this were done
            # outside the loop, XLA would copy the whole cache to have it in both shapes.
            keys, values = (each.reshape(-1, *each.shape[2:]) for each in self.cache)

            key_positions = first_positions[:, None] + jnp.arange(BLOCK_SIZE)
            if is_joined:
                key_positions = key_positions.reshape(1, -1)

            def by_visit(x: Array) -> Array:
                if row_count > 1:
                    return _take(x, rows)
                return jnp.broadcast_to(x, (len(key_positions), *x.shape[1:]))

            def add(sums: Array, x: Array) -> Array:
                return sums.at[rows].add(x) if row_count > 1 else sums + x.sum(0)

            def times(kernel: Callable[..., Array], left: Array, stored: Array, axis: int) -> Array:
                flat = left.reshape(len(key_positions), kv_heads, length * group_size, -1)
                right = _take(stored, blocks * layers + self.layer)
                if is_joined:
                    right = jnp.concatenate(jnp.split(right, len(blocks)), axis)
                return kernel(flat, right, length == 1).reshape(*left.shape[:-1], -1)

            scores = times(kernels.times_keys, by_visit(queries), keys, 2)
            scores = self._adjusted(scores, by_visit(positions)[..., None] - key_positions[:, None])
            peaks = scores.max(-1)
            new_peak = (
                peak.at[rows].max(peaks) if row_count > 1 else jnp.maximum(peak, peaks.max(0))
            )
            weights = jnp.exp(scores - by_visit(new_peak)[..., None])
            fading = jnp.exp(peak - new_peak)
            return (
                new_peak,
                add(mass * fading, weights.sum(-1)),
                add(
                    total * fading[..., None],
                    times(kernels.times_values, weights, values, kernels.values_token_axis),
                ),
            )

        sink, shape = self.config.sink, queries.shape[:-1]
        start = (
            jnp.full(shape, -_HUGE if sink is None else sink, jnp.float32),
            jnp.full(shape, sink is not None, jnp.float32),
            jnp.zeros_like(queries),
        )
        _, mass, total = jax.lax.fori_loop(0, rounds, one_round, start)
        # Only a query that saw no token has a mass below 1.
        return total / jnp.maximum(mass, 1)[..., None]

    def _adjusted(self, scores: Array, distances: Array) -> Array:
        """Caps, biases and masks scores. `distances` is [visit, query's token, key's token]."""
        config = self.config
        if config.soft_cap:
            scores = config.soft_cap * jnp.tanh(scores / config.soft_cap)
        if self.distance_bias is not None:
            table = self.distance_bias.reshape(config.num_kv_heads, config.group_size, -1)
            scores += table[..., distances.clip(0, table.shape[-1] - 1)].transpose(2, 0, 3, 1, 4)
        is_seen = distances >= 0
        if config.sliding_window:
            is_seen &= distances < config.sliding_window
        return jnp.where(is_seen[:, None, :, None], scores, -jnp.inf)


def _first_block(config: AttentionConfig, positions: Array) -> Array:
    """The first block that a token at each position can see."""
    if not config.sliding_window:
        return jnp.zeros_like(positions)
    return jnp.maximum(positions - config.sliding_window + 1, 0) // BLOCK_SIZE


def _ungroup(counts: Array, index: Array) -> tuple[Array, Array]:
    """For items that are numbered through groups of these sizes: each one's group and place."""
    ends = jnp.cumsum(counts)
    groups = (index[..., None] >= ends[:-1]).sum(-1)
    return groups, index - (ends - counts)[groups]


def _ceil_div(number: Array, divisor: int) -> Array:
    return (number + divisor - 1) // divisor


def _take(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
