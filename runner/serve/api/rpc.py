"""What the gRPC methods share: their names, their caller, and reading large messages."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

import numpy as np

from predictor.batching import OverloadedError
from predictor.tensors import Tensors

T = TypeVar("T")

PREDICTION = "tensorflow.serving.PredictionService"
MODEL = "tensorflow.serving.ModelService"
KSERVE = "inference.GRPCInferenceService"
HEALTH = "grpc.health.v1.Health"
SERVICES = {
    PREDICTION: ("Predict", "Classify", "Regress", "MultiInference", "GetModelMetadata"),
    MODEL: ("GetModelStatus", "HandleReloadConfigRequest"),
    KSERVE: (
        *("ServerLive", "ServerReady", "ServerMetadata"),
        *("ModelReady", "ModelMetadata", "ModelInfer"),
    ),
    HEALTH: ("Check", "Watch"),
}
INLINE_BYTES = 128 << 10
"""Reading or writing this much takes the event loop about a millisecond."""
PIECE = 1 << 13
"""Elements that are converted in one call, during which no other thread runs."""
# What a Python object costs to make, in bytes of a message.
_BYTES_OF_AN_ELEMENT = 8
_MOST_OFFLOADED = 256

_converter = futures.ThreadPoolExecutor(1, "convert")
_offloaded: set[object] = set()


class RpcCaller(NamedTuple):
    deadline: float | None
    size: int
    """Of its message, in bytes."""
    is_local: bool = False
    """Known only for the methods that ask."""


Method = tuple[Callable[[Any, RpcCaller], Awaitable[Any]], Any]
"""A coroutine, and the type of its request."""


async def offload(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Heavy work goes to a thread, and must let go of the interpreter often."""
    if size < INLINE_BYTES:
        return work(*arguments)
    return await asyncio.wrap_future(start_offloaded(work, *arguments))


def start_offloaded(work: Callable[..., T], *arguments: Any) -> "futures.Future[T]":
    """Queues `work` for the thread that converts large requests. Raises OverloadedError."""
    if len(_offloaded) >= _MOST_OFFLOADED:
        raise OverloadedError("too many large messages are waiting to be read or written")
    future = _converter.submit(work, *arguments)
    _offloaded.add(future)
    future.add_done_callback(_offloaded.discard)
    return future


def encoded_size(outputs: Tensors) -> int:
    """About the size of a reply that holds them."""
    weight = 0
    for value in outputs.values():
        weight += value.size * _BYTES_OF_AN_ELEMENT
        if value.dtype.kind == "O" and weight < INLINE_BYTES:
            weight += sum(map(len, value.flat))
    return weight


def array_of(repeated: Any, dtype: Any) -> np.ndarray:
    array = np.empty(len(repeated), dtype)
    for start in range(0, len(array), PIECE):
        array[start : start + PIECE] = repeated[start : start + PIECE]
    return array
