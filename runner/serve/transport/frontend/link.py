"""The socket between the main process and a front process. Both ends are ours, so it pickles."""

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

_LENGTH = struct.Struct("<Q")


class FrontendLink(asyncio.Protocol):
    """Carries messages of the form (kind, number, *arguments), sent together once a loop pass."""

    def __init__(self, on_message: Callable[..., None]) -> None:
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._unread = bytearray()
        self._unsent: list[tuple] = []
        self.lost: asyncio.Future[None] = self._loop.create_future()

    async def connect(self, end: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=end)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.lost.done():
            self.lost.set_result(None)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                return
            with memoryview(unread) as view:
                messages = pickle.loads(view[_LENGTH.size : end])
            del unread[:end]
            for message in messages:
                self._on_message(*message)

    @property
    def backlog(self) -> int:
        """The bytes that the other end has yet to take."""
        return self._transport.get_write_buffer_size()

    def send(self, *message: Any) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(message)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        messages, self._unsent = self._unsent, []
        if messages and not self._transport.is_closing():
            content = pickle.dumps(messages, 5)
            self._transport.writelines((_LENGTH.pack(len(content)), content))
