"""POST /tokenize and /detokenize, in the form that vLLM gave them."""

import dataclasses
from collections.abc import Mapping, Sequence

import orjson

from predictor.text.tokenizer import Tokenizer
from runner.serve.api.openai.chat_input import ChatInput, read_chat
from runner.serve.api.openai.fields import read_fields
from runner.serve.api.openai.response import token_text
from runner.serve.errors import ParameterError
from runner.serve.settings import Limits

_MOST_CHARACTERS = 1 << 20
_MOST_TOKENS = 1 << 20


@dataclasses.dataclass(frozen=True)
class TokenizeRequest:
    model: str
    prompt: str | None
    chat: ChatInput | None
    adds_special_tokens: bool
    wants_strings: bool

    @property
    def size(self) -> int:
        return self.chat.size if self.chat else len(self.prompt or "")

    def answer(self, tokenizer: Tokenizer) -> bytes:
        """A text is not cut at the model's limit, so that a caller can measure a long one."""
        if self.chat:
            ids = list(self.chat.prompt(tokenizer).ids)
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
    prompt, has_messages = fields.take("prompt", str), "messages" in fields
    if (prompt is not None) == has_messages:
        raise ParameterError("prompt", "give either prompt or messages")
    if len(prompt or "") > _MOST_CHARACTERS:
        raise ParameterError("prompt", f"prompt may have {_MOST_CHARACTERS:,} characters at most")
    adds_special_tokens = fields.take("add_special_tokens", bool, not has_messages)
    if has_messages and adds_special_tokens:
        raise ParameterError("add_special_tokens", "a chat has only the tokens of its template")
    request = TokenizeRequest(
        fields.take("model", str, ""),
        prompt,
        read_chat(fields) if has_messages else None,
        adds_special_tokens,
        fields.take("return_token_strs", bool, False),
    )
    fields.require_none_left()
    return request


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
