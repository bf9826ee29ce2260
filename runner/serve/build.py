"""Finds out what the settings point at. Each framework is imported only if the model needs it."""

import functools
import os
from collections.abc import Mapping

from heartbeat.errors import BadInputError, listed
from heartbeat.monitor import Monitor
from predictor import files
from predictor.checkpoints.choose import BEST
from predictor.checkpoints.find import Finder
from predictor.checkpoints.follow import kept_directories, layout_for
from predictor.checkpoints.layouts import Layout, Run
from predictor.checkpoints.layouts.bundle import BUNDLE
from predictor.checkpoints.layouts.hugging_face import HuggingFaceLayout
from predictor.checkpoints.layouts.keras import suffix_of
from predictor.checkpoints.layouts.model_folder import MODEL_FOLDER
from predictor.checkpoints.layouts.recognise import layout_of_versions
from predictor.checkpoints.layouts.saved_model import SAVED_MODEL
from predictor.language.family import Transformer, engine_for_steps
from predictor.tensors.signature import Signature
from runner.serve.hosting import Served
from runner.serve.settings import ServeSettings
from runner.serve.signatures import pad_values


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
    if isinstance(layout, HuggingFaceLayout) and (settings.inference_graph or settings.model.name):
        raise BadInputError("a Hugging Face model is described by its own config.json")
    is_one = layout is MODEL_FOLDER or (layout is SAVED_MODEL and run.only)
    if is_one and (BEST in settings.targets or settings.policy.metric):
        kind = "SavedModel" if layout is SAVED_MODEL else "model folder"
        raise BadInputError(f"one {kind} has no scores to be best by")
    return layout


def build(settings: ServeSettings, layout: Layout, run: Run, monitor: Monitor) -> Served:
    """It may take long: a model's code is imported, and its graph exported."""
    if isinstance(layout, HuggingFaceLayout):
        from predictor.models import llama

        transformer = llama.transformer_of(
            _with_checkpoints(run, layout, settings), layout, settings.prompts
        )
        return _in_steps(settings.alias, transformer, {}, settings, monitor)

    from runner.serve.host import Context, GraphHost
    from runner.serve.models import served

    no_completions = Served.no_completions
    if model := served.gshard_model_of(settings, layout, run):
        from predictor.models.unitransformer import stepped
        from runner.serve.models import language

        found = stepped(
            model, run, settings.prompts, settings.language, settings.engine, settings.session
        )
        if isinstance(found, Transformer):
            signatures = language.signatures_of(model, found.tokenizer_at(None))
            return _in_steps(found.name, found, signatures, settings, monitor)
        graphs, no_completions = served.whole_searches(model, settings, run), found
    else:
        if not settings.is_one_of_many:
            settings.language.require_unused("this model is not a language model")
        graphs = served.graphs_of(settings, layout, run)
    if graphs.model:
        _check_names(graphs.model.signatures, settings)
    host = functools.partial(GraphHost, Context(graphs, settings, monitor))
    return Served(graphs.description, graphs.engine, host, bool(graphs.model), no_completions)


def _with_checkpoints(run: Run, layout: Layout, settings: ServeSettings) -> Run:
    """The run or, if its checkpoints are all deleted, a `best/` that can describe its model."""
    kept = kept_directories(files.absolute(settings.output_dir or run.log_dir))
    for directory in (run.train_dir, *kept):
        if Finder(directory, run.only, layout).scan():
            return Run(run.log_dir, directory, run.only)
    return run


def _in_steps(
    description: str,
    transformer: Transformer,
    signatures: Mapping[str, Signature],
    settings: ServeSettings,
    monitor: Monitor,
) -> Served:
    engine = engine_for_steps(settings.engine, settings.session)
    from runner.serve.language_host import LanguageHost

    _check_names(signatures, settings)
    has_chat = transformer.tokenizer_at(None).template
    monitor.describe(
        prompts="chat" if has_chat else "text",
        dtype=transformer.settings_from(settings.language).dtype,
    )
    host = functools.partial(LanguageHost, transformer, signatures, settings, monitor)
    return Served(description, engine, host, no_completions=None)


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
