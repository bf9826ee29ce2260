"""Where a model's weights and cache lie on a host's chips."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from predictor.backends.base import Array, Backend, KVCache
from predictor.layers.architecture import Architecture
from predictor.layers.causal_lm import CausalLM
from predictor.layers.module import CHIPS, Module, Parameter

A = TypeVar("A", bound=Architecture)
Stage = tuple[Module, ...]
"""A run of layers that is one program."""

_STAGE_SIZES = range(10, 3, -1)
_VALUES_AT_ONCE = 1 << 18
_KV_HEAD_AXIS = 2


class PlacedWeights(NamedTuple):
    """A checkpoint's weights on the devices, as each program takes them.

    Within a stage, a weight is called `LAYER/name`, or is one row of a stack called `*/name`.
    """

    ends: dict[str, Array]
    """Those outside the layers, for the embedding and for the logits."""
    stages: list[dict[str, Array]]
    stacked: list[dict[str, Array]]
    """The same memory with everything in stacks, for programs that loop over their layers."""


@dataclasses.dataclass(frozen=True)
class Placement(Generic[A]):
    """It holds no arrays, so its devices may be ones that are only described."""

    model: A
    backend: Backend
    devices: Sequence[Any]

    @functools.cached_property
    def stages(self) -> list[Stage]:
        """The layers in runs of a few. Runs that are equal share their compiled programs.

        The time and memory of a program grow with its layers, and each run costs a dispatch.
        Only a causal model has stages. All the weights of any other are among the `ends`.
        """
        layers = self.model.layers if isinstance(self.model, CausalLM) else ()
        ways = (
            [layers[start : start + size] for start in range(0, len(layers), size)]
            for size in _STAGE_SIZES
        )
        return min(ways, key=lambda way: len(way) + sum(map(len, set(way))))

    def takes_stacks(self, tokens: int) -> bool:
        """Only one device can hold a stack and the matrices in it in the same memory."""
        assert isinstance(self.model, CausalLM)
        if self.model.num_experts:
            # To take one layer from a stack would be to copy all of its experts.
            return False
        widest = max(in_features for _, in_features in self.model.layer_matrices)
        return len(self.devices) == 1 and self.backend.loops_over_layers(tokens, widest)

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (CHIPS,))

    def sharding(self, axis: int | None = None) -> Any:
        """An array is split along `axis`, or is whole on every chip."""
        axes = () if axis is None else (*[None] * axis, CHIPS)
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def spec(self, shape: Sequence[int], dtype: Any, axis: int | None = None) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.sharding(axis))

    def all_cache_specs(self: "Placement[CausalLM]", blocks: int) -> list[KVCache]:
        """Each stage has a cache of its own, unless a block may hold any of several groups."""
        stages = self.stages[:1] if self.model.layer_groups.are_several else self.stages
        return [self.cache_specs(stage, blocks) for stage in stages]

    def cache_specs(self: "Placement[CausalLM]", stage: Stage, blocks: int) -> KVCache:
        chips = len(self.devices)
        own, axis = self.model.attention.on_each_of(chips), _KV_HEAD_AXIS if chips > 1 else None
        whole = dataclasses.replace(
            own, num_heads=chips * own.num_heads, num_kv_heads=chips * own.num_kv_heads
        )
        groups = self.model.layer_groups
        layers = groups.size if groups.are_several else len(stage)
        layout = self.backend.cache_layout(whole, layers, blocks)
        return KVCache(*(self.spec(each.shape, each.dtype, axis) for each in layout))

    def end_specs(self) -> dict[str, Any]:
        return {
            name: self.spec(each.shape, dtype, each.split_axis(len(self.devices)))
            for name, each, dtype in self._arrays_of(self.model)
        }

    def stage_specs(self, stage: Stage, as_stacks: bool = False) -> dict[str, Any]:
        """Each argument costs a dispatch some time, so the layers' vectors are always stacked."""
        specs = {}
        for name, each, dtype in self._arrays_of(stage[0]):
            if as_stacks or not each.is_matrix:
                # A CPU would widen a whole stack of bfloat16 to take one layer from it.
                stack_dtype = dtype.replace("bfloat16", "uint16")
                specs[f"*/{name}"] = self.spec((len(stage), *each.shape), stack_dtype)
            else:
                spec = self.spec(each.shape, dtype, each.split_axis(len(self.devices)))
                specs |= {f"{layer}/{name}": spec for layer in range(len(stage))}
        return specs

    def put(
        self,
        weights: Iterable[tuple[str, np.ndarray]],
        place: Callable[[np.ndarray, Any], Array] | None = None,
    ) -> PlacedWeights:
        """Takes each of `all_parameters`. Beside what is placed, the host holds one at a time.

        On several hosts, `place` stands in for `jax.device_put`, and copies the part that it needs.
        """
        homes = [(n, layer) for n, stage in enumerate(self.stages) for layer in range(len(stage))]
        specs = [*map(self.stage_specs, self.stages), self.end_specs()]
        size = sum(math.prod(s.shape) * s.dtype.itemsize for each in specs for s in each.values())
        # Several devices copy their parts, and the backend's memory would be kept beside those.
        is_kept = len(self.devices) == 1 and not place
        empty = self.backend.host_allocator(size, sum(map(len, specs))) if is_kept else np.empty
        place = place or jax.device_put
        stacks = [
            {
                name: empty(spec.shape, spec.dtype)
                for name, spec in self.stage_specs(stage, self.takes_stacks(1)).items()
                if name.startswith("*/")
            }
            for stage in self.stages
        ]
        placed: list[dict[str, Array]] = [{} for _ in specs]

        def room_for(home: int, layer: int | None, name: str) -> tuple[str, np.ndarray]:
            """An array's key in `specs`, and the host memory that its values are written to."""
            key = name if layer is None else f"{layer}/{name}"
            spec = specs[home].get(key)
            if layer is not None and (stack := stacks[home].get(f"*/{name}")) is not None:
                return key, stack[layer, ...].view(spec.dtype if spec else stack.dtype)
            return key, empty(specs[home][key].shape, specs[home][key].dtype)

        def put_one(full_name: str, value: np.ndarray) -> None:
            number, _, name = full_name.rpartition("/")
            home, layer = homes[int(number)] if number else (-1, None)
            parameter = self.model.all_parameters[full_name]
            is_int8 = self.backend.dtype == "int8" and parameter.is_matrix
            names = [name, f"{name}_scale"] if is_int8 else [name]
            rooms = dict(room_for(home, layer, each) for each in names)
            fill(parameter.arranged(value, len(self.devices)), *rooms.values())
            for key in rooms.keys() & specs[home].keys():
                # Until a transfer ends, it keeps its array on the host.
                array = place(rooms[key], specs[home][key].sharding)
                placed[home][key] = jax.block_until_ready(array)

        for named in weights:
            put_one(*named)
            del named
        stacked = jax.tree.map(lambda stack: place(stack, self.sharding()), stacks)
        stages = [
            {name: own[name] if name in own else whole[name] for name in names}
            for whole, own, names in zip(stacked, placed, specs, strict=False)
        ]
        return jax.block_until_ready(PlacedWeights(placed[-1], stages, stacked))

    def _arrays_of(self, module: Module) -> Iterable[tuple[str, Parameter, str]]:
        """The name, the shape and the type of each array that holds the module's weights."""
        for name, stored in module.parameters().items():
            shape = stored.shape_on(len(self.devices))
            if stored.is_matrix and len(self.devices) == 1:
                shape = shape[0], self.backend.row_length(shape[1])
            each = dataclasses.replace(stored, shape=shape)
            dtype = self.backend.sliced_dtype if each.is_sliced else self.backend.matrix_dtype
            yield name, each, dtype if each.is_matrix else "float32"
            if each.is_matrix and self.backend.dtype == "int8":
                yield f"{name}_scale", Parameter(each.shape[:1]), "float32"


