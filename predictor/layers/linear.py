"""Products with a matrix: linear layers, and the embeddings that may double as an output layer."""

import dataclasses

import jax.numpy as jnp

from predictor.backends.base import Array, widened
from predictor.layers.module import Module, Parameter, Split


@dataclasses.dataclass(frozen=True)
class Linear(Module):
    in_features: int
    out_features: int
    bias: bool = False
    split: Split | None = None

    def own_parameters(self) -> dict[str, Parameter]:
        weight = Parameter((self.out_features, self.in_features), is_matrix=True, split=self.split)
        by_output = self.split if self.split and self.split.axis == 0 else None
        bias = Parameter((self.out_features,), split=by_output)
        return {"weight": weight} | ({"bias": bias} if self.bias else {})

    def __call__(self, x: Array) -> Array:
        y = self.context.backend.matmul(self.weights["weight"], self.weights.get("weight_scale"), x)
        if update := self.weights.get("adapter"):
            y = update(x, y)
        return y + self.weights["bias"][:, None] if self.bias else y


@dataclasses.dataclass(frozen=True)
class Embedding(Module):
    """A row for each token. A model with an untied output layer has a second one for that."""

    vocab_size: int
    hidden_size: int

    def own_parameters(self) -> dict[str, Parameter]:
        shape = self.vocab_size, self.hidden_size
        return {"weight": Parameter(shape, is_matrix=True, split=Split(0, self.vocab_size))}

    def __call__(self, tokens: Array) -> Array:
        rows = widened(self.weights["weight"][tokens])[:, : self.hidden_size]
        scales = self.weights.get("weight_scale")
        return (rows if scales is None else rows * scales[tokens, None]).T

    def logits(self, x: Array) -> Array:
        return self.context.backend.matmul(
            self.weights["weight"], self.weights.get("weight_scale"), x
        )


@dataclasses.dataclass(frozen=True)
class PositionEmbedding(Module):
    max_positions: int
    hidden_size: int

    def own_parameters(self) -> dict[str, Parameter]:
        return {"weight": Parameter((self.max_positions, self.hidden_size))}

    def __call__(self, positions: Array) -> Array:
        return self.weights["weight"][jnp.maximum(positions, 0)].T
