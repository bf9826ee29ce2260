"""POST /v1/chat/completions"""

import collections
import functools
from collections.abc import Mapping

from predictor.generation.requests import MOST_ALTERNATIVES
from predictor.text.reply import Kind, ReplyParser
from runner.serve.api.openai.chat_input import read_chat
from runner.serve.api.openai.fields import read_fields
from runner.serve.api.openai.request import MOST_CHOICES, CompletionRequest, completion_request
from runner.serve.api.openai.response import ChoicesResponse, Json, new_id, token_text
from runner.serve.errors import ParameterError
from runner.serve.settings import Limits


def read(body: bytes, headers: Mapping[bytes, bytes], limits: Limits) -> CompletionRequest:
    fields = read_fields(body, limits)
    choices = fields.count("n", 1, 1, MOST_CHOICES)
    chat = read_chat(fields)
    lengths = {fields.count(name, None, 1) for name in ("max_tokens", "max_completion_tokens")}
    if len(lengths := lengths - {None}) > 1:
        raise ParameterError("max_tokens", "max_tokens and max_completion_tokens differ")
    max_tokens, has_logprobs = min(lengths, default=None), fields.take("logprobs", bool, False)
    alternatives = fields.count("top_logprobs", 0, 0, MOST_ALTERNATIVES)
    if alternatives and not has_logprobs:
        raise ParameterError("top_logprobs", "top_logprobs needs logprobs to be true")
    return completion_request(
        fields, choices, max_tokens, alternatives if has_logprobs else None, chat
    )


class ChatResponse(ChoicesResponse):
    id_prefix, object_name, chunk_name = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _has_begun = False

    @functools.cached_property
    def _parsers(self) -> dict[int, ReplyParser]:
        return collections.defaultdict(functools.partial(ReplyParser, self._form))

    def _envelope(self, choices: list[Json]) -> Json:
        shows_prompt, self._has_begun = self._request.shows_ids and not self._has_begun, True
        ids = {"prompt_token_ids": self._prompts[0].ids} if shows_prompt else {}
        return super()._envelope(choices) | ids

    def _choice(self, index: int, part: slice, reason: str | None) -> Json:
        message = self._message(index, part, is_last=bool(reason))
        has_called = reason == "stop" and self._parsers[index].calls
        return {
            "delta" if self._request.streams else "message": message,
            "logprobs": self._logprobs(index, part) if self._request.has_logprobs else None,
            "finish_reason": "tool_calls" if has_called else reason,
        }

    def _message(self, index: int, part: slice, is_last: bool) -> Json:
        parser, texts = self._parsers[index], self._completions[index].texts[part]
        # In a stream, more of a call's arguments is a call with only its index.
        latest, calls = parser.calls - 1, {}
        written: dict[Kind, str] = collections.defaultdict(str)
        for kind, text in parser.add(texts, is_last):
            if kind is Kind.CALL:
                latest, function = latest + 1, {"name": text, "arguments": ""}
                calls[latest] = {"id": new_id("call_"), "type": "function", "function": function}
            elif kind is Kind.ARGUMENTS:
                call: Json = calls.setdefault(latest, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text
            else:
                written[kind] += text
        message: Json = {} if part.start else {"role": "assistant"}
        message["content"] = written[Kind.CONTENT] or (None if parser.calls else "")
        if written[Kind.REASONING]:
            message["reasoning_content"] = written[Kind.REASONING]
        if calls:
            numbered = [{"index": number, **call} for number, call in calls.items()]
            message["tool_calls"] = numbered if self._request.streams else list(calls.values())
        return message

    def _logprobs(self, index: int, part: slice) -> Json:
        def entry(token: int, logprob: float) -> Json:
            spelt = self._tokenizer.codec.bytes_of(token)
            return {"token": token_text(spelt), "logprob": logprob, "bytes": list(spelt)}

        completion = self._completions[index]
        content = [
            entry(t.id, t.logprob) | {"top_logprobs": [entry(*each) for each in t.alternatives]}
            for t in completion.tokens[part]
            if t.id not in completion.request.ends
        ]
        return {"content": content}

    def _usage(self) -> Json:
        reasoned = sum(parser.reasoning_tokens for parser in self._parsers.values())
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": reasoned}}
