"""Reads a Hugging Face folder's tensors as a model's parameters."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from heartbeat.errors import BadCheckpointError, WrongCheckpointError
from predictor.checkpoints.layouts.tensors import are_untied, model_tensors, select
from predictor.models.hugging_face.experts import one_by_one

if TYPE_CHECKING:
    from predictor.layers.architecture import Architecture


def read(model: "Architecture", folder: str) -> Iterator[tuple[str, np.ndarray]]:
    """Every name and shape is checked before any weight is read."""
    parameters, stored = model.all_parameters, one_by_one(model_tensors(folder))
    wanted = {
        name: shape for each in parameters.values() for name, shape in (each.sources or {}).items()
    }
    try:
        tensors = select(
            stored, wanted, model.base_prefix, model.tied_tensors, model.ignored_tensors
        )
    except WrongCheckpointError as error:
        name = os.path.basename(folder)
        raise WrongCheckpointError(f"{name} does not go with its config.json: {error}") from error
    for name, each in parameters.items():
        yield name, each.join(*(tensors[source].read() for source in each.sources or ()))


def has_own_output_layer(model: "Architecture", folder: str) -> bool:
    """Whether tied tensors are stored with different values. transformers then unties them."""
    # A folder may be described before it has weights. `read` says what is wrong with those.
    with contextlib.suppress(BadCheckpointError, FileNotFoundError):
        return are_untied(model_tensors(folder), model.tied_tensors, model.base_prefix)
    return False
