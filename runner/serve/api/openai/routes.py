"""Answers OpenAI's routes on the event loop."""

import asyncio
import contextlib
import functools
import re
import time
import urllib.parse
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from heartbeat.errors import excerpt
from predictor.batching.function import ExpiredInQueueError
from predictor.generation.completion import Completion
from predictor.models.base import Capability
from predictor.seq2seq.answers import Seq2SeqCompletion
from predictor.seq2seq.tokenizer import Seq2SeqTokenizer
from runner.serve.api.http import JSON, STEP, BodyParser, HttpExchange
from runner.serve.api.openai import audio, chat, embeddings, models, responses_input, table, tokens
from runner.serve.api.openai.completions import TextResponse, as_search
from runner.serve.api.openai.completions import read as read_text
from runner.serve.api.openai.request import CompletionRequest
from runner.serve.api.openai.response import CompletionResponse
from runner.serve.api.openai.responses import ItemsResponse
from runner.serve.api.openai.table import ANY_MODEL, ROUTES
from runner.serve.errors import Code, ReportedError, RequestError, code_of
from runner.serve.requests.inference import ModelAddress
from runner.serve.requests.offload import encoded_size, offload, offload_grammar, offload_text
from runner.serve.requests.recordings import Recordings
from runner.serve.requests.service import InferenceService, PredictCall
from runner.serve.requests.versions import VersionRouter

# For each route that generates text: the parser of its body, and the type of its response.
_GENERATING: dict[str, tuple[BodyParser[CompletionRequest], type[CompletionResponse]]] = {
    "completions": (read_text, TextResponse),
    "chat": (chat.read, chat.ChatResponse),
    "responses": (responses_input.read, ItemsResponse),
}
_ENCODING: dict[str, BodyParser[Any]] = {
    "embeddings": embeddings.read_embeddings,
    "rerank": embeddings.read_rerank,
}
_TOKENIZING: dict[str, BodyParser[Any]] = {
    "tokenize": tokens.read_tokenize,
    "detokenize": tokens.read_detokenize,
}
_MODEL = b"/v1/models/"
_OF_TENSORFLOW_SERVING = re.compile(
    rb"/v1/models/[^/:]+(/(versions|labels)/.*|/metadata|:.*)", re.I
)
_EVENTS = (
    b"content-type: text/event-stream; charset=utf-8\r\n"
    b"cache-control: no-store\r\n"
    # nginx would otherwise hold the events back.
    b"x-accel-buffering: no\r\n"
)
ReadBody = Callable[[BodyParser[Any], HttpExchange, float], Awaitable[Any]]
"""Receives a request's body by a deadline, and parses it."""


