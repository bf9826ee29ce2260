"""The `generate` job: finds the model and its checkpoint, and picks the way to run it."""

import contextlib
import dataclasses
import functools
import logging
import threading

from heartbeat.errors import BadCheckpointError, BadInputError
from heartbeat.monitor import Monitor
from predictor import files
from predictor.checkpoints.find import Finder, locate
from predictor.checkpoints.follow import layout_for
from predictor.checkpoints.layouts import Layout, Run
from predictor.checkpoints.layouts.bundle import BUNDLE, fingerprint
from predictor.checkpoints.layouts.hugging_face import HuggingFaceLayout
from predictor.checkpoints.pin import require_unchanged
from predictor.engines.choose import worker_of
from predictor.language.family import Transformer
from runner.generate.generation import Errand, Generation
from runner.generate.settings import GenerateSettings
from runner.generate.steps import StepGeneration
from runner.rows import checkpoint
from runner.rows.loop import Progress
from runner.rows.writer import Rows

log = logging.getLogger(__name__)


def generate(
    settings: GenerateSettings,
    rows: Rows,
    monitor: Monitor,
    stop: threading.Event,
    progress: Progress = lambda done, total: None,
) -> None:
    """Continues every prompt that `rows` does not have yet, and finishes `rows`."""
    with files.reading(settings.ckpt_dir):
        found = layout_for(settings.ckpt_dir, settings.policy) if settings.ckpt_dir else None
    layout = found if isinstance(found, HuggingFaceLayout) else BUNDLE
    with contextlib.ExitStack() as stack:
        prefix = None
        if settings.startup.random_weights:
            log.warning("the weights are random, so the continuations mean nothing")
        else:
            worker, task = worker_of(settings.engine, settings.session), settings.model.task
            held = checkpoint.held(settings.ckpt_dir, rows, worker, settings.policy, task, layout)
            prefix = stack.enter_context(held)
        run = locate(settings.ckpt_dir, layout) if settings.ckpt_dir else None
        began_with = _fingerprint(prefix, layout)
        verify = functools.partial(
            require_unchanged, prefix, began_with, lambda at: _fingerprint(at, layout)
        )
        errand = Errand(settings, prefix, began_with, verify, rows, monitor, stop, progress)
        if run and isinstance(layout, HuggingFaceLayout):
            _of_folder(errand, run, layout).run()
        else:
            _of_gshard(errand, run).run()


def _fingerprint(prefix: str | None, layout: Layout) -> str | None:
    if prefix is None or layout is BUNDLE:
        return prefix and fingerprint(prefix)
    run = layout.locate(prefix)
    # A path that names no checkpoint is the root of a run, whose final model is listed last.
    if not (found := Finder(run.train_dir, run.only, layout).scan()):
        raise BadCheckpointError(f"{prefix} has been deleted")
    return layout.fingerprint(found[-1])


def _of_folder(errand: Errand, run: Run, layout: Layout) -> Generation:
    from predictor.models import llama

    settings = errand.settings
    if settings.model.name:
        raise BadInputError("a Hugging Face model is described by its own config.json")
    if errand.prefix:
        transformer = llama.transformer_at(errand.prefix, settings.prompts, run.log_dir)
    else:
        transformer = llama.transformer_of(run, layout, settings.prompts)
    errand.monitor.describe(model=transformer.name)
    # The checkpoint's fingerprint covers its config, so the model needs no identity of its own.
    return StepGeneration(errand, transformer, {})


def _of_gshard(errand: Errand, run: Run | None) -> Generation:
    from predictor.models import registered
    from predictor.models.gshard import GShardModel
    from predictor.models.unitransformer import stepped
    from runner.generate.searches import SearchGeneration

    settings = errand.settings
    spec = registered.with_run_defaults(settings.model, run) if run else settings.model
    errand.monitor.describe(model=spec.name)
    model = GShardModel(spec)
    found = stepped(
        model, run, settings.prompts, settings.language, settings.engine, settings.session
    )
    if isinstance(found, Transformer):
        return StepGeneration(errand, found, {"model": model.identity})
    if not dataclasses.replace(settings.continuation, chat=False).are_plain:
        raise BadInputError(f"--max_tokens, --stop and sampling are not offered: {found}")
    return SearchGeneration(errand, model, model.tokenizer(settings.prompts, run))
