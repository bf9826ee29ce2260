"""Normalisation of hidden states, and of the heads of queries and keys."""

import dataclasses

import jax
import jax.numpy as jnp

from predictor.backends.base import Array
from predictor.layers.module import Module, Parameter


@dataclasses.dataclass(frozen=True)
class RMSNorm(Module):
    size: int
    eps: float
    offset: float = 0.0
    """Is added to the stored weight."""

    def own_parameters(self) -> dict[str, Parameter]:
        return {"weight": Parameter((self.size,), neutral=1 - self.offset)}

    def __call__(self, x: Array, axis: int = 0) -> Array:
        """`axis` is 0 for hidden states, and -1 for heads."""
        weight = self.weights["weight"] + self.offset if self.offset else self.weights["weight"]
        normed = x * jax.lax.rsqrt(jnp.square(x).mean(axis, keepdims=True) + self.eps)
        return normed * (weight[:, None] if axis == 0 else weight)


@dataclasses.dataclass(frozen=True)
class LayerNorm(Module):
    size: int
    eps: float

    def own_parameters(self) -> dict[str, Parameter]:
        return {"weight": Parameter((self.size,), neutral=1), "bias": Parameter((self.size,))}

    def __call__(self, x: Array) -> Array:
        centred = x - x.mean(0)
        normed = centred * jax.lax.rsqrt(jnp.square(centred).mean(0) + self.eps)
        return normed * self.weights["weight"][:, None] + self.weights["bias"][:, None]
