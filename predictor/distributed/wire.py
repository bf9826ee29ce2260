"""Messages between hosts: JSON, followed by the bytes of its arrays. Nothing is pickled.

Besides JSON's values, a message may hold tuples, dicts with any keys, NumPy arrays and types, and
records. A record is a frozen dataclass or a NamedTuple of this package, such as a model's layers.
"""

import contextlib
import dataclasses
import importlib
import json
import math
import socket
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (NumPy then knows bfloat16 by its name.)
import numpy as np

from heartbeat.errors import excerpt

Frame = Sequence[Any]
"""A message as buffers of bytes."""

_LENGTH = struct.Struct("!I")
_LONGEST_TEXT = 1 << 27
_LARGEST_JOINED = 1 << 16
_COLLECTIONS = {"tuple": tuple, "frozenset": frozenset}


def encode(message: Any) -> Frame:
    arrays: list[np.ndarray] = []
    body = _as_json(message, arrays)
    text = json.dumps([[(each.dtype.name, each.shape) for each in arrays], body]).encode()
    buffers: Frame = [_LENGTH.pack(len(text)) + text, *map(bytes_of, arrays)]
    return [b"".join(buffers)] if sum(map(len, buffers)) <= _LARGEST_JOINED else buffers


def can_send(value: Any) -> bool:
    try:
        _as_json(value, [])
    except TypeError:
        return False
    return True


def bytes_of(array: np.ndarray) -> memoryview:
    """It is the array's own memory if that is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Link:
    """A connection to another host. Any thread may send, and one at a time may receive.

    Both raise OSError if the connection fails, and `receive` ValueError for what is no message.
    """

    def __init__(self, connection: socket.socket, takes_records: bool = False) -> None:
        self.socket = connection
        self._takes_records = takes_records
        self._sending = threading.Lock()

    def send(self, frame: Frame) -> None:
        with self._sending:
            for buffer in frame:
                self.socket.sendall(buffer)

    def receive(self, most_bytes: float = math.inf) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > min(most_bytes, _LONGEST_TEXT):
            raise ValueError("the message is too long")
        try:
            described, body = json.loads(self._read(length).tobytes())
            arrays = []
            for name, shape in described:
                dtype = _dtype(name)
                if (size := math.prod(shape) * dtype.itemsize) > most_bytes:
                    raise ValueError("an array is too large")
                most_bytes -= size
                arrays.append(self._read(size).view(dtype).reshape(shape))
            return _from_json(body, arrays, self._takes_records)
        except (TypeError, LookupError, AttributeError, ImportError, RecursionError) as error:
            raise ValueError(f"the message is not valid: {excerpt(error)}") from error

    def close(self) -> None:
        """Wakes the threads that wait on it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _read(self, size: int) -> Any:
        found = np.empty(size, np.uint8)
        rest = found.data
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise ConnectionError("the connection was closed")
            rest = rest[count:]
        return found


def _as_json(value: Any, arrays: list[np.ndarray]) -> Any:
    kind = type(value)
    if value is None or kind in (int, str, bool, float):
        return value
    if kind is list:
        return [each if type(each) is int else _as_json(each, arrays) for each in value]
    if kind in _COLLECTIONS.values():
        return {kind.__name__: _as_json(list(value), arrays)}
    if isinstance(value, np.ndarray | np.generic):
        arrays.append(np.asarray(value))
        return {"array" if isinstance(value, np.ndarray) else "scalar": len(arrays) - 1}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, Mapping):
        return {"dict": _as_json([[key, each] for key, each in value.items()], arrays)}
    if not _is_record(kind):
        raise TypeError(f"a {kind.__qualname__} cannot be sent to another host")
    fields = {name: _as_json(getattr(value, name), arrays) for name in _fields_of(kind)}
    return {"record": [kind.__module__, kind.__qualname__, fields]}


def _from_json(value: Any, arrays: Sequence[np.ndarray], takes_records: bool) -> Any:
    def read(each: Any) -> Any:
        return _from_json(each, arrays, takes_records)

    if isinstance(value, list):
        return [each if type(each) is int else read(each) for each in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in ("array", "scalar"):
        return arrays[content] if tag == "array" else arrays[content][()]
    if tag == "dtype":
        return _dtype(content)
    if tag == "dict":
        return dict(read(content))
    if tag != "record":
        return _COLLECTIONS[tag](read(content))
    module, name, fields = content
    is_allowed = takes_records and module.startswith("predictor.")
    if not (is_allowed and _is_record(kind := getattr(importlib.import_module(module), name))):
        raise ValueError(f"a message may not hold a {excerpt(module, 80)}.{excerpt(name, 80)}")
    return kind(**{field: read(each) for field, each in fields.items()})


def _is_record(kind: Any) -> bool:
    if not (isinstance(kind, type) and kind.__module__.startswith("predictor.")):
        return False
    if dataclasses.is_dataclass(kind):
        return kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _fields_of(kind: Any) -> Iterator[str]:
    if dataclasses.is_dataclass(kind):
        return (field.name for field in dataclasses.fields(kind) if field.init)
    return iter(kind._fields)


def _dtype(name: str) -> np.dtype:
    if (dtype := np.dtype(name)).hasobject:
        raise ValueError("an array may hold only numbers")
    return dtype
