"""Greedy and beam search, as transformers' `generate` does them. Nothing here touches a device.

A search is a Python generator. It yields a `Source` to have it encoded, and then a `Step` for each
token. The engine sends each result back, and so can put many searches in one batch.
"""

import dataclasses
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from predictor.seq2seq.config import GenerationConfig, Ids

T = TypeVar("T")


class Source(NamedTuple):
    """What the encoder is to read. The reply is the log-probability of each token of `target`."""

    inputs: np.ndarray
    """Ids, or one window of a spectrogram."""
    target: Ids = ()
    """Its first token starts the decoder, and gets no log-probability."""


class Step(NamedTuple):
    """The reply has, for each beam, its likeliest next tokens with their log-probabilities."""

    beams: Sequence[Ids]
    parents: Sequence[int] = (0,)
    """For each beam, the index of the one in the last step that it continues."""
    ban: Callable[[Ids, np.ndarray], None] | None = None
    """Marks, in a row of booleans, the tokens that may not follow a beam."""
    prefers_timestamps: bool = False
    """Whether text is banned where all timestamps together are likelier than any other token."""


Search = Generator[Source | Step, Any, T]


class Hypothesis(NamedTuple):
    tokens: Ids
    """With the decoder's first tokens."""
    logprobs: tuple[float, ...] = ()
    """One for each token that was chosen."""
    score: float = 0.0

    @property
    def chosen(self) -> Ids:
        return self.tokens[len(self.tokens) - len(self.logprobs) :]


@dataclasses.dataclass(frozen=True)
class Rules:
    """What may follow `prefix`."""

    config: GenerationConfig
    prefix: Ids
    max_length: int

    prefers_timestamps = False

    def ban(self, tokens: Ids, banned: np.ndarray) -> None:
        config, length, begin = self.config, len(tokens), len(self.prefix)
        found = list(config.suppress_tokens)
        if length == begin + (begin == 1 and bool(config.forced_bos)):
            found += config.begin_suppress_tokens
        if length < (begin + config.min_new_tokens if config.min_new_tokens else config.min_length):
            found += config.ends
        found += (w[-1] for w in config.bad_words if tokens[length + 1 - len(w) :] == w[:-1])
        if size := config.no_repeat_ngram_size:
            last, ends = tokens[length + 1 - size :], range(size - 1, length)
            found += (tokens[end] for end in ends if tokens[end + 1 - size : end] == last)
        if found:
            banned[found] = True

    def forced(self, length: int) -> Ids:
        """The only tokens that may follow a beam of this length, if there are such."""
        if length + 1 == self.max_length and self.config.forced_eos:
            return self.config.forced_eos
        return self.config.forced_bos if length == 1 else ()


def search(rules: Rules) -> Search[list[Hypothesis]]:
    """The finished hypotheses, best first. A beam search divides each score by a length penalty."""
    config, prefix = rules.config, rules.prefix
    if config.num_beams == 1:
        # Greedy search is a search with one beam that stops at its first ending.
        config = dataclasses.replace(config, early_stopping=True, length_penalty=0.0)
    width, penalty = config.num_beams, config.length_penalty
    for length in range(1, len(prefix)):
        yield Step([prefix[:length]])
    running, parents, most = [Hypothesis(prefix)], [0], rules.max_length - len(prefix)
    finished: list[Hypothesis] = []
    for count in range(1, most + 1):
        beams = [each.tokens for each in running]
        found = yield Step(beams, parents, rules.ban, rules.prefers_timestamps)
        if forced := rules.forced(len(beams[0])):
            found = [[(token, 0.0) for token in forced]] * len(beams)
        candidates = [
            (running[parent].score + logprob, parent, token, logprob)
            for parent, own in enumerate(found)
            for token, logprob in own
            if logprob > -math.inf
        ]
        candidates.sort(key=lambda each: -each[0])
        before, running, parents = running, [], []
        for rank, (score, parent, token, logprob) in enumerate(candidates[: config.candidates]):
            grown = (*before[parent].tokens, token), (*before[parent].logprobs, logprob)
            if token in config.ends or count == most:
                finished += [Hypothesis(*grown, score / count**penalty)] * (rank < width)
            elif len(running) < width:
                running.append(Hypothesis(*grown, score))
                parents.append(parent)
        finished = sorted(finished, key=lambda each: -each.score)[:width]
        if not running:
            return finished or before
        if len(finished) == width:
            hoped_length = most if config.early_stopping == "never" and penalty > 0 else count
            may_improve = running[0].score / hoped_length**penalty > finished[-1].score
            if config.early_stopping is True or not may_improve:
                break
    return finished
