"""Chooses each row's next token on the device, and packs its inputs and results for the trip."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from predictor.backends.base import Array, Backend
from predictor.generation.constraints import words_for
from predictor.generation.requests import MOST_ALTERNATIVES, Request, Token

FIELDS = 12
_WHOLE_FIELDS = 8
ENTRIES_SHAPE = 3, 512
_NO_TOKEN = 2**31 - 1


class Draw(NamedTuple):
    """One token to choose, or to score."""

    request: Request
    position: int
    known: int = -1
    """The token to score, if it is the prompt's or a grammar forces it."""
    so_far: Sequence[int] = ()
    """The prompt and its continuation, where penalties need them."""
    banned: np.ndarray | None = None
    """A bit for each token that may not be chosen."""


def packed(draws: Sequence[Draw], rows: int, end: int) -> np.ndarray:
    fields = np.zeros((rows, FIELDS), np.int32)
    for row, (request, position, known, *_) in enumerate(draws):
        how = request.sampling
        seeds = (((how.seed >> bits) + 2**31) % 2**32 - 2**31 for bits in (0, 32))
        fields[row, :_WHOLE_FIELDS] = (
            known,
            position,
            request.alternatives,
            end,
            known < 0 and how.adjusts,
            how.top_k,
            *seeds,
        )
        if known < 0:
            reals = fields[row, _WHOLE_FIELDS:].view(np.float32)
            reals[:] = how.temperature, how.top_p, how.min_p, how.repetition_penalty - 1
    return fields


def banned_bits(draws: Sequence[Draw], rows: int, vocabulary: int) -> np.ndarray:
    bits = np.zeros((rows, words_for(vocabulary)), np.uint32)
    for row, draw in enumerate(draws):
        if draw.banned is not None:
            bits[row] = draw.banned
    return bits


