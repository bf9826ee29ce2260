"""Shows parts of a tree's arrays as the tensors that Hugging Face would store."""

import dataclasses
import functools
import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from predictor.checkpoints.layouts.orbax_arrays import StoredArray


class Form(NamedTuple):
    """Which axes of an array make a tensor's rows, and which its columns. A vector has none."""

    rows: tuple[int, ...]
    columns: tuple[int, ...] = ()


VECTOR = Form((0,))
VECTOR_BY_HEAD = Form((0, 1))
OUT_IN = Form((0,), (1,))
IN_OUT = Form((1,), (0,))
IN_HEADS = Form((1, 2), (0,))
HEADS_OUT = Form((2,), (0, 1))
IN_WITHIN_HEADS = Form((0, 2), (1,))


class Stack(NamedTuple):
    """An axis of an array that runs over layers."""

    axis: int
    layers: range


class Conversion(NamedTuple):
    """What turns a trainer's values into Hugging Face's."""

    scale: float = 1.0
    offset: float = 0.0
    parts_pairs: bool = False
    """Whether each head's even features are put before its odd ones."""

    def applied(self, x: np.ndarray) -> np.ndarray:
        """With `parts_pairs`, `x` is [head, feature, input]."""
        x = np.concatenate([x[:, 0::2], x[:, 1::2]], 1) if self.parts_pairs else x
        return x.astype(np.float32) * np.float32(self.scale) + np.float32(self.offset)


class Bands(NamedTuple):
    """How one reading of a step keeps the layers that were decoded along with the one it wanted.

    Each chunk of a scanned array holds a part of every layer, and must be decoded whole. To read a
    layer at a time would decode the model once for each layer.
    """

    share: float
    """The part of the layers that may be in memory at once."""
    reading: str
    """Unique, since a step may be written again at the same path."""


class _Kept(dict[str, tuple[Any, np.ndarray]]):
    """For each slot, which band it holds, and the band."""


# Views are plain values, so that other hosts can be sent them. Those of a reading meet here, and
# its bands are freed with the last of them.
_kept: "weakref.WeakValueDictionary[Bands, _Kept]" = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True)
class View:
    """It is read as a `StoredTensor` is."""

    array: StoredArray
    form: Form
    """Of what is left of the array without the axes of `layer_at` and `part`."""
    layer_at: tuple[int, int] | None
    """The axis along which layers are stacked, and this one's place on it."""
    part: int | None
    """Its place on the first axis, in an array of several experts or projections."""
    slot: str
    """Views with the same slot take turns at keeping one band. Empty if it keeps none."""
    bands: Bands
    conversion: Conversion | None

    @property
    def axes(self) -> list[int]:
        """The array's own axes that `form` counts."""
        axes = [n for n in range(len(self.array.shape)) if n != (self.layer_at or (-1,))[0]]
        return axes if self.part is None else axes[1:]

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = [self.array.shape[axis] for axis in self.axes]
        return tuple(math.prod(sizes[n] for n in group) for group in self.form if group)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self.conversion else self.array.dtype

    def read(self, index: Any = ...) -> np.ndarray:
        """The tensor, or the part that a NumPy index selects, as an array of the caller's own."""
        groups = [group for group in self.form if group]
        if self.slot:
            stored = self._of_its_layer()
        else:
            box, index = self._box_around(index)
            stored = self.array.read(box, not self.form.columns)
        if self.part is not None:
            stored = stored[self.part if self.slot else 0]
        shape = [math.prod(stored.shape[n] for n in group) for group in groups]
        stored = stored.transpose(self.form.rows + self.form.columns)
        stored = self.conversion.applied(stored) if self.conversion else stored
        return np.array(stored.reshape(shape)[index], order="C")

    @functools.cached_property
    def _slots(self) -> _Kept:
        return _kept.setdefault(self.bands, _Kept())

    def _of_its_layer(self) -> np.ndarray:
        box = [range(size) for size in self.array.shape]
        if self.layer_at:
            axis, place = self.layer_at
            size = max(int(len(box[axis]) * self.bands.share), 1)
            box[axis] = box[axis][place - place % size :][:size]
        if self._slots.get(self.slot, (None,))[0] != (key := (self.array, box)):
            self._slots.pop(self.slot, None)
            self._slots[self.slot] = key, self.array.read(box, not self.form.columns)
        band = self._slots[self.slot][1]
        return np.moveaxis(band, axis, 0)[place % size] if self.layer_at else band

    def _box_around(self, index: Any) -> tuple[list[range], Any]:
        """The whole heads that hold what slices select, and the same slices within those."""
        box = [range(size) for size in self.array.shape]
        if self.part is not None:
            box[0] = range(self.part, self.part + 1)
        slices = list(index) if isinstance(index, tuple) else [index]
        if not all(isinstance(each, slice) and each.step in (None, 1) for each in slices):
            return box, index
        for nth, (each, size, group) in enumerate(zip(slices, self.shape, self.form, strict=False)):
            if wanted := range(size)[each]:
                axis = self.axes[group[0]]
                unit = size // len(box[axis])
                box[axis] = range(wanted.start // unit, math.ceil(wanted.stop / unit))
                slices[nth] = slice(wanted.start % unit, wanted.start % unit + len(wanted))
        return box, tuple(slices)


class Leaf(NamedTuple):
    """What a trainer's array is, in Hugging Face's terms."""

    names: str
    """Spaces part the names of tensors that lie along its first axis. `*` is an expert's number."""
    form: Form
    layer: int | Stack | None = None
    """None for an array outside the layers, whose names are then given in full."""
    conversion: Conversion | None = None

    def views(self, array: StoredArray, bands: Bands) -> dict[str, View] | None:
        """By the tensors' full names. None if the array's shape cannot be this leaf's."""
        names, stack = self.names.split(), self.layer if isinstance(self.layer, Stack) else None
        has_experts = "*" in self.names
        has_parts = has_experts or len(names) > 1
        if len(array.shape) != sum(map(len, self.form)) + has_parts + bool(stack):
            return None
        parts = array.shape[bool(stack and stack.axis == 0)]
        if has_experts:
            names = [self.names.replace("*", str(number)) for number in range(min(parts, 1 << 16))]
        if (has_parts and parts != len(names)) or (
            stack and array.shape[stack.axis] != len(stack.layers)
        ):
            return None
        # One expert is spread over all the chunks of its array, as one layer is over a stack's.
        slot = array.name if stack else self.names if has_experts else ""
        return {
            (name if layer is None else f"model.layers.{layer}.{name}"): View(
                *(array, self.form, stack and (stack.axis, place), part if has_parts else None),
                *(slot, bands, self.conversion),
            )
            for place, layer in enumerate(stack.layers if stack else [self.layer])
            for part, name in enumerate(names)
        }
