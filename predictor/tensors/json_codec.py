"""Tensors and other values as JSON, in two dialects.

Our files are strict JSON, where what is not finite is a string such as "NaN". TensorFlow Serving's
replies have the bare token instead. In both, bytes that are not UTF-8 are {"b64": "..."}.
"""

import base64
import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
from google.protobuf import json_format, message

NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def encode(value: np.ndarray, strict: bool, always_b64: bool = False) -> bytes:
    """Each number has its fewest digits, whatever its neighbours. A complex one is a pair."""
    dtype = value.dtype
    if (kind := dtype.kind) == "O":
        items = [from_bytes(item, always_b64) for item in value.flat]
        return orjson.dumps(np.array(items, object).reshape(value.shape).tolist())
    if dtype.names:  # Quantised types are integers under a field name.
        value = value.view(dtype[0])
    elif kind == "c":
        value = np.stack([value.real, value.imag], -1)
    elif kind == "V" or dtype.char == "e":
        value = value.astype(np.float32)
    if not value.size:
        return orjson.dumps(value.tolist())
    plain = np.ascontiguousarray(value) if value.ndim else value[()]
    text = orjson.dumps(plain, option=orjson.OPT_SERIALIZE_NUMPY)
    if text.find(b"null") < 0:
        return text
    # orjson writes null for whatever is not finite.
    tokens = (json.dumps(number).encode() for number in value[~np.isfinite(value)].tolist())
    return text.replace(b"null", b'"%b"' if strict else b"%b") % tuple(tokens)


def from_bytes(item: bytes, always_b64: bool = False) -> str | dict[str, str]:
    if not always_b64:
        try:
            return item.decode()
        except UnicodeDecodeError:
            pass  # Written as it is, it would make the whole document invalid.
    return {"b64": base64.b64encode(item).decode()}


def is_b64(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and type(value.get("b64")) is str


def to_bytes(value: Mapping[str, str]) -> bytes:
    """What a value for which `is_b64` holds stands for. Raises ValueError."""
    # Line breaks are how `base64` prints, and padding is optional in TensorFlow Serving.
    text = "".join(value["b64"].split()).rstrip("=")
    return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)


def jsonable(value: Any) -> Any:
    """`value` in the types of strict JSON, with nothing that needs unpickling."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, bytes):
        return from_bytes(value)
    if isinstance(value, np.ndarray | np.generic):
        plain = value.tolist()
        if value.dtype.kind in "biu" or (value.dtype.kind == "f" and np.isfinite(value).all()):
            return plain
        return float(plain) if isinstance(plain, np.generic) else jsonable(plain)
    if isinstance(value, message.Message):
        return json_format.MessageToDict(value, preserving_proto_field_name=True)
    if dataclasses.is_dataclass(value):
        return jsonable({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    if isinstance(value, Mapping):
        return {str(jsonable(key)): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [jsonable(item) for item in value]
    return str(value)
