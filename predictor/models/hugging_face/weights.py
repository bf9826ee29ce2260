"""Reads a Hugging Face folder's tensors as a model's parameters."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from heartbeat.errors import BadCheckpointError, WrongCheckpointError
from predictor.checkpoints.layouts.adapter import Tensors
from predictor.checkpoints.layouts.tensors import are_untied, select
from predictor.models.hugging_face.experts import one_by_one

if TYPE_CHECKING:
    from predictor.layers.architecture import Architecture


def read(model: "Architecture", tensors: Tensors) -> Iterator[tuple[str, np.ndarray]]:
    """Each parameter, from the tensors that `selected` gives."""
    for name, each in model.all_parameters.items():
        yield (
            name,
            each.join(*(tensors[key].read() for key in each.sources or () if key in tensors)),
        )


def selected(model: "Architecture", stored: Tensors, name: str) -> Tensors:
    """The tensor for each source of a parameter. It checks every name and shape."""
    parameters = model.all_parameters.values()
    wanted = {key: shape for each in parameters for key, shape in (each.sources or {}).items()}
    for key in model.optional_tensors:
        if key not in stored and key.removeprefix(f"{model.base_prefix}.") not in stored:
            del wanted[key]
    try:
        return select(
            one_by_one(stored), wanted, model.base_prefix, model.tied_tensors, model.ignored_tensors
        )
    except WrongCheckpointError as error:
        raise WrongCheckpointError(f"{name} does not go with its config.json: {error}") from error


def has_own_output_layer(model: "Architecture", stored: Callable[[], Tensors]) -> bool:
    """Whether tied tensors are stored with different values. transformers then unties them."""
    # A folder may be described before it has weights. `selected` says what is wrong with those.
    with contextlib.suppress(BadCheckpointError, FileNotFoundError):
        return are_untied(stored(), model.tied_tensors, model.base_prefix)
    return False
