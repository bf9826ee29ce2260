"""Keeps the front processes running, and answers them on the main process's event loop."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from typing import Any

from heartbeat.errors import DecoderError
from runner import children
from runner.serve.api.http import HttpExchange
from runner.serve.errors import Code, RequestError, picklable
from runner.serve.requests.inference import InferenceRequest, ModelAddress
from runner.serve.requests.service import InferenceService
from runner.serve.settings import Tls
from runner.serve.transport.frontend.link import FrontendLink
from runner.serve.transport.grpc.port import RpcHandler
from runner.serve.transport.http.port import CLOSING_SECONDS

log = logging.getLogger(__name__)

_START_SECONDS = 60.0
_RESTART_SECONDS = 1.0


class FrontendPool:
    def __init__(
        self,
        service: InferenceService,
        rpc: RpcHandler,
        main_routes: Callable[[HttpExchange], Awaitable[None]],
    ) -> None:
        self.service = service
        self.rpc = rpc
        self.main_routes = main_routes
        self.settings = service.settings.wire
        if tls := self.settings.tls:
            # A front process has another working directory.
            paths = (path and os.path.abspath(path) for path in dataclasses.astuple(tls))
            self.settings = dataclasses.replace(self.settings, tls=Tls(*paths))

    @contextlib.asynccontextmanager
    async def running(
        self, listeners: Sequence[socket.socket | None], grpc_address: str | None
    ) -> AsyncIterator[None]:
        """Runs a process for each listener, which stays open here so that restarts lose no call."""
        loop = asyncio.get_running_loop()
        started = [loop.create_future() for _ in listeners]
        keeping = [
            asyncio.ensure_future(self._keep(listener, grpc_address, first))
            for listener, first in zip(listeners, started, strict=True)
        ]
        try:
            await asyncio.gather(*started)
            yield
        finally:
            for task in keeping:
                task.cancel()
            await asyncio.wait(keeping)

    async def _keep(
        self, listener: socket.socket | None, grpc_address: str | None, first: asyncio.Future
    ) -> None:
        while True:
            process = _FrontendProcess(self)
            try:
                await process.start(listener, grpc_address)
                if not first.done():
                    first.set_result(None)
                await asyncio.shield(process.link.lost)
                failure: Exception | None = None
            except (DecoderError, OSError) as error:
                failure = error
            finally:
                ending = await process.end()
            if not first.done():
                return first.set_exception(failure or DecoderError(f"a front process {ending}"))
            log.warning("a front process %s; starting another", failure or ending)
            await asyncio.sleep(_RESTART_SECONDS if failure else 0)


class _FrontendProcess:
    def __init__(self, pool: FrontendPool) -> None:
        self.link = FrontendLink(lambda kind, *rest: getattr(self, f"_on_{kind}")(*rest))
        self._pool = pool
        self._service = pool.service
        self._started: asyncio.Future[DecoderError | None] = asyncio.Future()
        self._tasks: dict[int, asyncio.Task] = {}
        self._relayed: dict[int, _RemoteExchange] = {}
        self._child: Any = None

    async def start(self, listener: socket.socket | None, grpc_address: str | None) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            await self.link.connect(ours)
            descriptors = [each.fileno() for each in (theirs, listener) if each]
            self._child = children.start_module(f"{__package__}.process", *descriptors)
        self.link.send("command", 0, (self._pool.settings, grpc_address))
        either: list[asyncio.Future[Any]] = [self._started, self.link.lost]
        await asyncio.wait(either, timeout=_START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not self._started.done():
            raise DecoderError("could not be started")
        if error := self._started.result():
            raise error

    async def end(self) -> str:
        """Ends the process once its last replies are out, and returns how it ended."""
        if not self._child:
            return "never began"
        self.link.send("command", 0, None)
        await asyncio.wait([self.link.lost], timeout=CLOSING_SECONDS + 1)
        self.link.close()
        for number in list(self._tasks):
            self._on_gone(number)
        await asyncio.to_thread(children.end, self._child, 1)
        return children.ending(self._child.returncode or 0)

    def _on_started(self, number: int, error: DecoderError | None) -> None:
        self._started.set_result(error)

    def _on_refusal(self, number: int, code: Code) -> None:
        self._service.count_refusal(code)

    def _on_unsent(
        self, number: int, address: ModelAddress, api: str, entry: str, began: float, code: Code
    ) -> None:
        self._service.call(address, api, entry, began).count(code)

    def _on_call(self, number: int, *arguments: Any) -> None:
        self._begin(number, self._answer(number, self._call, arguments))

    def _on_rpc(self, number: int, *arguments: Any) -> None:
        self._begin(number, self._answer(number, self._pool.rpc.answer_rpc, arguments))

    def _on_http(self, number: int, *arguments: Any) -> None:
        self._relayed[number] = _RemoteExchange(self.link, number, *arguments)
        self._begin(number, self._answer_http(number))

    def _on_gone(self, number: int) -> None:
        if exchange := self._relayed.get(number):
            exchange.has_gone = True
            if exchange.on_gone:
                exchange.on_gone()
        elif task := self._tasks.pop(number, None):
            # Cancel in the next pass, once the task has begun, so that the call is counted.
            asyncio.get_running_loop().call_soon(task.cancel)

    def _begin(self, number: int, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[number] = asyncio.get_running_loop().create_task(work)

    async def _answer(
        self, number: int, work: Callable[..., Awaitable[Any]], arguments: tuple
    ) -> None:
        try:
            outcome = await work(*arguments)
        except Exception as error:
            outcome = picklable(error)
        finally:
            self._tasks.pop(number, None)
        self.link.send("answer", number, outcome)

    async def _answer_http(self, number: int) -> None:
        try:
            await self._pool.main_routes(self._relayed[number])
        finally:
            del self._relayed[number], self._tasks[number]

    async def _call(
        self,
        address: ModelAddress,
        api: str,
        entrypoint: str,
        began: float,
        request: InferenceRequest,
        deadline: float | None,
    ) -> Any:
        with self._service.call(address, api, entrypoint, began) as call:
            outputs = await call.infer(request, deadline)
            return call.step, outputs


class _RemoteExchange:
    """An HttpExchange whose connection is in a front process."""

    has_gone = is_shed = cancels_on_disconnect = False
    on_gone: Callable[[], object] | None = None

    def __init__(
        self,
        link: FrontendLink,
        number: int,
        method: str,
        path: bytes,
        query: bytes,
        headers: dict[bytes, bytes],
        pieces: list[bytes],
        refusal: DecoderError | None,
    ) -> None:
        self.method, self.path, self.query, self.headers = method, path, query, headers
        self.pieces = pieces
        self.size = sum(map(len, pieces))
        self.is_whole = refusal is None
        self._link = link
        self._number = number
        self._refusal = refusal

    async def rest_of_body(self) -> None:
        raise self._refusal or RequestError("the body was not read")

    def reply(self, status: int, headers: bytes, body: bytes) -> None:
        self._link.send("reply", self._number, status, headers, body)

    def begin_stream(self, headers: bytes) -> None:
        self._link.send("begin_stream", self._number, headers)

    async def send(self, body: bytes, has_more: bool) -> None:
        self._link.send("send", self._number, body, has_more)

    def hold_back(self) -> None:
        self._link.send("hold_back", self._number)
