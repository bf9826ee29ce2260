"""A Pallas kernel for a TPU: attention for a flat batch over a cache that is kept in blocks.

The batch is cut into tiles of equal size, and a segment is the part of one row that lies in one
tile. The kernel's grid is a list of visits, each of one segment to a few blocks of its stream. A
tile's visits follow each other and keep a running softmax, so prompts and steps can share a tile.
Pallas fetches the next visit's blocks while this one is computed.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from predictor.backends.base import BLOCK_SIZE, Array, AttentionConfig, Batch, KVCache

_BLOCKS_PER_VISIT = 4
# Every token of a tile is multiplied with a visit's keys, so steps want the smallest tile there is.
_STEP_TILE, _PROMPT_TILE = 8, 64
_HUGE = 1e30


class Visits(NamedTuple):
    """The scalars from which the kernel finds each visit's tile and blocks."""

    tokens: Array
    """[visit]: the first token of its segment. The next three are indexed by that token."""
    rows: Array
    offsets: Array
    """Gives a visit's first block, as a place in its row's table, with `first_place`."""
    last_places: Array
    """The place of the last block that the segment sees."""
    block_tables: Array
    """The batch's, flattened."""
    layer: Array

    def first_place(self, visit: Array) -> Array:
        return self.offsets[self.tokens[visit]] + visit * _BLOCKS_PER_VISIT


def attend(
    config: AttentionConfig,
    batch: Batch,
    cache: KVCache,
    layer: Array,
    queries: Array,
    interpret: Any = False,
) -> Array:
    """Queries and the result are [KV head, token, head of the group, head_dim].

    The cache is [block, layer, KV head, token, head_dim], and holds the batch's own tokens.
    """
    kv_heads, tokens, group_size, head_dim = queries.shape
    row_count, table_width = batch.block_tables.shape
    tile = _STEP_TILE if tokens == row_count else min(_PROMPT_TILE, pl.cdiv(tokens, 8) * 8)
    count, visits = _visits(config, batch, layer, tile)
    padding, height = -tokens % tile, tile * group_size

    def by_query(of_tokens: Array) -> Array:
        return jnp.pad(of_tokens, (0, padding), constant_values=-1).repeat(group_size)[:, None]

    def tile_of(visit: Array, *scalars: Any) -> Array:
        return jax.lax.div(Visits(*scalars).tokens[visit], tile)

    def block_of(nth: int, visit: Array, *scalars: Any) -> tuple[Any, ...]:
        listed = Visits(*scalars)
        token = listed.tokens[visit]
        # Past the segment's end the last block stands in, and the causal mask hides it.
        place = jnp.minimum(listed.first_place(visit) + nth, listed.last_places[token])
        block = listed.block_tables[listed.rows[token] * table_width + place]
        return block, listed.layer[0], 0, 0, 0

    heads = pl.BlockSpec((kv_heads, height, head_dim), lambda *at: (0, tile_of(*at), 0))
    column = pl.BlockSpec((height, 1), lambda *at: (tile_of(*at), 0))
    blocks = [
        pl.BlockSpec((None, None, kv_heads, BLOCK_SIZE, head_dim), functools.partial(block_of, nth))
        for nth in range(_BLOCKS_PER_VISIT)
    ]
    flat = jnp.pad(queries * config.scale, [(0, 0), (0, padding), (0, 0), (0, 0)])
    flat = flat.reshape(kv_heads, -1, head_dim)
    result = pl.pallas_call(
        functools.partial(_kernel, config, tile),
        out_shape=jax.ShapeDtypeStruct(flat.shape, jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(visits),
            grid=(count,),
            in_specs=[heads, column, column, blocks, blocks],
            out_specs=heads,
            scratch_shapes=[pltpu.VMEM((kv_heads, height, 1), jnp.float32)] * 2,
        ),
        interpret=interpret,
        name="paged_attention",
    )(
        *visits,
        flat,
        by_query(batch.rows),
        by_query(batch.positions),
        *([each] * _BLOCKS_PER_VISIT for each in cache),
    )
    result = result.reshape(kv_heads, -1, group_size, head_dim)[:, :tokens]
    # A tile of nothing but padding has no visit, and so is never written.
    return jnp.where(batch.positions[:, None, None] < 0, 0, result)


