"""Decodes callers' recordings off the event loop, and bounds the memory that they hold."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from concurrent import futures

from predictor.batching.function import ExpiredInQueueError, OverloadedError
from predictor.seq2seq.answers import Seq2SeqRequest

_MOST_BYTES = 1 << 30


class Recordings:
    """For the event loop only. It has its own thread, so that no other route waits for it."""

    def __init__(self) -> None:
        self._thread = futures.ThreadPoolExecutor(1, "audio")
        self._bytes = 0

    @contextlib.asynccontextmanager
    async def decoded(
        self, size: int, decode: Callable[[], Seq2SeqRequest], deadline: float
    ) -> AsyncIterator[Seq2SeqRequest]:
        """The file's `size`, and then its spectrogram too, count until the block ends."""

        def if_there_is_room() -> Seq2SeqRequest:
            self._require_room()
            return decode()

        self._require_room()
        self._bytes += size
        try:
            work = asyncio.wrap_future(self._thread.submit(if_there_is_room))
            try:
                request = await asyncio.wait_for(work, deadline - time.monotonic())
            except asyncio.TimeoutError:
                raise ExpiredInQueueError("the deadline passed while the file waited") from None
            assert request.recording
            self._bytes += request.recording.spectrogram.nbytes
            size += request.recording.spectrogram.nbytes
            yield request
        finally:
            self._bytes -= size

    def _require_room(self) -> None:
        if self._bytes > _MOST_BYTES:
            raise OverloadedError("too many recordings are waiting")
