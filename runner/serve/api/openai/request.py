"""What the requests of OpenAI's routes share. Every field is either honoured or refused."""

import dataclasses
import hashlib
import json
import random
from collections.abc import Sequence
from typing import Any

from heartbeat.errors import BadInputError, excerpt
from predictor.generation.requests import Request, Sampling
from predictor.text.messages import Messages
from predictor.text.tokenizer import Prompt, Tokenizer
from runner.serve.api import json_body
from runner.serve.errors import ParameterError, RequestError
from runner.serve.settings import Limits

MOST_CHOICES = 1024
_MOST_STOPS = 16
_LONGEST_STOP = 256
_MOST_BIASES = 1024
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "a string"}
_KINDS |= {dict: "an object"}
# Unsupported fields, each with the values that ask for nothing and so are accepted.
_HARMLESS: dict[str, list[Any]] = {
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none"],
    "tools": [[]],
}


class Fields:
    """A request's fields. Reading one removes it, so the unknown ones remain. Null means absent."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._left = {name: value for name, value in given.items() if value is not None}

    def raw(self, name: str, default: Any = None) -> Any:
        return self._left.pop(name, default)

    def take(self, name: str, kind: type, default: Any = None) -> Any:
        if (value := self.raw(name)) is None:
            return default
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise ParameterError(name, f"{name} must be {_KINDS[kind]}")
        return value

    def count(self, name: str, default: int | None, least: int, most: int = 2**31) -> Any:
        value = self.take(name, int, default)
        if value is not None and not least <= value <= most:
            raise ParameterError(name, f"{name} must be from {least} to {most}")
        return value

    def require_none_left(self) -> None:
        for name, value in self._left.items():
            if value not in _HARMLESS.get(name, ()):
                raise ParameterError(excerpt(name, 60), f"'{excerpt(name, 60)}' is not supported")


@dataclasses.dataclass(frozen=True)
class CompletionRequest:
    model: str
    messages: Messages | None
    prompts: Sequence[str | Sequence[int]]
    choices: int
    """The number of completions for each prompt."""
    template: Request
    """The settings that the completions share: all but the prompt and the end tokens."""
    ignores_ends: bool
    echoes: bool
    has_logprobs: bool
    streams: bool
    streams_usage: bool

    @property
    def size(self) -> int:
        """The number of characters and ids in the prompts, which is the cost of tokenizing."""
        return sum(map(len, self.prompts)) + sum(
            len(m["content"]) + 64 for m in self.messages or ()
        )

    def tokenized(self, tokenizer: Tokenizer) -> list[Prompt]:
        if self.messages:
            return [tokenizer.from_messages(self.messages)]
        # Ids are taken as they are, with no start token.
        return [
            tokenizer.from_exact_text(each) if isinstance(each, str) else Prompt("", each)
            for each in self.prompts
        ]

    def requests(self, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> list[Request]:
        how, ends = self.template.sampling, () if self.ignores_ends else tokenizer.vocabulary.ends
        samplings = list(map(how.nth, range(self.choices)))
        return [
            dataclasses.replace(self.template, prompt=prompt.ids, sampling=sampling, ends=ends)
            for prompt in prompts
            for sampling in samplings
        ]


def read_fields(body: bytes, limits: Limits) -> Fields:
    if type(given := json_body.loads(body, limits)) is not dict:
        raise RequestError("the body must be a JSON object")
    return Fields(given)


def completion_request(
    fields: Fields,
    choices: int,
    max_tokens: int | None,
    alternatives: int | None,
    messages: Messages | None = None,
    prompts: Sequence[str | Sequence[int]] = (),
    echoes: bool = False,
) -> CompletionRequest:
    """Reads the fields that chat and text completions share, and refuses any that are left.

    `alternatives` is None if the caller wants no log-probabilities.
    """
    has_logprobs = alternatives is not None
    streams, options = fields.take("stream", bool, False), fields.take("stream_options", dict, {})
    if options and not streams:
        raise ParameterError("stream_options", "stream_options needs stream to be true")
    template = Request(
        *((), max_tokens, _sampling(fields)),
        stop=_stops(fields.raw("stop", [])),
        alternatives=alternatives or 0,
        scored_from=1 if echoes and has_logprobs else None,
        continues_text=messages is None,
        cache_salt=_cache_salt(fields),
    )
    stream_options = Fields({f"stream_options.{name}": value for name, value in options.items()})
    request = CompletionRequest(
        *(fields.take("model", str, ""), messages, prompts, choices, template),
        *(fields.take("ignore_eos", bool, False), echoes, has_logprobs, streams),
        stream_options.take("stream_options.include_usage", bool, False),
    )
    fields.require_none_left()
    stream_options.require_none_left()
    return request


def _cache_salt(fields: Fields) -> str:
    """Requests share cached prefixes only if they agree in all three of these fields."""
    parts = [fields.take(name, str, "") for name in ("user", "safety_identifier", "cache_salt")]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest() if any(parts) else ""


def _sampling(fields: Fields) -> Sampling:
    sampling = Sampling(temperature=1.0, seed=fields.take("seed", int, random.getrandbits(63)))
    penalties = "presence_penalty", "frequency_penalty", "repetition_penalty"
    for name in ("temperature", "top_p", "top_k", *penalties):
        value: Any = fields.take(name, int if name == "top_k" else float, getattr(sampling, name))
        # Other servers write "no limit" as -1.
        value = 0 if (name, value) == ("top_k", -1) else value
        try:
            sampling = dataclasses.replace(sampling, **{name: value})
        except BadInputError as error:
            raise ParameterError(name, str(error)) from None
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
    return dataclasses.replace(sampling, logit_bias={int(k): bias for k, bias in biases.items()})


def _stops(given: Any) -> Sequence[str]:
    stops = given if type(given) is list else [given]
    if len(stops) > _MOST_STOPS or not all(
        type(stop) is str and 0 < len(stop) <= _LONGEST_STOP for stop in stops
    ):
        raise ParameterError(
            "stop", f"stop must be up to {_MOST_STOPS} strings of 1 to {_LONGEST_STOP} characters"
        )
    return stops
