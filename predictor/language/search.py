"""What Lingvo's `DecodeIds` gives with one beam, worked out from a greedy completion.

It follows the likeliest tokens, tries ending at every step, and keeps the ending with the best
score for its length. So it may stop before the model would.
"""

import itertools

from predictor.language.batches import Beam
from predictor.language.completion import Completion
from predictor.language.prompts import Prompt, Tokenizer
from predictor.language.requests import Request

_LENGTH_POWER = 0.8


def request_for(prompt: Prompt, steps: int, tokenizer: Tokenizer) -> Request:
    return Request(prompt.ids, steps, ends=[tokenizer.vocabulary.eos])


def score_of(logprob: float, length: int) -> float:
    """Of a continuation with `length` tokens before its end."""
    return logprob / ((length + 5) / 5) ** _LENGTH_POWER


def beam_of(completion: Completion, tokenizer: Tokenizer) -> Beam:
    tokens = completion.tokens
    before = itertools.accumulate((token.logprob for token in tokens), initial=0.0)
    scores = [
        score_of(so_far + token.end_logprob, length)
        for length, (token, so_far) in enumerate(zip(tokens, before, strict=False))
    ]
    length = scores.index(max(scores))
    return Beam([*completion.ids[:length], tokenizer.vocabulary.eos], scores[length])
