"""Which tensors are averaged, and how. Every format uses this."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from heartbeat.errors import BadInputError

_AVERAGED = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_QUANTISED = ("int8", "uint8", "int4", "uint4")
# GPTQ, AWQ and compressed-tensors pack their weights into wider integers.
_PACKED = (".qweight", ".weight_packed")

Read = Callable[[int], Any]
"""Gives the tensor of the checkpoint at an index, or raises KeyError."""


class Mean:
    """Averages a tensor at a time, and counts what it did."""

    def __init__(self, names: Sequence[str], check_stop: Callable[[], None]) -> None:
        """`names` are those of the checkpoints, oldest first."""
        self._names = names
        self._check_stop = check_stop
        self.counts = collections.Counter(averaged=0, not_real=0, optimizer=0)

    def takes(self, tensor: str, dtype: str, is_of_the_optimizer: bool, read: Read) -> bool:
        """Whether to average a tensor. Any other is taken from the newest checkpoint."""
        self._check_stop()
        if dtype.startswith("float") and dtype not in _AVERAGED and not is_of_the_optimizer:
            raise BadInputError(f"{tensor} is quantised to {dtype}, and cannot be averaged")
        if (dtype in _QUANTISED or tensor.endswith(_PACKED)) and not is_of_the_optimizer:
            self._require_frozen(tensor, dtype, read)
        kind = (
            "optimizer" if is_of_the_optimizer else "averaged" if dtype in _AVERAGED else "not_real"
        )
        self.counts[kind] += 1
        return kind == "averaged"

    def of(self, tensor: str, read: Read) -> np.ndarray:
        total, like = None, None
        for index, name in enumerate(self._names):
            value = self._read(tensor, read, index)
            if like not in (None, form := (value.shape, value.dtype)):
                raise BadInputError(
                    f"{tensor} is {value.dtype} {list(value.shape)} in {name}, "
                    f"and not so in {self._names[0]}"
                )
            if total is None:
                total, like = (
                    np.zeros(value.shape, complex if value.dtype.kind == "c" else float),
                    form,
                )
            total += value.astype(np.float32) if value.dtype.kind == "V" else value
            del value
            if np.isnan(total).any():
                raise BadInputError(f"{name} holds NaN in {tensor}; leave it out with --steps")
        assert total is not None and like
        total /= len(self._names)
        return total.astype(like[1])

    def _require_frozen(self, tensor: str, dtype: str, read: Read) -> None:
        """The newest checkpoint's quantised matrix would not go with the mean of the scales."""
        *older, last = range(len(self._names))
        newest = self._read(tensor, read, last)
        for index in older if newest.ndim > 1 else ():
            if not np.array_equal(self._read(tensor, read, index), newest):
                raise BadInputError(f"{tensor} is quantised to {dtype}, and cannot be averaged")

    def _read(self, tensor: str, read: Read, index: int) -> np.ndarray:
        try:
            return np.asarray(read(index))
        except KeyError as error:
            raise BadInputError(f"{self._names[index]} has no tensor {tensor}") from error
