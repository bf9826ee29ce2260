"""What the requests of OpenAI's routes that generate text share."""

import dataclasses
import hashlib
import json
import random
from collections.abc import Mapping, Sequence
from typing import Any

from predictor.generation.defaults import default_sampling
from predictor.generation.requests import Request, Sampling
from predictor.text.chat_template import Ending
from predictor.text.reply import ReplyForm
from predictor.text.reply_grammar import constrains, reply_grammar
from predictor.text.tokenizer import Prompt, Tokenizer
from runner.serve.api.openai.chat_input import ChatInput
from runner.serve.api.openai.fields import Fields, blaming
from runner.serve.api.openai.structured import Constraint, read_constraint
from runner.serve.errors import ParameterError

MOST_CHOICES = 1024
_MOST_STOPS = 16
_LONGEST_STOP = 256
_MOST_BIASES = 1024
_MOST_STOP_IDS = 64


@dataclasses.dataclass(frozen=True)
class CompletionRequest:
    model: str
    chat: ChatInput | None
    prompts: Sequence[str | Sequence[int]]
    choices: int
    """The number of completions for each prompt."""
    template: Request
    """The settings that the completions share, and that do not depend on the checkpoint."""
    sampling: Mapping[str, Any]
    """The fields of `Sampling` that the caller set. The checkpoint gives the others."""
    constraint: Constraint | None
    ignores_ends: bool
    echoes: bool
    has_logprobs: bool
    shows_ids: bool
    streams: bool
    streams_usage: bool
    repeated: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The fields that the response gives back as they came."""
    has_max_tokens: bool = True
    """False where `template` has only the route's default."""

    @property
    def size(self) -> int:
        """The number of characters and ids in the prompts, which is the cost of tokenizing."""
        return self.chat.size if self.chat else sum(map(len, self.prompts))

    @property
    def has_grammar(self) -> bool:
        return bool(self.constraint or (self.chat and constrains(self.chat.tools)))

    def tokenized(self, tokenizer: Tokenizer) -> list[Prompt]:
        if self.chat:
            return [self.chat.prompt(tokenizer)]
        # Ids are taken as they are, with no start token.
        return [
            tokenizer.from_exact_text(each) if isinstance(each, str) else Prompt("", each)
            for each in self.prompts
        ]

    def reply_form(self, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> ReplyForm:
        return self.chat.reply_form(prompts[0], tokenizer) if self.chat else ReplyForm()

    def requests(self, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> list[Request]:
        """This is slow if it `has_grammar`."""
        if max(self.template.ends, default=0) >= (size := tokenizer.vocabulary.size):
            raise ParameterError("stop_token_ids", f"the vocabulary's ids are 0 to {size - 1}")
        form, codec = self.reply_form(prompts, tokenizer), tokenizer.codec
        grammar = self.constraint.grammar() if self.constraint else None
        if self.chat:
            with blaming("tools"):
                grammar = reply_grammar(form, self.chat.tools, grammar, codec.id_of)
        # The parser has to see its tags.
        skips = self.template.skip_special_tokens and set(form.tags).isdisjoint(codec.specials)
        ends = {*self.template.ends, *(() if self.ignores_ends else tokenizer.vocabulary.ends)}
        shared = dataclasses.replace(
            self.template, ends=frozenset(ends), grammar=grammar, skip_special_tokens=skips
        )
        how = dataclasses.replace(default_sampling(tokenizer.generation_config), **self.sampling)
        samplings = list(map(how.nth, range(self.choices)))
        return [
            dataclasses.replace(shared, prompt=prompt.ids, sampling=sampling)
            for prompt in prompts
            for sampling in samplings
        ]


def completion_request(
    fields: Fields,
    choices: int,
    max_tokens: int | None,
    alternatives: int | None,
    chat: ChatInput | None = None,
    prompts: Sequence[str | Sequence[int]] = (),
    echoes: bool = False,
    format_field: str = "response_format",
) -> CompletionRequest:
    """Reads the fields that the routes share, and refuses any that are left.

    `alternatives` is None if the caller wants no log-probabilities.
    """
    has_logprobs, streams = alternatives is not None, fields.take("stream", bool, False)
    if fields.open("stream_options") and not streams:
        raise ParameterError("stream_options", "stream_options needs stream to be true")
    template = Request(
        *((), max_tokens),
        ends=_stop_ids(fields.take("stop_token_ids", list, [])),
        stop=_stops(fields.raw("stop", [])),
        alternatives=alternatives or 0,
        scored_from=1 if echoes and has_logprobs else None,
        continues_text=chat is None or chat.ending is Ending.CONTINUE,
        cache_salt=_cache_salt(fields),
        min_tokens=fields.count("min_tokens", 0, 0, 2**31 if max_tokens is None else max_tokens),
        skip_special_tokens=fields.take("skip_special_tokens", bool, False),
    )
    request = CompletionRequest(
        *(fields.take("model", str, ""), chat, prompts, choices, template, _sampling(fields)),
        constraint=read_constraint(fields, format_field),
        ignores_ends=fields.take("ignore_eos", bool, False),
        echoes=echoes,
        has_logprobs=has_logprobs,
        shows_ids=fields.take("return_token_ids", bool, False),
        streams=streams,
        streams_usage=fields.take("stream_options.include_usage", bool, False),
    )
    fields.require_none_left()
    if request.ignores_ends and request.has_grammar:
        raise ParameterError("ignore_eos", "an answer that must have a form cannot ignore its end")
    return request


def _cache_salt(fields: Fields) -> str:
    """Requests share cached prefixes only if they agree in all three of these fields."""
    parts = [fields.take(name, str, "") for name in ("user", "safety_identifier", "cache_salt")]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest() if any(parts) else ""


def _sampling(fields: Fields) -> dict[str, Any]:
    given = {"seed": fields.take("seed", int, random.getrandbits(63))}
    penalties = "presence_penalty", "frequency_penalty", "repetition_penalty"
    for name in ("temperature", "top_p", "top_k", "min_p", *penalties):
        if (value := fields.take(name, int if name == "top_k" else float)) is not None:
            # Other servers write "no limit" as -1.
            given[name] = 0 if (name, value) == ("top_k", -1) else value
            with blaming(name):
                Sampling(**given)
    biases = fields.take("logit_bias", dict, {})
    if len(biases) > _MOST_BIASES or not all(
        key.isascii()
        and key.isdigit()
        and len(key) < 10
        and type(bias) in (int, float)
        and abs(bias) <= 100
        for key, bias in biases.items()
    ):
        raise ParameterError(
            "logit_bias", f"logit_bias must give up to {_MOST_BIASES} ids a number from -100 to 100"
        )
    return given | {"logit_bias": {int(key): bias for key, bias in biases.items()}}


def _stop_ids(given: list[Any]) -> Sequence[int]:
    if len(given) > _MOST_STOP_IDS or not all(type(each) is int and each >= 0 for each in given):
        raise ParameterError("stop_token_ids", f"stop_token_ids must be up to {_MOST_STOP_IDS} ids")
    return given


def _stops(given: Any) -> Sequence[str]:
    stops = given if type(given) is list else [given]
    if len(stops) > _MOST_STOPS or not all(
        type(stop) is str and 0 < len(stop) <= _LONGEST_STOP for stop in stops
    ):
        raise ParameterError(
            "stop", f"stop must be up to {_MOST_STOPS} strings of 1 to {_LONGEST_STOP} characters"
        )
    return stops
