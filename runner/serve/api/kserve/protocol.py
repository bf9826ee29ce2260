"""KServe's v2 inference protocol: what its HTTP and gRPC forms share."""

import dataclasses
import math
import re
import struct
from collections.abc import Iterable, Sequence

import ml_dtypes
import numpy as np

from heartbeat.errors import excerpt, listed
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.errors import Code, RequestError
from runner.serve.requests.inference import ModelAddress
from runner.serve.requests.signatures import (
    MOST_FEEDS,
    check_names,
    check_rank,
    check_strings,
    deduct_elements,
    deduct_feed,
)
from runner.serve.settings import Limits, ServeSettings

DTYPES = {
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{
        f"{sign}INT{bits}": np.dtype(f"{sign}int{bits}".lower())
        for sign in ("", "U")
        for bits in (8, 16, 32, 64)
    },
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
# These extensions are refused, since ignoring one would give an unexpected answer.
_NOT_OFFERED = {"classification", "shared_memory_region", "sequence_id"}
_LONGEST_NAME = 1024
_LENGTH = struct.Struct("<I")


@dataclasses.dataclass(slots=True)
class KserveRequest:
    signature_name: str
    tensors: Tensors
    output_filter: Sequence[str]
    unknown_signature_code: Code = Code.INVALID_ARGUMENT
    method: str = "predict"

    def feeds(self, signature: Signature, settings: ServeSettings) -> Tensors:
        check_names(signature, self.tensors)
        left = limit = settings.wire.limits.tensor_elements
        for name, value in self.tensors.items():
            spec = signature.feeds[name]
            if value.dtype != spec.numpy_dtype:
                sent = DATATYPES[value.dtype]
                raise RequestError(f"feed '{name}' is {spec}, but was sent as {sent}")
            left = deduct_feed(spec, value.shape, left, limit)
        return self.tensors

    def check(self, outputs: Tensors, signature: Signature) -> None:
        for name, value in outputs.items():
            if value.dtype not in DATATYPES:
                message = f"output '{name}' is {value.dtype.name}, which this protocol lacks"
                raise RequestError(message, Code.UNIMPLEMENTED)


def address_of(name: str, version: str) -> ModelAddress:
    """A version that is not a number is a label."""
    if re.fullmatch("[0-9]{1,18}", version):
        return ModelAddress(name, int(version))
    return ModelAddress(name, None, version)


def datatype_of(value: np.ndarray) -> str:
    return DATATYPES[value.dtype]


def refuse_extensions(given: Iterable[str]) -> None:
    """Refuses unsupported extensions among the names of the parameters that have a value."""
    if names := sorted(_NOT_OFFERED.intersection(given)):
        raise RequestError(f"the parameter {listed(names)} is not offered")


def declared(
    earlier: Tensors, name: str, datatype: str, shape: Sequence[int], limits: Limits
) -> tuple[np.dtype, int]:
    """Checks an input's declaration against the limits, and returns its type and element count."""
    if len(name) > _LONGEST_NAME:
        raise RequestError(f"the name of input '{excerpt(name, 60)}' is too long")
    if name in earlier or len(earlier) >= MOST_FEEDS:
        raise RequestError(f"input '{name}' is given twice, or after {MOST_FEEDS} others")
    if datatype not in DTYPES:
        raise RequestError(
            f"input '{name}' has the datatype '{excerpt(datatype, 20)}'; "
            f"use one of: {', '.join(DTYPES)}"
        )
    check_rank(name, shape)
    if shape and min(shape) < 0:
        raise RequestError(f"input '{name}' must be sent with a fully known shape")
    limit = limits.tensor_elements
    deduct_elements(name, shape, limit, limit)
    if datatype == "BYTES":
        before = sum(each.size for each in earlier.values() if each.dtype.kind == "O")
        check_strings(before + math.prod(shape), limits)
    return DTYPES[datatype], math.prod(shape)


def require_count(name: str, given: int, count: int) -> None:
    if given != count:
        raise RequestError(f"input '{name}' has {given} values, but its shape needs {count}")


def from_raw(name: str, raw: bytes | memoryview, dtype: np.dtype, count: int) -> np.ndarray:
    """Reads a flat array. Numbers are little-endian, and each string has its length before it."""
    if dtype.kind != "O":
        if len(raw) != count * dtype.itemsize:
            raise RequestError(
                f"input '{name}' has {len(raw)} bytes, but its shape needs {count * dtype.itemsize}"
            )
        return np.frombuffer(raw, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(raw, dtype)
    strings: list[bytes] = []
    end = 0
    while len(strings) < count and end + _LENGTH.size <= len(raw):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        strings.append(bytes(raw[start:end]))
    if end != len(raw) or len(strings) != count:
        raise RequestError(
            f"the bytes of input '{name}' are not {count} strings with their lengths"
        )
    return np.array(strings, object)


def to_raw(value: np.ndarray) -> bytes:
    if value.dtype.kind != "O":
        return value.tobytes()
    return b"".join(part for item in value.flat for part in (_LENGTH.pack(len(item)), item))
