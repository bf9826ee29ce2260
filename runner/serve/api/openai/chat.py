"""POST /v1/chat/completions"""

from collections.abc import Mapping

from heartbeat.errors import BadInputError
from predictor.generation.requests import MOST_ALTERNATIVES
from predictor.text.messages import checked_messages
from runner.serve.api.openai.request import (
    MOST_CHOICES,
    CompletionRequest,
    completion_request,
    read_fields,
)
from runner.serve.api.openai.response import CompletionResponse, Json, token_text
from runner.serve.errors import ParameterError
from runner.serve.settings import Limits


def read(body: bytes, headers: Mapping[bytes, bytes], limits: Limits) -> CompletionRequest:
    fields = read_fields(body, limits)
    choices = fields.count("n", 1, 1, MOST_CHOICES)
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
    return completion_request(
        fields, choices, max_tokens, alternatives if has_logprobs else None, messages=messages
    )


class ChatResponse(CompletionResponse):
    id_prefix, object_name, chunk_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _choice(self, index: int, part: slice) -> Json:
        completion, logprobs = self._completions[index], None
        role = {} if part.start else {"role": "assistant"}
        message = role | {"content": "".join(completion.texts[part])}

        def entry(token: int, logprob: float) -> Json:
            spelt = self._tokenizer.codec.bytes_of(token)
            return {"token": token_text(spelt), "logprob": logprob, "bytes": list(spelt)}

        if self._request.has_logprobs:
            content = [
                entry(t.id, t.logprob) | {"top_logprobs": [entry(*each) for each in t.alternatives]}
                for t in completion.tokens[part]
                if t.id not in completion.request.ends
            ]
            logprobs = {"content": content}
        return {"delta" if self._request.streams else "message": message, "logprobs": logprobs}