def no_adjustments(rows: int, vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    """What to add to each logit, and which tokens the repetition penalty applies to."""
    return np.zeros((rows, vocabulary), np.float32), np.zeros((rows, vocabulary), bool)


def adjustment_entries(draws: Sequence[Draw], rows: int) -> list[np.ndarray]:
    """The tokens that penalties and biases apply to, in pieces of one shape for `adjust`.

    Their size follows the different tokens in a stream, and not the vocabulary.
    """
    listed = {
        row: _entries(draw)
        for row, draw in enumerate(draws)
        if draw.known < 0 and draw.request.sampling.adjusts
    }
    if not listed:
        return []
    fields, at_once = ENTRIES_SHAPE
    pieces = max(each.shape[1] for each in listed.values()) // at_once + 1
    entries = np.full((rows, fields, pieces * at_once), _NO_TOKEN, np.int32)
    for row, each in listed.items():
        entries[row, :, : each.shape[1]] = each
    return np.split(entries, pieces, 2)


def _entries(draw: Draw) -> np.ndarray:
    """Three rows: tokens, the bits of what is added to their logits, and whether they were seen."""
    how = draw.request.sampling
    counts = collections.Counter(draw.so_far[len(draw.request.prompt) :])
    added = {t: -how.presence_penalty - how.frequency_penalty * n for t, n in counts.items()}
    added |= {token: added.get(token, 0) + bias for token, bias in how.logit_bias.items()}
    seen = set(draw.so_far if how.repetition_penalty != 1 else ())
    tokens = list(added.keys() | seen)
    amounts = np.array([added.get(token, 0) for token in tokens], np.float32).view(np.int32)
    return np.array([tokens, amounts, [token in seen for token in tokens]], np.int32)


def adjust(added: Array, seen: Array, entries: Array) -> tuple[Array, Array]:
    """Writes one piece of `adjustment_entries` into the two arrays of `no_adjustments`."""
    tokens, amounts, were_seen = entries.swapaxes(0, 1)
    places = jnp.arange(len(tokens))[:, None], tokens
    return (
        added.at[places].set(amounts.view(jnp.float32), mode="drop"),
        seen.at[places].set(were_seen > 0, mode="drop"),
    )


def unpacked(results: np.ndarray, draws: Sequence[Draw]) -> list[Token]:
    half = results.shape[1] // 2
    ids, logprobs = results[: len(draws), :half], results.view(np.float32)[: len(draws), half:]
    return [
        Token(i[0], p[0], p[1], list(zip(i[2:], p[2:], strict=True))[: draw.request.alternatives])
        for draw, i, p in zip(draws, ids.tolist(), logprobs.tolist(), strict=True)
    ]


def sample(
    backend: Backend, columns: Array, fields: Array, added: Array, seen: Array, banned: Array
) -> Array:
    """For each column of logits, a row: the ids and then the log-probabilities of its token, the
    end and the best.

    No row's result depends on another's. The costly parts run only if some row wants them.
    """
    known, position, alternatives, end, adjusts, top_k, *seeds = fields[:, :_WHOLE_FIELDS].T
    temperature, top_p, min_p, repetition = fields[:, _WHOLE_FIELDS:].view(jnp.float32).T[..., None]
    is_drawn, (vocabulary, rows) = temperature > 0, columns.shape
    peak = backend.reduce_rows(jnp.maximum, columns)
    shifts = jnp.arange(32, dtype=jnp.uint32)

    def first_at(scores: Array, greatest: Array) -> Array:
        """Floats, since a CPU has no fast argmax."""
        ids = jnp.arange(vocabulary, dtype=jnp.float32)[:, None]
        ids = jnp.where(scores == greatest, ids, vocabulary - 1)
        return backend.reduce_rows(jnp.minimum, ids).astype(jnp.int32)

    def likeliest_allowed() -> Array:
        bits = backend.materialize(banned.T.ravel()).reshape(-1, 1, rows) >> shifts[:, None] & 1
        bits = backend.materialize(bits.astype(bool)).reshape(-1, rows)[:vocabulary]
        scores = backend.materialize(jnp.where(bits, -jnp.inf, columns))
        return first_at(scores, backend.reduce_rows(jnp.maximum, scores))

    def drawn() -> Array:
        logits, penalty = columns.T, jnp.where(seen, repetition + 1, 1)
        scores = jnp.where(logits > 0, logits / penalty, logits * penalty) + added
        bits = backend.materialize((banned[..., None] >> shifts & 1).astype(bool))
        scores = jnp.where(bits.reshape(rows, -1)[:, :vocabulary], -jnp.inf, scores)
        scaled = (scores - scores.max(1, keepdims=True)) / jnp.maximum(temperature, 1e-6)
        limit = top_k[:, None].astype(jnp.float32)
        scaled = _best(scaled, is_drawn & (limit > 0), lambda x: jnp.ones_like(x), limit)
        scaled = _best(scaled, is_drawn & (top_p < 1), jax.nn.softmax, top_p)
        scaled = jnp.where(scaled < jnp.log(min_p), -jnp.inf, scaled)
        keys = jax.random.wrap_key_data(jnp.stack(seeds, 1).view(jnp.uint32), impl="threefry2x32")
        keys = jax.vmap(jax.random.fold_in)(keys, position)
        noise = jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:], jnp.float32))(keys)
        return jnp.where(is_drawn, scaled + noise, scores).argmax(1)

    way = jnp.select([is_drawn.any() | adjusts.any(), banned.any(), (known < 0).any()], [3, 2, 1])
    ways = [lambda: known, lambda: first_at(columns, peak), likeliest_allowed, drawn]
    chosen = jax.lax.switch(way, ways)
    count = min(MOST_ALTERNATIVES, vocabulary)
    best = jax.lax.cond(
        alternatives.any(),
        lambda: jax.lax.top_k(columns.T, count)[1],
        lambda: jnp.zeros((rows, count), jnp.int32),
    )
    ids = jnp.column_stack([jnp.where(known < 0, chosen, known), end, best]).astype(jnp.int32)
    mass = backend.reduce_rows(jnp.add, columns, lambda rows: jnp.exp(rows - peak))
    logprobs = (jnp.take_along_axis(columns, ids.T, 0) - peak - jnp.log(mass)).T
    return jnp.concatenate([ids, logprobs.view(jnp.int32)], 1)


def _best(scores: Array, applies: Array, weigh: Array, wanted: Array) -> Array:
    """Keeps each row's fewest best scores that weigh `wanted`, with any ties. None is over 0.

    A sort of the vocabulary is slow everywhere, so the cut is found a bit at a time.
    """

    def cut() -> Array:
        # Floats that are not negative have the order of their bits.
        depths, weights = jnp.abs(scores).view(jnp.int32), weigh(scores)

        def next_bit(index: Array, depth: Array) -> Array:
            deeper = depth | (1 << (30 - index))
            above = jnp.where(depths < deeper, weights, 0).sum(1, keepdims=True)
            return jnp.where(above < wanted, deeper, depth)

        depth = jax.lax.fori_loop(0, 31, next_bit, jnp.zeros(wanted.shape, jnp.int32))
        return jnp.where(applies & (depths > depth), -jnp.inf, scores)

    return jax.lax.cond(applies.any(), cut, lambda: scores)
