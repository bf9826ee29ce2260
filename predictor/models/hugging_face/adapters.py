"""Says how a run's adapters fit into its base, so that the base is loaded only once."""

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Callable

import numpy as np

from predictor.checkpoints.layouts import BASE, Checkpoint
from predictor.checkpoints.layouts.adapter import Adapter, ComputedTensor, Tensors, Update
from predictor.checkpoints.layouts.entry import reading
from predictor.checkpoints.layouts.tensors import StoredTensor
from predictor.generation.adapters import AdapterWeights
from predictor.layers.causal_lm import CausalLM
from predictor.layers.lora import AdapterSlots, LowRank
from predictor.layers.module import Parameter
from predictor.models.layered import require_finite

_MOST_SLOTS = 8
_MOST_SLOT_BYTES = 1 << 30


def with_slots_for(model: CausalLM, adapter: Adapter) -> CausalLM:
    """The model with room for adapters like this one, which is all that a run's usually are."""
    found = collections.defaultdict(list)
    for name, parameter in model.all_parameters.items():
        if _is_of_a_linear(name, parameter):
            if not adapter.replaced.keys().isdisjoint(parameter.sources or ()):
                # Each checkpoint is then merged into weights of its own.
                return model
            linear = name.partition("/")[2].removesuffix(".weight")
            found[linear].append(list(map(adapter.updates.get, parameter.sources or ())))
    updates = []
    for linear, by_layer in found.items():
        if present := [each for layer in by_layer for each in layer if each]:
            ranks = np.max([list(map(_rank, layer)) for layer in by_layer], 0).tolist()
            has_gain = any(each.magnitude for each in present)
            updates.append(LowRank(linear, tuple(ranks), present[0].is_transposed, has_gain))
    if not updates:
        return model
    size = AdapterSlots(tuple(updates), 1).layer_bytes(model.layers[0]) * len(model.layers)
    count = min(max(_MOST_SLOT_BYTES // size, 1), _MOST_SLOTS)
    return dataclasses.replace(model, adapter_slots=AdapterSlots(tuple(updates), count))


def own_bytes(model: CausalLM, adapter: Adapter) -> int:
    """About what a checkpoint like this one takes beside its base."""
    whole = {*adapter.frozen, *adapter.replaced, *adapter.tokens}
    size = 0
    for name, parameter in model.all_parameters.items():
        has_slot = model.adapter_slots and _is_of_a_linear(name, parameter)
        changed = whole if has_slot else whole | adapter.updates.keys()
        if not changed.isdisjoint(parameter.sources or ()):
            if "/" in name and parameter.is_matrix:
                return model.weight_bytes("float32")
            size += 4 * math.prod(parameter.shape)
    return size + model.adapter_bytes


@dataclasses.dataclass(eq=False)
class AdapterReader:
    model: CausalLM
    tensors_at: Callable[[str], Tensors]

    def __call__(self, path: str) -> AdapterWeights | None:
        """How the checkpoint differs from the base. Raises BadCheckpointError.

        It is None if a matrix of the layers differs in a way that the slots have no room for.
        """
        if path == BASE.path:
            return AdapterWeights({}, {})
        model, tensors, name = self.model, self.tensors_at(path), os.path.basename(path)
        slots = model.adapter_slots
        rooms = {f"{each.linear}.weight": each for each in slots.updates} if slots else {}
        updated, changed = {}, set()
        for key, parameter in model.all_parameters.items():
            number, _, within = key.rpartition("/")
            sources = [(tensors[each], self._base[each]) for each in parameter.sources or ()]
            if all(own == base for own, base in sources):
                continue
            if not (number and parameter.is_matrix):
                changed.add(within if not number else f"*/{within}")
            elif within in rooms and _fits(rooms[within], sources):
                updated[int(number), rooms[within]] = [own for own, _ in sources]
            else:
                return None
        with reading(Checkpoint(0, path)):
            own = {
                key: each.join(*(tensors[source].read() for source in each.sources or ()))
                for key, each in model.all_parameters.items()
                if key in changed or f"*/{key.partition('/')[2]}" in changed
            }
            factors = self._factors(updated) if updated else {}
        for key, value in (factors | own).items():
            require_finite(name, key, value)
        return AdapterWeights(factors, own)

    @functools.cached_property
    def _base(self) -> Tensors:
        return self.tensors_at(BASE.path)

    def _factors(
        self, updated: dict[tuple[int, LowRank], list[StoredTensor]]
    ) -> dict[str, np.ndarray]:
        """What a layer lacks of the slots' ranks stays zero."""
        layers, slots = self.model.layers, self.model.adapter_slots
        assert slots
        shapes = slots.shapes(layers[0])
        arrays = {name: np.zeros((len(layers), *each), np.float32) for name, each in shapes.items()}
        for (layer, room), sources in updated.items():
            first_rank = first_row = 0
            for part, tensor in enumerate(sources):
                rows = tensor.shape[room.is_transposed] if room.ranks[part] else 0
                if isinstance(tensor, ComputedTensor) and (update := tensor.update):
                    a, b = update.factors()
                    arrays[f"{room.linear}.a"][layer, first_rank : first_rank + len(a)] = a
                    arrays[f"{room.linear}.b{part}"][layer, :, : len(a)] = b
                    if update.magnitude:
                        gain = update.row_scales(tensor.source) - 1
                        arrays[f"{room.linear}.gain"][layer, first_row : first_row + rows] = gain
                first_rank, first_row = first_rank + room.ranks[part], first_row + rows
        return arrays


def _fits(room: LowRank, sources: list[tuple[StoredTensor, StoredTensor]]) -> bool:
    """Whether each source is the base's own, or that with an update for which there is room."""

    def fits(rank: int, own: StoredTensor, base: StoredTensor) -> bool:
        if not (isinstance(own, ComputedTensor) and (update := own.update)):
            return own == base
        has_room = _rank(update) <= rank and (room.has_gain or not update.magnitude)
        return has_room and own.source == base

    return all(fits(rank, *pair) for rank, pair in zip(room.ranks, sources, strict=True))


def _is_of_a_linear(name: str, parameter: Parameter) -> bool:
    return "/" in name and name.endswith(".weight") and parameter.is_matrix


def _rank(update: Update | None) -> int:
    return update.a.shape[0] if update else 0
