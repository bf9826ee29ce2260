"""POST /v1/completions"""

import array
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from predictor.generation.requests import MOST_ALTERNATIVES, Token
from predictor.seq2seq.answers import NO_SAMPLING
from runner.serve.api.openai.fields import read_fields
from runner.serve.api.openai.request import MOST_CHOICES, CompletionRequest, completion_request
from runner.serve.api.openai.response import ChoicesResponse, Json, token_text
from runner.serve.errors import ParameterError
from runner.serve.settings import Limits

_DEFAULT_MAX_TOKENS = 16


def read(body: bytes, headers: Mapping[bytes, bytes], limits: Limits) -> CompletionRequest:
    fields = read_fields(body, limits)
    choices = fields.count("n", 1, 1, MOST_CHOICES)
    prompts, echoes = _prompts(fields.raw("prompt")), fields.take("echo", bool, False)
    has_max_tokens = "max_tokens" in fields
    max_tokens = fields.count("max_tokens", _DEFAULT_MAX_TOKENS, 0)
    alternatives = fields.count("logprobs", None, 0, MOST_ALTERNATIVES)
    if fields.take("best_of", int, choices) != choices:
        raise ParameterError("best_of", "best_of is supported only where it equals n")
    if len(prompts) * choices > MOST_CHOICES:
        raise ParameterError("prompt", f"a request may have {MOST_CHOICES} choices at most")
    request = completion_request(
        fields, choices, max_tokens, alternatives, prompts=prompts, echoes=echoes
    )
    return dataclasses.replace(request, has_max_tokens=has_max_tokens)


def as_search(request: CompletionRequest) -> CompletionRequest:
    """For a model with an encoder, whose generation config says all that the request does not."""
    for name, is_asked in (
        ("temperature", request.sampling.get("temperature")),
        ("logprobs", request.has_logprobs),
        ("echo", request.echoes),
        ("ignore_eos", request.ignores_ends),
        ("stop_token_ids", request.template.ends),
        ("max_tokens", request.template.max_tokens == 0),
    ):
        if is_asked:
            raise ParameterError(name, f"this value of {name} is not supported: {NO_SAMPLING}")
    most = request.template.max_tokens if request.has_max_tokens else None
    template = dataclasses.replace(request.template, max_tokens=most)
    return dataclasses.replace(
        request, template=template, sampling={**request.sampling, "temperature": 0.0}
    )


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


class TextResponse(ChoicesResponse):
    id_prefix, object_name, chunk_name = "cmpl-", "text_completion", "text_completion"

    @functools.cached_property
    def _echoes(self) -> dict[int, tuple[str, list[int]]]:
        return {}

    def _choice(self, index: int, part: slice, reason: str | None) -> Json:
        shows_prompt = self._request.shows_ids and not part.start
        ids = self._prompts[index // self._request.choices].ids
        return self._text(index, part) | ({"prompt_token_ids": list(ids)} if shows_prompt else {})

    def _text(self, index: int, part: slice) -> Json:
        completion, prompt = self._completions[index], self._prompts[index // self._request.choices]
        echo, echo_offsets = self._echo(index // self._request.choices)
        text = ("" if part.start else echo) + "".join(completion.texts[part])
        if not self._request.has_logprobs:
            return {"text": text, "logprobs": None}
        tokens: list[Token | None] = [*completion.tokens[part]]
        ids = [token.id for token in completion.tokens[part]]
        offsets = [len(echo) + offset for offset in completion.offsets[part]]
        if self._request.echoes and not part.start:
            # Nothing comes before the first token, so it has no probability.
            tokens, ids = [None, *completion.prompt_tokens, *tokens], [*prompt.ids, *ids]
            offsets = [*echo_offsets, *offsets]
        logprobs = {
            "tokens": list(map(self._spelling, ids)),
            "token_logprobs": [token and token.logprob for token in tokens],
            "top_logprobs": [token and self._alternatives(token) for token in tokens],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _echo(self, number: int) -> tuple[str, list[int]]:
        """What is echoed of a prompt, and the offsets of its tokens if they are wanted."""
        prompt = self._prompts[number]
        if not self._request.echoes:
            return "", []
        if prompt.text and not self._request.has_logprobs:
            return prompt.text, []
        if number not in self._echoes:
            self._echoes[number] = self._tokenizer.echo(prompt)
        return self._echoes[number]

    def _alternatives(self, token: Token) -> dict[str, float]:
        found: dict[str, float] = {}
        for other, logprob in (*token.alternatives, (token.id, token.logprob)):
            found.setdefault(self._spelling(other), logprob)
        return found

    def _spelling(self, token: int) -> str:
        return token_text(self._tokenizer.codec.bytes_of(token))
