"""The base of every layer, and what a layer is given while it runs.

A module is a frozen dataclass that holds sizes and other modules, and no arrays. Its weights are
named by the path of fields that leads to them, as in PyTorch. Modules that are equal compute the
same thing, and so share their compiled programs.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from predictor.backends.base import Array, Backend, Batch, KVCache

Shape = tuple[int, ...]
M = TypeVar("M", bound="Module")

CHIPS = "chips"


@dataclasses.dataclass(frozen=True)
class Split:
    """How chips divide a weight among them."""

    axis: int
    units: int
    """What the axis is made of, such as tokens. Units of zeros make the chips' shares equal."""

    def indices(self, size: int, chips: int) -> np.ndarray:
        """The indices along the axis that the chips hold, chip after chip. -1 stands for zeros."""
        padding = -self.units % chips * (size // self.units)
        return np.pad(np.arange(size), (0, padding), constant_values=-1)


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One weight as the engine holds it, and how it is made from a checkpoint's tensors."""

    shape: Shape
    is_matrix: bool = False
    """Matrices are held in the type of --dtype, a row for each output. The rest are float32."""
    is_sliced: bool = dataclasses.field(default=False, kw_only=True)
    """Whether a product takes only some of its rows, as it does of a layer's experts."""
    split: Split | None = None
    neutral: float = 0.0
    """The value round which random weights are drawn."""
    sources: Mapping[str, Shape] | None = None
    """The stored tensors and their shapes. None: the one with the parameter's name and shape."""
    join: Callable[..., np.ndarray] = np.asarray
    """Makes the weight from those tensors."""

    def split_axis(self, chips: int) -> int | None:
        """A vector is small, so every chip has all of it."""
        return self.split.axis if self.split and self.is_matrix and chips > 1 else None

    def shape_on(self, chips: int) -> Shape:
        """The shape of all the chips' shares together."""
        shape = list(self.shape)
        if self.split:
            shape[self.split.axis] = len(self.split.indices(shape[self.split.axis], chips))
        return tuple(shape)

    def arranged(self, weight: np.ndarray, chips: int) -> np.ndarray:
        """The weight with the copies and the zeros that give it that shape."""
        if not self.split or self.shape_on(chips) == self.shape:
            return weight
        axis = self.split.axis
        indices = self.split.indices(self.shape[axis], chips)
        found = weight.take(indices, axis)
        found.swapaxes(0, axis)[indices < 0] = 0
        return found

    def made_of(self, sources: Mapping[str, Shape], join: Callable[..., np.ndarray]) -> "Parameter":
        return dataclasses.replace(self, sources=sources, join=join)

    def stored_under(self, prefix: str, name: str) -> "Parameter":
        """The parameter called `name`, with `prefix` before the name of each of its tensors."""
        sources = {name: self.shape} if self.sources is None else self.sources
        return self.made_of({prefix + key: shape for key, shape in sources.items()}, self.join)


@dataclasses.dataclass
class ForwardContext:
    """What the modules of one program share while it is traced."""

    backend: Backend
    precomputed: Mapping["Module", Any] = dataclasses.field(default_factory=dict)
    layer: Array = None
    """The index of the running layer within `cache`."""
    cache: KVCache | None = None
    """Attention replaces it with the cache that it has written."""
    mesh: Any = None
    """The chips that the layers are split over, along the axis `CHIPS`. None: there is one."""

    @property
    def chips(self) -> int:
        return self.mesh.size if self.mesh else 1


@dataclasses.dataclass(frozen=True)
class Module:
    stored_as: ClassVar[Mapping[str, str]] = {}
    """Fields that checkpoints call something else, such as `self.query`, or "" for nothing."""

    def own_parameters(self) -> dict[str, Parameter]:
        return {}

    def precompute(self, backend: Backend, batch: Batch) -> Any:
        """Work that depends on the batch alone, and so is done once for all equal modules."""

    def parameters(self) -> dict[str, Parameter]:
        """The module's own and those of the modules in it, by name."""
        found = self.own_parameters()
        for field, child in self._children():
            stored = f"{self.stored_as.get(field, field)}.".removeprefix(".")
            for name, parameter in child.parameters().items():
                found[f"{field}.{name}"] = parameter.stored_under(stored, name)
        return found

    def modules(self) -> Iterator["Module"]:
        """This module and all that are in it."""
        yield self
        for _, child in self._children():
            yield from child.modules()

    def bind(self: M, weights: Mapping[str, Array], context: ForwardContext) -> M:
        """A copy that can be called, because it has `weights` and `context`."""
        bound = copy.copy(self)
        vars(bound).update(_weights=weights, _context=context)
        for field, child in self._children():
            vars(bound)[field] = child.bind(weights_under(weights, field), context)
        return bound

    def first_difference(self, other: "Module") -> str | None:
        """The path of the first field in which the two differ, such as `layers.mlp.activation`."""
        return None if self == other else ".".join(_path_of_difference(self, other)) or "its family"

    @property
    def weights(self) -> Mapping[str, Array]:
        return vars(self)["_weights"]

    @property
    def context(self) -> ForwardContext:
        return vars(self)["_context"]

    def _children(self) -> Iterator[tuple[str, "Module"]]:
        for field in dataclasses.fields(self):
            if isinstance(child := getattr(self, field.name), Module):
                yield field.name, child


@dataclasses.dataclass(frozen=True)
class ModuleList(Module):
    """Modules that are named by their numbers."""

    items: tuple[Any, ...]

    def __iter__(self) -> Iterator[Any]:
        """They are bound if the list is."""
        return (vars(self).get(name, each) for name, each in self._children())

    def _children(self) -> Iterator[tuple[str, Module]]:
        return ((str(number), each) for number, each in enumerate(self.items))


def weights_under(weights: Mapping[str, Array], path: str) -> dict[str, Array]:
    """The weights of the module at `path`, such as `encoder.3`, by its own names for them."""
    prefix = f"{path}."
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def _path_of_difference(one: Any, other: Any) -> Iterator[str]:
    if isinstance(one, tuple) and len(one) == len(other):
        yield from _path_of_difference(
            *next((a, b) for a, b in zip(one, other, strict=True) if a != b)
        )
    elif dataclasses.is_dataclass(one) and type(one) is type(other):
        names = (field.name for field in dataclasses.fields(one))
        yield (name := next(each for each in names if getattr(one, each) != getattr(other, each)))
        yield from _path_of_difference(getattr(one, name), getattr(other, name))
