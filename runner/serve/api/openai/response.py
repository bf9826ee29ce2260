"""Writes the bodies and the events of OpenAI's API."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from heartbeat.errors import ContextError
from predictor.language.completion import Completion
from predictor.language.prompts import Prompt, Tokenizer
from predictor.language.requests import Token
from runner.serve.api.openai.request import CompletionRequest
from runner.serve.errors import Code, ParameterError, code_of, message_of

LAST_EVENT = b"data: [DONE]\n\n"
_CODES = {
    Code.UNAUTHENTICATED: "invalid_api_key",
    Code.NOT_FOUND: "model_not_found",
    Code.RESOURCE_EXHAUSTED: "rate_limit_exceeded",
}

Json = dict[str, Any]


def error(cause: Exception) -> bytes:
    code = code_of(cause)
    details = {
        "message": message_of(cause),
        "type": "invalid_request_error" if code.http < 429 else "server_error",
        "param": cause.name if isinstance(cause, ParameterError) else None,
        "code": "context_length_exceeded" if isinstance(cause, ContextError) else _CODES.get(code),
    }
    return orjson.dumps({"error": details})


def event(content: bytes) -> bytes:
    return b"data: %b\n\n" % content


def models(names: Sequence[str], created: int) -> bytes:
    owner = {"object": "model", "created": created, "owned_by": "tpu-decoder"}
    return orjson.dumps({"object": "list", "data": [{"id": name, **owner} for name in names]})


class CompletionResponse:
    """The choices of one request, and how much of each has been sent."""

    def __init__(
        self,
        asked: CompletionRequest,
        prompts: Sequence[Prompt],
        completions: Sequence[Completion],
        tokenizer: Tokenizer,
        model: str,
        step: int,
    ) -> None:
        self._asked = asked
        self._prompts = prompts
        self._completions = completions
        self._tokenizer = tokenizer
        self._sent = dict.fromkeys(range(len(completions)), 0)
        """The tokens, for the choices whose end has not been sent."""
        self._echoes: dict[int, tuple[str, list[int]]] = {}
        kind = "chat.completion" + ".chunk" * asked.streams if asked.messages else "text_completion"
        self._head = {
            "id": f"{'chatcmpl' if asked.messages else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"step-{step}",
        }

    @property
    def is_sent(self) -> bool:
        return not self._sent

    def whole(self) -> bytes:
        return orjson.dumps(self._head | {"choices": list(self._news()), "usage": self._usage()})

    def events(self) -> bytes:
        """For all that has not been sent. Raises the error of a completion that has failed."""
        more = {"usage": None} if self._asked.streams_usage else {}
        chunks = [self._head | {"choices": [choice]} | more for choice in self._news()]
        if self.is_sent and self._asked.streams_usage:
            chunks.append(self._head | {"choices": [], "usage": self._usage()})
        return b"".join(event(orjson.dumps(each)) for each in chunks) + LAST_EVENT * self.is_sent

    def _news(self) -> Iterator[Json]:
        for index, start in list(self._sent.items()):
            completion = self._completions[index]
            # In this order, or tokens that come just before the end would be missed.
            reason = completion.ended.result() if completion.ended.done() else None
            self._sent[index] = end = len(completion.texts)
            if reason:
                del self._sent[index]
            if reason or end > start:
                content = self._of_chat if self._asked.messages else self._of_text
                yield {"index": index, **content(index, slice(start, end)), "finish_reason": reason}

    def _of_chat(self, index: int, part: slice) -> Json:
        completion, logprobs = self._completions[index], None
        role = {} if part.start else {"role": "assistant"}
        message = role | {"content": "".join(completion.texts[part])}

        def entry(token: int, logprob: float) -> Json:
            spelt = self._tokenizer.codec.bytes_of(token)
            return {"token": _shown(spelt), "logprob": logprob, "bytes": list(spelt)}

        if self._asked.has_logprobs:
            content = [
                entry(t.id, t.logprob) | {"top_logprobs": [entry(*each) for each in t.alternatives]}
                for t in completion.tokens[part]
                if t.id not in completion.request.ends
            ]
            logprobs = {"content": content}
        return {"delta" if self._asked.streams else "message": message, "logprobs": logprobs}

    def _of_text(self, index: int, part: slice) -> Json:
        completion, prompt = self._completions[index], self._prompts[index // self._asked.choices]
        echo, echo_offsets = self._echo(index // self._asked.choices)
        text = ("" if part.start else echo) + "".join(completion.texts[part])
        if not self._asked.has_logprobs:
            return {"text": text, "logprobs": None}
        tokens: list[Token | None] = [*completion.tokens[part]]
        ids = [token.id for token in completion.tokens[part]]
        offsets = [len(echo) + offset for offset in completion.offsets[part]]
        if self._asked.echoes and not part.start:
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
        if not self._asked.echoes:
            return "", []
        if prompt.text and not self._asked.has_logprobs:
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
        return _shown(self._tokenizer.codec.bytes_of(token))

    def _usage(self) -> Json:
        asked = sum(len(prompt.ids) for prompt in self._prompts)
        made = sum(len(completion.tokens) for completion in self._completions)
        reused = sum(each.reused or 0 for each in self._completions[:: self._asked.choices])
        return {
            "prompt_tokens": asked,
            "completion_tokens": made,
            "total_tokens": asked + made,
            "prompt_tokens_details": {"cached_tokens": reused},
        }


def _shown(spelt: bytes) -> str:
    try:
        return spelt.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
