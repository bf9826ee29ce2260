"""Runs a model's compiled programs on its chips. Weights and the cache are its callers'.

The chips may be those of several hosts. So an array gets onto them only through the `Runtime` or
as a program's argument, and only compiled programs compute with it.
"""

import dataclasses
import functools
import itertools
import logging
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from heartbeat.errors import excerpt
from predictor.backends.base import Array, Backend, KVCache
from predictor.engines.pjrt.runtime import Runtime, translated
from predictor.generation import adapters, sampling
from predictor.generation.adapters import AdapterPool, AdapterWeights, BatchAdapters, Factors, Slots
from predictor.generation.capacity import Capacity, fit
from predictor.generation.placement import PlacedWeights, Placement
from predictor.generation.programs import Key, Programs
from predictor.generation.requests import Token
from predictor.generation.sampling import Draw
from predictor.generation.scheduler import Row, Table
from predictor.generation.trial import run_trial, verdict
from predictor.layers.causal_lm import CausalLM

log = logging.getLogger(__name__)

Caches = list[KVCache]
"""One for each stage, or one for them all if the model has several groups of layers."""


class Sampled(NamedTuple):
    """What `sample` leaves on the device."""

    results: list[Array]
    """One for each run of draws that logits are made for at once."""
    chosen: Array | None
    """The tokens of the first run, for the next `forward`."""


