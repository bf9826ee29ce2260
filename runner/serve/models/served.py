"""The TensorFlow model that the settings point at, and the engine that runs it."""

import dataclasses
import os
from collections.abc import Sequence

from heartbeat.errors import BadCheckpointError, BadInputError
from predictor import files
from predictor.checkpoints.find import Finder
from predictor.checkpoints.layouts import Layout, Run
from predictor.checkpoints.layouts.bundle import BUNDLE
from predictor.checkpoints.layouts.saved_model import SAVED_MODEL
from predictor.engines.choose import Engine, choose
from predictor.engines.graphs import graph_for, graph_of_version
from predictor.models import ModelSpec, exports, inference_graphs, keras_models, registered
from predictor.models.gshard import GShardModel, is_language_model
from predictor.models.load import brings_its_graph
from runner.serve.models import Model
from runner.serve.models.graphs import graph_model
from runner.serve.settings import ServeSettings


@dataclasses.dataclass(frozen=True)
class Graphs:
    description: str
    engine: Engine
    model: Model | None = None
    """None if each version brings its own, as a SavedModel or a Keras file does."""
    architecture: ModelSpec = ModelSpec("")  # noqa: RUF009
    tags: Sequence[str] = ()
    has_own_threads: bool = False

    def at(self, prefix: str) -> tuple[Model, str | None]:
        """The model of the checkpoint at `prefix`, and where its weights are."""
        if self.model:
            return self.model, prefix
        graph = graph_of_version(self.engine, prefix, self.architecture, self.tags)
        try:
            model = graph_model(graph, self.engine, self.has_own_threads)
        except BadInputError as error:
            raise BadCheckpointError(str(error)) from error
        return model, model.checkpoint


def graphs_of(settings: ServeSettings, layout: Layout, run: Run) -> Graphs:
    """It may take long: a model's code is imported, and its graph exported."""
    engine, spec = choose(settings.engine, settings.session, exact=True), settings.model
    found = (
        [] if layout in (BUNDLE, SAVED_MODEL) else Finder(run.train_dir, run.only, layout).scan()
    )
    if brings_its_graph(layout, newest := found[-1].path if found else ""):
        keras_models.require_architecture(newest, spec)
        return Graphs(
            settings.path, engine, None, spec, settings.saved_model_tags, settings.is_one_of_many
        )
    named = registered.model_of_run(run)
    if settings.inference_graph:
        proto = inference_graphs.LoadInferenceGraph(settings.inference_graph)
    else:
        proto = exports.graph_of_run(run, spec, "cpu")
    description = settings.inference_graph or spec.name or (named.name if named else run.log_dir)
    model = graph_model(graph_for(engine, proto), engine, settings.is_one_of_many)
    return Graphs(description, engine, model)


def gshard_model_of(settings: ServeSettings, layout: Layout, run: Run) -> GShardModel | None:
    if layout is not BUNDLE or settings.inference_graph:
        return None
    exported = files.names_in(os.path.join(run.log_dir, "inference_graphs"))
    # A run with a graph of its own is served without its model's code.
    if not (settings.model.name or (registered.model_of_run(run) and not exported)):
        return None
    spec = registered.with_run_defaults(settings.model, run)
    return GShardModel(spec) if is_language_model(spec) else None


def whole_searches(model: GShardModel, settings: ServeSettings, run: Run) -> Graphs:
    """Each request runs the model's own `DecodeIds`."""
    from predictor.language.generator import Generator
    from runner.serve.models.language import language_model

    tokenizer = model.tokenizer(settings.prompts, run)
    generator = Generator(
        model, tokenizer.limit, settings.engine, settings.session, settings.batch_size
    )
    return Graphs(model.spec.name, generator.engine, language_model(generator, tokenizer))
