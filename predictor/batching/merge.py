"""Joins requests along their first axis, and splits the answer again. No state, no threads."""

from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from predictor.tensors import Tensors


def measure(tensors: Tensors, pad_values: Container[str] = ()) -> tuple[int, int, Hashable]:
    """The tensors' rows, size in bytes and layout, found in one pass since each request pays.

    Rows are the first dimension that all but the scalars share, or 0 if there is none. The layout
    is what requests must have in common to share a batch: all but rows and paddable lengths.
    """
    rows, size = -1, 0
    layout: list[Hashable] = []
    for name, value in tensors.items():
        shape, dtype = value.shape, value.dtype
        size += value.nbytes
        if dtype.hasobject:
            size += sum(len(item) for item in value.flat if isinstance(item, bytes | str))
        if shape:
            rows = shape[0] if rows in (-1, shape[0]) else 0
            layout.append((name, dtype, len(shape), shape[2 if name in pad_values else 1 :]))
        else:
            layout.append((name, dtype, 0, value.item()))
    return 0 if rows < 0 else rows, size, layout[0] if len(layout) == 1 else frozenset(layout)


def rows_of(feeds: Tensors) -> int:
    """The rows that `measure` counts, without its walk through every string."""
    sizes = {len(value) for value in feeds.values() if value.ndim}
    return sizes.pop() if len(sizes) == 1 else 0


def lingvo_pad_values(feed_names: Sequence[str]) -> dict[str, int]:
    """Lingvo's convention, where there is a paddings feed: it pads with 1, and the rest with 0."""
    values = {name: int(name.lower().endswith(("padding", "paddings"))) for name in feed_names}
    return values if any(values.values()) else {}


def merge(requests: Sequence[Tensors], pad_values: Mapping[str, Any], rows: int) -> Tensors:
    """One batch from requests of one layout, filled up to `rows` with copies of the first row."""
    merged = {}
    for name, first in requests[0].items():
        if not first.ndim:
            merged[name] = first
            continue
        parts = [request[name] for request in requests]
        if name in pad_values and first.ndim > 1:
            length = max(part.shape[1] for part in parts)
            parts = [_padded(part, length, pad_values[name]) for part in parts]
        if (spare := rows - sum(map(len, parts))) > 0:
            parts.append(np.repeat(parts[0][:1], spare, axis=0))
        merged[name] = np.concatenate(parts)
    return merged


def sliced(feeds: Tensors, start: int, rows: int) -> Tensors:
    return {name: each[start : start + rows] if each.ndim else each for name, each in feeds.items()}


def _padded(part: np.ndarray, length: int, value: Any) -> np.ndarray:
    if part.shape[1] == length:
        return part
    if part.dtype == object and not isinstance(value, bytes):
        value = value.encode() if isinstance(value, str) else b""
    whole = np.full((len(part), length, *part.shape[2:]), value, part.dtype)
    whole[:, : part.shape[1]] = part
    return whole


def split(outputs: Tensors, counts: Sequence[int], rows: int) -> list[Tensors] | None:
    """Each request's share of a batch of `rows` rows, or None if an output cannot be shared out.

    An output may hold several entries a row, as the beams of a search do.
    """
    shares: list[dict[str, np.ndarray]] = [{} for _ in counts]
    for name, value in outputs.items():
        if not value.ndim or len(value) % rows:
            return None
        per_row, start = len(value) // rows, 0
        for share, count in zip(shares, counts, strict=True):
            share[name] = value[start : (start := start + count * per_row)]
    return list(shares)


def same_answer(alone: Tensors, merged: Tensors) -> bool:
    """Whether two answers are equal: exactly, except for the rounding of floats."""
    return alone.keys() == merged.keys() and all(same_tensor(alone[k], merged[k]) for k in alone)


def same_tensor(alone: np.ndarray, merged: np.ndarray) -> bool:
    if alone.shape != merged.shape or alone.dtype != merged.dtype:
        return False
    if np.array_equal(alone, merged):
        return True
    if alone.dtype.kind not in "fc":
        return False
    # Matrix kernels add in an order that depends on the batch size, so the last digits differ.
    tolerance = float(np.finfo(alone.dtype).eps) ** 0.6
    # The error of a value near zero scales with its neighbours. A median ignores masks like -1e9.
    sizes = np.sort(np.abs(alone[np.isfinite(alone) & (alone != 0)]))
    typical = float(sizes[(len(sizes) - 1) // 2]) if len(sizes) else 0.0
    with np.errstate(all="ignore"):
        return bool(np.allclose(merged, alone, tolerance, tolerance * typical, equal_nan=True))
