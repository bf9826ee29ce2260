"""The TensorFlow model that the settings point at, and the engine that runs it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from heartbeat.errors import BadCheckpointError, BadInputError
from predictor.engines.choose import Engine, choose
from predictor.engines.graphs import graph_for, graph_of_version
from predictor.models import ModelSpec
from runner.serve.manager.hosts.model import ServedGraph
from runner.serve.manager.hosts.served_graph import graph_model
from runner.serve.settings import ServeSettings


@dataclasses.dataclass(frozen=True)
class GraphSource:
    description: str
    engine: Engine
    model: ServedGraph | None = None
    """None if each version brings its own, as a SavedModel or a Keras file does."""
    architecture: ModelSpec = ModelSpec("")  # noqa: RUF009
    tags: Sequence[str] = ()
    has_own_threads: bool = False

    def at(self, prefix: str) -> tuple[ServedGraph, str | None]:
        """The model of the checkpoint at `prefix`, and where its weights are."""
        if self.model:
            return self.model, prefix
        graph = graph_of_version(self.engine, prefix, self.architecture, self.tags)
        try:
            model = graph_model(graph, self.engine, self.has_own_threads)
        except BadInputError as error:
            raise BadCheckpointError(str(error)) from error
        return model, model.checkpoint


def graphs_of(model: Any, settings: ServeSettings) -> GraphSource:
    """`model` is a GraphModel. It may take long, since its graph may have to be exported."""
    engine, has_own_threads = (
        choose(settings.engine, settings.session, exact=True),
        settings.is_one_of_many,
    )
    if model.source is None:
        return GraphSource(
            settings.path, engine, None, model.spec, settings.saved_model_tags, has_own_threads
        )
    return GraphSource(
        model.name, engine, graph_model(graph_for(engine, model.source), engine, has_own_threads)
    )
