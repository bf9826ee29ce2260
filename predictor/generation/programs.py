"""The few programs that run a model.

A step is `embed`, `layers` for each stage, `pick` and `adjust` if they are needed, and `sample`.
`copy` copies a block, and `insert` puts an adapter into a slot. Each is compiled for every size of
batch, and none for a length of text.
"""

import dataclasses
import functools
import hashlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from predictor.backends.base import Array, Batch, KVCache
from predictor.generation import adapters, sampling
from predictor.generation.capacity import Capacity
from predictor.generation.constraints import words_for
from predictor.generation.placement import Placement, weights_of_layer
from predictor.layers.module import ForwardContext, Module

Key = tuple[Any, ...]
"""A program's name, and its sizes."""


class Program(NamedTuple):
    trace: Callable[[], Any]
    options: Mapping[str, Any]
    """For the compiler."""

    def lower(self) -> Any:
        return self.trace().lower()


@dataclasses.dataclass(frozen=True)
class Programs:
    placement: Placement
    capacity: Capacity

    def all(self) -> Iterator[tuple[Key, Program]]:
        for size in self.capacity.batch_sizes:
            yield ("embed", size), self._embed(size)
            for kind in sorted(set(self.stage_kinds)):
                yield ("layers", kind, size), self._layers(kind, size)
            yield ("pick", size), self._pick(size)
        for size in self.capacity.logit_sizes:
            yield ("adjust", size), self._adjust(size)
            yield ("sample", size), self._sample(size)
        yield ("copy",), self._copy()
        if self.placement.model.adapter_slots:
            yield ("insert",), self._insert()

    @functools.cached_property
    def stage_kinds(self) -> list[int]:
        """For each stage, the first one that is equal to it, and is cut into groups as it is."""
        cuts = ([groups.index(each) for each in groups] for groups in self._groups_by_stage)
        kinds = list(zip(self.placement.stages, cuts, strict=True))
        return [kinds.index(kind) for kind in kinds]

    @functools.cached_property
    def _groups_by_stage(self) -> list[list[int]]:
        groups = (group for group, _ in self.placement.model.layer_groups.places)
        return [list(itertools.islice(groups, len(stage))) for stage in self.placement.stages]

    @functools.cached_property
    def table_columns(self) -> list[slice]:
        """Where each group's table lies in a row of the feed's `block_tables`.

        Block n is in column n modulo the width, so a window's table is no wider than it must be.
        """
        ends = itertools.accumulate(self.capacity.most_held, initial=0)
        return [slice(*each) for each in itertools.pairwise(ends)]

    @functools.cached_property
    def addresses(self) -> list[np.ndarray]:
        """For each stage, [layer, 2]: the first column of its table, and its place in a block.

        With several groups they are an argument, so that equal stages can still share a program.
        """
        places = self.placement.model.layer_groups.places
        found = np.array([(self.table_columns[g].start, place) for g, place in places], np.int32)
        return np.split(
            found, np.cumsum([len(stage) for stage in self.placement.stages[:-1]], dtype=int)
        )

    @functools.cached_property
    def identity(self) -> str:
        """All that decides the programs, so that they can be found on disk without a trace."""
        model, backend = self.placement.model, self.placement.backend
        folders = [
            Path(inspect.getfile(each)).parent for each in (Batch, Module, type(model), Programs)
        ]
        code = [path.read_text() for folder in folders for path in sorted(folder.glob("*.py"))]
        return hashlib.sha256(repr((code, model, backend, self.capacity)).encode()).hexdigest()

    def feed_size(self, tokens: int) -> int:
        rows = min(tokens, self.capacity.streams)
        return 3 * tokens + rows + 1 + rows * sum(self.capacity.most_held)

    def batch_in(self, feed: Array, tokens: int) -> Batch:
        """A batch goes to the device as one array. These are the views of its parts."""
        rows = min(tokens, self.capacity.streams)
        ends = np.cumsum([0, tokens, tokens, tokens, rows + 1]).tolist()
        parts = [feed[start:end] for start, end in zip(ends, [*ends[1:], None], strict=True)]
        return Batch._make([*parts[:-1], parts[-1].reshape(rows, -1)])

    def _embed(self, size: int) -> Program:
        """It hands the feed on, so that the feed is uploaded only once.

        A token of -1 - k stands for entry k of `previous`, which the step before has chosen.
        """
        place = self.placement

        def embed(
            weights: Mapping[str, Array], feed: Array, previous: Array
        ) -> tuple[Array, Array]:
            batch, model = (
                self.batch_in(feed, size),
                place.model.bind(weights, ForwardContext(place.backend)),
            )
            chosen = previous.at[-1 - batch.tokens].get(mode="clip")
            tokens = jnp.where(batch.tokens < 0, chosen, batch.tokens)
            return model.embed(tokens, batch.positions), feed

        feed = place.spec((self.feed_size(size),), jnp.int32)
        previous = place.spec((self.capacity.logit_sizes[-1],), jnp.int32)
        jitted = jax.jit(embed, out_shardings=place.sharding())
        return Program(lambda: jitted.trace(place.end_specs(), feed, previous), {})

    def _with_table(self, batch: Batch, group: int, first_column: Array) -> Batch:
        """With one group's table, at its full width, in place of all the tables."""
        held, width = self.capacity.most_held[group], self.capacity.table_width
        table = jax.lax.dynamic_slice_in_dim(batch.block_tables, first_column, held, 1)
        return batch._replace(block_tables=jnp.tile(table, (1, -(-width // held)))[:, :width])

    def _layers(self, number: int, size: int) -> Program:
        place, takes_stacks = self.placement, self.placement.takes_stacks(size)
        stage, groups = place.stages[number], self._groups_by_stage[number]
        slots, is_grouped = place.model.adapter_slots, place.model.layer_groups.are_several

        def layers(
            weights: Mapping[str, Array], cache: KVCache, x: Array, feed: Array, *rest: Any
        ) -> Any:
            """A model with several groups of layers is also given the stage's `addresses`.

            After that, a model with slots is given their arrays, and each token's slot.
            """
            addresses: Array
            addresses, *adapted = rest if is_grouped else (None, *rest)
            batch = self.batch_in(feed, size)
            precomputed: dict[int, dict[Module, Any]] = {}
            for group in dict.fromkeys(groups):
                members = [index for index, each in enumerate(groups) if each == group]
                seen = (
                    self._with_table(batch, group, addresses[members[0], 0])
                    if is_grouped
                    else batch
                )
                modules = dict.fromkeys(each for n in members for each in stage[n].modules())
                precomputed[group] = {
                    each: each.precompute(place.backend, seen) for each in modules
                }

            def run(layer: Any, group: int, index: Array, state: tuple[KVCache, Array]) -> Any:
                in_block = addresses[index, 1] if is_grouped else index
                context = ForwardContext(
                    place.backend, precomputed[group], in_block, state[0], place.mesh
                )
                own = weights_of_layer(weights, index)
                if slots:
                    own |= slots.bound(layer, index, *adapted, context)
                x = layer.bind(own, context)(state[1])
                return context.cache, x

            state = cache, x
            if takes_stacks and len(set(stage)) == len(precomputed) == 1:
                body = functools.partial(run, stage[0], groups[0])
                return jax.lax.fori_loop(0, len(stage), body, state)
            for index, layer in enumerate(stage):
                state = run(layer, groups[index], index, state)
            return state

        cache = place.cache_specs(stage, self.capacity.blocks)
        arguments: tuple[Any, ...] = (
            place.stage_specs(stage, takes_stacks),
            cache,
            place.spec((place.model.hidden_size, size), jnp.float32),
            place.spec((self.feed_size(size),), jnp.int32),
        )
        if is_grouped:
            arguments += (place.spec((len(stage), 2), jnp.int32),)
        if slots:
            arguments += adapters.slot_specs(place, len(stage)), place.spec((size,), jnp.int32)
        results = KVCache(*(spec.sharding for spec in cache)), place.sharding()
        jitted = jax.jit(layers, donate_argnums=1, out_shardings=results)
        options = place.backend.compiler_options(is_mostly_prompts=size > self.capacity.streams)
        return Program(lambda: jitted.trace(*arguments), options)

    def _pick(self, size: int) -> Program:
        """It gives some columns of the hidden states, in each width that `sample` may want."""
        place = self.placement
        widths = [each for each in self.capacity.logit_sizes if each <= size]

        def pick(hidden: Array, columns: Array) -> dict[int, Array]:
            return {width: jnp.take(hidden, columns[:width], 1, mode="clip") for width in widths}

        hidden = place.spec((place.model.hidden_size, size), jnp.float32)
        columns = place.spec((self.capacity.logit_sizes[-1],), jnp.int32)
        jitted = jax.jit(pick, out_shardings=place.sharding())
        return Program(lambda: jitted.trace(hidden, columns), {})

    def _adjust(self, size: int) -> Program:
        place = self.placement
        entries = place.spec((size, *sampling.ENTRIES_SHAPE), jnp.int32)
        jitted = jax.jit(sampling.adjust, out_shardings=place.sharding())
        return Program(lambda: jitted.trace(*self._adjustment_specs(size), entries), {})

    def _adjustment_specs(self, size: int) -> list[Any]:
        shape = size, self.placement.model.vocab_size
        return [self.placement.spec(shape, dtype) for dtype in (jnp.float32, jnp.bool_)]

    def _sample(self, size: int) -> Program:
        place, model = self.placement, self.placement.model

        def sample(weights: Mapping[str, Array], hidden: Array, *settings: Array) -> Any:
            logits = model.bind(weights, ForwardContext(place.backend)).logits(hidden)
            # Each chip makes its own part, or the chips would gather the whole output matrix.
            logits = jax.lax.with_sharding_constraint(logits, place.sharding(0))
            # Computed twice, logits could round differently, and none would equal the greatest.
            logits = jax.lax.optimization_barrier(logits)
            # They are gathered once, or every pass over them would talk to the other chips.
            logits = jax.lax.with_sharding_constraint(logits, place.sharding())
            results = sampling.sample(place.backend, logits[: model.vocab_size], *settings)
            return results, jnp.pad(results[:, 0], (0, self.capacity.logit_sizes[-1] - size))

        arguments = (
            place.end_specs(),
            place.spec((model.hidden_size, size), jnp.float32),
            place.spec((size, sampling.FIELDS), jnp.int32),
            *self._adjustment_specs(size),
            place.spec((size, words_for(model.vocab_size)), jnp.uint32),
        )
        jitted = jax.jit(sample, out_shardings=place.sharding())
        return Program(lambda: jitted.trace(*arguments), place.backend.compiler_options())

    def _insert(self) -> Program:
        place = self.placement
        slots = [adapters.slot_specs(place, len(stage)) for stage in place.stages]
        factors = jax.tree.map(lambda s: place.spec((s.shape[0], *s.shape[2:]), s.dtype), slots)
        jitted = jax.jit(adapters.inserted, donate_argnums=0, out_shardings=place.sharding())
        return Program(lambda: jitted.trace(slots, factors, place.spec((), jnp.int32)), {})

    def _copy(self) -> Program:
        place = self.placement

        def copy(caches: list[KVCache], blocks: Array) -> list[KVCache]:
            source, target = blocks
            return jax.tree.map(
                lambda each: jax.lax.dynamic_update_index_in_dim(each, each[source], target, 0),
                caches,
            )

        caches = place.all_cache_specs(self.capacity.blocks)
        results = jax.tree.map(lambda spec: spec.sharding, caches)
        jitted = jax.jit(copy, donate_argnums=0, out_shardings=results)
        return Program(lambda: jitted.trace(caches, place.spec((2,), jnp.int32)), {})