def weights_of_layer(weights: Mapping[str, Array], layer: Array) -> dict[str, Array]:
    """One layer's weights, out of a stage's."""
    split = ((*name.partition("/"), weight) for name, weight in weights.items())
    return {
        name: weight.at[layer].get(wrap_negative_indices=False) if owner == "*" else weight
        for owner, _, name, weight in split
        if owner == "*" or int(owner) == layer
    }


def fill(weight: np.ndarray, room: np.ndarray, scales: np.ndarray | None = None) -> None:
    """Writes a weight in the type of its room, whose rows may be longer. With `scales`, in int8."""
    room, padding = np.split(room, [weight.shape[-1]], -1)
    padding[...] = 0
    if scales is None:
        room.view("bfloat16" if room.dtype == "uint16" else room.dtype)[...] = weight
        return
    rows = max(_VALUES_AT_ONCE // weight[0].size, 1)
    for start in range(0, len(weight), rows):
        band = slice(start, start + rows)
        room[band], scales[band] = quantised("", weight[band]).values()


def quantised(name: str, matrix: np.ndarray) -> dict[str, np.ndarray]:
    """A matrix in int8, with a scale for each row that takes the row's largest value to 127."""
    rows = matrix.astype(np.float32)
    scales = np.maximum(np.abs(rows).max(1), 1e-30) / 127
    return {name: np.rint(rows / scales[:, None]).astype(np.int8), f"{name}_scale": scales}
