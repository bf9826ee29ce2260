"""The programs of an encoder and a decoder, and the order in which they are called.

Each is of one layer or one end of the model, so compiling takes no longer for a deep model.
Sources are packed end to end into one row, and so are the targets that are scored. A step reads
both its own past and its source from the paged cache, so no program is compiled for their lengths.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from heartbeat.errors import ModelError
from predictor.backends.base import BLOCK_SIZE, Array, Backend, Batch, KVCache
from predictor.backends.paged_attention import PagedAttention
from predictor.engines.pjrt.runtime import Runtime
from predictor.generation.module_runner import ModuleRunner
from predictor.layers.dense_attention import DenseAttention
from predictor.layers.module import Module, weights_under
from predictor.layers.seq2seq_lm import Layer, Seq2SeqLM
from predictor.seq2seq.config import Ids
from predictor.seq2seq.search import Source

_QUERIES_AT_ONCE = 256
_COPIES_AT_ONCE = 64

Caches = list[KVCache]
"""One for each layer of the decoder."""


class NotFiniteError(ModelError):
    def __init__(self, *_: object) -> None:
        super().__init__("the model's logits are not finite; its weights may have diverged")


class Weights(NamedTuple):
    """As each program takes them."""

    ends: dict[str, Array]
    encoder: list[dict[str, Array]]
    decoder: list[dict[str, Array]]


class Encoded(NamedTuple):
    """A pack of sources."""

    states: Array
    segments: np.ndarray
    """The source of each token."""
    is_finite: Array


class Ranking(NamedTuple):
    """How a checkpoint's next tokens are ranked."""

    candidates: int
    renormalizes: bool
    first_timestamp: int


