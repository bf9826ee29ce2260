"""What the responses of OpenAI's routes share: errors, events, and the envelope of choices."""

import abc
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from heartbeat.errors import ContextError
from predictor.generation.completion import Completion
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


class CompletionResponse(abc.ABC):
    """The choices of one request, and how much of each has been sent."""

    id_prefix: str
    object_name: str
    chunk_name: str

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
        self._sent = dict.fromkeys(range(len(completions)), 0)
        """The number of tokens sent, for each choice that has not been finished."""
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_name if request.streams else self.object_name,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"step-{step}",
        }

    @property
    def is_sent(self) -> bool:
        return not self._sent

    def whole(self) -> bytes:
        return orjson.dumps(
            self._head | {"choices": list(self._unsent_choices()), "usage": self._usage()}
        )

    def events(self) -> bytes:
        """The events for all that is unsent. Raises the error of a completion that has failed."""
        more = {"usage": None} if self._request.streams_usage else {}
        chunks = [self._head | {"choices": [choice]} | more for choice in self._unsent_choices()]
        if self.is_sent and self._request.streams_usage:
            chunks.append(self._head | {"choices": [], "usage": self._usage()})
        return b"".join(event(orjson.dumps(each)) for each in chunks) + LAST_EVENT * self.is_sent

    def _unsent_choices(self) -> Iterator[Json]:
        for index, start in list(self._sent.items()):
            completion = self._completions[index]
            # In this order, or tokens that come just before the end would be missed.
            reason = completion.ended.result() if completion.ended.done() else None
            self._sent[index] = end = len(completion.texts)
            if reason:
                del self._sent[index]
            if reason or end > start:
                choice = self._choice(index, slice(start, end))
                yield {"index": index, **choice, "finish_reason": reason}

    @abc.abstractmethod
    def _choice(self, index: int, part: slice) -> Json:
        """The fields of choice `index` that hold this `part` of its tokens."""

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


def token_text(spelt: bytes) -> str:
    try:
        return spelt.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
