"""Finds out what the settings point at. Each framework is imported only if the model needs it."""

import functools
import os
from collections.abc import Mapping

from heartbeat.errors import BadInputError, listed
from heartbeat.monitor import Monitor
from predictor import files
from predictor.checkpoints.choose import BEST
from predictor.checkpoints.follow import layout_for
from predictor.checkpoints.layouts import Layout, Run
from predictor.checkpoints.layouts.bundle import BUNDLE
from predictor.checkpoints.layouts.keras import suffix_of
from predictor.checkpoints.layouts.model_folder import MODEL_FOLDER
from predictor.checkpoints.layouts.recognise import layout_of_versions
from predictor.checkpoints.layouts.saved_model import SAVED_MODEL
from predictor.models.base import Capability, ModelOptions
from predictor.models.language import LanguageModel
from predictor.models.open import open_model
from predictor.tensors.signature import Signature
from runner.serve.manager.hosts.base import Servable
from runner.serve.manager.hosts.generation import GenerationHost
from runner.serve.requests.signatures import pad_values
from runner.serve.settings import ServeSettings


def layout_of(settings: ServeSettings) -> Layout | None:
    """None while the run is too young to tell. It also refuses settings that cannot go with it."""
    path = settings.path
    layout: Layout | None = SAVED_MODEL
    if not settings.saved_model:
        layout = layout_for(path, settings.policy, settings.checkpoint_pattern, settings.output_dir)
    if layout is None and settings.base_path:
        layout = layout_of_versions(path)
    run = (layout or BUNDLE).locate(path)
    if not files.is_directory(run.log_dir):
        if files.exists(run.log_dir):
            raise BadInputError(f"{run.log_dir} is neither a directory nor a checkpoint")
        if not (settings.ckpt_dir and settings.model.name):
            return None
    if layout is None:
        from predictor.models import registered

        name = settings.model.name
        is_lingvos = (name and ":" not in name and not suffix_of(name)) or settings.inference_graph
        has_graphs = files.names_in(os.path.join(run.log_dir, "inference_graphs"))
        return (
            BUNDLE if is_lingvos or run.only or has_graphs or registered.model_of_run(run) else None
        )
    if layout is SAVED_MODEL and (settings.inference_graph or settings.model.name):
        raise BadInputError("a SavedModel has its own graph")
    is_one = layout is MODEL_FOLDER or (layout is SAVED_MODEL and run.only)
    if is_one and (BEST in settings.targets or settings.policy.metric):
        kind = "SavedModel" if layout is SAVED_MODEL else "model folder"
        raise BadInputError(f"one {kind} has no scores to be best by")
    return layout


def build(settings: ServeSettings, layout: Layout, run: Run, monitor: Monitor) -> Servable:
    """It may take long: a model's code is imported, and its graph exported."""
    options = ModelOptions(
        spec=settings.model,
        inference_graph=settings.inference_graph,
        output_dir=settings.output_dir,
        prompts=settings.prompts,
        language=settings.language,
        engine=settings.engine,
        session=settings.session,
    )
    model = open_model(
        run, Capability.PREDICT | Capability.GENERATE | Capability.SAMPLE, options, layout
    )
    if isinstance(model, LanguageModel):
        return _generating(model, settings, monitor)

    from runner.serve.manager.hosts import served
    from runner.serve.manager.hosts.graph import GraphContext, GraphHost

    if not settings.is_one_of_many:
        settings.language.require_unused("this model is not a language model")
    graphs = served.graphs_of(model, settings)
    if graphs.model:
        _check_names(graphs.model.signatures, settings)
    host = functools.partial(GraphHost, GraphContext(graphs, settings, monitor))
    return Servable(graphs.description, graphs.engine, host, bool(graphs.model))


def _generating(model: LanguageModel, settings: ServeSettings, monitor: Monitor) -> Servable:
    plan, tokenizer = model.plan(settings.batch_size), model.tokenizer_at(None)
    signatures, description = {}, settings.alias
    if model.search:
        from runner.serve.manager.hosts.language import signatures_of

        signatures, description = signatures_of(model.search, tokenizer), model.name
    _check_names(signatures, settings)
    if model.can(Capability.SAMPLE):
        prompts = "chat" if tokenizer.template else "text"
        monitor.describe(prompts=prompts, dtype=model.options.language.dtype)
    host = functools.partial(GenerationHost, model, plan, signatures, settings, monitor)
    return Servable(description, plan.engine, host, why_no_completions=model.why_no_sampling)


def _check_names(signatures: Mapping[str, Signature], settings: ServeSettings) -> None:
    """A misspelt name would otherwise only show as requests that are never merged."""
    if settings.is_one_of_many:
        return
    feeds = {name for signature in signatures.values() for name in signature.feeds}
    for flag, given, known in (
        ("pad_values", settings.pad_values, feeds),
        ("batch_safe", settings.batch_safe, set(signatures)),
    ):
        if unknown := sorted(set(given) - known):
            raise BadInputError(
                f"--{flag} names {listed(unknown)}; the model has {listed(sorted(known), 20)}"
            )
    for signature in signatures.values():
        pad_values(signature, settings.pad_values)
