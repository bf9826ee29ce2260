"""What a tensor accepts, and the conversion of a caller's value to it.

Session callables cast nothing and check no shape, so every value passes through here.
"""

import dataclasses
import functools
import numbers
import os
import reprlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from heartbeat.errors import BadInputError, excerpt

_EXACT_IN_A_DOUBLE = 2**53
# NumPy's module has a __getattr__, which makes each look-up in it slow.
_ndarray = np.ndarray


class BadFeedError(BadInputError, TypeError, OverflowError):
    """A value that a feed cannot take. TensorFlow raises one of these three bases for it."""


class IncompleteFeedsError(BadInputError):
    """A call lacks a feed that it needs. Every row of its batch lacks that feed."""


class _Unfit(Exception):
    """Why a value does not convert."""


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """One feed or fetch of a signature."""

    key: str
    name: str
    """The tensor's name in the graph."""
    dtype: Any
    """A tf.DType, or None for a fetch that is an op and so has no value."""
    shape: tuple[int | None, ...] | None
    """None if even the rank is unknown."""
    optional: bool = dataclasses.field(default=False, repr=False, compare=False)
    """Whether it is a feed with a default."""
    holds_a_file: bool = dataclasses.field(default=False, repr=False, compare=False)
    """Whether it takes a file's content, for which a row of the user's own file may give a path."""
    # What `convert` needs to pass a good array in a few comparisons.
    numpy_dtype: Any = dataclasses.field(init=False, repr=False, compare=False)
    _last_shape: Any = dataclasses.field(init=False, repr=False, compare=False, default=None)

    def __post_init__(self) -> None:
        known = self.dtype is not None and self.dtype.is_numpy_compatible
        numpy = np.dtype(self.dtype.as_numpy_dtype) if known else None
        object.__setattr__(self, "numpy_dtype", numpy)

    def __str__(self) -> str:
        if self.dtype is None:
            return "an op"
        shape = "any shape" if self.shape is None else f"shape {list(self.shape)}"
        return f"{self.dtype.name} of {shape}"

    def convert(self, value: Any) -> np.ndarray:
        """`value` as an array of this dtype and shape. Floats may be rounded; nothing else changes.

        An array that is already right is returned as it is. Raises BadFeedError.
        """
        is_array = type(value) is _ndarray
        if is_array and value.dtype is self.numpy_dtype and value.shape == self._last_shape:
            return value
        try:
            array = _cast(value, self.dtype, self.numpy_dtype)
            if not self.fits(array.shape):
                raise _Unfit
        except _Unfit as unfit:
            why = f": {unfit}" if unfit.args else ""
            raise BadFeedError(
                f"feed '{self.key}' wants {self}, but got {_describe(value)}{why}"
            ) from None
        if array.dtype != object:
            object.__setattr__(self, "_last_shape", array.shape)
        return array

    def fits(self, shape: Sequence[int]) -> bool:
        return _fits(self.shape, tuple(shape))


@functools.lru_cache(maxsize=1024)
def _fits(declared: tuple[int | None, ...] | None, shape: tuple[int, ...]) -> bool:
    if declared is None:
        return True
    pairs = zip(declared, shape, strict=False)
    return len(shape) == len(declared) and all(want in (None, have) for want, have in pairs)


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"a {value.dtype.name} array of shape {list(value.shape)}"
    if (tf := sys.modules.get("tensorflow")) and tf.is_tensor(value):
        return "a TensorFlow tensor"
    if isinstance(value, list | tuple):
        shape, item = [], value
        while isinstance(item, list | tuple | np.ndarray) and getattr(item, "shape", None) != ():
            shape.append(len(item))
            if not len(item) or len(shape) > 32:
                break
            item = item[0]
        return f"a {type(value).__name__} of shape {shape}"
    return _quote(value)


def _quote(value: Any) -> str:
    if value is None:
        return "None"
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    text = str(value) if isinstance(value, np.number | os.PathLike) else reprlib.repr(value)
    return f"{type(value).__name__} {excerpt(text, 60)}"


