"""Models that are TensorFlow graphs: Lingvo's inference graphs, SavedModels and Keras files."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

from predictor import files
from predictor.checkpoints import find
from predictor.checkpoints.choose import Policy
from predictor.checkpoints.follow import pick
from predictor.checkpoints.layouts import Layout, Run
from predictor.checkpoints.layouts.saved_model import is_saved_model, model_in
from predictor.lingvo_errors import MissingModelError
from predictor.models import ModelSpec
from predictor.models.base import Capability, Model, ModelOptions
from predictor.models.graphs import keras_models
from predictor.models.graphs.inference_graphs import LoadInferenceGraph
from predictor.models.graphs.load import brings_its_graph, version_at
from predictor.models.run_params import model_of_run


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GraphModel(Model):
    capabilities: Capability = Capability.PREDICT
    read: Callable[[], Any] | None
    """Gives the one graph of all checkpoints. None if each checkpoint is a whole model."""
    spec: ModelSpec = ModelSpec("")  # noqa: RUF009
    """What builds a Keras model whose files hold weights alone."""
    run: Run | None = None
    """The Lingvo run that it is of."""
    is_exported_now: bool = False
    """Whether the graph comes from the model's code, and not from a file."""

    @functools.cached_property
    def source(self) -> Any:
        """What `load_graph` takes, or None if that is each checkpoint. It may take long."""
        return self.read and self.read()

    def checkpoint_in_run(self, policy: Policy) -> str | None:
        """The prefix that `policy` takes, if the model is of a Lingvo run that has any."""
        if not (run := self.run):
            return None
        path = os.path.join(run.train_dir, run.only) if run.only else run.log_dir
        if find.Finder(run.train_dir, run.only).scan():
            return pick(path, policy).prefix
        if run.only:
            raise MissingModelError(None, None, f"there is no checkpoint at {path}")
        return None


def of_one_graph(source: Any) -> GraphModel:
    return GraphModel(name=source if isinstance(source, str) else "the model", read=lambda: source)


def at_path(path: str, options: ModelOptions) -> GraphModel | None:
    """A graph's file, or the SavedModel or Keras file that the policy takes. None for Lingvo."""
    source = model_in(version_at(path, options.policy))
    if is_saved_model(source) or keras_models.is_keras(source):
        return dataclasses.replace(of_one_graph(source), spec=options.spec)
    if find.locate(source).only or files.is_directory(source):
        return None
    return GraphModel(name=source, read=functools.partial(LoadInferenceGraph, source))


def of_versions(run: Run, layout: Layout, options: ModelOptions, checkpoint: str) -> GraphModel:
    """Of a run in which each checkpoint is a whole model."""
    found = [] if checkpoint else find.Finder(run.train_dir, run.only, layout).scan()
    path = checkpoint or next((each.path for each in found[::-1] if not layout.lacks(each)), "")
    brings_its_graph(layout, path)
    keras_models.require_architecture(path, options.spec)
    return GraphModel(name=options.spec.name or layout.title, read=None, spec=options.spec)


def of_lingvo(run: Run | None, options: ModelOptions) -> GraphModel:
    from predictor.models.graphs import exports

    spec, device_type = options.spec, options.device_type
    if path := options.inference_graph:
        return GraphModel(name=path, read=functools.partial(LoadInferenceGraph, path), run=run)
    if run is None:
        export = functools.partial(exports.export, spec, device_type)
        return GraphModel(name=spec.name, read=export, is_exported_now=True)
    named = model_of_run(run)
    return GraphModel(
        name=spec.name or (named.name if named else run.log_dir),
        read=functools.partial(exports.graph_of_run, run, spec, device_type),
        run=run,
        is_exported_now=not exports.stored_graph(run, spec, device_type),
    )
