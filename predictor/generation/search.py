"""What Lingvo's `DecodeIds` gives with one beam, worked out from a greedy completion.

It follows the likeliest tokens, tries ending at every step, and keeps the ending with the best
score for its length. So it may stop before the model would.
"""

import itertools
from collections.abc import Sequence

from predictor.generation.requests import Beam, Request, Token

_LENGTH_POWER = 0.8


def request_for(prompt: Sequence[int], steps: int, eos: int) -> Request:
    return Request(prompt, steps, ends=[eos], is_search=True)


def score_of(logprob: float, length: int) -> float:
    """Of a continuation with `length` tokens before its end."""
    return logprob / ((length + 5) / 5) ** _LENGTH_POWER


def best_ending(tokens: Sequence[Token], eos: int) -> Beam:
    before = itertools.accumulate((token.logprob for token in tokens), initial=0.0)
    scores = [
        score_of(so_far + token.end_logprob, length)
        for length, (token, so_far) in enumerate(zip(tokens, before, strict=False))
    ]
    length = scores.index(max(scores))
    return Beam([*(token.id for token in tokens[:length]), eos], scores[length])
