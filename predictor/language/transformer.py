"""The one decoder, as pure JAX functions.

Activations have a column for each token, so that a weight is the left side of its product. A CPU
then streams the weights as they lie, where it would copy a right side into another order first.
"""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from predictor.language import attention
from predictor.language.architecture import Architecture
from predictor.language.attention import Cache
from predictor.language.products import Array, Product, rows_of

State = tuple[Cache, Array]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "relu_squared": lambda x: jnp.square(jax.nn.relu(x)),
}


def embed(
    architecture: Architecture, weights: Mapping[str, Array], tokens: Array, positions: Array
) -> Array:
    """`tokens` and `positions` are [row, token], and a position of -1 is padding."""
    x = rows_of(weights, "embedding", tokens.ravel())
    if architecture.has_position_table:
        x += weights["positions"][jnp.maximum(positions, 0).ravel()]
    return x.T


def advance(
    architecture: Architecture,
    product: Product,
    weights: Mapping[str, Array],
    cache: Cache,
    x: Array,
    positions: Array,
    tables: Array,
) -> State:
    """Takes `x` through the layers, and writes its tokens into the cache.

    `tables` has each row's blocks. A layer's weights are named `LAYER/name`, or are rows of
    `*/name`. Layers that are alike and have all their weights in such stacks run as one loop.
    """
    a, (count, length) = architecture, positions.shape
    places = attention.places_of(positions, tables, product.platform)
    angles = positions[:, None, None, :, None] * np.array(a.frequencies, np.float32)
    cos, sin = (product.once(a.rotation_scale * each(angles)) for each in (jnp.cos, jnp.sin))
    forms = [
        (a.window * (n in a.windowed_layers), bool(a.frequencies) and n not in a.unrotated_layers)
        for n in range(a.layers)
    ]

    def one_layer(window: int, rotates: bool, layer: Array, state: State) -> State:
        own, (cache, x) = _of_layer(weights, layer), state
        qkv = product(own, "qkv", _norm(x, own["attention_norm"], a.epsilon))
        qkv = qkv.reshape(a.memory_heads, -1, a.head_width, count, length).transpose(3, 0, 1, 4, 2)
        queries, keys, values = jnp.split(qkv, [a.group, a.group + 1], 2)
        if a.norms_heads:
            queries = _norm(queries, own["query_norm"], a.epsilon, -1)
            keys = _norm(keys, own["key_norm"], a.epsilon, -1)
        if rotates:
            queries, keys = _rotate(queries, cos, sin), _rotate(keys, cos, sin)
        cache = attention.write(cache, layer, places, keys[:, :, 0], values[:, :, 0])
        mixed = attention.attend(
            a, cache, layer, window, places, queries, own.get("distance_bias"), product
        )
        x += product(own, "out", mixed.transpose(1, 2, 4, 0, 3).reshape(-1, count * length))

        wide = product(own, "up", _norm(x, own["mlp_norm"], a.epsilon))
        wide = wide.reshape(a.hidden, -1, count * length)
        active = _ACTIVATIONS[a.activation](wide[:, 0])
        x += product(own, "down", active * wide[:, 1] if a.is_gated else active)
        return cache, x

    state = cache, x
    if len(set(forms)) == 1 and all(name.startswith("*/") for name in weights):
        return jax.lax.fori_loop(0, a.layers, functools.partial(one_layer, *forms[0]), state)
    for layer, form in enumerate(forms):
        state = one_layer(*form, layer, state)
    return state


def logits_of(
    architecture: Architecture, product: Product, weights: Mapping[str, Array], hidden: Array
) -> Array:
    """A column for each of `hidden`."""
    hidden = _norm(hidden, weights["final_norm"], architecture.epsilon) * architecture.output_scale
    logits = product(weights, "embedding" if architecture.is_tied else "head", hidden)
    if architecture.is_tied and "head_bias" in weights:
        logits += weights["head_bias"][:, None]
    cap = architecture.logit_cap
    # Computed twice, they could round differently, and none would equal the greatest.
    return product.once(cap * jnp.tanh(logits / cap) if cap else logits)


def _of_layer(weights: Mapping[str, Array], layer: Array) -> dict[str, Array]:
    split = ((*name.partition("/"), weight) for name, weight in weights.items())
    return {
        name: weight.at[layer].get(wrap_negative_indices=False) if owner == "*" else weight
        for owner, _, name, weight in split
        if owner == "*" or int(owner) == layer
    }


def _norm(x: Array, scale: Array, epsilon: float, axis: int = 0) -> Array:
    scaled = x * jax.lax.rsqrt(jnp.square(x).mean(axis, keepdims=True) + epsilon)
    return scaled * (scale[:, None] if axis == 0 else scale)


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
