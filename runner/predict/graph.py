"""The `HeldModel` of a Lingvo run, a SavedModel or a Keras file."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from heartbeat.errors import BadCheckpointError, BadInputError
from predictor import files
from predictor.checkpoints import find
from predictor.checkpoints.follow import layout_for, pick
from predictor.checkpoints.layouts.bundle import BUNDLE, fingerprint
from predictor.checkpoints.layouts.keras import KerasLayout
from predictor.checkpoints.layouts.saved_model import SAVED_MODEL
from predictor.checkpoints.pin import at_hand
from predictor.engines.choose import Engine
from predictor.engines.graphs import graph_for, has_effects, open_instance, require_runnable
from predictor.generation.generator import Supervision
from predictor.models.base import Capability, ModelOptions
from predictor.models.graphs import keras_models
from predictor.models.graphs.graph import ModelGraph
from predictor.models.graphs.graph_model import GraphModel
from predictor.models.open import open_model
from predictor.tensors.signature import Signature
from runner.predict.settings import PredictSettings
from runner.rows import checkpoint
from runner.rows.writer import Rows

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class HeldGraph:
    source: Any
    """A SavedModel's directory, a Keras file, or an InferenceGraph."""
    graph: ModelGraph
    checkpoint: str | None
    engine: Engine
    subgraph: str

    @functools.cached_property
    def signature(self) -> Signature:
        found = self.graph.subgraph(self.subgraph)
        return dataclasses.replace(found, has_effects=has_effects(self.graph, found))

    def fingerprint(self, path: str) -> str | None:
        return fingerprint(path)

    def require_runnable(self, fetches: Sequence[str]) -> None:
        require_runnable(self.engine, self.graph, self.graph.subgraph(self.subgraph), fetches)

    def open(self, device: Any, supervision: Supervision) -> Any:
        return open_instance(self.graph, device)

    def identity(self) -> dict[str, Any]:
        if keras_models.is_keras(self.source):
            # Two exports of one file differ.
            layout, (directory, name) = KerasLayout(""), os.path.split(self.source)
            return {
                "graph": "Keras",
                "checkpoint": layout.fingerprint(layout.read(directory, name, [])),
            }
        if isinstance(self.source, str):
            # It may hold its weights as constants.
            names = sorted(n for n in files.names_in(self.source) if n.startswith("saved_model.pb"))
            graph = files.read_bytes(os.path.join(self.source, names[0]))
        else:
            # Two exports of one model differ in the names of temporary files and functions.
            graph = repr(sorted(node.name for node in self.source.graph_def.node)).encode()
        return {
            "graph": hashlib.sha256(graph).hexdigest(),
            "checkpoint": self.checkpoint and fingerprint(self.checkpoint),
        }


@contextlib.contextmanager
def held_graph(
    settings: PredictSettings, engine: Engine, rows: Rows, reader: str
) -> Iterator[HeldGraph]:
    held = functools.partial(HeldGraph, engine=engine, subgraph=settings.subgraph)
    if settings.saved_model:
        with _version_of(settings, reader) as directory:
            graph = graph_for(engine, directory)
            yield held(directory, graph, graph.checkpoint)
        return
    with files.reading(settings.ckpt_dir):
        layout = layout_for(settings.ckpt_dir, settings.policy, settings.checkpoint_pattern)
    layout = layout or BUNDLE
    options = ModelOptions(spec=settings.model, inference_graph=settings.inference_graph)
    model = open_model(find.locate(settings.ckpt_dir, layout), Capability.PREDICT, options, layout)
    assert isinstance(model, GraphModel)
    task = settings.model.task
    with checkpoint.held(settings.ckpt_dir, rows, reader, settings.policy, task, layout) as path:
        if model.source is not None:
            yield held(model.source, graph_for(engine, model.source), path)
            return
        if reader and keras_models.is_keras(path) and settings.model.name:
            raise BadInputError("workers cannot build --model; give them a .keras file")
        graph = graph_for(engine, path, model.spec)
        yield held(path, graph, graph.checkpoint)


@contextlib.contextmanager
def _version_of(settings: PredictSettings, reader: str) -> Iterator[str]:
    """The SavedModel itself, or the one that the policy takes from a directory of numbered ones."""
    try:
        version = pick(settings.saved_model, settings.policy, SAVED_MODEL)
    except BadCheckpointError as error:
        raise BadInputError(f"there is no saved_model.pb to use: {error}") from error
    log.info("SavedModel: %s", version.prefix)
    with contextlib.nullcontext(version) if reader else at_hand(version, SAVED_MODEL) as local:
        yield local.prefix
