"""Moves the conversion of large requests and responses off the event loop, to one thread."""

import asyncio
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from predictor.batching import OverloadedError
from predictor.tensors import Tensors

T = TypeVar("T")

INLINE_BYTES = 128 << 10
"""The most bytes that the event loop converts itself. That takes it about a millisecond."""
INLINE_CHARACTERS = 8 << 10
"""The most text that is tokenized or written on the event loop."""
# The cost of converting one element, counted in bytes of a message.
_BYTES_OF_AN_ELEMENT = 8
_MOST_OFFLOADED = 256

_converter = futures.ThreadPoolExecutor(1, "convert")
_compiler = futures.ThreadPoolExecutor(1, "grammar")
_offloaded: set[object] = set()


async def offload(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Calls `work` here if `size` is small, or else in a thread. It must release the GIL often."""
    if size < INLINE_BYTES:
        return work(*arguments)
    return await asyncio.wrap_future(start_offloaded(work, *arguments))


async def offload_text(characters: int, work: Callable[[], T]) -> T:
    return await offload(characters * INLINE_BYTES // INLINE_CHARACTERS, work)


async def offload_grammar(work: Callable[[], T]) -> T:
    """Checking a schema can take seconds, so it has a thread where it delays nothing else."""
    return await asyncio.wrap_future(start_offloaded(work, thread=_compiler))


def start_offloaded(
    work: Callable[..., T], *arguments: Any, thread: futures.Executor | None = None
) -> "futures.Future[T]":
    """Queues `work`, by default for the thread that converts. Raises OverloadedError."""
    if len(_offloaded) >= _MOST_OFFLOADED:
        raise OverloadedError("too many large messages are waiting to be read or written")
    future = (thread or _converter).submit(work, *arguments)
    _offloaded.add(future)
    future.add_done_callback(_offloaded.discard)
    return future


def encoded_size(outputs: Tensors) -> int:
    """Estimates the size in bytes of a message that holds these tensors."""
    weight = 0
    for value in outputs.values():
        weight += value.size * _BYTES_OF_AN_ELEMENT
        if value.dtype.kind == "O" and weight < INLINE_BYTES:
            weight += sum(map(len, value.flat))
    return weight
