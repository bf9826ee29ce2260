"""OpenAI's routes. All of it runs on the event loop, but for reading and writing long texts."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

from heartbeat.errors import excerpt, listed
from predictor.batching.function import ExpiredInQueueError, OverloadedError
from predictor.language.completion import Completion
from runner.serve.errors import Code, ReportedError, RequestError, code_of
from runner.serve.service import STARTING, ModelAddress, PredictCall, Service
from runner.serve.settings import Limits
from runner.serve.wire import openai_reply, openai_request
from runner.serve.wire.asgi import JSON, STEP_HEADER, Send, reply_with
from runner.serve.wire.connection import Caller
from runner.serve.wire.openai_reply import Answer
from runner.serve.wire.openai_request import ParameterError

T = TypeVar("T")

_ROUTES = {
    b"/v1/completions": ("POST", "completions"),
    b"/v1/chat/completions": ("POST", "chat"),
    b"/v1/models": ("GET", "models"),
}
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    # nginx would otherwise hold the events back.
    (b"x-accel-buffering", b"no"),
]
_SHORT_TEXT = 8 << 10
_MOST_LONG_TEXTS = 256


class OpenAiApi:
    def __init__(self, service: Service, limits: Limits) -> None:
        self._service = service
        self._timeout = limits.rest_timeout
        self._created = int(time.time())
        self._worker = futures.ThreadPoolExecutor(1, "text")
        self._long_texts = 0

    def takes(self, path: bytes) -> bool:
        """TensorFlow Serving has its own answer to /v1/models."""
        return path in _ROUTES and not (self._service.no_completions and path == b"/v1/models")

    def route(self, method: str, path: bytes) -> str:
        wanted, name = _ROUTES[path]
        if reason := self._service.no_completions:
            code = Code.UNAVAILABLE if reason == STARTING else Code.INVALID_ARGUMENT
            raise RequestError(f"{path.decode()} is not offered: {reason}", code)
        if method != wanted:
            raise RequestError(f"{path.decode()} takes {wanted}")
        return name

    def models(self) -> bytes:
        return openai_reply.models(self._names(), self._created)

    async def complete(self, call: PredictCall, body: Any, caller: Caller, send: Send) -> None:
        asked = openai_request.parse(body, call.name == "chat")
        version = call.hold(self._address(asked.model))
        assert version.completions
        tokenizer, progress = version.completions.tokenizer, _Waiter(caller)
        prompts = await self._aside(asked.size, lambda: asked.tokenised(tokenizer))
        on_token = progress.wake if asked.streams else lambda: None
        completions = version.completions.complete(asked.requests(prompts, tokenizer), on_token)
        name = asked.model or self._names()[0]
        answer = Answer(asked, prompts, completions, tokenizer, name, version.step)
        step = STEP_HEADER, b"%d" % version.step
        try:
            progress.watch(completions, call.began + self._timeout)
            if asked.streams:
                return await self._stream(answer, progress, caller, send, step)
            while not all(each.ended.done() and each.ended.result() for each in completions):
                await progress.next()
            tokens = sum(len(each.tokens) + len(each.prompt_tokens) for each in completions)
            size = tokens * asked.has_logprobs * 32 * (1 + asked.template.alternatives)
            await reply_with(send, 200, [JSON, step], await self._aside(size, answer.whole))
        finally:
            progress.close()

    async def _stream(
        self, answer: Answer, progress: "_Waiter", caller: Caller, send: Send, step: Any
    ) -> None:
        # The head waits for the first token, so that a refusal has a status of its own.
        while not (events := answer.events()):
            await progress.next()
        await send({"type": "http.response.start", "status": 200, "headers": [*_EVENTS, step]})
        try:
            while not answer.is_sent:
                if events:
                    await self._send(events, True, caller, send)
                await progress.next()
                events = answer.events()
        except Exception as error:
            await self._send(openai_reply.event(openai_reply.error(error)), False, caller, send)
            raise ReportedError("the stream has ended", code_of(error)) from error
        await self._send(events, False, caller, send)

    async def _send(self, body: bytes, has_more: bool, caller: Caller, send: Send) -> None:
        """A caller that reads nothing is cut off."""
        timer = asyncio.get_running_loop().call_later(self._timeout, caller.abort)
        try:
            await send({"type": "http.response.body", "body": body, "more_body": has_more})
        finally:
            timer.cancel()

    async def _aside(self, size: int, work: Callable[[], T]) -> T:
        if size < _SHORT_TEXT:
            return work()
        if self._long_texts >= _MOST_LONG_TEXTS:
            raise OverloadedError("too many long texts are waiting to be read or written")
        self._long_texts += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._worker, work)
        finally:
            self._long_texts -= 1

    def _names(self) -> list[str]:
        service, table = self._service, self._service.table
        name = service.alias if service.model_name == "default" else service.model_name
        labels = table.by_label if len(table.by_label) > 1 else ()
        return [name, *(f"{name}@{label}" for label in labels)]

    def _address(self, asked: str) -> ModelAddress:
        """NAME, NAME@LABEL or NAME@STEP."""
        own, known = self._service.model_name, ("", self._service.model_name, self._service.alias)
        name, _, which = asked.rpartition("@")
        if asked in known:
            return ModelAddress(own)
        if name and name in known and which.isascii() and which.isdigit() and len(which) < 19:
            return ModelAddress(own, int(which))
        if name and name in known:
            return ModelAddress(own, None, which)
        message = f"there is no model '{excerpt(asked, 80)}'; use {listed(self._names())}"
        raise ParameterError("model", message, Code.NOT_FOUND)


class _Waiter:
    """Wakes a request when its completions grow or end, or its caller leaves."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        self._completions: Sequence[Completion] = ()
        self._is_late = False

    def wake(self, *_: object) -> None:
        """From any thread."""
        # The loop may have closed.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._news.set)

    def watch(self, completions: Sequence[Completion], deadline: float) -> None:
        """The deadline is for getting a place. After that, `max_tokens` is the limit."""
        self._completions, self._caller.on_gone = completions, self._leave
        self._timer = self._loop.call_later(max(deadline - time.monotonic(), 0), self._check_place)
        for completion in completions:
            completion.ended.add_done_callback(self.wake)

    async def next(self) -> None:
        if not self._caller.has_gone:
            await self._news.wait()
        self._news.clear()
        if self._caller.has_gone:
            raise RequestError("the caller has gone", Code.CANCELLED)
        if self._is_late:
            raise ExpiredInQueueError(
                "the deadline passed while the request waited for a place in the batch or the cache"
            )

    def close(self) -> None:
        self._caller.on_gone = None
        self._timer.cancel()
        self._leave()

    def _leave(self) -> None:
        for completion in self._completions:
            completion.ended.cancel()
        self._news.set()

    def _check_place(self) -> None:
        self._is_late = not any(completion.admitted_at for completion in self._completions)
        self._news.set()
