"""Nested JSON lists as arrays, in two steps: before the feed's type is known, and after."""

import dataclasses
import functools
import itertools
import json
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from heartbeat.errors import excerpt
from predictor.tensors import json_codec
from runner.serve.errors import RequestError

_JSON_TYPES = {
    type(None): "null",
    bool: "true or false",
    int: "an integer",
    float: "a number with a fraction or exponent, or beyond 64 bits",
    str: "a string",
    dict: "an object",
}
_NUMBERS: set[type] = {float, int}
_TEXTS: set[type] = {str, dict}
# By NumPy's kinds, of which bfloat16's is V.
_ACCEPTED: dict[str, set[type]] = {
    "f": _NUMBERS,
    "V": _NUMBERS,
    "i": {int},
    "u": {int},
    "b": {bool},
    "O": _TEXTS,
}
_NONE = np.empty(0)
_FEW = 1024
_QUOTED = 40
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# `struct` converts a list and checks its range in one quick call.
_PACKED = {np.dtype("float32"): "f", np.dtype("int32"): "i", np.dtype("int64"): "q"}
# NumPy's module has a __getattr__, which makes each look-up in it slow.
_ndarray = np.ndarray


@dataclasses.dataclass(slots=True)
class JsonTensor:
    shape: tuple[int, ...]
    values: np.ndarray | list[Any]
    """The flat values, in the widest type of their kind. A few integers stay a quicker list."""
    samples: dict[type, Any]
    """An item of each JSON type that it holds, cut short for an error to quote."""
    problem: str = ""
    """Why the JSON is not a valid tensor. That is an error only if the signature has this feed."""
    singles: bytes = b""
    """A small tensor of floats, already packed as float32, which nearly every model wants."""

    @property
    def string_count(self) -> int:
        return len(self.values) if self.samples.keys() <= _TEXTS else 0

    def array(self, name: str, dtype: np.dtype, described: object) -> np.ndarray:
        """Converts to `dtype`. An error message describes the feed as `described`."""
        if self.singles and dtype is _FLOAT32:
            return _ndarray(self.shape, dtype, self.singles)
        accepted = _ACCEPTED[dtype.kind]
        if not accepted.issuperset(self.samples):
            kind, item = next(each for each in self.samples.items() if each[0] not in accepted)
            quoted = "" if item is None else f" ({excerpt(json.dumps(item), _QUOTED)})"
            raise RequestError(
                f"feed '{name}' is {described}, but holds {_JSON_TYPES[kind]}{quoted}"
            )
        if self.problem:
            raise RequestError(f"feed '{name}' {self.problem}")
        values = self.values
        try:
            if type(values) is list and (code := _PACKED.get(dtype)):
                return _ndarray(self.shape, dtype, struct.pack(f"={len(values)}{code}", *values))
            wide = values if isinstance(values, _ndarray) else _widest(values, set(self.samples))
            if dtype.kind in "iu" and wide.size:
                bounds, low, high = np.iinfo(dtype), int(wide.min()), int(wide.max())
                # Integers are held as floats only if no integer type can hold them all.
                if wide.dtype.kind == "f" or low < bounds.min or high > bounds.max:
                    raise OverflowError
            with np.errstate(over="raise"):
                # The wide array is dropped, since the queue's bound on bytes does not count it.
                self.values = wide.astype(dtype, copy=False)
            return self.values.reshape(self.shape)
        except (OverflowError, FloatingPointError, struct.error):
            raise RequestError(
                f"feed '{name}' holds a number beyond the range of {dtype.name}"
            ) from None


def tensor_of(value: Any) -> JsonTensor:
    shape: tuple[int, ...] = ()
    items = [value]
    while len(items) == 1 and type(items[0]) is list:
        items = items[0]
        shape += (len(items),)
    while list in (kinds := set(map(type, items))):
        if len(kinds) > 1 or len(set(map(len, items))) > 1:
            ragged = f"is ragged: its entries differ in length at dimension {len(shape)}"
            return JsonTensor(shape, _NONE, {}, ragged)
        shape += (len(items[0]),)
        items = list(itertools.chain.from_iterable(items))
    if len(kinds) == 1:
        samples = {type(items[0]): items[0]}
    else:
        samples = dict(zip(map(type, items), items, strict=True))
    if len(items) <= _FEW and kinds <= _NUMBERS:
        if float not in kinds:
            return JsonTensor(shape, items, samples)
        singles, doubles = _packers(len(items))
        try:
            wide = _ndarray(len(items), _FLOAT64, doubles(*items))
            return JsonTensor(shape, wide, samples, "", singles(*items))
        except (OverflowError, struct.error):
            pass  # Whether that is an error depends on the feed.
    if str in kinds:
        samples[str] = samples[str][:_QUOTED]
    if dict in kinds:
        samples[dict] = None
    try:
        return JsonTensor(shape, _widest(items, kinds), samples)
    except OverflowError:
        return JsonTensor(shape, _NONE, samples, "holds a number beyond the range of float64")
    except ValueError as error:
        return JsonTensor(shape, _NONE, samples, f"holds {error}")


@functools.lru_cache(maxsize=_FEW)
def _packers(count: int) -> tuple[Callable[..., bytes], Callable[..., bytes]]:
    return struct.Struct(f"={count}f").pack, struct.Struct(f"{count}d").pack


def _widest(items: list[Any], kinds: set[type]) -> np.ndarray:
    dtype: Any = np.float64
    if kinds == {int}:
        low, high = min(items), max(items)
        if low >= -(1 << 63) and high < 1 << 63:
            dtype = np.int64
        elif low >= 0 and high < 1 << 64:
            dtype = np.uint64
    elif kinds == {bool}:
        dtype = np.bool_
    elif not kinds <= _NUMBERS:
        return np.array(list(map(bytes_of, items)), object) if kinds <= _TEXTS else _NONE
    return np.fromiter(items, dtype, len(items))


def bytes_of(item: str | dict[str, Any]) -> bytes:
    """The bytes of a string or a base64 object. A ValueError says what else the item is."""
    if not (isinstance(item, str) or json_codec.is_b64(item)):
        raise ValueError('an object other than {"b64": "..."}')
    try:
        return item.encode() if isinstance(item, str) else json_codec.to_bytes(item)
    except ValueError:
        what = "a string that is not valid Unicode" if isinstance(item, str) else "invalid base64"
        raise ValueError(what) from None
