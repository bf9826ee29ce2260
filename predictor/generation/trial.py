"""Checks and times one backend's attention against another's, on the device that is to run it."""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from predictor.backends.base import BLOCK_SIZE, Array, AttentionConfig, Backend, Batch, KVCache
from predictor.generation.capacity import Capacity

_LONGEST_STREAM = 1024
_MOST_BLOCKS = 512
_TIMED_ROUNDS, _CALLS_IN_A_ROUND = 3, 4
# Backends may round weights and queries to the cache's type at different points.
_TOLERANCES = {"float32": 1e-3, "bfloat16": 3e-2, "int8": 3e-2}


class Trial(NamedTuple):
    difference: float
    """The largest between the two results, as a share of the reference's largest value."""
    seconds: float
    reference_seconds: float


def verdict(trial: Trial, dtype: str) -> tuple[bool, str]:
    """Whether to use the candidate in place of the reference, and why."""
    if not trial.difference <= _TOLERANCES[dtype]:
        return False, f"its results differ by {trial.difference:.2g}"
    times = f"{trial.seconds * 1e3:.3g} ms against {trial.reference_seconds * 1e3:.3g} ms"
    if trial.seconds >= trial.reference_seconds:
        return False, f"it agrees, but is no faster: {times}"
    return True, f"it agrees, and is faster: {times}"


def run_trial(
    candidate: Backend,
    reference: Backend,
    configs: Sequence[AttentionConfig],
    capacity: Capacity,
    device: Any,
) -> Trial:
    """On a step of every stream, and on a full batch of steps and a prompt, for each config.

    It needs no weights, and has a small cache of its own. It raises whatever a compiler does.
    """
    length = min(capacity.context, _LONGEST_STREAM)
    streams = min(capacity.streams, _MOST_BLOCKS // math.ceil(length / BLOCK_SIZE))
    steps = [(length - 1 - n * length // (2 * streams), 1) for n in range(streams)]
    prompt = min(capacity.batch_sizes[-1] - streams // 2, length)
    batches = [
        batch_of(steps, capacity.streams, capacity),
        batch_of(
            [*steps[: streams // 2], (length - prompt, prompt)], capacity.batch_sizes[-1], capacity
        ),
    ]
    trials = []
    for config in configs:
        # A real window may be longer than these streams, and would then go unchecked.
        window = config.sliding_window and min(config.sliding_window, length // 2 + 1)
        shortened = dataclasses.replace(config, sliding_window=window)
        trials += [compare(candidate, reference, shortened, each, device) for each in batches]
    differences, seconds, reference_seconds = np.transpose(trials)
    return Trial(differences.max(), seconds.sum(), reference_seconds.sum())


def batch_of(rows: Sequence[tuple[int, int]], size: int, capacity: Capacity) -> Batch:
    """From each row's first position and length. The rows' blocks lie in a shuffled order."""
    tables = np.zeros((min(size, capacity.streams), capacity.table_width), np.int32)
    widths = [math.ceil((start + length) / BLOCK_SIZE) for start, length in rows]
    blocks = np.split(np.random.default_rng(0).permutation(sum(widths)), np.cumsum(widths))
    for table, own in zip(tables, blocks, strict=False):
        table[: len(own)] = own
    lengths = [length for _, length in rows] + [0] * (len(tables) - len(rows))
    positions = np.concatenate([start + np.arange(length) for start, length in rows])
    padding = 0, size - len(positions)
    parts = (
        np.zeros(size),
        np.pad(positions, padding, constant_values=-1),
        np.pad(np.arange(len(tables)).repeat(lengths), padding),
        np.cumsum([0, *lengths]),
        tables,
    )
    return Batch(*(each.astype(np.int32) for each in parts))


def compare(
    candidate: Backend, reference: Backend, config: AttentionConfig, batch: Batch, device: Any
) -> Trial:
    """Both attend with the same random queries, keys and values, in a cache's second layer."""
    random = np.random.default_rng(0)

    def normal(shape: Sequence[int]) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    layout = reference.cache_layout(config, 2, int(batch.block_tables.max()) + 1)
    cache = KVCache(*(normal(each.shape).astype(each.dtype) for each in layout))
    queries, keys, values = (
        normal((config.num_kv_heads, len(batch.tokens), heads, config.head_dim))
        for heads in (config.group_size, 1, 1)
    )
    # Scores then spread as a trained model's do, whatever its scale.
    queries *= 2 / (config.scale * math.sqrt(config.head_dim))
    (found, seconds), (right, reference_seconds) = (
        _timed(each, config, jax.device_put((cache, batch, (queries, keys, values)), device))
        for each in (candidate, reference)
    )
    found, right = (each[:, batch.positions >= 0] for each in (found, right))
    return Trial(np.abs(found - right).max() / np.abs(right).max(), seconds, reference_seconds)


def _timed(backend: Backend, config: AttentionConfig, inputs: Any) -> tuple[np.ndarray, float]:
    """The result of attention, and the seconds that one call takes at best."""

    @functools.partial(jax.jit, donate_argnums=0)
    def attend(cache: KVCache, batch: Batch, qkv: Any) -> tuple[KVCache, Array]:
        plan = backend.plan_attention(config, batch)
        return backend.attention(config, plan, cache, 1, qkv, None)

    cache, first = jax.block_until_ready(attend(*inputs))
    best = math.inf
    for _ in range(_TIMED_ROUNDS):
        began = time.perf_counter()
        for _ in range(_CALLS_IN_A_ROUND):
            cache, result = attend(cache, *inputs[1:])
        result.block_until_ready()
        best = min(best, (time.perf_counter() - began) / _CALLS_IN_A_ROUND)
    return np.asarray(first), best
