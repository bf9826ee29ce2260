"""Reads a folder's tensors by name, from the files that `from_pretrained` would read.

It knows no model family, imports neither TensorFlow nor JAX, and unpickles nothing.
"""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from heartbeat.errors import BadCheckpointError, WrongCheckpointError, excerpt, listed
from predictor import files
from predictor.checkpoints.layouts.containers import safetensors_header
from predictor.checkpoints.layouts.hugging_face import model_files
from predictor.checkpoints.layouts.weight_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    weight_files,
)

Shape = tuple[int, ...]

_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"I{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "C64": np.complex64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_ADAPTER_FILES = ADAPTER_CONFIG_FILE, ADAPTER_FILE, "adapter_model.bin"
_COMPARED_AT_ONCE = 1 << 22


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a safetensors file."""

    path: str
    offset: int
    shape: Shape
    dtype: np.dtype

    def read(self, index: Any = ...) -> np.ndarray:
        """The tensor, or the part that a NumPy index selects, as an array of the caller's own.

        Only the rows that a leading slice or number selects are read. The file is not mapped,
        because a trainer that cut a mapped file short would crash this process.
        """
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if not self.shape or not isinstance(first, slice | int):
            values = self._values(0, math.prod(self.shape)).reshape(self.shape)
            return values if index is ... else np.array(values[index])
        rows = range(self.shape[0])[first]
        chosen = range(rows, rows + 1) if isinstance(rows, int) else rows
        start, last = sorted((chosen[0], chosen[-1])) if chosen else (0, -1)
        width, count = math.prod(self.shape[1:]), last + 1 - start
        values = self._values(start * width, count * width).reshape(count, *self.shape[1:])
        part = np.asarray(values[(0 if isinstance(rows, int) else np.s_[:: rows.step], *rest)])
        return part if part.size == values.size else part.copy()

    def _values(self, start: int, count: int) -> np.ndarray:
        offset, size = self.offset + start * self.dtype.itemsize, count * self.dtype.itemsize
        if files.is_local(self.path):
            raw = np.fromfile(self.path, np.uint8, size, offset=offset)
        else:
            raw = np.frombuffer(files.read_pieces(self.path, [(offset, size)])[0], np.uint8).copy()
        if raw.size != size:
            raise BadCheckpointError(f"{self.path} is cut short")
        return raw.view(self.dtype)


def file_tensors(path: str) -> dict[str, StoredTensor]:
    """The tensors of one safetensors file. Raises BadCheckpointError, and file errors."""
    found = {}
    try:
        start, described = safetensors_header(path)
        end_of_file = files.stamp(path)[0]
        for name, tensor in described.items():
            if (kind := tensor["dtype"]) not in _DTYPES:
                raise WrongCheckpointError(
                    f"{excerpt(name)} is stored as {excerpt(kind)}, which cannot be read"
                )
            shape, dtype = tuple(tensor["shape"]), np.dtype(_DTYPES[kind])
            begin, end = tensor["data_offsets"]
            if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
                raise ValueError(f"the description of {name} is not valid")
            if end - begin != math.prod(shape) * dtype.itemsize or start + end > end_of_file:
                raise ValueError(f"the bytes of {name} do not fit its shape or the file")
            found[name] = StoredTensor(path, start + begin, shape, dtype)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadCheckpointError(f"{path} is damaged: {excerpt(error)}") from error
    return found


def model_tensors(folder: str, refuses_adapter: bool = True) -> dict[str, StoredTensor]:
    """The tensors of the model in a Hugging Face folder. Only the files' headers are read.

    Raises WrongCheckpointError for weights in a form that cannot be read, another
    BadCheckpointError for damage, and file errors.
    """
    name, paths = os.path.basename(folder), model_files(folder)
    if refuses_adapter and (adapter := next(filter(paths.get, _ADAPTER_FILES), None)):
        raise WrongCheckpointError(
            f"{name} holds an adapter ({adapter}), which would be left out; an adapter needs its "
            f"{ADAPTER_CONFIG_FILE}, and a base must be a plain model"
        )
    chosen = weight_files(name, paths).names
    if not chosen or not all(each.endswith(".safetensors") for each in chosen):
        raise WrongCheckpointError(
            f"{name} has no model.safetensors and no index of such files, and pickled weights are "
            f"not read; save it again with save_pretrained. It holds {listed(sorted(paths), 8)}"
        )
    return {key: tensor for each in chosen for key, tensor in file_tensors(paths[each]).items()}


def select(
    stored: Mapping[str, StoredTensor],
    wanted: Mapping[str, Shape],
    base_prefix: str = "",
    tied: Mapping[str, str] = {},
    ignored: str = "",
) -> dict[str, StoredTensor]:
    """The stored tensor for each of a model's weights, found as transformers finds it.

    A stored name may lack the model's `base_prefix`, or have it once too often. `tied` maps a name
    to the name whose values it shares, and either may be the one that is stored. `ignored` is a
    pattern for stored names that mean nothing. Raises WrongCheckpointError unless every other
    stored tensor is used, and has the wanted shape and a floating-point type.
    """
    known = {*wanted, *tied, *tied.values()}
    found: dict[str, StoredTensor] = {}
    for key, tensor in stored.items():
        if ignored and re.fullmatch(ignored, key):
            continue
        if (name := _name_among(known, key, base_prefix)) in found:
            raise WrongCheckpointError(f"it holds {excerpt(name)} under two names")
        found[name] = tensor
    for target, source in tied.items():
        if target in found and source in found and not _are_equal(found[target], found[source]):
            raise WrongCheckpointError(
                f"it has a {target} of its own, but tie_word_embeddings is on"
            )
        if shared := found.get(source) or found.get(target):
            found |= {source: shared, target: shared}
    if missing := [name for name in wanted if name not in found]:
        raise WrongCheckpointError(f"it lacks {listed(missing, 3)}")
    if surplus := [name for name in found if name not in known]:
        raise WrongCheckpointError(f"the model has no use for {listed(surplus, 3)}")
    for name, shape in wanted.items():
        if (tensor := found[name]).dtype.name not in _FLOATS:
            kind = safetensors_type(tensor.dtype)
            raise WrongCheckpointError(f"{name} is stored as {kind}, not as floats")
        if tensor.shape != tuple(shape):
            raise WrongCheckpointError(
                f"{name} has shape {list(tensor.shape)}, and should have {list(shape)}"
            )
    return {name: found[name] for name in wanted}


def safetensors_type(dtype: np.dtype) -> str:
    return next(kind for kind, each in _DTYPES.items() if dtype == each)


def are_untied(
    stored: Mapping[str, StoredTensor], tied: Mapping[str, str], base_prefix: str = ""
) -> bool:
    """Whether a tied pair is stored with different values. transformers then uses both."""
    known = {*tied, *tied.values()}
    found = {_name_among(known, key, base_prefix): tensor for key, tensor in stored.items()}
    return any(
        target in found and source in found and not _are_equal(found[target], found[source])
        for target, source in tied.items()
    )


def _name_among(known: set[str], key: str, base_prefix: str) -> str:
    # The first BERT checkpoints have TensorFlow's names for these.
    key = key.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
        "LayerNorm.beta", "LayerNorm.bias"
    )
    spellings = key, key.removeprefix(f"{base_prefix}."), f"{base_prefix}.{key}"
    return next((name for name in spellings if name in known), key)


def _are_equal(one: StoredTensor, other: StoredTensor) -> bool:
    if one.shape != other.shape or not one.shape:
        return one.shape == other.shape and np.array_equal(one.read(), other.read())
    rows = max(_COMPARED_AT_ONCE // max(math.prod(one.shape[1:]), 1), 1)
    blocks = (slice(start, start + rows) for start in range(0, one.shape[0], rows))
    return all(np.array_equal(one.read(block), other.read(block), True) for block in blocks)
