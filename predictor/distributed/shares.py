"""Reads the part of a checkpoint that one host's chips hold.

A family makes each weight from whole stored tensors. So a host makes it from tensors that have NaN
wherever it has not read, and its own part is right if that part has no NaN.
"""

import dataclasses
import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from heartbeat.errors import BadCheckpointError, UnreadableCheckpointError, excerpt
from predictor.checkpoints.layouts.adapter import ComputedTensor, Update
from predictor.checkpoints.layouts.tensors import StoredTensor
from predictor.distributed.wire import bytes_of, can_send
from predictor.layers.module import Parameter

_SAMPLED_VALUES = 8


class Part(NamedTuple):
    """Some of a tensor's rows, or of its columns."""

    axis: int
    is_needed: np.ndarray
    """For each index along the axis."""


class Adapted(NamedTuple):
    """A base's tensor, and an adapter's update to it. The update is small, and is read whole."""

    base: StoredTensor
    update: Update

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    def read(self) -> np.ndarray:
        return self.update.merged(self.base)

    def merged(self, values: np.ndarray) -> np.ndarray:
        """With `values` in place of the base's."""
        return self.update.merged(
            ComputedTensor(**vars(self.base), source=self.base, compute=lambda _: values)
        )


@dataclasses.dataclass(frozen=True)
class Share:
    chips: int
    own_chips: Sequence[int]
    """The places of this host's chips among all of them."""

    def of(self, parameter: Parameter) -> Part | None:
        """None if every chip holds the whole weight."""
        if (axis := parameter.split_axis(self.chips)) is None:
            return None
        assert parameter.split
        size = parameter.shape[axis]
        by_chip = parameter.split.indices(size, self.chips).reshape(self.chips, -1)
        return Part(axis, np.isin(np.arange(size), by_chip[list(self.own_chips)]))

    def read(
        self,
        parameters: Mapping[str, Parameter],
        tensors: Mapping[str, Any],
        checkpoint: str,
        greatest: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Each weight in its whole shape, of which only this host's part holds the right values.

        A row in int8 is scaled by its largest value on any host. So for int8, `greatest` takes the
        maximum over all hosts, and the other hosts' part of each row is filled with it.
        """
        known: dict[Any, list[Part]] = {}
        for name, parameter in parameters.items():
            stored, own = (
                [tensors[source] for source in parameter.sources or ()],
                self.of(parameter),
            )
            weight = None
            if own:
                key = name.rpartition("/")[2], parameter.split, *(each.shape for each in stored)
                if key not in known:
                    known[key] = parts_behind(parameter, own)
                weight = parameter.join(*map(read_part, stored, known[key]))
            if weight is None or not np.isfinite(_taken(weight, own)).all():
                weight = parameter.join(*(_read_whole(each) for each in stored))
                if not np.isfinite(weight).all():
                    kind = "NaN" if np.isnan(weight).any() else "Inf"
                    raise BadCheckpointError(f"{checkpoint} holds {kind} in {name}")
            if own and greatest:
                is_own, zero = _along(own.is_needed, own.axis, weight.shape), weight.dtype.type(0)
                largest = np.abs(np.where(is_own, weight, zero)).max(-1, keepdims=True)
                weight = np.where(is_own, weight, greatest(largest))
            yield name, weight


def parts_behind(parameter: Parameter, own: Part) -> list[Part]:
    """The part of each stored tensor from which the part `own` of the weight is made.

    It joins tensors that hold the numbers of their rows, and sees which end up there; if all do, it
    tries columns. The result is wrong for a `join` that changes values, as `Share.read` notices.
    """
    shapes = list((parameter.sources or {}).values())
    if parameter.join is np.asarray:
        return [own]
    best = [Part(0, np.ones(shape[0], bool)) for shape in shapes]
    for axis in range(min(map(len, shapes))):
        ends = np.cumsum([shape[axis] for shape in shapes])
        numbers = np.split(np.arange(ends[-1], dtype=np.float32), ends[:-1])
        joined = parameter.join(*map(_along, numbers, [axis] * len(shapes), shapes))
        is_seen = np.zeros(ends[-1], bool)
        is_seen[_taken(joined, own).astype(np.int32).clip(0, ends[-1] - 1)] = True
        found = (Part(axis, each) for each in np.split(is_seen, ends[:-1]))
        best = [
            min(pair, key=lambda p: p.is_needed.mean()) for pair in zip(best, found, strict=True)
        ]
        needed = np.average(
            [each.is_needed.mean() for each in best], None, [*map(math.prod, shapes)]
        )
        if needed < 1:
            break
    return best


def read_part(tensor: Any, part: Part) -> np.ndarray:
    """The tensor, with NaN outside the part. No other byte of a safetensors file is asked for."""
    if part.is_needed.all():
        return _read_whole(tensor)
    if not part.is_needed.any():
        return np.broadcast_to(np.array(np.nan, tensor.dtype), tensor.shape)
    if isinstance(tensor, Adapted):
        return tensor.merged(read_part(tensor.base, part))
    values = np.full(tensor.shape, np.nan, tensor.dtype)
    runs = np.flatnonzero(np.diff(part.is_needed, prepend=False, append=False)).reshape(-1, 2)
    if not isinstance(tensor, StoredTensor):
        for start, end in runs.tolist():
            index = (*[slice(None)] * part.axis, slice(start, end))
            values[index] = tensor.read(index)
        return values
    memory, unit = bytes_of(values), values.strides[part.axis]
    spans = (unit * runs).tolist()
    with open(tensor.path, "rb", buffering=0) as file:
        for first in range(0, len(memory), unit * len(part.is_needed)):
            for start, end in spans:
                _fill(memory[first + start : first + end], file, tensor.offset + first + start)
    return values


def portable(tensors: Mapping[str, Any]) -> dict[str, Any] | None:
    """The tensors in a form that other hosts can read. None if one of them has no such form."""
    found = {
        name: Adapted(each.source, each.update)
        if isinstance(each, ComputedTensor) and each.update
        else each
        for name, each in tensors.items()
    }
    return found if can_send(found) else None


def fingerprint(tensors: Mapping[str, Any]) -> str | None:
    """A digest of a few values from the middle of each tensor. None if a file is not on this host.

    It tells a stale copy, or another run's checkpoint, from the one that host 0 sees at that path.
    """
    digest = hashlib.sha256()
    try:
        for tensor in tensors.values():
            for each in (tensor.base, tensor.update.b) if isinstance(tensor, Adapted) else [tensor]:
                digest.update(bytes_of(_sample(each)))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UnreadableCheckpointError(f"a file is unreadable: {excerpt(error)}") from error
    return digest.hexdigest()


def _sample(tensor: Any) -> np.ndarray:
    if not isinstance(tensor, StoredTensor):
        # To get at a few values of a matrix, a whole compressed chunk would be decoded.
        return tensor.read() if len(tensor.shape) == 1 else np.empty(0)
    half = math.prod(tensor.shape) // 2
    return _read_values(tensor, half, min(half, _SAMPLED_VALUES))


def _read_whole(tensor: Any) -> np.ndarray:
    if not isinstance(tensor, StoredTensor):
        return tensor.read()
    return _read_values(tensor, 0, math.prod(tensor.shape)).reshape(tensor.shape)


def _read_values(tensor: StoredTensor, start: int, count: int) -> np.ndarray:
    """With no buffer, which would take in the bytes round them."""
    values = np.empty(count, tensor.dtype)
    with open(tensor.path, "rb", buffering=0) as file:
        _fill(bytes_of(values), file, tensor.offset + start * values.itemsize)
    return values


def _fill(memory: memoryview, file: Any, offset: int) -> None:
    while memory:
        if not (count := os.preadv(file.fileno(), [memory], offset)):
            raise BadCheckpointError(f"{file.name} is cut short")
        memory, offset = memory[count:], offset + count


def _taken(weight: np.ndarray, part: Part | None) -> np.ndarray:
    return weight.compress(part.is_needed, part.axis) if part else weight


def _along(values: np.ndarray, axis: int, shape: Sequence[int]) -> np.ndarray:
    """An array of that shape which has `values` along one axis, and takes no memory."""
    return np.broadcast_to(values.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)
