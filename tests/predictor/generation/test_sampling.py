"""The device's choice of a token, against NumPy."""

import functools

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

from predictor.backends import CpuBackend
from predictor.generation import sampling
from predictor.generation.requests import Request, Sampling
from predictor.generation.sampling import Draw

LOGITS = np.random.default_rng(0).normal(0, 1.5, 40).astype("f")
sample = jax.jit(functools.partial(sampling.sample, CpuBackend("float32")))
adjust = jax.jit(sampling.adjust)


def adjustments(draws, rows, vocabulary):
    found = sampling.no_adjustments(rows, vocabulary)
    for entries in sampling.adjustment_entries(draws, rows):
        found = adjust(*found, entries)
    return found


def tokens(draws, logits=LOGITS):
    rows = np.tile(logits, (len(draws), 1))
    settings = sampling.packed(draws, len(draws), 7), *adjustments(draws, *rows.shape)
    banned = sampling.banned_bits(draws, *rows.shape)
    return sampling.unpacked(np.asarray(sample(rows.T, *settings, banned)), draws)


@pytest.mark.parametrize(
    "temperature, top_k, top_p",
    [(1, 0, 1), (0.6, 0, 1), (2, 5, 1), (1, 0, 0.7), (1.5, 10, 0.8), (1, 999, 0.999)],
)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_have_the_right_distribution(temperature, top_k, top_p, varied):
    order = np.argsort(-LOGITS)[: top_k or None]
    shares = scipy.special.softmax(LOGITS[order].astype(float) / temperature)
    kept = np.cumsum(shares) - shares < top_p
    how = Sampling(temperature, top_k, top_p, seed=-5)
    draws = [
        Draw(Request([0], sampling=how.nth(n * (varied == "seed"))), n * (varied != "seed"))
        for n in range(4000)
    ]
    counts = np.bincount([token.id for token in tokens(draws)], minlength=len(LOGITS))[order[kept]]
    assert counts.sum() == 4000
    assert scipy.stats.chisquare(counts, 4000 * shares[kept] / shares[kept].sum()).pvalue > 1e-3


@pytest.mark.parametrize("how", [Sampling(), Sampling(1, 1), Sampling(1, 0, 0), Sampling(1e-9)])
def test_at_each_limit_the_likeliest_is_taken(how):
    draws = [Draw(Request([0], sampling=how), position) for position in range(50)]
    assert {token.id for token in tokens(draws)} == {LOGITS.argmax()}


def test_logprobs_are_the_models_own():
    right = scipy.special.log_softmax(LOGITS)
    request = Request([0], sampling=Sampling(0.3, logit_bias={3: 100}), alternatives=4)
    chosen, scored = tokens([Draw(request, 1, -1, [0]), Draw(request, 1, 11)])
    assert (chosen.id, scored.id) == (3, 11)
    assert (chosen.logprob, scored.logprob, chosen.end_logprob) == pytest.approx(right[[3, 11, 7]])
    assert [token for token, _ in chosen.alternatives] == list(np.argsort(-LOGITS)[:4])


@pytest.mark.parametrize(
    "penalty, logits, expected",
    [
        # The prompt is [0], and 1, 1 and 2 have been generated.
        ({"presence_penalty": 1}, [2.5, 3, 3, 0], 0),
        ({"presence_penalty": 1}, [1, 3.1, 3, 0], 1),
        ({"frequency_penalty": 1}, [1, 3.1, 3, 0], 2),
        ({"repetition_penalty": 2}, [3, 3, 3, 1.6], 3),
        ({"repetition_penalty": 2}, [-1, -1, -1, -1.9], 3),
        ({"logit_bias": {1: -100}}, [0, 9, 1, 0], 2),
    ],
)
def test_penalties_count_what_they_should(penalty, logits, expected):
    penalised, plain = (
        Draw(Request([0], sampling=Sampling(**how)), 4, -1, [0, 1, 1, 2]) for how in (penalty, {})
    )
    found = tokens([penalised, plain], np.array(logits, "f"))
    assert [token.id for token in found] == [expected, np.argmax(logits)]


def test_penalties_reach_every_token_of_a_long_stream_and_no_other():
    text = np.random.default_rng(0).integers(0, 3000, 2500).tolist()
    how = Sampling(
        presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=2, logit_bias={2999: 3}
    )
    draws = [Draw(Request([1]), 1, -1, [1]), Draw(Request(text[:900], sampling=how), 0, -1, text)]
    added, seen = map(np.asarray, adjustments(draws, 4, 3000))
    counts = np.bincount(text[900:], minlength=3000)
    right = -0.5 * (counts > 0) - 0.25 * counts + 3 * (np.arange(3000) == 2999)
    assert len(sampling.adjustment_entries(draws, 4)) > 1
    assert added[1].tolist() == right.tolist() and set(np.flatnonzero(seen[1])) == set(text)
    assert not added[[0, 2, 3]].any() and not seen[[0, 2, 3]].any()


def test_min_p_leaves_out_what_is_much_less_likely_than_the_best():
    shares = scipy.special.softmax(LOGITS / 1.5)
    draws = [Draw(Request([0], sampling=Sampling(1.5, min_p=0.3)), n) for n in range(4000)]
    kept = np.flatnonzero(shares >= 0.3 * shares.max())
    assert 2 < len(kept) < 30 and {token.id for token in tokens(draws)} == set(kept)


@pytest.mark.parametrize("how", [Sampling(), Sampling(1, 1), Sampling(logit_bias={33: 100})])
def test_a_banned_token_is_not_chosen_and_other_rows_are_free(how):
    order, request = np.argsort(-LOGITS), Request([0], sampling=how)
    is_banned = np.isin(np.arange(64), [*order[:5], 33])
    banned = np.packbits(is_banned, bitorder="little").view(np.uint32)
    masked, free = tokens([Draw(request, 1, -1, [0], banned), Draw(Request([0]), 1)])
    assert (masked.id, free.id) == (next(t for t in order if not is_banned[t]), order[0])
    assert masked.logprob == pytest.approx(scipy.special.log_softmax(LOGITS)[masked.id])
