"""A front process: it handles connections, TLS, JSON and gRPC's framing, and holds no model.

It passes each request over a FrontendLink to the main process, where `pool.py` answers. It ends
when the main process tells it to, or exits.
"""

import asyncio
import contextlib
import itertools
import os
import socket
import sys
import time
from typing import Any

import uvloop

from heartbeat.errors import DeadlineError, DecoderError
from predictor.batching import OverloadedError
from predictor.tensors import Tensors
from runner import children
from runner.serve.api.http import HttpExchange, require_token
from runner.serve.api.rpc import RpcCaller
from runner.serve.errors import Code, picklable, status_of
from runner.serve.requests.inference import InferenceRequest, ModelAddress
from runner.serve.settings import WireSettings
from runner.serve.transport.frontend.link import FrontendLink
from runner.serve.transport.grpc.port import serving_grpc
from runner.serve.transport.http.bodies import BodyReader
from runner.serve.transport.http.port import serving_http
from runner.serve.transport.http.rest import RestApi

_BACKLOG_BYTES = 256 << 20
# The main process enforces deadlines. This further wait is for a main process that has frozen.
_GRACE_SECONDS = 5.0


class Frontend:
    def __init__(self) -> None:
        self.link = FrontendLink(self._on_message)
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._commands: asyncio.Queue[Any] = asyncio.Queue(2)
        """The main process sends two commands: the settings, and later None to end."""
        self._relayed: dict[int, asyncio.Queue[tuple]] = {}

    async def run(self, end: socket.socket, listener: socket.socket | None) -> None:
        await self.link.connect(end)
        self.link.lost.add_done_callback(lambda _: os._exit(0))
        settings: WireSettings
        settings, grpc_address = await self._commands.get()
        self._settings = settings
        async with contextlib.AsyncExitStack() as stack:
            self._bodies = stack.enter_context(contextlib.closing(BodyReader(settings.limits)))
            try:
                if listener:
                    api = RestApi(self, self._relay, self._bodies, settings)
                    await stack.enter_async_context(serving_http(listener, api.answer, settings))
                if grpc_address:
                    await stack.enter_async_context(
                        serving_grpc([grpc_address], self, settings, shares_port=True)
                    )
            except DecoderError as error:
                self.link.send("started", 0, error)
            else:
                self.link.send("started", 0, None)
            await self._commands.get()
        self.link.close()
        await self.link.lost

    def call(self, address: ModelAddress, api: str, entrypoint: str) -> "_RemoteCall":
        return _RemoteCall(self, address, api, entrypoint)

    def count_refusal(self, code: Code) -> None:
        self.link.send("refusal", 0, code)

    async def answer_rpc(self, path: str, content: bytes, caller: RpcCaller) -> bytes:
        return await self.infer(caller.deadline, "rpc", path, content, caller)

    async def infer(self, deadline: float | None, kind: str, *arguments: Any) -> Any:
        number = self._send(kind, *arguments)
        self._waiting[number] = waiter = self._loop.create_future()
        timer = None
        if deadline is not None:
            late = DeadlineError("the model's process did not answer in time")
            wait = deadline - time.monotonic() + _GRACE_SECONDS
            timer = self._loop.call_later(wait, self._on_message, "answer", number, late)
        try:
            return await waiter
        finally:
            if timer:
                timer.cancel()
            if self._waiting.pop(number, None):
                self.link.send("gone", number)

    def _send(self, kind: str, *arguments: Any) -> int:
        if self.link.backlog > _BACKLOG_BYTES:
            raise OverloadedError("too many requests are waiting for the model's process")
        self.link.send(kind, number := next(self._numbers), *arguments)
        return number

    def _on_message(self, kind: str, number: int, *arguments: Any) -> None:
        if kind == "command":
            self._commands.put_nowait(*arguments)
        elif queue := self._relayed.get(number):
            queue.put_nowait((kind, *arguments))
        elif (waiter := self._waiting.pop(number, None)) and not waiter.done():
            (outcome,) = arguments
            (waiter.set_exception if isinstance(outcome, Exception) else waiter.set_result)(outcome)

    async def _relay(self, exchange: HttpExchange) -> None:
        """Has the main process answer. The queue is bounded, since it holds only that reply."""
        if exchange.method == "POST" and exchange.path.startswith(b"/v1/"):
            try:
                require_token(exchange, self._settings.token)
                await self._bodies.receive(exchange)
            except DecoderError as error:
                return await self._relay_with(exchange, picklable(error))
        await self._relay_with(exchange, None)

    async def _relay_with(self, exchange: HttpExchange, refusal: DecoderError | None) -> None:
        head = exchange.method, exchange.path, exchange.query, exchange.headers
        number = self._send("http", *head, exchange.pieces, refusal)
        self._relayed[number] = queue = asyncio.Queue[tuple]()
        exchange.on_gone = lambda: queue.put_nowait(("gone",))
        try:
            while not exchange.has_gone:
                kind, *arguments = await queue.get()
                if kind == "reply":
                    return exchange.reply(*arguments)
                if kind == "hold_back":
                    exchange.hold_back()
                elif kind == "begin_stream":
                    exchange.begin_stream(*arguments)
                elif kind == "send":
                    await exchange.send(*arguments)
                    if not arguments[-1]:
                        return None
            self.link.send("gone", number)
        finally:
            del self._relayed[number]


class _RemoteCall:
    """A ModelCall whose model is in the main process."""

    def __init__(
        self, frontend: Frontend, address: ModelAddress, api: str, entrypoint: str
    ) -> None:
        self.began = time.monotonic()
        self.step = 0
        self._frontend = frontend
        self._call = address, api, entrypoint, self.began
        self._was_sent = False

    def __enter__(self) -> "_RemoteCall":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not self._was_sent:
            self._frontend.link.send("unsent", 0, *self._call, status_of(error))

    def require_room(self) -> None:
        """Does nothing, since only the main process knows whether the queue is full."""

    async def infer(self, request: InferenceRequest, deadline: float | None) -> Tensors:
        self._was_sent = True
        self.step, outputs = await self._frontend.infer(
            deadline, "call", *self._call, request, deadline
        )
        return outputs


async def _main(link: int, listener: int | None = None) -> None:
    listening = None if listener is None else socket.socket(fileno=listener)
    await Frontend().run(socket.socket(fileno=link), listening)


if __name__ == "__main__":
    children.outlast_signals()
    uvloop.run(_main(*map(int, sys.argv[1:])))