class OpenAiApi:
    def __init__(self, service: InferenceService, read_body: ReadBody) -> None:
        self._read_body = read_body
        self._service = service
        self._timeout = service.settings.wire.limits.rest_timeout
        self._created = int(time.time())
        self._recordings = Recordings()

    def takes(self, method: str, path: bytes) -> bool:
        """Whether a request is OpenAI's. TensorFlow Serving's API shares /v1/models with it."""
        if not self._offered(ANY_MODEL):
            return path in ROUTES and path != b"/v1/models"
        if not path.lower().startswith(_MODEL):
            return path in ROUTES or path.startswith(b"/v1/")
        router = self._service.routers.get(_model_id(path))
        is_a_graph = router and not router.capabilities & ANY_MODEL
        return method == "GET" and not (is_a_graph or _OF_TENSORFLOW_SERVING.fullmatch(path))

    def route(self, method: str, path: bytes) -> str:
        routers = self._service.routers.values()
        if path.lower().startswith(_MODEL):
            return "model"
        if path.startswith(b"/v1/responses/"):
            raise RequestError(responses_input.NO_STORAGE)
        if path not in ROUTES:
            asked = excerpt(path.decode(errors="replace"), 100)
            message = f"there is no route {asked}; {table.what_is_offered(routers)}"
            raise RequestError(message, Code.NOT_FOUND)
        table.require_offered(path, routers)
        if method != ROUTES[path].method:
            raise RequestError(f"{path.decode()} takes {ROUTES[path].method}")
        return ROUTES[path].name

    async def answer(self, route: str, exchange: HttpExchange) -> None:
        if route in ("models", "model"):
            return exchange.reply(200, JSON, self._described(exchange.path))
        offered = self._offered(ROUTES[exchange.path].needs)
        # Until the body is read, the model is known only if there is no other.
        likely = ModelAddress(offered[0].name if len(offered) == 1 else "")
        with self._service.call(likely, route, "REST") as call:
            call.name = route
            if route in _TOKENIZING:
                return await self._tokenize(call, _TOKENIZING[route], exchange)
            call.require_room()
            if route in _ENCODING:
                return await self._encode(call, _ENCODING[route], exchange)
            if route in audio.TASKS:
                return await self._transcribe(call, audio.TASKS[route], exchange)
            parser, response_type = _GENERATING[route]
            request = await self._read_body(parser, exchange, call.began + self._timeout)
            await self._complete(call, request, response_type, exchange)

    def _described(self, path: bytes) -> bytes:
        offered = self._offered(ANY_MODEL)
        if path in ROUTES:
            return models.list_models(offered, self._created)
        address = models.address_of(name := _model_id(path), offered)
        return models.one_model(name, self._service.router(address), address, self._created)

    async def _tokenize(
        self, call: PredictCall, parser: BodyParser[Any], exchange: HttpExchange
    ) -> None:
        request = await self._read_body(parser, exchange, call.began + self._timeout)
        version = call.hold_for_tokens(self._address(exchange, request.model))
        body = await offload_text(request.size, lambda: request.answer(version.tokenizer))
        exchange.reply(200, JSON + STEP % version.step, body)

    async def _encode(
        self, call: PredictCall, parser: BodyParser[Any], exchange: HttpExchange
    ) -> None:
        exchange.cancels_on_disconnect = True
        request = await self._read_body(parser, exchange, deadline := call.began + self._timeout)
        address = self._address(exchange, request.model)
        name = request.model or models.name_of(self._service.router(address))
        outputs = await call.infer_at(address, request, deadline)
        body = await offload(encoded_size(outputs), request.encode, outputs, name)
        exchange.reply(200, JSON + STEP % call.step, body)

    async def _transcribe(self, call: PredictCall, task: str, exchange: HttpExchange) -> None:
        exchange.cancels_on_disconnect = True
        asked = await self._read_body(audio.read, exchange, deadline := call.began + self._timeout)
        version = call.hold_for_completions(self._address(exchange, asked.model))
        assert version.generator
        tokenizer, progress = version.generator.tokenizer, _Waiter(exchange)
        assert isinstance(tokenizer, Seq2SeqTokenizer)
        decode = functools.partial(asked.request, task, tokenizer)
        async with self._recordings.decoded(len(asked.content), decode, deadline) as request:
            call.completions = (completion,) = version.generator.submit([request])
            try:
                progress.watch(call.completions, deadline)
                while not (completion.ended.done() and completion.ended.result()):
                    await progress.next()
            finally:
                progress.close()
        assert isinstance(completion, Seq2SeqCompletion)
        write = functools.partial(audio.reply, asked.format, completion, tokenizer)
        headers, body = await offload_text(16 * len(completion.tokens), write)
        exchange.reply(200, headers + STEP % version.step, body)

    def _address(self, exchange: HttpExchange, model: str) -> ModelAddress:
        return table.address_for(exchange.path, model, self._service.routers.values())

    async def _complete(
        self,
        call: PredictCall,
        request: CompletionRequest,
        response_type: type[CompletionResponse],
        exchange: HttpExchange,
    ) -> None:
        offered = self._offered(ROUTES[exchange.path].needs)
        version = call.hold_for_completions(self._address(exchange, request.model))
        assert version.generator
        tokenizer, progress = version.generator.tokenizer, _Waiter(exchange)
        if isinstance(tokenizer, Seq2SeqTokenizer):
            request = as_search(request)
        prompts = await offload_text(request.size, lambda: request.tokenized(tokenizer))
        on_token = progress.wake if request.streams else lambda: None
        submit, build = version.generator.submit, lambda: request.requests(prompts, tokenizer)
        requests = await offload_grammar(build) if request.has_grammar else build()
        size = sum(len(each.prompt) for each in requests)
        completions = await offload_text(size, lambda: submit(requests, on_token))
        call.completions = completions
        name = request.model or models.names_of(offered)[0]
        response = response_type(request, prompts, completions, tokenizer, name, version.step)
        step = STEP % version.step
        try:
            progress.watch(completions, call.began + self._timeout)
            cost = response.token_cost
            echoed = size * cost * request.echoes
            if request.streams:
                return await self._stream(response, echoed, progress, exchange, step)
            while not all(each.ended.done() and each.ended.result() for each in completions):
                await progress.next()
            size = echoed + cost * sum(len(each.tokens) for each in completions)
            exchange.reply(200, JSON + step, await offload_text(size, response.whole))
        finally:
            progress.close()

    async def _stream(
        self,
        response: CompletionResponse,
        echoed: int,
        progress: "_Waiter",
        exchange: HttpExchange,
        step: bytes,
    ) -> None:
        """`echoed` is the cost of writing the prompts, any of which may be in the next events."""
        # The head waits for the first token, so that a refusal has a status of its own.
        while not (events := await offload_text(echoed, response.events)):
            await progress.next()
        exchange.begin_stream(_EVENTS + step)
        try:
            while not response.is_sent:
                if events:
                    await exchange.send(events, True)
                await progress.next()
                events = await offload_text(echoed, response.events)
        except Exception as error:
            await exchange.send(response.error_event(error), False)
            raise ReportedError("the stream has ended", code_of(error)) from error
        await exchange.send(events, False)

    def _offered(self, needs: Capability) -> list[VersionRouter]:
        return table.offering(self._service.routers.values(), needs)


