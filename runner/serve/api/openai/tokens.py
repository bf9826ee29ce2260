"""POST /tokenize and /detokenize, in the form that vLLM gave them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from heartbeat.errors import BadInputError
from predictor.text.messages import Messages, checked_messages
from predictor.text.tokenizer import Tokenizer
from runner.serve.api.openai.request import Fields, read_fields
from runner.serve.api.openai.response import token_text
from runner.serve.errors import ParameterError
from runner.serve.settings import Limits

_MOST_CHARACTERS = 1 << 20
_MOST_TOKENS = 1 << 20


@dataclasses.dataclass(frozen=True)
class TokenizeRequest:
    model: str
    prompt: str | None
    messages: Messages | None
    adds_special_tokens: bool
    wants_strings: bool

    @property
    def size(self) -> int:
        return len(self.prompt or str(self.messages))

    def answer(self, tokenizer: Tokenizer) -> bytes:
        """A text is not cut at the model's limit, so that a caller can measure a long one."""
        if self.messages:
            ids = list(tokenizer.from_messages(self.messages).ids)
        else:
            ids = tokenizer.encode_whole(self.prompt or "")
            ids = [*tokenizer.start, *ids, *tokenizer.end] if self.adds_special_tokens else ids
        spelt = map(tokenizer.codec.bytes_of, ids)
        return orjson.dumps(
            {
                "count": len(ids),
                "max_model_len": tokenizer.limit,
                "tokens": ids,
                "token_strs": list(map(token_text, spelt)) if self.wants_strings else None,
            }
        )


@dataclasses.dataclass(frozen=True)
class DetokenizeRequest:
    model: str
    tokens: Sequence[int]

    @property
    def size(self) -> int:
        return len(self.tokens)

    def answer(self, tokenizer: Tokenizer) -> bytes:
        if max(self.tokens, default=0) >= (size := tokenizer.vocabulary.size):
            raise ParameterError("tokens", f"the vocabulary's ids are from 0 to {size - 1}")
        return orjson.dumps({"prompt": tokenizer.decode(self.tokens)})


def read_tokenize(body: bytes, headers: Mapping[bytes, bytes], limits: Limits) -> TokenizeRequest:
    fields = read_fields(body, limits)
    prompt, messages = fields.take("prompt", str), fields.raw("messages")
    if (prompt is None) == (messages is None):
        raise ParameterError("prompt", "give either prompt or messages")
    if len(prompt or "") > _MOST_CHARACTERS:
        raise ParameterError("prompt", f"prompt may have {_MOST_CHARACTERS:,} characters at most")
    request = TokenizeRequest(
        fields.take("model", str, ""),
        prompt,
        None if messages is None else _messages(messages, fields),
        prompt is not None and fields.take("add_special_tokens", bool, True),
        fields.take("return_token_strs", bool, False),
    )
    fields.require_none_left()
    return request


def _messages(given: Any, fields: Fields) -> Messages:
    """A chat gets the ids that /v1/chat/completions would give the model."""
    for name, usual in (("add_generation_prompt", True), ("add_special_tokens", False)):
        if fields.take(name, bool, usual) != usual:
            raise ParameterError(name, f"with messages, {name} must be {str(usual).lower()}")
    try:
        return checked_messages(given)
    except BadInputError as error:
        raise ParameterError("messages", str(error)) from None


def read_detokenize(
    body: bytes, headers: Mapping[bytes, bytes], limits: Limits
) -> DetokenizeRequest:
    fields = read_fields(body, limits)
    tokens = fields.raw("tokens")
    is_list = type(tokens) is list and len(tokens) <= _MOST_TOKENS
    if not (is_list and all(type(each) is int and each >= 0 for each in tokens)):
        raise ParameterError("tokens", f"tokens must be a list of up to {_MOST_TOKENS:,} ids")
    request = DetokenizeRequest(fields.take("model", str, ""), tokens)
    fields.require_none_left()
    return request
