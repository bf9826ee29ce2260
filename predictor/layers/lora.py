"""Low-rank updates to a layer's products, where each token of a batch has an adapter of its own.

The adapters that are in use lie in a few slots on the device. Each array of theirs is
[layer, slot, ...], and a token is given by its slot, or by -1 if it has the base alone.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from predictor.backends.base import Array, Backend
from predictor.layers.module import ForwardContext, Module, Parameter, Shape

# Up to this many tokens, each reads its own adapter. More are worth products with whole matrices.
_FEW_TOKENS = 32


@dataclasses.dataclass(frozen=True)
class LowRank:
    """The room for an update to one `Linear`, which may be several stored matrices in one.

    Its arrays are `a`, with the first factors of those parts one below the other, `b0`, `b1` and so
    on with their second factors, and for DoRA `gain`, with each row's scale less 1.
    """

    linear: str
    """Its name within a layer."""
    ranks: tuple[int, ...]
    """For each of the weight's sources, and 0 for one that has no update."""
    is_transposed: bool
    """Whether the sources have a row for each input."""
    has_gain: bool

    def weight_in(self, layer: Module) -> Parameter:
        return layer.parameters()[f"{self.linear}.weight"]

    def part_sizes(self, weight: Parameter) -> dict[int, int]:
        """The number of outputs of each source that has an update."""
        shapes = enumerate((weight.sources or {}).values())
        return {part: shape[self.is_transposed] for part, shape in shapes if self.ranks[part]}

    def shapes(self, weight: Parameter, chips: int = 1) -> dict[str, Shape]:
        sizes = self.part_sizes(weight)
        shapes: dict[str, Shape] = {"a": (sum(self.ranks), weight.shape_on(chips)[1])}
        shapes |= {f"b{part}": (size, self.ranks[part]) for part, size in sizes.items()}
        shapes |= {"gain": (sum(sizes.values()),)} if self.has_gain else {}
        return {f"{self.linear}.{name}": shape for name, shape in shapes.items()}

    def row_order(self, weight: Parameter, chips: int) -> np.ndarray:
        """For each row of the weight on the chips, its row among the parts, from 1. 0 is none."""
        numbers, start = [], 1
        for rank, shape in zip(self.ranks, (weight.sources or {}).values(), strict=True):
            size = shape[self.is_transposed]
            column = (start + np.arange(size)[:, None]) * bool(rank)
            numbers.append(column.T if self.is_transposed else column)
            start += size * bool(rank)
        joined = weight.join(*numbers)
        return (weight.arranged(joined, chips) if _split_axis(weight) == 0 else joined).ravel()


@dataclasses.dataclass(frozen=True)
class AdapterSlots:
    """The room that a model's programs have for adapters. It is the same in every layer."""

    updates: tuple[LowRank, ...]
    count: int
    """How many adapters can be in use at once."""

    def shapes(self, layer: Module, chips: int = 1) -> dict[str, Shape]:
        """Of one adapter's arrays in one layer."""
        each_ones = (each.shapes(each.weight_in(layer), chips) for each in self.updates)
        return {name: shape for shapes in each_ones for name, shape in shapes.items()}

    def layer_bytes(self, layer: Module) -> int:
        return 4 * sum(map(math.prod, self.shapes(layer).values()))

    def arranged(
        self, layer: Module, arrays: Mapping[str, np.ndarray], chips: int
    ) -> dict[str, np.ndarray]:
        """An adapter's arrays, with its inputs in the order in which the chips have them."""
        found = dict(arrays)
        for each in self.updates:
            if _split_axis(weight := each.weight_in(layer)) == 1:
                a = arrays[name := f"{each.linear}.a"]
                rows = weight.arranged(a.reshape(-1, a.shape[-1]), chips)
                found[name] = rows.reshape(*a.shape[:-1], -1)
        return found

    def bound(
        self,
        layer: Module,
        index: Array,
        arrays: Mapping[str, Array],
        slots: Array,
        context: ForwardContext,
    ) -> dict[str, Callable[[Array, Array], Array]]:
        """To go among the weights of the layer at `index`. Each takes a product's `x` and `y`."""
        found: dict[str, Callable[[Array, Array], Array]] = {}
        for each in self.updates:
            prefix, rows = f"{each.linear}.", each.row_order(each.weight_in(layer), context.chips)
            own = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
            found[f"{prefix}adapter"] = _Update(
                each.ranks, rows, own, index, slots, context.backend
            )
        return found


