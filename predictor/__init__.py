"""One loaded model answering calls.

Importing this package is quick and loads no TensorFlow: its names load on first use. It makes later
imports of Lingvo work on hosts whose C library is older than Lingvo's wheel asks for.
"""

import importlib
from typing import TYPE_CHECKING, Any

from predictor import lingvo_ops

if TYPE_CHECKING:
    from predictor.api import Predictor
    from predictor.debug.traces import slowest_ops, write_trace
    from predictor.models import ModelSpec
    from predictor.models.graphs.inference_graphs import LoadInferenceGraph
    from predictor.predictor_runner_base import PredictorRunnerBase
    from predictor.tensors.specs import BadFeedError

__all__ = [
    "BadFeedError",
    "LoadInferenceGraph",
    "ModelSpec",
    "Predictor",
    "PredictorRunnerBase",
    "slowest_ops",
    "write_trace",
]

_HOMES = {
    "BadFeedError": "tensors.specs",
    "LoadInferenceGraph": "models.graphs.inference_graphs",
    "ModelSpec": "models",
    "Predictor": "api",
    "PredictorRunnerBase": "predictor_runner_base",
    "slowest_ops": "debug.traces",
    "write_trace": "debug.traces",
}

lingvo_ops.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
