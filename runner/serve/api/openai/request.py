"""Reads the body of a request in OpenAI's API. Every field is honoured or refused."""

import array
import dataclasses
import hashlib
import json
import random
from collections.abc import Mapping, Sequence
from typing import Any

from heartbeat.errors import BadInputError, excerpt
from predictor.language.prompts import Prompt, Tokenizer
from predictor.language.requests import MOST_ALTERNATIVES, Request, Sampling
from predictor.text.messages import Messages, checked_messages
from runner.serve.api.tf_serving import predict as json_request
from runner.serve.errors import ParameterError, RequestError
from runner.serve.settings import Limits

_MOST_CHOICES = 1024
_MOST_STOPS = 16
_LONGEST_STOP = 256
_MOST_BIASES = 1024
_USUAL_MAX_TOKENS = 16
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "a string"}
_KINDS |= {dict: "an object"}
# Fields that are not offered, with the values at which they ask for nothing.
_HARMLESS: dict[str, list[Any]] = {
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none"],
    "tools": [[]],
}


class _Fields:
    """Each is taken once, so that what is left over is known. A null is no value."""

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
    """For each prompt."""
    template: Request
    """All but the prompt and the end tokens."""
    ignores_ends: bool
    echoes: bool
    has_logprobs: bool
    streams: bool
    streams_usage: bool

    @property
    def size(self) -> int:
        """Its characters and ids, which tell how long reading them will take."""
        return sum(map(len, self.prompts)) + sum(
            len(m["content"]) + 64 for m in self.messages or ()
        )

    def tokenised(self, tokenizer: Tokenizer) -> list[Prompt]:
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


def read(
    is_chat: bool, body: bytes, headers: Mapping[bytes, bytes], limits: Limits
) -> CompletionRequest:
    if type(given := json_request.loads(body, limits)) is not dict:
        raise RequestError("the body must be a JSON object")
    fields, messages, prompts, echoes = _Fields(given), None, [], False
    choices = fields.count("n", 1, 1, _MOST_CHOICES)
    if is_chat:
        try:
            messages = checked_messages(fields.raw("messages"))
        except BadInputError as error:
            raise ParameterError("messages", str(error)) from None
        lengths = {fields.count(name, None, 1) for name in ("max_tokens", "max_completion_tokens")}
        if len(lengths := lengths - {None}) > 1:
            raise ParameterError("max_tokens", "max_tokens and max_completion_tokens differ")
        max_tokens, has_logprobs = min(lengths, default=None), fields.take("logprobs", bool, False)
        alternatives = fields.count("top_logprobs", 0, 0, MOST_ALTERNATIVES)
        if alternatives and not has_logprobs:
            raise ParameterError("top_logprobs", "top_logprobs needs logprobs to be true")
    else:
        prompts, echoes = _prompts(fields.raw("prompt")), fields.take("echo", bool, False)
        max_tokens = fields.count("max_tokens", _USUAL_MAX_TOKENS, 0)
        alternatives = fields.count("logprobs", None, 0, MOST_ALTERNATIVES)
        has_logprobs = alternatives is not None
        if fields.take("best_of", int, choices) != choices:
            raise ParameterError("best_of", "best_of is supported only where it equals n")
        if len(prompts) * choices > _MOST_CHOICES:
            raise ParameterError("prompt", f"a request may have {_MOST_CHOICES} choices at most")
    streams, options = fields.take("stream", bool, False), fields.take("stream_options", dict, {})
    if options and not streams:
        raise ParameterError("stream_options", "stream_options needs stream to be true")
    template = Request(
        *((), max_tokens, _sampling(fields)),
        stop=_stops(fields.raw("stop", [])),
        alternatives=alternatives or 0,
        scored_from=1 if echoes and has_logprobs else None,
        continues_text=not is_chat,
        cache_salt=_cache_salt(fields),
    )
    stream_options = _Fields({f"stream_options.{name}": value for name, value in options.items()})
    asked = CompletionRequest(
        *(fields.take("model", str, ""), messages, prompts, choices, template),
        *(fields.take("ignore_eos", bool, False), echoes, has_logprobs, streams),
        stream_options.take("stream_options.include_usage", bool, False),
    )
    fields.require_none_left()
    stream_options.require_none_left()
    return asked


def _cache_salt(fields: _Fields) -> str:
    """Requests share cached prefixes only if they agree in all three of these fields."""
    parts = [fields.take(name, str, "") for name in ("user", "safety_identifier", "cache_salt")]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest() if any(parts) else ""


def _prompts(given: Any) -> list[Any]:
    def is_one(prompt: Any) -> bool:
        return type(prompt) is str or (type(prompt) is list and set(map(type, prompt)) == {int})

    prompts = [given] if is_one(given) else given
    if not (type(prompts) is list and prompts and all(map(is_one, prompts))):
        raise ParameterError(
            "prompt", "prompt must be a string, a list of ids, or a list of either"
        )
    try:
        # Unpickling a long list would hold the server's interpreter as long as parsing it.
        return [each if type(each) is str else array.array("i", each) for each in prompts]
    except OverflowError:
        raise ParameterError("prompt", "prompt has an id that is outside any vocabulary") from None


def _sampling(fields: _Fields) -> Sampling:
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