@dataclasses.dataclass
class StepInputs:
    """A row for each beam. A `place` is a position, or -1 for padding, and then a block table."""

    tokens: np.ndarray
    places: np.ndarray
    source_places: np.ndarray
    """With the last position of the source, from which all of it can be seen."""
    banned: np.ndarray
    prefers_timestamps: np.ndarray

    @classmethod
    def blank(cls, model: Seq2SeqLM, rows: int) -> "StepInputs":
        def places(positions: int) -> np.ndarray:
            found = np.zeros((rows, 1 + blocks_for(positions)), np.int32)
            found[:, 0] = -1
            return found

        tables = places(model.max_positions), places(model.max_source_positions)
        banned = np.zeros((rows, model.vocab_size), bool)
        return cls(np.zeros(rows, np.int32), *tables, banned, np.zeros(rows, bool))


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def padded_length(tokens: int, sizes: Sequence[int]) -> int:
    """That of a pack. `sizes` are a backend's `pack_sizes`."""
    return next((each for each in sizes if each >= tokens), -(-tokens // sizes[-1]) * sizes[-1])


class Programs:
    """Call it inside `translated()`. A method that is given the cache replaces the items in it.

    Given `weight_specs` and `cache_specs` for arrays, a method only compiles what it would run.
    """

    def __init__(self, model: Seq2SeqLM, backend: Backend, runtime: Runtime) -> None:
        self.pack_sizes = backend.pack_sizes
        self._model = model
        self._runner = ModuleRunner.of(model, backend, runtime)
        self._place = self._runner.placement
        self._encoder_layer, self._decoder_layer = (
            stack.layers.items[0] for stack in (model.encoder, model.decoder)
        )
        self._compiled: dict[Any, Any] = {}

    def put(self, weights: Iterable[tuple[str, np.ndarray]]) -> Weights:
        return self._grouped(self._runner.put(weights))

    def weight_specs(self) -> Weights:
        return self._grouped(self._place.end_specs())

    def cache_specs(self, blocks: int) -> Caches:
        layout = self._place.backend.cache_layout(self._model.attention, 1, blocks)
        one = KVCache(*(self._place.spec(each.shape, each.dtype) for each in layout))
        return [one] * len(self._model.decoder.layers.items)

    def new_cache(self, blocks: int) -> Caches:
        def zeros(spec: Any) -> Array:
            blank = np.broadcast_to(np.zeros((), spec.dtype), spec.shape)
            array = jax.device_put(blank, spec.sharding).block_until_ready()
            self._place.backend.prepare_cache(array)
            return array

        return jax.tree.map(zeros, self.cache_specs(blocks))

    def encode(
        self,
        weights: Weights,
        cache: Caches,
        sources: Sequence[Source],
        tables: Sequence[list[int]],
    ) -> Encoded:
        """Stores each source's keys and values in the blocks of its table, if that has any."""
        model, run = self._model, self._run
        if model.num_mel_bins:
            inputs, positions = sources[0].inputs, np.arange(model.max_source_positions, dtype="i")
            segments = np.zeros_like(positions)
        else:
            inputs, positions, segments = self._packed([each.inputs for each in sources])
        x = run(_embed_source, model, weights.ends, inputs, positions)
        bias = weights.ends.get("encoder.position_bias.weight")
        for own in weights.encoder:
            x = run(_encode, self._encoder_layer, own, x, segments, bias)
        encoded, is_finite = run(_finish_encoding, model, weights.ends, x)
        if any(tables):
            places = np.full((len(positions), 2), -1, np.int32)
            for segment, table in enumerate(tables):
                if table:
                    nth, offsets = np.divmod(positions[segments == segment], BLOCK_SIZE)
                    places[segments == segment] = np.stack([offsets, np.take(table, nth)], 1)
            for n, own in enumerate(weights.decoder):
                cache[n] = run(
                    _store_source, self._decoder_layer, own, cache[n], encoded, places, donated=(0,)
                )
        return Encoded(encoded, segments, is_finite)

    def score(
        self, weights: Weights, encoded: Encoded, targets: Sequence[Ids]
    ) -> list[list[float]]:
        """The log-probabilities of each source's labels, if it has any. Raises NotFiniteError."""
        logprobs = np.zeros(0)
        if any(targets):
            tokens, positions, segments = self._packed([each[:-1] for each in targets])
            x = self._run(_embed, self._model, weights.ends, tokens, positions)
            fixed = segments, weights.ends.get("decoder.position_bias.weight"), *encoded[:2]
            for own in weights.decoder:
                x = self._run(_decode, self._decoder_layer, own, x, *fixed)
            labels = self._packed([each[1:] for each in targets])[0]
            logprobs = np.asarray(self._run(_logprobs, self._model, weights.ends, x, labels))
        # The cache takes no NaN, so a step would not notice one in a source.
        if not (encoded.is_finite and np.isfinite(logprobs).all()):
            raise NotFiniteError
        ends = np.cumsum([len(each[1:]) for each in targets])
        return [each.tolist() for each in np.split(logprobs, ends)[:-1]]

    def step(
        self, weights: Weights, cache: Caches, inputs: StepInputs, ranking: Ranking
    ) -> tuple[Array, Array]:
        """For each row, the log-probabilities of its best next tokens, and those tokens."""
        run = functools.partial(self._run, is_step=True)
        places = jax.device_put((inputs.places, inputs.source_places), self._place.sharding())
        x = run(_embed, self._model, weights.ends, inputs.tokens, inputs.places[:, 0])
        bias = weights.ends.get("decoder.position_bias.weight")
        for n, own in enumerate(weights.decoder):
            cache[n], x = run(
                _step, self._decoder_layer, own, cache[n], x, *places, bias, donated=(0,)
            )
        limits = inputs.banned, inputs.prefers_timestamps
        return run(_best_tokens, self._model, weights.ends, x, *limits, ranking=ranking)

    def copy(self, weights: Weights, cache: Caches, pairs: Sequence[tuple[int, int]]) -> None:
        """Copies the first block of each pair into the second."""
        for start in range(0, len(pairs), _COPIES_AT_ONCE):
            some, padded = pairs[start:][:_COPIES_AT_ONCE], np.full((_COPIES_AT_ONCE, 2), -1, "i")
            padded[: len(some)] = some
            for n, own in enumerate(weights.decoder):
                cache[n] = self._run(
                    _copy, self._decoder_layer, own, cache[n], padded, donated=(0,)
                )

    def _run(
        self,
        function: Callable[..., Any],
        module: Module,
        weights: Mapping[str, Any],
        *arguments: Any,
        **options: Any,
    ) -> Any:
        key = function, *(getattr(each, "shape", None) for each in arguments), *options.values()
        if key not in self._compiled:
            self._compiled[key] = self._runner.program(
                function, module, weights, *arguments, **options
            )
        program = self._compiled[key]
        if isinstance(next(iter(weights.values())), jax.ShapeDtypeStruct):
            return program.out_info
        return program(weights, *arguments)

    def _grouped(self, weights: Mapping[str, Array]) -> Weights:
        def layers(side: str) -> list[dict[str, Array]]:
            count = len(getattr(self._model, side).layers.items)
            return [weights_under(weights, f"{side}.layers.{n}") for n in range(count)]

        ends = {name: each for name, each in weights.items() if ".layers." not in name}
        return Weights(ends, layers("encoder"), layers("decoder"))

    def _packed(self, rows: Sequence[Any]) -> np.ndarray:
        """The tokens end to end, their positions and their rows. Padding is in row -1."""
        size = padded_length(sum(map(len, rows)), self.pack_sizes)
        packed, start = np.zeros((3, size), np.int32), 0
        packed[2] = -1
        for index, row in enumerate(rows):
            own = packed[:, start : (start := start + len(row))]
            own[0], own[1], own[2] = row, np.arange(len(row)), index
        return packed


def _embed_source(model: Seq2SeqLM, source: Array, positions: Array) -> Array:
    return model.embed_source(source, positions)


def _embed(model: Seq2SeqLM, tokens: Array, positions: Array) -> Array:
    return model.embed(tokens, positions)


def _encode(layer: Layer, x: Array, segments: Array, bias: Array | None) -> Array:
    return layer(x, lambda attention, x: _attend(attention, x, segments, x, segments, bias))


def _finish_encoding(model: Seq2SeqLM, x: Array) -> tuple[Array, Array]:
    x = model.encoder.finish(x)
    return x, jnp.isfinite(x).all()


def _decode(
    layer: Layer, x: Array, segments: Array, bias: Array | None, encoded: Array, sources: Array
) -> Array:
    return layer(
        x,
        lambda attention, x: _attend(attention, x, segments, x, segments, bias, is_causal=True),
        lambda attention, x: _attend(attention, x, segments, encoded, sources),
    )


def _attend(
    attention: DenseAttention,
    x: Array,
    segments: Array,
    seen: Array,
    seen_segments: Array,
    bias: Array | None = None,
    is_causal: bool = False,
) -> Array:
    """Each token of `x` attends to those of `seen` in its own segment."""
    keys, values = attention.keys_and_values(seen, 1)
    length = x.shape[1]
    # The scores of a few queries at a time stay in a processor's cache.
    size = next(each for each in range(_QUERIES_AT_ONCE, 0, -1) if not length % each)

    def some(start: Array) -> Array:
        own, own_segments = (
            jax.lax.dynamic_slice_in_dim(a, start, size, -1) for a in (x, segments)
        )
        offsets = jnp.arange(len(seen_segments)) - (start + jnp.arange(size))[:, None]
        mask, added = own_segments[:, None] == seen_segments, None
        if bias is not None:
            reach = bias.shape[1] // 2
            added = bias[:, offsets.clip(-reach, reach) + reach]
        return attention.attend(
            own, keys, values, mask & (offsets <= 0) if is_causal else mask, added
        )

    if size == length:
        return some(0)
    return jax.lax.map(some, jnp.arange(0, length, size)).swapaxes(0, 1).reshape(-1, length)


def _logprobs(model: Seq2SeqLM, x: Array, labels: Array) -> Array:
    backend = model.context.backend
    logits = backend.materialize(model.logits(x))
    peak = backend.reduce_rows(jnp.maximum, logits)
    mass = backend.reduce_rows(jnp.add, logits, lambda rows: jnp.exp(rows - peak))
    return jnp.take_along_axis(logits, labels[None], 0)[0] - peak - jnp.log(mass)


def _plan(attention: DenseAttention, places: Array) -> Any:
    """For a batch in which every row has one token."""
    positions, rows = places[:, 0], jnp.arange(len(places))
    starts = jnp.minimum(jnp.arange(len(places) + 1), (positions >= 0).sum())
    batch = Batch(rows, positions, rows, starts, places[:, 1:])
    return attention.context.backend.plan_attention(attention.config, batch)._replace(tiles={})


def _by_head(attention: DenseAttention, x: Array) -> Array:
    """[head, token, head_dim]."""
    by_token = attention.context.backend.transposed(x)
    return by_token.reshape(len(by_token), -1, attention.config.head_dim).swapaxes(0, 1)


def _store(attention: DenseAttention, cache: KVCache, x: Array, plan: Any) -> KVCache:
    backend: Any = attention.context.backend
    keys, values = (_by_head(attention, each(x)) for each in (attention.k_proj, attention.v_proj))
    return backend.store(cache, 0, plan, keys, values)


def _store_source(layer: Layer, cache: KVCache, encoded: Array, places: Array) -> KVCache:
    assert layer.cross_attention
    return _store(layer.cross_attention, cache, encoded, _plan(layer.cross_attention, places))


def _step(
    layer: Layer, cache: KVCache, x: Array, places: Array, source_places: Array, bias: Array | None
) -> tuple[KVCache, Array]:
    backend: Any = layer.context.backend

    def read(attention: DenseAttention, x: Array, plan: Any, by_distance: Array = None) -> Array:
        queries = _by_head(attention, attention.q_proj(x))[:, :, None]
        heads = PagedAttention(backend, attention.config, cache, 0, by_distance)(plan, queries)
        return attention.o_proj(heads.transpose(0, 2, 3, 1).reshape(-1, x.shape[1]))

    def to_self(attention: DenseAttention, x: Array) -> Array:
        nonlocal cache
        cache = _store(attention, cache, x, plan := _plan(attention, places))
        return read(attention, x, plan, None if bias is None else bias[:, bias.shape[1] // 2 :: -1])

    x = layer(x, to_self, lambda attention, x: read(attention, x, _plan(attention, source_places)))
    return cache, x


def _best_tokens(
    model: Seq2SeqLM, x: Array, banned: Array, prefers_timestamps: Array, ranking: Ranking
) -> tuple[Array, Array]:
    backend = model.context.backend
    logits = backend.materialize(backend.materialize(model.logits(x)).T.ravel())
    logits = logits.reshape(banned.shape)
    allowed = jnp.where(banned, -jnp.inf, logits)
    if zero := ranking.first_timestamp:
        is_time = jax.nn.logsumexp(allowed[:, zero:], 1) > allowed[:, :zero].max(1)
        is_text = jnp.arange(model.vocab_size) < zero
        allowed = jnp.where((prefers_timestamps & is_time)[:, None] & is_text, -jnp.inf, allowed)
    best, tokens = jax.lax.top_k(allowed, min(ranking.candidates, model.vocab_size))
    total = jax.nn.logsumexp(allowed if ranking.renormalizes else logits, 1, keepdims=True)
    return best - total, tokens


def _copy(layer: Layer, cache: KVCache, pairs: Array) -> KVCache:
    def copy(index: Array, cache: KVCache) -> KVCache:
        source, target = pairs[index]
        return KVCache(
            *(jax.lax.dynamic_update_index_in_dim(a, a[source], target, 0) for a in cache)
        )

    return jax.lax.fori_loop(0, (pairs[:, 0] >= 0).sum(), copy, cache)
