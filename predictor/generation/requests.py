"""What a language model is asked, and what it gives for each token."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from heartbeat.errors import BadInputError, ContextError

MOST_ALTERNATIVES = 20
_USUAL_MAX_TOKENS = 256
# Odd and large, so that the draws of neighbouring seeds do not meet.
_SEED_STRIDE = 0x9E3779B97F4A7C15


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Penalties and biases apply first, then the temperature, `top_k`, `top_p` and `min_p`."""

    temperature: float = 0.0
    """0 takes the likeliest token."""
    top_k: int = 0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """These two count generated tokens."""
    repetition_penalty: float = 1.0
    """This counts the prompt's too."""
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    seed: int = 0
    """With a token's position, it decides that token's draw."""
    min_p: float = 0.0
    """A token is left out if it is less likely than this share of the likeliest."""

    def __post_init__(self) -> None:
        for name, least, most in (
            ("temperature", 0, 2),
            ("top_k", 0, 2**31 - 1),
            ("top_p", 0, 1),
            ("min_p", 0, 1),
            ("presence_penalty", -2, 2),
            ("frequency_penalty", -2, 2),
            ("repetition_penalty", 0.01, 100),
        ):
            if not least <= getattr(self, name) <= most:
                raise BadInputError(f"{name} must be from {least} to {most}")

    def nth(self, number: int) -> "Sampling":
        """For one of several draws from the same seed. The first, 0, is as it is."""
        return dataclasses.replace(self, seed=self.seed + number * _SEED_STRIDE)

    @property
    def adjusts(self) -> bool:
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty - 1
        return any(penalties) or bool(self.logit_bias)


@dataclasses.dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int | None = None
    """None: until the context is full."""
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    ends: Collection[int] = ()
    """The tokens that end it."""
    stop: Sequence[str] = ()
    alternatives: int = 0
    """How many of the likeliest tokens to list at each position."""
    scored_from: int | None = None
    """The first token of the prompt whose log-probability is wanted. At least 1."""
    continues_text: bool = True
    """False where the answer is a text of its own, as in a chat."""
    is_search: bool = False
    """Whether the answer is that of Lingvo's `DecodeIds`, which may end before the model would."""
    cache_salt: str = ""
    """A cached prefix is reused only by requests that have the same salt."""
    grammar: str | None = None
    """An llguidance grammar. The answer keeps to it, and stops as soon as nothing may follow."""
    min_tokens: int = 0
    """Until it has this many, neither `ends` nor `stop` ends it. A finished grammar does."""
    skip_special_tokens: bool = False
    """Whether special tokens are left out of the answer's text."""

    @property
    def read(self) -> Sequence[int]:
        """The tokens that go through the model. The last is only needed to continue the prompt."""
        return self.prompt if self.max_tokens != 0 else self.prompt[:-1] or self.prompt

    def room(self, vocabulary: int, context: int) -> int:
        """The most tokens that it may get. Raises BadInputError if the model cannot take it."""
        size, wanted = len(self.prompt), 1 if self.max_tokens is None else self.max_tokens
        if not size:
            raise BadInputError("the prompt has no tokens")
        if len(self.read) + wanted > context:
            raise ContextError(
                f"the prompt has {size} tokens and {wanted} more are asked for, but the model's "
                f"context, within --cache_mib, holds {context}"
            )
        most = context - size if self.max_tokens is None else self.max_tokens
        if not 0 <= self.min_tokens <= most:
            raise BadInputError(f"min_tokens must be from 0 to {most}, the most that it may get")
        for token in (min(self.prompt), max(self.prompt), *self.sampling.logit_bias):
            if not 0 <= token < vocabulary:
                raise BadInputError(
                    f"the id {token} is outside the vocabulary, 0 to {vocabulary - 1}"
                )
        return most


def usual_max_tokens(prompt_tokens: int, context: int) -> int:
    """For a job that was given no limit."""
    return max(min(_USUAL_MAX_TOKENS, context - prompt_tokens), 1)


class Token(NamedTuple):
    """Its log-probabilities are the model's own, before any setting of `Sampling`."""

    id: int
    logprob: float
    end_logprob: float
    """What the model's end token had in its place."""
    alternatives: Sequence[tuple[int, float]]


class Beam(NamedTuple):
    """One whole answer to a prompt."""

    ids: Sequence[int]
    score: float
    text: str | None = None
    """Where it is not simply that of `ids`."""
    finish_reason: str | None = None
