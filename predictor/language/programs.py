"""The few programs of an architecture, and where their arrays lie on a host's chips."""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from predictor.language import architecture as architectures
from predictor.language import attention, products, sampling, tiles, transformer
from predictor.language.architecture import Architecture
from predictor.language.attention import Cache
from predictor.language.host_memory import Arena
from predictor.language.products import Array, Product
from predictor.language.settings import Capacity

Key = tuple[Any, ...]
"""A program's kind, and its shape."""


class Lowering(NamedTuple):
    trace: Callable[[], Any]
    options: Mapping[str, Any]

    def lower(self) -> Any:
        return self.trace().lower()


class Placed(NamedTuple):
    """A checkpoint's weights on the devices, as each program takes them."""

    ends: dict[str, Array]
    """For the embedding and for the logits."""
    stages: list[dict[str, Array]]
    stacked: list[dict[str, Array]]
    """The same memory, for the programs that `takes_stacks` names."""


@dataclasses.dataclass(frozen=True)
class Programs:
    """It holds no arrays, so its devices may be ones that are only described."""

    architecture: Architecture
    dtype: str
    capacity: Capacity
    platform: str
    devices: Sequence[Any]

    def all(self) -> Iterator[tuple[Key, Lowering]]:
        rows, chunks = self.capacity.rows, self.capacity.chunks
        for shape in (*((size, 1) for size in rows), *((1, size) for size in chunks)):
            yield ("embed", *shape), self._embedding(*shape)
            for kind in sorted(set(self.kinds)):
                yield ("advance", kind, *shape), self._advancing(self.stages[kind], *shape)
        for size in self.head_sizes:
            yield ("choose", size), self._choosing(size)
        yield ("copy",), self._copying()

    @functools.cached_property
    def stages(self) -> list[Architecture]:
        return self.architecture.stages()

    @functools.cached_property
    def kinds(self) -> list[int]:
        """For each stage, the first that is like it."""
        return [self.stages.index(stage) for stage in self.stages]

    @functools.cached_property
    def head_sizes(self) -> list[int]:
        return sorted({*self.capacity.rows, *self.capacity.chunks[:2]})

    @functools.cached_property
    def identity(self) -> str:
        """All that decides the programs, so that they can be found on disk without a trace."""
        own = inspect.getmodule(self)
        modules = architectures, attention, products, sampling, tiles, transformer, own
        code = hashlib.sha256("".join(inspect.getsource(each) for each in modules if each).encode())
        return repr((code.hexdigest(), self.stages, self.dtype, self.capacity))

    def takes_stacks(self, columns: int) -> bool:
        """A loop over layers has less code to fetch and fewer arguments, which a short step feels.

        Tiles read a layer's matrix where it lies in a stack, but a library would get a copy. And
        only one CPU device can hold a stack and its matrices in the same memory.
        """
        a, product = self.architecture, Product(self.dtype, self.platform, columns)
        widest = max(a.width, a.hidden, a.heads * a.head_width)
        return len(self.devices) == 1 and product.is_tiled(widest)

    def sharding(self, axis: int | None = None) -> Any:
        axes = () if axis is None else (*[None] * axis, "chips")
        return NamedSharding(Mesh(np.array(self.devices), ("chips",)), PartitionSpec(*axes))

    def cache_specs(self, stage: Architecture) -> Cache:
        chips = len(self.devices)
        narrow = jnp.uint16 if self.platform == "cpu" else jnp.bfloat16
        dtype = jnp.float32 if self.dtype == "float32" else narrow
        axis = 2 if chips > 1 and stage.memory_heads % chips == 0 else None
        shapes = attention.cache_shapes(stage, self.capacity.blocks)
        return Cache(*(self._spec(shape, dtype, axis) for shape in shapes))

    def put(self, parts: Iterable[tuple[str, np.ndarray]]) -> Placed:
        """For an accelerator, it holds one matrix at a time on the host."""
        homes = [(n, layer) for n, stage in enumerate(self.stages) for layer in range(stage.layers)]
        specs = [*map(self._weight_specs, self.stages), self._weight_specs(None)]
        stack_specs = [self._weight_specs(stage, self.takes_stacks(1)) for stage in self.stages]
        empty: Callable[[Sequence[int], Any], np.ndarray] = np.empty
        if self.platform == "cpu":
            empty = Arena(self.architecture.weight_bytes(self.dtype), sum(map(len, specs))).empty
        stacks = [
            {name: empty(spec.shape, spec.dtype) for name, spec in own.items() if name[0] == "*"}
            for own in stack_specs
        ]
        placed: list[dict[str, Array]] = [{} for _ in specs]
        for part, value in parts:
            number, _, name = part.rpartition("/")
            home, layer = homes[int(number)] if number else (-1, 0)
            name = f"{layer}/{name}" if number else name
            is_int8 = self.dtype == "int8" and self.architecture.parts[part].is_matrix
            forms = products.quantised(name, value) if is_int8 else {name: value}
            for name, form in forms.items():
                if not (spec := specs[home].get(name)):
                    stacks[home][_stacked(name)][layer] = form
                    continue
                stack = stacks[home].get(_stacked(name)) if number else None
                room = empty(spec.shape, spec.dtype) if stack is None else stack[layer]
                room = room.view(spec.dtype)
                room[...] = form
                placed[home][name] = jax.device_put(room, spec.sharding)
        stacked = jax.device_put(stacks, self.sharding())
        stages = [
            {name: (whole | own)[name] for name in names}
            for whole, own, names in zip(stacked, placed, specs, strict=False)
        ]
        return jax.block_until_ready(Placed(placed[-1], stages, stacked))

    def _weight_specs(self, stage: Architecture | None, as_stacks: bool = False) -> dict[str, Any]:
        """Each argument costs a dispatch some time, so the layers' vectors are always stacked."""
        specs, layers = {}, (stage.layers,) if stage else ()
        for name, part in (stage or self.architecture).parts.items():
            if ("/" in name) != bool(stage):
                continue
            if as_stacks or not part.is_matrix:
                # `products.narrowed` says why.
                dtype = self.dtype.replace("bfloat16", "uint16") if part.is_matrix else "float32"
                specs[_stacked(name)] = self._spec((*layers, *part.shape), dtype)
            else:
                axis = part.split_over(len(self.devices))
                specs[name] = self._spec(part.shape, self.dtype, axis)
            if part.is_matrix and self.dtype == "int8":
                specs[_stacked(f"{name}_scale")] = self._spec((*layers, part.shape[0]), jnp.float32)
        return specs

    def _spec(self, shape: Sequence[int], dtype: Any, axis: int | None = None) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.sharding(axis))

    def _embedding(self, count: int, length: int) -> Lowering:
        """Its feed has each row's tokens, positions and blocks. It hands the last two on."""

        def embed(weights: Mapping[str, Array], feed: Array) -> tuple[Array, Array]:
            tokens, positions, _ = jnp.split(feed, [length, 2 * length], 1)
            x = transformer.embed(self.architecture, weights, tokens, positions)
            return x, feed[:, length:]

        feed = self._spec((count, 2 * length + self.capacity.table_width), jnp.int32)
        jitted = jax.jit(embed, out_shardings=self.sharding())
        return Lowering(lambda: jitted.trace(self._weight_specs(None), feed), {})

    def _advancing(self, stage: Architecture, count: int, length: int) -> Lowering:
        product = Product(self.dtype, self.platform, count * length, length == 1)

        def advance(weights: Mapping[str, Array], cache: Cache, x: Array, places: Array) -> Any:
            return transformer.advance(
                stage, product, weights, cache, x, *jnp.split(places, [length], 1)
            )

        cache = self.cache_specs(stage)
        arguments = (
            *(self._weight_specs(stage, self.takes_stacks(count * length)), cache),
            self._spec((stage.width, count * length), jnp.float32),
            self._spec((count, length + self.capacity.table_width), jnp.int32),
        )
        results = Cache(*(spec.sharding for spec in cache)), self.sharding()
        jitted = jax.jit(advance, donate_argnums=1, out_shardings=results)
        return Lowering(lambda: jitted.trace(*arguments), product.compiler_options)

    def _copying(self) -> Lowering:
        def copy(caches: list[Cache], blocks: Array) -> list[Cache]:
            return [attention.copied(cache, *blocks) for cache in caches]

        caches = list(map(self.cache_specs, self.stages))
        results = jax.tree.map(lambda spec: spec.sharding, caches)
        jitted = jax.jit(copy, donate_argnums=0, out_shardings=results)
        return Lowering(lambda: jitted.trace(caches, self._spec((2,), jnp.int32)), {})

    def _choosing(self, size: int) -> Lowering:
        width, vocabulary = self.architecture.width, self.architecture.vocabulary
        product = Product(self.dtype, self.platform, size)

        def choose(weights: Mapping[str, Array], hidden: Array, *settings: Array) -> Array:
            logits = transformer.logits_of(self.architecture, product, weights, hidden)
            # Gathered once, or every step of a search of them would talk to the other chips.
            whole = jax.lax.with_sharding_constraint(logits, self.sharding())
            return sampling.choose(whole, *settings)

        arguments = (
            self._weight_specs(None),
            self._spec((width, size), jnp.float32),
            self._spec((size, sampling.FIELDS), jnp.int32),
            self._spec((size, vocabulary), jnp.float32),
            self._spec((size, vocabulary), jnp.bool_),
        )
        jitted = jax.jit(choose, out_shardings=self.sharding())
        return Lowering(lambda: jitted.trace(*arguments), product.compiler_options)


def _stacked(name: str) -> str:
    return f"*/{name.partition('/')[2]}" if "/" in name else name
