"""Feed-forward layers, and the activations by Hugging Face's names."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from predictor.backends.base import Array
from predictor.layers.linear import Linear
from predictor.layers.module import Module, Parameter, Split

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # JAX's own goes by erfc, which is several times the work.
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "tanh": jnp.tanh,
}


@dataclasses.dataclass(frozen=True)
class GatedMLP(Module):
    """Stored as `gate_proj`, `up_proj` and `down_proj`. The first two run as one product."""

    gate_up_proj: Linear
    down_proj: Linear
    activation: str

    @classmethod
    def of(
        cls, hidden_size: int, intermediate_size: int, activation: str, bias: bool = False
    ) -> "GatedMLP":
        return cls(
            Linear(hidden_size, 2 * intermediate_size, bias, Split(0, intermediate_size)),
            Linear(intermediate_size, hidden_size, bias, Split(1, intermediate_size)),
            activation,
        )

    def parameters(self) -> dict[str, Parameter]:
        found = super().parameters()
        for kind, fused in self.gate_up_proj.parameters().items():
            half = fused.shape[0] // 2, *fused.shape[1:]
            sources = {f"gate_proj.{kind}": half, f"up_proj.{kind}": half}
            found[f"gate_up_proj.{kind}"] = fused.made_of(sources, interleave)
        return found

    def __call__(self, x: Array) -> Array:
        both = self.gate_up_proj(x).reshape(-1, 2, x.shape[1])
        return self.down_proj(ACTIVATIONS[self.activation](both[:, 0]) * both[:, 1])


def interleave(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    """Each unit's two rows lie side by side, so that a split keeps them on one chip."""
    return np.stack([gate, up], 1).reshape(-1, *gate.shape[1:])


def soft_cap(x: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(x / cap) if cap else x
