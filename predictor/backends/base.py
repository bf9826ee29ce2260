"""What a backend does, and the arrays that it is given.

Hidden states are [features, tokens] everywhere, so that a weight is the left side of its product
and is read in the order in which it is stored.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

Array = Any

BLOCK_SIZE = 64
"""The tokens in one block of the KV cache."""


class Batch(NamedTuple):
    """One flat array of tokens from many streams.

    Each stream has one row, which is a run of neighbouring tokens: a piece of a prompt, a draft,
    or the one token of a step. Rows of one token come first. Unused rows are empty and come last.
    """

    tokens: Array
    positions: Array
    """Each token's position in its stream, or -1 for padding."""
    rows: Array
    """Each token's row."""
    row_starts: Array
    """The index of each row's first token, and then the number of tokens in all."""
    block_tables: Array
    """[row, nth]: the blocks of the cache that hold each row's stream."""


class KVCache(NamedTuple):
    """The keys and values of some layers. Both are [block, layer, KV head, ...].

    The order of the last two axes, and the type, are the backend's choice.
    """

    keys: Array
    values: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    """Multiplies the product of a query and a key."""
    sliding_window: int | None = None
    soft_cap: float | None = None
    """Scores are squeezed by tanh to lie within this distance of 0."""
    sink: float | None = None
    """A score that every query also gives to no token at all."""

    @property
    def group_size(self) -> int:
        """The query heads that share one KV head."""
        return self.num_heads // self.num_kv_heads

    def kv_copies(self, chips: int) -> int:
        """Where there are more chips than KV heads, this many share each head's queries."""
        return min(max(chips // self.num_kv_heads, 1), self.group_size)

    def on_each_of(self, chips: int) -> "AttentionConfig":
        """The heads of one chip, with the heads of zeros that make all chips' shares equal."""
        copies = self.kv_copies(chips)
        kv_heads = math.ceil(self.num_kv_heads * copies / chips)
        heads = kv_heads * math.ceil(self.group_size / copies)
        return dataclasses.replace(self, num_heads=heads, num_kv_heads=kv_heads)


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """Products, attention and the cache's layout. The methods that take arrays are pure JAX."""

    dtype: str
    """How matrices are stored: one of the values of --dtype. Sums are always made in float32."""

    name: ClassVar[str]
    prompt_sizes: ClassVar[tuple[int, ...]]
    """The sizes of batch, in tokens and rising, that are worth compiling for reading prompts."""
    pack_sizes: ClassVar[tuple[int, ...]] = (32, 128, 256)
    """The same for the sources and targets of a model with an encoder and a decoder. Short ones are
    packed up to the last size, and a longer one is padded to a multiple of that."""
    plans_ahead: ClassVar[bool] = True
    """Whether the host should start the next step before it has the tokens of this one."""
    free_tokens: ClassVar[int] = 128
    """A product of up to this many tokens costs little more than one of a single token."""

    @property
    def matrix_dtype(self) -> str:
        """The type of a matrix's array. uint16 stands for bfloat16, as `widened` says."""
        return self.dtype

    @property
    def sliced_dtype(self) -> str:
        """The same for a matrix of which only some rows are read at a time."""
        return self.dtype

    def row_length(self, in_features: int) -> int:
        """That of a matrix which is whole on one chip. Zeros fill the end of each of its rows."""
        return in_features

    @abc.abstractmethod
    def matmul(self, weight: Array, scales: Array | None, x: Array) -> Array:
        """`weight @ x` in float32. An int8 weight comes with a scale for each of its rows."""

    @abc.abstractmethod
    def cache_layout(self, config: AttentionConfig, layers: int, blocks: int) -> KVCache:
        """The shapes and types of a cache, as `jax.ShapeDtypeStruct`s."""

    @abc.abstractmethod
    def plan_attention(self, config: AttentionConfig, batch: Batch) -> Any:
        """Whatever `attention` needs to know of a batch. Layers with one config share it."""

    @abc.abstractmethod
    def attention(
        self,
        config: AttentionConfig,
        plan: Any,
        cache: KVCache,
        layer: Array,
        qkv: tuple[Array, Array, Array],
        distance_bias: Array | None,
    ) -> tuple[KVCache, Array]:
        """Stores the batch's keys and values, and lets each token attend to its stream so far.

        Queries, keys, values and the result are [KV head, token, head of the group, head_dim],
        where keys and values have a group of one. `distance_bias` is [head, distance], and its
        last column also serves all greater distances.
        """

    def materialize(self, x: Array) -> Array:
        """Marks values that are read many times, and so should be computed only once."""
        return x

    def transposed(self, x: Array) -> Array:
        """`x.T`, for values that are then read many times."""
        return x.T

    def reduce_rows(
        self, operation: Any, x: Array, terms: Callable[[Array], Array] = jnp.asarray
    ) -> Array:
        """`operation.reduce(terms(x))`, for `jnp.add` or the like and an array of very many rows.

        `terms` treats each row alike, and may be given some of the rows at a time.
        """
        return operation.reduce(terms(x))

    def compiler_options(self, is_mostly_prompts: bool = False) -> Mapping[str, Any]:
        """For a program. A batch of more tokens than there are streams is mostly prompts."""
        return {}

    def loops_over_layers(self, tokens: int, in_features: int) -> bool:
        """Whether a batch of this size should run its layers as a loop over stacked weights."""
        return False

    def host_allocator(self, size: int, arrays: int) -> Callable[[Sequence[int], Any], np.ndarray]:
        """Makes the host arrays that a checkpoint's weights, of `size` bytes, are put in."""
        return np.empty

    def prepare_cache(self, array: Array) -> None:  # noqa: B027
        """Is given each array of a new cache, before its first use."""


def widened(x: Array) -> Array:
    """Stored values as float32.

    uint16 holds the bits of bfloat16. On a CPU, XLA would widen a whole array of that type to take
    a part of it.
    """
    if x.dtype == jnp.uint16:
        return (x.astype(jnp.uint32) << 16).view(jnp.float32)
    return x.astype(jnp.float32)
