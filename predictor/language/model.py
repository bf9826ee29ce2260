"""An architecture, compiled for a host's chips. Weights and the cache are its callers'."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from predictor.engines.pjrt.runtime import Runtime, translated
from predictor.language import sampling
from predictor.language.architecture import Architecture
from predictor.language.attention import Cache
from predictor.language.host_memory import gather_into_huge_pages
from predictor.language.products import Array
from predictor.language.programs import Key, Placed, Programs
from predictor.language.requests import Token
from predictor.language.sampling import Draw
from predictor.language.schedule import Row
from predictor.language.settings import Capacity

Caches = Sequence[Cache]
"""One for each stage."""


class LanguageModel:
    """`prefill` and `step` use up the cache that they are given, and return before they are done.

    Both give the new cache, and hidden states with a column for each token, for `choose`.
    """

    def __init__(
        self, architecture: Architecture, dtype: str, capacity: Capacity, runtime: Runtime
    ) -> None:
        self._runtime = runtime
        self._capacity = capacity
        self._vocabulary = architecture.vocabulary
        self._programs = Programs(architecture, dtype, capacity, runtime.platform, runtime.devices)
        self._head_sizes = self._programs.head_sizes
        self._compiled: dict[Key, Any] = {}
        self._no_adjustments: dict[int, tuple[Array, Array]] = {}

    def compile(self) -> None:
        programs = self._programs
        for shape, program in programs.all():
            key = repr((programs.identity, shape))
            self._compiled[shape] = self._runtime.compile_jax(key, program.lower, program.options)
        with translated():
            for size in self._head_sizes:
                zeros = sampling.adjustments([], size, self._vocabulary)
                self._no_adjustments[size] = jax.device_put(zeros, programs.sharding())

    def put(self, parts: Iterable[tuple[str, np.ndarray]]) -> Placed:
        with translated():
            return self._programs.put(parts)

    def new_cache(self) -> Caches:
        def zeros(spec: Any) -> Array:
            blank = np.broadcast_to(np.zeros((), spec.dtype), spec.shape)
            array = jax.device_put(blank, spec.sharding).block_until_ready()
            for shard in array.addressable_shards if self._runtime.platform == "cpu" else ():
                gather_into_huge_pages(shard.data.unsafe_buffer_pointer(), shard.data.nbytes)
            return array

        with translated():
            specs = map(self._programs.cache_specs, self._programs.stages)
            return [Cache(*map(zeros, each)) for each in specs]

    def prefill(self, weights: Placed, cache: Caches, row: Row) -> tuple[Caches, Array]:
        """Several tokens of one stream."""
        return self._advance(weights, cache, [row], 1, _fit(len(row.tokens), self._capacity.chunks))

    def step(self, weights: Placed, cache: Caches, rows: Sequence[Row]) -> tuple[Caches, Array]:
        """One token of each stream."""
        return self._advance(weights, cache, rows, _fit(len(rows), self._capacity.rows), 1)

    def copy(self, cache: Caches, source: int, target: int) -> Caches:
        """One block into another. It too uses up the cache."""
        with translated():
            return self._compiled["copy",](list(cache), np.array([source, target], np.int32))

    def choose(
        self, weights: Placed, hidden: Array, draws: Sequence[Draw], end: int, first: int = 0
    ) -> list[Token]:
        """A token for each draw, from the columns of `hidden` that start at `first`."""
        with translated():
            if not first and hidden.shape[1] in self._head_sizes:
                return self._choose(weights, hidden, draws, end)
            columns, most, found = np.asarray(hidden)[:, first:], self._head_sizes[-1], []
            for start in range(0, len(draws), most):
                some = draws[start : start + most]
                padded = np.zeros((len(columns), _fit(len(some), self._head_sizes)), np.float32)
                padded[:, : len(some)] = columns[:, start : start + len(some)]
                found += self._choose(weights, padded, some, end)
            return found

    def wait(self, hidden: Array) -> None:
        with translated():
            hidden.block_until_ready()

    def _choose(
        self, weights: Placed, hidden: Array, draws: Sequence[Draw], end: int
    ) -> list[Token]:
        size = hidden.shape[1]
        adjustments = self._no_adjustments[size]
        if any(draw.known < 0 and draw.request.sampling.adjusts for draw in draws):
            adjustments = sampling.adjustments(draws, size, self._vocabulary)
        fields = sampling.packed(draws, size, end)
        results = self._compiled["choose", size](weights.ends, hidden, fields, *adjustments)
        return sampling.unpacked(np.asarray(results), draws)

    def _advance(
        self, weights: Placed, cache: Caches, rows: Sequence[Row], count: int, length: int
    ) -> tuple[Caches, Array]:
        feed = np.zeros((count, 2 * length + self._capacity.table_width), np.int32)
        tokens, positions, tables = feed[:, :length], feed[:, length:], feed[:, 2 * length :]
        positions[:, :length] = -1
        for index, row in enumerate(rows):
            tokens[index, : len(row.tokens)] = row.tokens
            positions[index, : len(row.tokens)] = range(row.start, row.start + len(row.tokens))
            tables[index, : len(row.blocks)] = row.blocks
        stages = weights.stacked if self._programs.takes_stacks(count * length) else weights.stages
        with translated():
            x, places = self._compiled["embed", count, length](weights.ends, feed)
            written = []
            for kind, own, old in zip(self._programs.kinds, stages, cache, strict=True):
                new, x = self._compiled["advance", kind, count, length](own, old, x, places)
                written.append(new)
        return written, x


def _fit(size: int, sizes: Sequence[int]) -> int:
    return next(each for each in sizes if each >= size)
