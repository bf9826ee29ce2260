"""What the responses of OpenAI's routes share: errors, events, and the envelope of choices."""

import abc
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from heartbeat.errors import ContextError
from predictor.generation.completion import Completion
from predictor.text.reply import ReplyForm
from predictor.text.tokenizer import Prompt, Tokenizer
from runner.serve.api.openai.request import CompletionRequest
from runner.serve.errors import Code, ParameterError, code_of, message_of

LAST_EVENT = b"data: [DONE]\n\n"
_CODES = {
    Code.UNAUTHENTICATED: "invalid_api_key",
    Code.NOT_FOUND: "model_not_found",
    Code.RESOURCE_EXHAUSTED: "rate_limit_exceeded",
}

Json = dict[str, Any]


def error_body(cause: Exception) -> bytes:
    return orjson.dumps({"error": error_details(cause)})


def error_details(cause: Exception) -> Json:
    code = code_of(cause)
    return {
        "message": message_of(cause),
        "type": "invalid_request_error" if code.http < 429 else "server_error",
        "param": cause.name if isinstance(cause, ParameterError) else None,
        "code": "context_length_exceeded" if isinstance(cause, ContextError) else _CODES.get(code),
    }


def event(content: bytes) -> bytes:
    return b"data: %b\n\n" % content


class CompletionResponse(abc.ABC):
    """The completions of one request, and how much of each has been sent."""

    id_prefix: str

    def __init__(
        self,
        request: CompletionRequest,
        prompts: Sequence[Prompt],
        completions: Sequence[Completion],
        tokenizer: Tokenizer,
        model: str,
        step: int,
    ) -> None:
        self._request = request
        self._prompts = prompts
        self._completions = completions
        self._tokenizer = tokenizer
        self._form = request.reply_form(prompts, tokenizer)
        self._sent = dict.fromkeys(range(len(completions)), 0)
        """The number of tokens sent, for each completion that has not been finished."""
        self._created = int(time.time())
        self._head = {
            "id": new_id(self.id_prefix),
            "model": model,
            "system_fingerprint": f"step-{step}",
        }

    @property
    def is_sent(self) -> bool:
        return not self._sent

    @property
    def token_cost(self) -> int:
        """Writing a token costs about as much as reading this many characters."""
        if self._request.has_logprobs:
            return 32 * (1 + self._request.template.alternatives)
        return 1 if self._form == ReplyForm() else 16

    @abc.abstractmethod
    def whole(self) -> bytes: ...

    @abc.abstractmethod
    def events(self) -> bytes:
        """The events for all that is unsent. Raises the error of a completion that has failed."""

    def error_event(self, cause: Exception) -> bytes:
        return event(error_body(cause))

    def _unsent(self) -> Iterator[tuple[int, slice, str | None]]:
        """For each completion with news: its index, its new tokens, and why it ended, if it has."""
        for index, start in list(self._sent.items()):
            completion = self._completions[index]
            # In this order, or tokens that come just before the end would be missed.
            reason = completion.ended.result() if completion.ended.done() else None
            self._sent[index] = end = len(completion.texts)
            if reason:
                del self._sent[index]
            if reason or end > start:
                yield index, slice(start, end), reason

    def _usage(self) -> Json:
        prompted = sum(len(prompt.ids) for prompt in self._prompts)
        made = sum(len(completion.tokens) for completion in self._completions)
        reused = sum(each.reused or 0 for each in self._completions[:: self._request.choices])
        return {
            "prompt_tokens": prompted,
            "completion_tokens": made,
            "total_tokens": prompted + made,
            "prompt_tokens_details": {"cached_tokens": reused},
        }


class ChoicesResponse(CompletionResponse):
    """The envelope of a chat completion or a text completion, in which each is a choice."""

    object_name: str
    chunk_name: str

    def whole(self) -> bytes:
        choices = list(self._unsent_choices())
        return orjson.dumps(self._envelope(choices) | {"usage": self._usage()})

    def events(self) -> bytes:
        more = {"usage": None} if self._request.streams_usage else {}
        chunks = [self._envelope([choice]) | more for choice in self._unsent_choices()]
        if self.is_sent and self._request.streams_usage:
            chunks.append(self._envelope([]) | {"usage": self._usage()})
        return b"".join(event(orjson.dumps(each)) for each in chunks) + LAST_EVENT * self.is_sent

    def _envelope(self, choices: list[Json]) -> Json:
        name = self.chunk_name if self._request.streams else self.object_name
        return self._head | {"object": name, "created": self._created, "choices": choices}

    def _unsent_choices(self) -> Iterator[Json]:
        for index, part, reason in self._unsent():
            choice = {"index": index, "finish_reason": reason} | self._choice(index, part, reason)
            if self._request.shows_ids:
                choice["token_ids"] = [token.id for token in self._completions[index].tokens[part]]
            yield choice

    @abc.abstractmethod
    def _choice(self, index: int, part: slice, reason: str | None) -> Json:
        """The fields of choice `index` that hold this `part` of its tokens."""


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def token_text(spelt: bytes) -> str:
    try:
        return spelt.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