@dataclasses.dataclass(frozen=True, eq=False)
class _Update:
    ranks: tuple[int, ...]
    row_order: np.ndarray
    arrays: Mapping[str, Array]
    layer: Array
    slots: Array
    backend: Backend

    def __call__(self, x: Array, y: Array) -> Array:
        if len(self.slots) <= _FEW_TOKENS:
            update = self._by_token(x)
        else:
            last, count = self.slots.max(), self.arrays["a"].shape[1]
            has_one = ((self.slots == last) | (self.slots < 0)).all()
            of_one = functools.partial(self._by_slot, jnp.maximum(last, 0), 1)
            update = jax.lax.cond(has_one, of_one, functools.partial(self._by_slot, 0, count), x)
        y += self._in_order(update)
        if "gain" in self.arrays:
            y *= 1 + self._in_order(jnp.where(self.slots < 0, 0, self._of_each_token("gain").T))
        return self.backend.materialize(y)

    def _by_token(self, x: Array) -> Array:
        materialize = self.backend.materialize
        # Flat, or XLA would only relabel the axes, and read with a stride.
        by_token = materialize(x.T.ravel()).reshape(x.shape[1], 1, -1)
        narrow = (self._of_each_token("a") * by_token).sum(-1)
        narrow = materialize(jnp.where(self.slots[:, None] < 0, 0, narrow))
        parts = [
            materialize((self._of_each_token(name) * narrow[:, None, own]).sum(-1))
            for name, own in self._parts()
        ]
        return jnp.concatenate(parts, 1).T

    def _by_slot(self, first: Array, count: int, x: Array) -> Array:
        """Every token goes through the adapters of `count` slots, and keeps what its own gives."""

        def product(formula: str, name: str, right: Array) -> Array:
            whole = self.arrays[name]
            left = jax.lax.dynamic_slice(
                whole, (self.layer, first, 0, 0), (1, count, *whole.shape[2:])
            )
            precision = jax.lax.Precision.HIGHEST if self.backend.dtype == "float32" else None
            return jnp.einsum(formula, left[0], right, precision=precision)

        is_own = self.slots == first + jnp.arange(count)[:, None, None]
        narrow = jnp.where(is_own, product("sri,it->srt", "a", x), 0)
        parts = [product("sor,srt->ot", name, narrow[:, own]) for name, own in self._parts()]
        return jnp.concatenate(parts)

    def _parts(self) -> list[tuple[str, slice]]:
        """The name of each second factor, and its rows of `a`."""
        ends = np.cumsum(self.ranks).tolist()
        return [(f"b{n}", slice(ends[n] - r, ends[n])) for n, r in enumerate(self.ranks) if r]

    def _of_each_token(self, name: str) -> Array:
        return self.arrays[name].at[self.layer, jnp.maximum(self.slots, 0)].get(mode="clip")

    def _in_order(self, parts: Array) -> Array:
        if np.array_equal(self.row_order, 1 + np.arange(len(parts))):
            return parts
        rows = parts.at[np.maximum(self.row_order - 1, 0)].get(mode="promise_in_bounds")
        return rows if self.row_order.all() else jnp.where(self.row_order[:, None] > 0, rows, 0)


def _split_axis(weight: Parameter) -> int | None:
    return weight.split.axis if weight.split else None
