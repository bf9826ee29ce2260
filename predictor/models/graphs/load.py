"""Loads a ModelGraph, and finds the graph or the weights that a path means."""

import os
from collections.abc import Collection
from typing import Any

from heartbeat.errors import BadInputError
from predictor import files
from predictor.checkpoints.choose import Policy
from predictor.checkpoints.follow import layout_for, pick
from predictor.checkpoints.layouts import Layout
from predictor.checkpoints.layouts.bundle import BundleLayout
from predictor.checkpoints.layouts.keras import KerasLayout, OverwrittenKerasLayout
from predictor.checkpoints.layouts.pattern import FileLayout
from predictor.checkpoints.layouts.saved_model import SavedModelLayout, is_saved_model, model_in
from predictor.lingvo_errors import MissingModelError
from predictor.models import ModelSpec
from predictor.models.graphs import inference_graphs, keras_models, saved_models
from predictor.models.graphs.graph import ModelGraph


def load_graph(
    source: Any,
    model: ModelSpec | None = None,
    device_type: str = "gpu",
    clear_device_placement: bool = False,
    variable_policy: Any = None,
    soft_placement: bool = True,
    tags: Collection[str] = (),
) -> ModelGraph:
    """The graph of an InferenceGraph, a SavedModel, or a Keras model or file.

    `model` says how to build a Keras model whose file holds weights alone. Raises BadInputError.
    """
    if isinstance(source, ModelGraph):
        return source
    if isinstance(source, str) and is_saved_model(source := model_in(source)):
        return saved_models.load(source, device_type, clear_device_placement, variable_policy, tags)
    if keras_models.is_keras(source):
        return keras_models.load(source, device_type, variable_policy, model)
    if variable_policy is not None:
        raise BadInputError("variable_policy applies to SavedModels and Keras models only")
    if isinstance(source, str):
        raise MissingModelError(None, None, f"there is no SavedModel or Keras model at {source}")
    proto = inference_graphs.require_proto(source)
    if clear_device_placement:
        proto = inference_graphs.without_devices(proto)
    return inference_graphs.load(proto, device_type, soft_placement=soft_placement)


def brings_its_graph(layout: Layout, path: str = "") -> bool:
    """Whether each checkpoint is a whole model. Raises BadInputError if none can be loaded.

    `path` is one of them, which tells what a user's own pattern names.
    """
    if isinstance(layout, BundleLayout):
        return False
    if isinstance(layout, SavedModelLayout | KerasLayout | OverwrittenKerasLayout):
        return True
    if isinstance(layout, FileLayout) and (
        not path or keras_models.is_keras(path) or is_saved_model(path)
    ):
        return True
    raise BadInputError(f"{layout.title} cannot be loaded as a graph")


def version_at(path: str | os.PathLike[str], policy: Policy) -> str:
    """In a run of Keras files or SavedModels, the one that `policy` takes. Otherwise `path`."""
    path = files.absolute(path)
    with files.reading(path):
        is_a_run = files.is_directory(path) and not is_saved_model(path)
        layout = layout_for(path, policy) if is_a_run else None
    return pick(path, policy, layout).path if layout and brings_its_graph(layout) else path


def checkpoint_at(path: str | os.PathLike[str], policy: Policy) -> str:
    """The prefix that `path` means: itself, a SavedModel's variables, or a run's whole one."""
    path = files.absolute(path)
    if files.exists(path + ".index"):
        return path
    if is_saved_model(path):
        return saved_models.variables_of(path)
    return pick(path, policy).prefix
