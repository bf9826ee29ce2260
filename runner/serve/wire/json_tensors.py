"""Nested JSON lists as arrays, in two steps: before the feed's type is known, and after."""

import itertools
import json
from typing import Any, NamedTuple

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


class JsonTensor(NamedTuple):
    shape: list[int]
    values: np.ndarray
    """Flat, in the widest type of their kind. Empty if they are of several kinds."""
    samples: dict[type, Any]
    """An item of each JSON type that it holds."""
    problem: str = ""
    """Why it is no tensor. That is an error only if the signature has such a feed."""

    def array(self, name: str, dtype: np.dtype, described: object) -> np.ndarray:
        """Flat. `described` is what the feed is said to be, in an error."""
        accepted = _ACCEPTED[dtype.kind]
        if not self.samples.keys() <= accepted:
            kind, item = next(each for each in self.samples.items() if each[0] not in accepted)
            quoted = "" if item is None else f" ({excerpt(json.dumps(item), 40)})"
            raise RequestError(
                f"feed '{name}' is {described}, but holds {_JSON_TYPES[kind]}{quoted}"
            )
        if self.problem:
            raise RequestError(f"feed '{name}' {self.problem}")
        values = self.values
        if values.dtype == dtype:
            return values
        try:
            if dtype.kind in "iu" and values.size:
                bounds = np.iinfo(dtype)
                if int(values.min()) < bounds.min or int(values.max()) > bounds.max:
                    raise OverflowError
            with np.errstate(over="raise"):
                return values.astype(dtype)
        except (OverflowError, FloatingPointError):
            raise RequestError(
                f"feed '{name}' holds a number beyond the range of {dtype.name}"
            ) from None


def tensor_of(value: Any) -> JsonTensor:
    shape: list[int] = []
    items, kinds = [value], {type(value)}
    while list in kinds:
        if len(items) > 1 and (len(kinds) > 1 or len(set(map(len, items))) > 1):
            ragged = f"is ragged: its entries differ in length at dimension {len(shape)}"
            return JsonTensor(shape, _NONE, {}, ragged)
        shape.append(len(items[0]))
        items = items[0] if len(items) == 1 else list(itertools.chain.from_iterable(items))
        kinds = set(map(type, items))
    if len(kinds) == 1:
        samples = {type(items[0]): items[0]}
    else:
        samples = dict(zip(map(type, items), items, strict=True))
    try:
        return JsonTensor(shape, _widest(items, kinds), samples)
    except OverflowError:
        return JsonTensor(shape, _NONE, samples, "holds a number beyond the range of float64")
    except ValueError as error:
        return JsonTensor(shape, _NONE, samples, f"holds {error}")


def _widest(items: list[Any], kinds: set[type]) -> np.ndarray:
    dtype: Any = np.float64
    if kinds == {int}:
        low, high = min(items), max(items)
        if low >= -(1 << 63) and high < 1 << 63:
            dtype = np.int64
        elif low >= 0 and high < 1 << 64:
            dtype = np.uint64
        else:
            return np.array(items, object)
    elif kinds == {bool}:
        dtype = np.bool_
    elif not kinds <= _NUMBERS:
        return np.array(list(map(bytes_of, items)), object) if kinds <= _TEXTS else _NONE
    return np.fromiter(items, dtype, len(items))


def bytes_of(item: str | dict[str, Any]) -> bytes:
    """Raises ValueError, which says what the item is instead."""
    if not (isinstance(item, str) or json_codec.is_b64(item)):
        raise ValueError('an object other than {"b64": "..."}')
    try:
        return item.encode() if isinstance(item, str) else json_codec.to_bytes(item)
    except ValueError:
        what = "a string that is not valid Unicode" if isinstance(item, str) else "invalid base64"
        raise ValueError(what) from None
