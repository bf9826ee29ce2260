"""Makes up a request that differs from a given one, for a trial in which all answers are equal.

Equal answers would hide rows that leak into each other. The model may refuse the new request, or
give it the same answer again, so each attempt makes a different one.
"""

from collections.abc import Container

import numpy as np

from predictor.tensors import Tensors

# How far floats are moved, relative to their size. A classifier may need a large move to change.
_REACHES = (0.25, 2.0, 16.0)


def contrast(feeds: Tensors, padded: Container[str], attempt: int) -> Tensors:
    """`feeds` with other values, and the same shapes, types, scalars and masks of padding."""
    random = np.random.default_rng(attempt)
    masks = [name for name in feeds if name in padded and set(feeds[name].flat) <= {0, 1}]
    rows = [name for name, each in feeds.items() if each.ndim and each.size and name not in masks]
    # Changing every feed at once can break a relation between them, such as ids and their count.
    chosen = rows if attempt % 2 == 0 or not rows else [rows[attempt // 2 % len(rows)]]
    return {**feeds, **{name: _changed(feeds[name], attempt, random) for name in chosen}}


def _changed(value: np.ndarray, attempt: int, random: np.random.Generator) -> np.ndarray:
    if value.dtype == object:
        changed = [_changed_string(each, attempt, random) for each in value.flat]
        return np.array(changed, object).reshape(value.shape)
    if value.dtype.kind == "b":
        return random.random(value.shape) < 0.5
    if value.dtype.kind in "iu":
        # An id or a length beyond those given could fail, or be costly.
        low, high = min(int(value.min()), 0), max(int(value.max()), 1)
        return random.integers(low, high, value.shape, value.dtype, endpoint=True)
    with np.errstate(all="ignore"):
        reach = _REACHES[attempt % len(_REACHES)] * (np.abs(value) + 1)
        return (value + reach * random.standard_normal(value.shape)).astype(value.dtype)


def _changed_string(string: object, attempt: int, random: np.random.Generator) -> object:
    if isinstance(string, str):
        return string[: random.integers(len(string))] if string else "a"
    if not isinstance(string, bytes):
        return string
    if not string:
        return b"a"
    if attempt % 3 == 2:
        return b" ".join(string.split()[: random.integers(len(string.split()) or 1)])
    # With its lowest bit changed, the last byte of a text or a tf.Example leaves it well formed.
    at = random.integers(len(string)) if attempt % 3 else len(string) - 1
    return string[:at] + bytes([string[at] ^ 1]) + string[at + 1 :]