class ModelRunner:
    """Thread-safe. `forward` and `copy` use up the cache that they are given, and give another.

    Of the methods that make up a step, only `tokens` waits for the device.
    """

    _shared: ClassVar["weakref.WeakValueDictionary[Any, ModelRunner]"] = (
        weakref.WeakValueDictionary()
    )
    _sharing = threading.Lock()

    @classmethod
    def of(
        cls,
        model: CausalLM,
        backend: Backend,
        capacity: Capacity,
        runtime: Runtime,
        candidate: Backend | None = None,
    ) -> "ModelRunner":
        """Equal models get the same runner, since each program takes many memory mappings."""
        with cls._sharing:
            key = model, backend, capacity, tuple(runtime.devices), candidate
            return cls._shared.setdefault(key, cls(model, backend, capacity, runtime, candidate))

    def __init__(
        self,
        model: CausalLM,
        backend: Backend,
        capacity: Capacity,
        runtime: Runtime,
        candidate: Backend | None = None,
    ) -> None:
        """`candidate` has the weights and cache of `backend`, and replaces it if it is better."""
        self._runtime = runtime
        self._capacity = capacity
        self._candidate = candidate
        self._placement = Placement(model, backend, runtime.devices)
        self._programs = Programs(self._placement, capacity)
        self._compiling = threading.Lock()
        self._compiled: dict[Key, Any] = {}
        self._takes_stacks = {n: self._placement.takes_stacks(n) for n in capacity.batch_sizes}
        self._no_adjustments: dict[int, tuple[Array, ...]] = {}
        """By size: nothing added, seen or banned. They stay on the device, to save their upload."""
        self._none_chosen: Array = None

    def compile(self) -> None:
        """Whoever comes second waits for the first, under the same watchdog as a compile."""
        with self._compiling:
            if candidate := self._candidate:
                self._candidate = None
                self._try(candidate)
            self._compile(self._programs, self._compiled)
            sizes, vocabulary = self._capacity.logit_sizes, self._placement.model.vocab_size
            if self._none_chosen is None:
                zeros = {
                    size: (
                        *sampling.no_adjustments(size, vocabulary),
                        sampling.banned_bits((), size, vocabulary),
                    )
                    for size in sizes
                }
                place = functools.partial(self._runtime.place, sharding=self._placement.sharding())
                with translated():
                    self._no_adjustments = jax.tree.map(place, zeros)
                    self._none_chosen = place(np.zeros(sizes[-1], np.int32))

    def _compile(self, programs: Programs, compiled: dict[Key, Any]) -> None:
        for key, program in programs.all():
            if key not in compiled:
                name = repr((programs.identity, key))
                compiled[key] = self._runtime.compile_jax(
                    name, program.lower, program.options, (programs, key)
                )

    def _try(self, candidate: Backend) -> None:
        """Takes the candidate's programs if it agrees, is faster, and all of them compile."""
        place, capacity = self._placement, self._capacity
        chips, reference = len(place.devices), place.backend
        configs = {each.sliding_window: each.on_each_of(chips) for each in place.model.attentions}
        try:
            trial = run_trial(
                candidate, reference, [*configs.values()], capacity, self._runtime.local_devices[0]
            )
            wins, reason = verdict(trial, reference.dtype)
            if wins:
                compiled: dict[Key, Any] = {}
                programs = Programs(dataclasses.replace(place, backend=candidate), capacity)
                self._compile(programs, compiled)
                self._compiled = compiled
        # Pallas and its compiler refuse a kernel with errors of many classes.
        except Exception as error:
            wins, reason = False, f"it failed: {excerpt(error, 600)}"
        if wins:
            log.info("backend: %s, since beside %s %s", candidate.name, reference.name, reason)
        else:
            log.info("backend: %s, and not %s, since %s", reference.name, candidate.name, reason)

    def put(self, weights: Iterable[tuple[str, np.ndarray]]) -> PlacedWeights:
        with translated():
            return self._runtime.place_weights(self._placement, weights)

    def put_adapter(
        self, base: PlacedWeights, adapter: AdapterWeights
    ) -> tuple[PlacedWeights, Factors | None]:
        """The arrays are `base` itself, unless the adapter has parameters of its own."""
        place = self._placement
        with translated():
            own = adapter.own and adapters.overlaid(place, base, adapter.own, self._runtime.place)
        return own or base, adapters.by_stage(place, adapter.factors)

    def new_adapter_pool(self) -> AdapterPool:
        def zeros(spec: Any) -> Array:
            return self._runtime.place(np.broadcast_to(np.float32(0), spec.shape), spec.sharding)

        def insert(slots: Slots, factors: Factors, slot: int) -> Slots:
            with translated():
                return self._compiled["insert",](slots, factors, np.array(slot, np.int32))

        place = self._placement
        assert place.model.adapter_slots
        specs = [adapters.slot_specs(place, len(stage)) for stage in place.stages]
        with translated():
            return AdapterPool(jax.tree.map(zeros, specs), place.model.adapter_slots.count, insert)

    def new_cache(self) -> Caches:
        def zeros(spec: Any) -> Array:
            blank = np.broadcast_to(np.zeros((), spec.dtype), spec.shape)
            array = self._runtime.place(blank, spec.sharding).block_until_ready()
            place.backend.prepare_cache(array)
            return array

        place = self._placement
        with translated():
            return jax.tree.map(zeros, place.all_cache_specs(self._capacity.blocks))

    def forward(
        self,
        weights: PlacedWeights,
        cache: Caches,
        rows: Sequence[Row],
        previous: Array | None = None,
        adapted: BatchAdapters | None = None,
    ) -> tuple[Caches, Array]:
        """The new cache, and the last hidden states, with a column for each token of `rows`.

        Rows of one token must come first. A token of -1 - k stands for entry k of `previous`, which
        is the `chosen` of an earlier `sample`. A model with slots for adapters needs `adapted`.
        """
        size = fit(sum(len(row.tokens) for row in rows), self._capacity.batch_sizes)
        stages = weights.stacked if self._takes_stacks[size] else weights.stages
        with translated():
            previous = self._none_chosen if previous is None else previous
            x, feed = self._compiled["embed", size](weights.ends, self.feed(rows, size), previous)
            written, is_grouped = list(cache), self._placement.model.layer_groups.are_several
            more = adapted.by_stage(rows, size) if adapted else [()] * len(stages)
            kinds = self._programs.stage_kinds
            for n, (kind, own, rest) in enumerate(zip(kinds, stages, more, strict=True)):
                at, addresses = (0, [self._programs.addresses[n]]) if is_grouped else (n, [])
                layers = self._compiled["layers", kind, size]
                written[at], x = layers(own, written[at], x, feed, *addresses, *rest)
        return written, x

    def feed(self, rows: Sequence[Row], size: int) -> np.ndarray:
        """The rows as one flat batch of `size` tokens."""
        feed = np.zeros(self._programs.feed_size(size), np.int32)
        batch = self._programs.batch_in(feed, size)
        batch.positions[:] = -1
        start = 0
        for index, (stream, position, tokens) in enumerate(rows):
            end = start + len(tokens)
            batch.tokens[start:end] = tokens
            batch.positions[start:end] = range(position, position + len(tokens))
            batch.rows[start:end] = index
            batch.row_starts[index] = start
            for table, columns in zip(stream.tables, self._programs.table_columns, strict=True):
                _write(table, batch.block_tables[index, columns])
            start = end
        batch.row_starts[len(rows) :] = start
        return feed

    def copy(self, cache: Caches, source: int, target: int) -> Caches:
        """Copies one block into another."""
        with translated():
            return self._compiled["copy",](cache, np.array([source, target], np.int32))

    def sample(
        self,
        weights: PlacedWeights,
        hidden: Array,
        columns: Sequence[int],
        draws: Sequence[Draw],
        end: int,
    ) -> Sampled:
        """Starts to find a token for each draw, from its column of `hidden`."""
        sizes, results, first = self._capacity.logit_sizes, [], None
        with translated():
            for start in range(0, len(draws), sizes[-1]):
                some = slice(start, start + sizes[-1])
                wanted = self._pick(hidden, columns[some])
                result, chosen = self._sample(weights, wanted, draws[some], end)
                results.append(result)
                first = first if start else chosen
        return Sampled(results, first)

    def tokens(self, sampled: Sampled, draws: Sequence[Draw]) -> list[Token]:
        """Waits for what `sample` was asked."""
        most, found = self._capacity.logit_sizes[-1], []
        with translated():
            for start, result in zip(itertools.count(0, most), sampled.results):
                found += sampling.unpacked(np.asarray(result), draws[start : start + most])
        return found

    def _pick(self, hidden: Array, columns: Sequence[int]) -> Array:
        sizes = self._capacity.logit_sizes
        size = fit(len(columns), sizes)
        if hidden.shape[1] == size and list(columns) == list(range(len(columns))):
            return hidden
        padded = np.zeros(sizes[-1], np.int32)
        padded[: len(columns)] = columns
        return self._compiled["pick", hidden.shape[1]](hidden, padded)[size]

    def _sample(
        self, weights: PlacedWeights, hidden: Array, draws: Sequence[Draw], end: int
    ) -> tuple[Array, Array]:
        size = hidden.shape[1]
        *adjustments, banned = self._no_adjustments[size]
        for entries in sampling.adjustment_entries(draws, size):
            adjustments = self._compiled["adjust", size](*adjustments, entries)
        if any(draw.banned is not None for draw in draws):
            banned = sampling.banned_bits(draws, size, self._placement.model.vocab_size)
        fields = sampling.packed(draws, size, end)
        return self._compiled["sample", size](weights.ends, hidden, fields, *adjustments, banned)


def _write(table: Table, columns: np.ndarray) -> None:
    """Block n goes in column n modulo their number."""
    blocks, passed = table.blocks, table.passed
    if len(blocks) <= len(columns):
        columns[: len(blocks)] = blocks
    else:
        columns[np.arange(passed, len(blocks)) % len(columns)] = blocks[passed:]