def _visits(config: AttentionConfig, batch: Batch, layer: Array, tile: int) -> tuple[Array, Visits]:
    """How many visits the batch needs, and the list, which has room for those of any batch."""
    positions, (row_count, table_width) = batch.positions, batch.block_tables.shape
    index = jnp.arange(len(positions))
    begins = (positions >= 0) & ((index % tile == 0) | (index == batch.row_starts[batch.rows]))
    lengths = jnp.minimum(batch.row_starts[batch.rows + 1] - index, tile - index % tile)
    last_places = (positions + lengths - 1) // BLOCK_SIZE
    window = config.sliding_window or table_width * BLOCK_SIZE
    first_places = jnp.maximum(positions - window + 1, 0) // BLOCK_SIZE
    counts = jnp.where(begins, (last_places - first_places) // _BLOCKS_PER_VISIT + 1, 0)
    ends = jnp.cumsum(counts)
    segments = min(len(positions), row_count + len(positions) // tile)
    # The kernel looks one visit ahead.
    room = segments * pl.cdiv(table_width, _BLOCKS_PER_VISIT) + 1
    tokens = jnp.zeros(room, jnp.int32).at[ends].add(1).cumsum()
    offsets = first_places - (ends - counts) * _BLOCKS_PER_VISIT
    tables, layers = batch.block_tables.ravel(), jnp.full(1, layer, jnp.int32)
    return ends[-1], Visits(tokens, batch.rows, offsets, last_places, tables, layers)


def _kernel(config: AttentionConfig, tile: int, *refs: Any) -> None:
    """One visit. `totals`, the tile's result, holds weighted sums until the tile's last visit."""
    visits = Visits(*refs[: len(Visits._fields)])
    queries, rows, positions, keys, values, totals, peaks, masses = refs[len(visits) :]
    visit = pl.program_id(0)
    token = visits.tokens[visit]

    def is_in_another_tile(other: Array) -> Array:
        return jax.lax.div(visits.tokens[other], tile) != jax.lax.div(token, tile)

    @pl.when((visit == 0) | is_in_another_tile(jnp.maximum(visit - 1, 0)))
    def start() -> None:
        sink = config.sink
        peaks[...] = jnp.full(peaks.shape, -_HUGE if sink is None else sink, jnp.float32)
        masses[...] = jnp.full(masses.shape, float(sink is not None), jnp.float32)
        totals[...] = jnp.zeros(totals.shape, jnp.float32)

    shape = positions.shape[0], _BLOCKS_PER_VISIT * BLOCK_SIZE
    # A query of another row is put before every key.
    own_positions = jnp.where(rows[...] == visits.rows[token], positions[...], -1)
    ahead = own_positions - visits.first_place(visit) * BLOCK_SIZE
    distances = ahead - jax.lax.broadcasted_iota(jnp.int32, shape, 1)

    @pl.loop(0, config.num_kv_heads)
    def add(head: Array) -> None:
        scores = _product(queries[head], jnp.concatenate([each[head] for each in keys]), 1)
        if config.soft_cap:
            scores = config.soft_cap * jnp.tanh(scores / config.soft_cap)
        is_seen = distances >= 0
        if config.sliding_window:
            is_seen &= distances < config.sliding_window
        scores = jnp.where(is_seen, scores, -jnp.inf)
        peak = jnp.maximum(peaks[head], scores.max(1, keepdims=True))
        weights, fading = jnp.exp(scores - peak), jnp.exp(peaks[head] - peak)
        weighted = _product(weights, jnp.concatenate([each[head] for each in values]), 0)
        peaks[head] = peak
        masses[head] = masses[head] * fading + weights.sum(1, keepdims=True)
        totals[head] = totals[head] * fading + weighted

    @pl.when((visit + 1 == pl.num_programs(0)) | is_in_another_tile(visit + 1))
    def finish() -> None:
        # Only a query that saw no token has a mass below 1.
        totals[...] = totals[...] / jnp.maximum(masses[...], 1)


def _product(left: Array, stored: Array, stored_axis: int) -> Array:
    """In the cache's type, with sums in float32."""
    return jax.lax.dot_general(
        left.astype(stored.dtype),
        stored,
        (((1,), (stored_axis,)), ((), ())),
        precision=jax.lax.Precision.HIGHEST if stored.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )
