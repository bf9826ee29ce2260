"""What the gRPC methods share: their names, their caller, and the reading of repeated fields."""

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
"""The elements that are converted in one call, during which no other thread runs."""


class RpcCaller(NamedTuple):
    deadline: float | None
    size: int
    """The size of the caller's message, in bytes."""
    is_local: bool = False
    """Whether the caller is on this machine. It is set only for a reload."""


Method = tuple[Callable[[Any, RpcCaller], Awaitable[Any]], Any]
"""A method's handler, and the type of its request message."""


def array_of(repeated: Any, dtype: Any) -> np.ndarray:
    array = np.empty(len(repeated), dtype)
    for start in range(0, len(array), PIECE):
        array[start : start + PIECE] = repeated[start : start + PIECE]
    return array