def _model_id(path: bytes) -> str:
    return urllib.parse.unquote(path[len(_MODEL) :].decode(errors="replace"))


class _Waiter:
    """Wakes a request when its completions grow or end, or its caller leaves."""

    def __init__(self, exchange: HttpExchange) -> None:
        self._exchange = exchange
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._completions: Sequence[Completion] = ()
        self._is_late = False

    def wake(self, *_: object) -> None:
        """Any thread may call this."""
        # RuntimeError means that the event loop has closed.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._changed.set)

    def watch(self, completions: Sequence[Completion], deadline: float) -> None:
        """The deadline limits the wait in the queue. Once running, `max_tokens` is the limit."""
        self._completions, self._exchange.on_gone = completions, self._leave
        self._timer = self._loop.call_later(max(deadline - time.monotonic(), 0), self._check_place)
        for completion in completions:
            completion.ended.add_done_callback(self.wake)

    async def next(self) -> None:
        if not self._exchange.has_gone:
            await self._changed.wait()
        self._changed.clear()
        if self._exchange.has_gone:
            raise RequestError("the caller has gone", Code.CANCELLED)
        if self._is_late:
            raise ExpiredInQueueError(
                "the deadline passed while the request waited for a place in the batch or the cache"
            )

    def close(self) -> None:
        self._exchange.on_gone = None
        self._timer.cancel()
        self._leave()

    def _leave(self) -> None:
        for completion in self._completions:
            completion.ended.cancel()
        self._changed.set()

    def _check_place(self) -> None:
        self._is_late = not any(completion.admitted_at for completion in self._completions)
        self._changed.set()
