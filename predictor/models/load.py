"""Where a model comes from. Each source gives a ModelGraph."""

import dataclasses
import os
from collections.abc import Collection
from typing import Any

from heartbeat.errors import BadInputError
from predictor import files
from predictor.checkpoints import find
from predictor.checkpoints.choose import Policy
from predictor.checkpoints.follow import layout_for, pick
from predictor.checkpoints.layouts import Layout
from predictor.checkpoints.layouts.bundle import BundleLayout
from predictor.checkpoints.layouts.keras import KerasLayout, OverwrittenKerasLayout
from predictor.checkpoints.layouts.pattern import FileLayout
from predictor.checkpoints.layouts.saved_model import SavedModelLayout, is_saved_model, model_in
from predictor.lingvo_errors import MissingModelError
from predictor.models import ModelSpec, exports, inference_graphs, keras_models, saved_models
from predictor.models.graph import ModelGraph


def load_graph(
    source: Any,
    model: ModelSpec | None = None,
    device_type: str = "gpu",
    clear_device_placement: bool = False,
    variable_policy: Any = None,
    soft_placement: bool = True,
    policy: Policy | None = Policy(),  # noqa: B008
    tags: Collection[str] = (),
) -> ModelGraph:
    """The graph of an InferenceGraph, a run, a registered model, a SavedModel or a Keras model.

    `model` says how to export a run's graph or to build a Keras file's, and `policy` which of a
    run's checkpoints comes with it, if any. Raises BadInputError, or BadCheckpointError if none of
    them is whole.
    """
    if isinstance(source, ModelGraph):
        return source
    if isinstance(source, str | os.PathLike):
        source = model_in(version_at(source, policy or Policy()))
        if is_saved_model(source):
            return saved_models.load(
                source, device_type, clear_device_placement, variable_policy, tags
            )
    if keras_models.is_keras(source):
        return keras_models.load(source, device_type, variable_policy, model)
    if variable_policy is not None:
        raise BadInputError("variable_policy applies to SavedModels and Keras models only")

    checkpoint = None
    if isinstance(source, ModelSpec):
        proto = exports.export(source, device_type)
    elif not isinstance(source, str):
        proto = inference_graphs.require_proto(source)
    elif (run := find.locate(source)).only or files.is_directory(source):
        proto = exports.graph_of_run(run, model or ModelSpec(""), device_type)
        found = find.Finder(run.train_dir, run.only).scan()
        if run.only and not found:
            raise MissingModelError(None, None, f"there is no checkpoint at {source}")
        if found and policy and proto.saver_def.restore_op_name:
            checkpoint = pick(source, policy).prefix
    else:
        proto = inference_graphs.LoadInferenceGraph(source)
    if clear_device_placement:
        proto = inference_graphs.without_devices(proto)
    graph = inference_graphs.load(proto, device_type, soft_placement=soft_placement)
    return dataclasses.replace(graph, checkpoint=checkpoint) if graph.setup.restore else graph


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
    raise BadInputError(
        f"{layout.title} cannot be loaded as a graph; `decoder --scorer` can score any run"
    )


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
