"""The sampling that a checkpoint's generation_config.json asks for."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from heartbeat.errors import BadInputError
from predictor.generation.requests import Sampling

_SETTINGS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"


def default_sampling(config: Mapping[str, Any]) -> Sampling:
    """What a request to the API gets unless it says otherwise. A value out of range is unused."""
    sampling = Sampling(temperature=1.0)
    for name in _SETTINGS:
        if type(config.get(name)) in ((int,) if name == "top_k" else (int, float)):
            with contextlib.suppress(BadInputError):
                sampling = dataclasses.replace(sampling, **{name: config[name]})
    is_greedy = config.get("do_sample") is False
    return dataclasses.replace(sampling, temperature=0.0) if is_greedy else sampling


def describe_sampling(sampling: Sampling) -> str:
    return ", ".join(f"{name} {getattr(sampling, name):g}" for name in _SETTINGS)
