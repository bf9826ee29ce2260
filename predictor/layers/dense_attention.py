"""Attention without the paged cache: an encoder's own, and a decoder's to its encoder.

The tokens of the hidden states are some rows of equal length, one row after another.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from predictor.backends.base import Array, AttentionConfig
from predictor.layers.attention import Attention
from predictor.layers.linear import Linear
from predictor.layers.module import Module, Split

_MASKED = -1e30
_MANY_QUERIES = 16
_RUNS = 16


@dataclasses.dataclass(frozen=True)
class DenseAttention(Module):
    """Each query attends to the keys of its row that a mask allows.

    A family's subclass says in `stored_as` what its checkpoints call the four projections.
    """

    config: AttentionConfig
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    o_proj: Linear

    @classmethod
    def of(
        cls,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        scale: float,
        bias: bool = True,
        key_bias: bool = True,
    ) -> "DenseAttention":
        config = AttentionConfig(
            num_heads=num_heads, num_kv_heads=num_heads, head_dim=head_dim, scale=scale
        )
        by_head, inner = Attention(config).by_query_head, num_heads * head_dim
        query = Linear(hidden_size, inner, bias, by_head(0))
        key = dataclasses.replace(query, bias=bias and key_bias)
        return cls(config, query, key, query, Linear(inner, hidden_size, bias, by_head(1)))

    def by_head(self, axis: int) -> Split:
        """For a weight that has a value for each head, such as a table of biases."""
        return Attention(self.config).by_query_head(axis)

    def keys_and_values(self, x: Array, rows: int) -> tuple[Array, Array]:
        """[row, head, token, head_dim] and [row, head, head_dim, token].

        In each, the last axis is the one that its product sums over.
        """
        keys = self._heads(self.k_proj(x), rows).swapaxes(2, 3)
        return keys, self._heads(self.v_proj(x), rows)

    def attend(
        self, x: Array, keys: Array, values: Array, mask: Array = None, bias: Array = None
    ) -> Array:
        """The output for the queries of `x`, which has as many rows as `keys`.

        `mask` is true where a query may look, and `bias` is added to the scores. Both are
        broadcast to [row, head, query, key].
        """
        queries = self._heads(self.q_proj(x) * self.config.scale, len(keys))
        materialize = self.context.backend.materialize
        # With the queries last, the softmax works on whole vectors of them, if there are enough.
        if by_key := queries.shape[-1] >= _MANY_QUERIES:
            scores = self._product("rhkd,rhdq->rhkq", keys, queries)
            mask, bias = jax.tree.map(
                lambda each: jnp.atleast_2d(each).swapaxes(-1, -2), (mask, bias)
            )
        else:
            scores = self._product("rhqd,rhkd->rhqk", queries.swapaxes(2, 3), keys)
        scores = scores if bias is None else scores + bias
        scores = scores if mask is None else jnp.where(mask, scores, _MASKED)
        if by_key:
            weights = materialize(jnp.exp(scores - self._over_keys(jnp.maximum, scores)))
            heads = self._product("rhdk,rhkq->rhdq", values, weights) / self._over_keys(
                jnp.add, weights
            )
        else:
            weights = materialize(jnp.exp(scores - materialize(scores.max(-1, keepdims=True))))
            heads = (
                self._product("rhdk,rhqk->rhdq", values, weights)
                / materialize(weights.sum(-1))[:, :, None]
            )
        return self.o_proj(heads.transpose(1, 2, 0, 3).reshape(-1, x.shape[1]))

    def __call__(self, x: Array, rows: int, mask: Array = None, bias: Array = None) -> Array:
        """Self-attention."""
        return self.attend(x, *self.keys_and_values(x, rows), mask, bias)

    def _heads(self, x: Array, rows: int) -> Array:
        """[row, head, head_dim, token]."""
        return x.reshape(-1, self.config.head_dim, rows, x.shape[1] // rows).transpose(2, 0, 1, 3)

    def _over_keys(self, operation: Any, x: Array) -> Array:
        """Reduces [row, head, key, query] to one key. Runs of keys are combined element-wise."""
        materialize = self.context.backend.materialize
        while (count := x.shape[2]) > 1:
            length = max(count // _RUNS, 1)
            *runs, rest = jnp.split(x, [length * (n + 1) for n in range(min(count, _RUNS))], 2)
            x = materialize(jnp.concatenate([functools.reduce(operation, runs), rest], 2))
        return x

    def _product(self, form: str, left: Array, right: Array) -> Array:
        backend = self.context.backend
        # An accelerator would otherwise round float32 to fewer bits.
        precision = jax.lax.Precision.HIGHEST if backend.dtype == "float32" else None
        operands = backend.materialize((left, right))
        return backend.materialize(jnp.einsum(form, *operands, precision=precision))