def _cast(value: Any, dtype: Any, numpy: Any) -> np.ndarray:
    if numpy is None:
        raise _Unfit("such a tensor cannot be fed")
    if not isinstance(value, np.ndarray | list | float | int):
        tf = sys.modules.get("tensorflow")
        if tf and tf.is_tensor(value) and not isinstance(value, tf.Variable):
            raise _Unfit("pass its .numpy()")
    elif isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise _Unfit("it has masked values")
    is_text = numpy.kind == "O"
    try:
        array = np.asarray(value, dtype=object if is_text else None)
    except ValueError as error:
        raise _Unfit("it is ragged or nested too deeply") from error
    except (TypeError, NotImplementedError) as error:
        raise _Unfit(excerpt(error, 100)) from error
    if is_text:
        return _to_bytes(array)
    if array.dtype == numpy:
        return array
    if numpy.names:  # Quantised types are integers under a field name.
        return _to_whole(value, array, numpy[0]).view(numpy)
    if not array.size:
        return np.empty(array.shape, numpy)
    if array.dtype.kind in "SUMmT" or array.dtype.names:
        raise _Unfit(f"it holds {'times' if array.dtype.kind in 'Mm' else 'text'}, not numbers")
    if array.dtype.kind == "O":
        _require_numbers(array)
    elif array.dtype.kind == "V":  # bfloat16 and its kin, or raw memory.
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise _Unfit("it does not hold numbers") from error
    if array.dtype.kind == "c" and not dtype.is_complex:
        _refuse(array, array.imag != 0, "is not real")
        value = array = array.real
    return _to_whole(value, array, numpy) if numpy.kind in "iub" else _to_float(array, numpy)


def _to_bytes(array: np.ndarray) -> np.ndarray:
    encoded = np.empty(array.size, object)
    for index, item in enumerate(array.ravel()):
        if isinstance(item, bytes):
            encoded[index] = item
        elif isinstance(item, str):
            try:
                encoded[index] = item.encode()
            except UnicodeEncodeError as error:
                raise _Unfit(f"its text is not valid Unicode ({error.reason})") from error
        elif isinstance(item, os.PathLike):
            raise _Unfit("pass the file's bytes, or its name as a str")
        elif isinstance(item, list | tuple | np.ndarray):
            raise _Unfit("it is ragged or nested too deeply")
        else:
            raise _Unfit(f"{_quote(item)} is neither bytes nor str")
    return encoded.reshape(array.shape)


def _require_numbers(array: np.ndarray) -> None:
    for item in array.ravel():
        if not isinstance(item, numbers.Number | np.bool_):
            raise _Unfit(f"{_quote(item)} is not a number")


def _refuse(array: np.ndarray, bad: Any, problem: str) -> None:
    if np.any(bad):
        raise _Unfit(f"{array[bad].flat[0]} {problem}")


def _to_whole(value: Any, array: np.ndarray, numpy: np.dtype) -> np.ndarray:
    low, high = (0, 1) if numpy.kind == "b" else (np.iinfo(numpy).min, np.iinfo(numpy).max)
    if array.dtype.kind == "f":
        _refuse(array, ~np.isfinite(array) | (array != np.trunc(array)), "is not a whole number")
        if isinstance(value, list | tuple) and np.abs(array).max() >= _EXACT_IN_A_DOUBLE:
            # NumPy has rounded the list's large integers on its way to a common type.
            array = np.asarray(value, dtype=object)
    if array.dtype.kind == "O":
        whole = [_whole(item) for item in array.ravel()]
        array = np.array(whole, dtype=object).reshape(array.shape)
    # As Python integers, since comparing in the array's own type would round the limits.
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if not low <= extreme <= high:
            raise _Unfit(f"{_quote(extreme).removeprefix('int ')} is outside {low} to {high}")
    return array.astype(numpy)


def _whole(number: Any) -> int:
    try:
        if int(number) == number:
            return int(number)
    except (TypeError, ValueError, OverflowError):
        pass
    raise _Unfit(f"{_quote(number)} is not a whole number")


def _to_float(array: np.ndarray, numpy: np.dtype) -> np.ndarray:
    if array.dtype.kind == "O":
        try:
            array = array.astype(np.complex128 if numpy.kind == "c" else np.float64)
        except (TypeError, OverflowError) as error:
            raise _Unfit(excerpt(error, 100)) from error
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(numpy)
    if not (finite := np.isfinite(cast)).all():
        _refuse(array, ~finite & np.isfinite(array), f"is too large for {numpy.name}")
    return cast
