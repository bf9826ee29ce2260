"""The answer to POST /v1/responses: a list of items, or the events that build that list."""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import orjson

from predictor.text.reply import Kind, ReplyParser
from runner.serve.api.openai.response import (
    CompletionResponse,
    Json,
    error_details,
    event,
    new_id,
)

# For each type of item: the name of the events that carry its text, and what else they must have.
_TEXT_EVENTS: dict[str, tuple[str, Json]] = {
    "message": ("output_text", {"content_index": 0, "logprobs": []}),
    "reasoning": ("reasoning_text", {"content_index": 0}),
    "function_call": ("function_call_arguments", {}),
}
_ITEM_TYPES = {Kind.CONTENT: "message", Kind.REASONING: "reasoning"}


class ItemsResponse(CompletionResponse):
    """The last item is open, and the next piece of another kind closes it."""

    id_prefix = "resp_"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._parser = ReplyParser(self._form)
        self._items: list[Json] = []
        self._text: list[str] = []
        """That of the open item."""
        self._numbers = itertools.count()
        self._status = "in_progress"

    def whole(self) -> bytes:
        self.events()
        return orjson.dumps(self._response())

    def events(self) -> bytes:
        return b"".join(each for _, part, why in self._unsent() for each in self._news(part, why))

    def error_event(self, cause: Exception) -> bytes:
        # OpenAI's own client raises an error only for an event with a member of that name.
        details = error_details(cause)
        named = {name: details[name] for name in ("code", "message", "param")}
        return self._event("error", error=details, **named)

    def _news(self, part: slice, reason: str | None) -> Iterator[bytes]:
        if not part.start:
            yield self._event("response.created", response=self._response())
            yield self._event("response.in_progress", response=self._response())
        pieces = self._parser.add(self._completions[0].texts[part], is_last=bool(reason))
        for kind, run in itertools.groupby(pieces, operator.attrgetter("kind")):
            texts = [piece.text for piece in run]
            if kind is Kind.CALL:
                for name in texts:
                    yield from self._open("function_call", name)
                continue
            if kind in _ITEM_TYPES and self._open_type != _ITEM_TYPES[kind]:
                yield from self._open(_ITEM_TYPES[kind])
            self._text += texts
            yield self._text_event("delta", delta="".join(texts))
        if reason:
            if not self._items:
                yield from self._open("message")
            self._status = "completed" if reason == "stop" else "incomplete"
            yield from self._close(self._status)
            yield self._event(f"response.{self._status}", response=self._response())

    @property
    def _open_type(self) -> str | None:
        return self._items[-1]["type"] if self._items else None

    def _open(self, item_type: str, name: str = "") -> Iterator[bytes]:
        if self._items:
            yield from self._close("completed")
        item: Json
        if item_type == "function_call":
            item = {"id": new_id("fc_"), "call_id": new_id("call_"), "name": name, "arguments": ""}
        elif item_type == "reasoning":
            item = {"id": new_id("rs_"), "summary": [], "content": []}
        else:
            item = {"id": new_id("msg_"), "role": "assistant", "content": []}
        self._items.append(item | {"type": item_type, "status": "in_progress"})
        self._text = []
        yield self._item_event("output_item.added", item=self._items[-1])
        if "content" in item:
            yield self._item_event("content_part.added", content_index=0, part=self._part(""))

    def _close(self, status: str) -> Iterator[bytes]:
        item, text = self._items[-1], "".join(self._text)
        item["status"] = status
        if "content" in item:
            item["content"] = [part := self._part(text)]
            yield self._text_event("done", text=text)
            yield self._item_event("content_part.done", content_index=0, part=part)
        else:
            item["arguments"] = text
            yield self._text_event("done", name=item["name"], arguments=text)
        yield self._item_event("output_item.done", item=item)

    def _part(self, text: str) -> Json:
        if self._open_type == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _text_event(self, stage: str, **fields: Any) -> bytes:
        name, more = _TEXT_EVENTS[self._items[-1]["type"]]
        return self._item_event(f"{name}.{stage}", **more, **fields)

    def _item_event(self, name: str, /, **fields: Any) -> bytes:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return self._event(f"response.{name}", **place, **fields)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        content = {"type": name, "sequence_number": next(self._numbers), **fields}
        return b"event: %b\n" % name.encode() + event(orjson.dumps(content))

    @functools.cached_property
    def _constants(self) -> Json:
        sampling = self._completions[0].request.sampling
        own = {"object": "response", "created_at": self._created, "store": False, "error": None}
        own |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
        return {**self._head, **own, **self._request.repeated}

    def _response(self) -> Json:
        is_cut, is_over = self._status == "incomplete", self._status != "in_progress"
        response = self._constants | {
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._items,
            "usage": self._item_usage() if is_over else None,
        }
        if is_over and self._request.shows_ids:
            response["prompt_token_ids"] = self._prompts[0].ids
            response["token_ids"] = self._completions[0].ids
        return response

    def _item_usage(self) -> Json:
        usage = self._usage()
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._parser.reasoning_tokens},
            "total_tokens": usage["total_tokens"],
        }
