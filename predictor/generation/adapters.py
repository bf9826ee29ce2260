"""Adapters on the engine: the weights that they share with their base, and their turns in slots."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from predictor.backends.base import Array
from predictor.generation.placement import PlacedWeights, Placement, fill
from predictor.generation.scheduler import Row
from predictor.layers.causal_lm import CausalLM

Factors = list[dict[str, np.ndarray]]
"""One adapter on the host: for each stage, the arrays of `AdapterSlots` as [layer, ...]."""
Slots = list[dict[str, Array]]
"""The adapters on the device: for each stage, those arrays as [layer, slot, ...]."""


class AdapterWeights(NamedTuple):
    """How a checkpoint differs from its base."""

    factors: Mapping[str, np.ndarray]
    """The arrays of the model's `AdapterSlots`, each with a row for every layer, or none at all."""
    own: Mapping[str, np.ndarray]
    """The parameters that it has in place of the base's. None of them is a layer's matrix."""


class BatchAdapters(NamedTuple):
    arrays: Slots
    slot_of_row: Sequence[int]
    """-1 for a row of the base."""

    def by_stage(self, rows: Sequence[Row], size: int) -> list[tuple[Any, ...]]:
        """The last arguments of each stage's program."""
        slots = np.repeat(np.array(self.slot_of_row, np.int32), [len(row.tokens) for row in rows])
        slots = np.pad(slots, (0, size - len(slots)), constant_values=-1)
        return [(arrays, slots) for arrays in self.arrays]


class AdapterPool:
    """Which adapter is in which slot. The one that was used longest ago makes room.

    Not thread-safe. A call of `insert` that fails leaves it unusable.
    """

    def __init__(
        self, arrays: Slots, count: int, insert: Callable[[Slots, Factors, int], Slots]
    ) -> None:
        self._arrays = arrays
        self._count = count
        self._insert = insert
        self._slots: collections.OrderedDict[int, int] = collections.OrderedDict()

    def hold(self, rows: Sequence[tuple[int, Factors | None]]) -> BatchAdapters:
        """Each row comes with the number of its weights. Their adapters must fit the slots."""
        wanted = {number: factors for number, factors in rows if factors}
        for number in wanted.keys() & self._slots.keys():
            self._slots.move_to_end(number)
        for number in wanted.keys() - self._slots.keys():
            is_full = len(self._slots) == self._count
            slot = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
            self._arrays = self._insert(self._arrays, wanted[number], slot)
            self._slots[number] = slot
        return BatchAdapters(self._arrays, [self._slots.get(number, -1) for number, _ in rows])


def slot_specs(placement: Placement[CausalLM], layers: int) -> dict[str, Any]:
    """Of the slots of a stage. An adapter is small, so every chip has all of it."""
    model = placement.model
    assert model.adapter_slots
    shapes = model.adapter_slots.shapes(model.layers[0], len(placement.devices))
    start = layers, model.adapter_slots.count
    return {name: placement.spec((*start, *shape), np.float32) for name, shape in shapes.items()}


def inserted(slots: Slots, factors: Factors, slot: Array) -> Slots:
    """The program that writes an adapter into a slot."""
    return jax.tree.map(
        lambda whole, own: jax.lax.dynamic_update_index_in_dim(whole, own, slot, 1), slots, factors
    )


def by_stage(placement: Placement[CausalLM], factors: Mapping[str, np.ndarray]) -> Factors | None:
    """From arrays that have all the model's layers. None if there are none."""
    model = placement.model
    if not (model.adapter_slots and factors):
        return None
    arrays = model.adapter_slots.arranged(model.layers[0], factors, len(placement.devices))
    return [{name: each[own] for name, each in arrays.items()} for own in _layers_of(placement)]


def overlaid(
    placement: Placement[CausalLM],
    base: PlacedWeights,
    own: Mapping[str, np.ndarray],
    place: Callable[[np.ndarray, Any], Array],
) -> PlacedWeights:
    """The base's arrays, but for the parameters in `own`.

    Those may be any outside the layers, and a vector of the layers if it is given for each layer.
    """
    model, specs = placement.model, placement.end_specs()
    ends, vectors = dict(base.ends), collections.defaultdict(list)
    for name in filter(own.__contains__, model.all_parameters):
        parameter = model.all_parameters[name]
        value = parameter.arranged(own[name], len(placement.devices))
        if "/" in name:
            vectors[f"*/{name.partition('/')[2]}"].append(value.astype(np.float32))
            continue
        keys = [key for key in (name, f"{name}_scale") if key in specs]
        rooms = {key: np.empty(specs[key].shape, specs[key].dtype) for key in keys}
        fill(value, *rooms.values())
        ends |= {key: place(room, specs[key].sharding) for key, room in rooms.items()}
    stacks = [
        {name: place(np.stack(each[some]), placement.sharding()) for name, each in vectors.items()}
        for some in _layers_of(placement)
    ]
    stages, stacked = (
        [theirs | ours for theirs, ours in zip(each, stacks, strict=True)]
        for each in (base.stages, base.stacked)
    )
    return PlacedWeights(ends, stages, stacked)


def _layers_of(placement: Placement[CausalLM]) -> list[slice]:
    ends = np.cumsum([len(stage) for stage in placement.stages]).tolist()
    return list(map(slice, [0, *ends], ends))
