"""What the gRPC methods share: their names, their caller, and reading large messages."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import numpy as np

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
PIECE = 1 << 13
"""Elements that are converted in one call, during which no other thread runs."""


class RpcCaller(NamedTuple):
    deadline: float | None
    size: int
    """Of its message, in bytes."""
    is_local: bool = False
    """Known only for the methods that ask."""


Method = tuple[Callable[[Any, RpcCaller], Awaitable[Any]], Any]
"""A coroutine, and the type of its request."""


def array_of(repeated: Any, dtype: Any) -> np.ndarray:
    array = np.empty(len(repeated), dtype)
    for start in range(0, len(array), PIECE):
        array[start : start + PIECE] = repeated[start : start + PIECE]
    return array
