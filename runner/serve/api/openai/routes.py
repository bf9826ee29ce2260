"""OpenAI's routes. All of it runs on the event loop, but for reading and writing long texts."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

from heartbeat.errors import excerpt, listed
from predictor.batching.function import ExpiredInQueueError, OverloadedError
from predictor.language.completion import Completion
from runner.serve.api.http import JSON, STEP, HttpExchange
from runner.serve.api.openai import response as openai_reply
from runner.serve.api.openai.request import CompletionRequest
from runner.serve.api.openai.response import CompletionResponse
from runner.serve.errors import Code, ParameterError, ReportedError, RequestError, code_of
from runner.serve.requests.calls import PredictCall
from runner.serve.requests.inference import ModelAddress
from runner.serve.requests.listing import STARTING, VersionRouter
from runner.serve.requests.service import InferenceService
from runner.serve.settings import Limits

T = TypeVar("T")

_ROUTES = {
    b"/v1/completions": ("POST", "completions"),
    b"/v1/chat/completions": ("POST", "chat"),
    b"/v1/models": ("GET", "models"),
}
_EVENTS = (
    b"content-type: text/event-stream; charset=utf-8\r\n"
    b"cache-control: no-store\r\n"
    # nginx would otherwise hold the events back.
    b"x-accel-buffering: no\r\n"
)
_SHORT_TEXT = 8 << 10
_MOST_LONG_TEXTS = 256


class OpenAiApi:
    def __init__(self, service: InferenceService, limits: Limits) -> None:
        self._service = service
        self._timeout = limits.rest_timeout
        self._created = int(time.time())
        self._worker = futures.ThreadPoolExecutor(1, "text")
        self._long_texts = 0

    def takes(self, path: bytes) -> bool:
        """TensorFlow Serving has its own answer to /v1/models."""
        return path in _ROUTES and (path != b"/v1/models" or bool(self._offered()))

    def route(self, method: str, path: bytes) -> str:
        wanted, name = _ROUTES[path]
        if not self._offered():
            reasons = [each.why_no_completions for each in self._service.routers.values()]
            reason = STARTING if STARTING in reasons or not reasons else reasons[0]
            code = Code.UNAVAILABLE if reason == STARTING else Code.INVALID_ARGUMENT
            raise RequestError(f"{path.decode()} is not offered: {reason}", code)
        if method != wanted:
            raise RequestError(f"{path.decode()} takes {wanted}")
        return name

    def models(self) -> bytes:
        return openai_reply.models(self._names(), self._created)

    def likely_address(self) -> ModelAddress:
        """Of a request whose body has not been read. It has no name where there are several."""
        offered = self._offered()
        return ModelAddress(offered[0].name if len(offered) == 1 else "")

    async def complete(
        self, call: PredictCall, asked: CompletionRequest, caller: HttpExchange
    ) -> None:
        version = call.hold_for_completions(self._address(asked.model))
        assert version.generator
        tokenizer, progress = version.generator.tokenizer, _Waiter(caller)
        prompts = await self._offloaded(asked.size, lambda: asked.tokenised(tokenizer))
        on_token = progress.wake if asked.streams else lambda: None
        submit, requests = version.generator.submit, asked.requests(prompts, tokenizer)
        size = sum(len(request.prompt) for request in requests)
        completions = await self._offloaded(size, lambda: submit(requests, on_token))
        call.completions = completions
        name = asked.model or self._names()[0]
        answer = CompletionResponse(asked, prompts, completions, tokenizer, name, version.step)
        step = STEP % version.step
        try:
            progress.watch(completions, call.began + self._timeout)
            # Writing a token costs about as much as reading this many characters.
            cost = 32 * (1 + asked.template.alternatives) if asked.has_logprobs else 1
            echoed = size * cost * asked.echoes
            if asked.streams:
                return await self._stream(answer, echoed, progress, caller, step)
            while not all(each.ended.done() and each.ended.result() for each in completions):
                await progress.next()
            size = echoed + cost * sum(len(each.tokens) for each in completions)
            caller.reply(200, JSON + step, await self._offloaded(size, answer.whole))
        finally:
            progress.close()

    async def _stream(
        self,
        answer: CompletionResponse,
        echoed: int,
        progress: "_Waiter",
        caller: HttpExchange,
        step: bytes,
    ) -> None:
        """`echoed` is the cost of writing the prompts, any of which may be in the next events."""
        # The head waits for the first token, so that a refusal has a status of its own.
        while not (events := await self._offloaded(echoed, answer.events)):
            await progress.next()
        caller.begin_stream(_EVENTS + step)
        try:
            while not answer.is_sent:
                if events:
                    await caller.send(events, True)
                await progress.next()
                events = await self._offloaded(echoed, answer.events)
        except Exception as error:
            await caller.send(openai_reply.event(openai_reply.error(error)), False)
            raise ReportedError("the stream has ended", code_of(error)) from error
        await caller.send(events, False)

    async def _offloaded(self, size: int, work: Callable[[], T]) -> T:
        if size < _SHORT_TEXT:
            return work()
        if self._long_texts >= _MOST_LONG_TEXTS:
            raise OverloadedError("too many long texts are waiting to be read or written")
        self._long_texts += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._worker, work)
        finally:
            self._long_texts -= 1

    def _offered(self) -> list[VersionRouter]:
        return [each for each in self._service.routers.values() if not each.why_no_completions]

    def _names(self) -> list[str]:
        names = []
        for router in self._offered():
            name, table = (
                router.alias if router.name == "default" else router.name,
                router.table,
            )
            labels = [*(table.by_label if len(table.by_label) > 1 else ()), *table.steps_by_label]
            names += [name, *(f"{name}@{label}" for label in labels)]
        return names

    def _address(self, asked: str) -> ModelAddress:
        """NAME, NAME@LABEL or NAME@STEP."""
        offered = self._offered()
        known = {each.alias: each.name for each in offered if each.alias}
        known |= {each.name: each.name for each in offered}
        name, _, which = asked.rpartition("@")
        if not asked and len(offered) == 1:
            return ModelAddress(offered[0].name)
        if asked in known:
            return ModelAddress(known[asked])
        if name in known and which.isascii() and which.isdigit() and len(which) < 19:
            return ModelAddress(known[name], int(which))
        if name in known:
            return ModelAddress(known[name], None, which)
        message = f"there is no model '{excerpt(asked, 80)}'; use {listed(self._names())}"
        raise ParameterError("model", message, Code.NOT_FOUND)


class _Waiter:
    """Wakes a request when its completions grow or end, or its caller leaves."""

    def __init__(self, caller: HttpExchange) -> None:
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
