"""Rotary position embeddings, with the scalings that stretch them to a longer context."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from predictor.backends.base import Array, Backend, Batch
from predictor.layers.config import Config, not_implemented
from predictor.layers.module import Module

_ORIGINAL = "original_max_position_embeddings"
_FIELDS_BY_TYPE = {
    "default": (),
    # It differs from the default only past max_position_embeddings, which no request gets to.
    "dynamic": ("factor", _ORIGINAL),
    "linear": ("factor",),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "truncate"),
}


@dataclasses.dataclass(frozen=True)
class Rotary(Module):
    """Turns each pair of a head's features, one from either half, by an angle for each position."""

    frequencies: tuple[float, ...]
    """In radians for each position. A head's features past twice as many are left as they are."""
    scale: float = 1.0

    def precompute(self, backend: Backend, batch: Batch) -> tuple[Array, Array]:
        angles = batch.positions[:, None, None] * np.array(self.frequencies, np.float32)
        return backend.materialize((self.scale * jnp.cos(angles), self.scale * jnp.sin(angles)))

    def __call__(self, heads: Array) -> Array:
        (cos, sin), pairs = self.context.precomputed[self], len(self.frequencies)
        first, second, rest = jnp.split(heads, [pairs, 2 * pairs], -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def rotary_from_config(config: Config, head_dim: int) -> tuple[Rotary, int]:
    """The rotation that a config describes, and the longest context that it reaches."""
    kind, rope = _rope_parameters(config)
    context, base = config.count("max_position_embeddings"), rope.number("rope_theta")
    frequencies, scale = base ** (-np.arange(0, head_dim, 2) / head_dim), 1.0
    if kind not in ("default", "dynamic"):
        factor, original = rope.number("factor"), rope.count(_ORIGINAL)
        # Each frequency is slowed by `factor`, or kept, or lies between, according to the turns
        # that it made within the context of the first training.
        kept = np.zeros_like(frequencies)
        if kind == "llama3":
            few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            kept = np.interp(frequencies * original / math.tau, [few, many], [0, 1])
        elif kind == "yarn":
            kept = _kept_by_yarn(rope, head_dim)
            scale = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
            context = max(context, int(original * factor))
        frequencies *= kept + (1 - kept) / factor
    return Rotary(tuple(frequencies.astype(np.float32).tolist()), scale), context


def _rope_parameters(config: Config) -> tuple[str, Config]:
    """The type of scaling and its fields, from a config of transformers 4 or of transformers 5."""
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(field) or {}
    kind = str(isinstance(given, dict) and given.get("rope_type", given.get("type", "default")))
    if kind not in _FIELDS_BY_TYPE:
        raise not_implemented(field, given, f"; the types are {', '.join(_FIELDS_BY_TYPE)}")
    for name in given.keys() - {"type", "rope_type", "rope_theta", *_FIELDS_BY_TYPE[kind]}:
        if given[name] is not None and (name, given[name]) != ("partial_rotary_factor", 1):
            raise not_implemented(f"{field}.{name}", given[name])
    outside = {
        "rope_theta": config.get("rope_theta", 1e4),
        _ORIGINAL: config.get(_ORIGINAL, config.count("max_position_embeddings")),
    }
    return kind, Config(given, outside)


def _kept_by_yarn(rope: Config, head_dim: int) -> np.ndarray:
    turns = np.array([rope.number("beta_fast", 32), rope.number("beta_slow", 1)])
    wavelengths = np.log(rope.count(_ORIGINAL) / math.tau / turns)
    first, last = head_dim / 2 * wavelengths / math.log(rope.number("rope_theta"))
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return np.interp(np.arange(head_dim // 2), [first, max(last, first + 1e-3)], [1, 0])
