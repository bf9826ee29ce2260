"""The `generate` job: holds a checkpoint, opens its model, and continues every prompt."""

import contextlib
import dataclasses
import functools
import logging
import threading

from heartbeat.errors import BadInputError
from heartbeat.monitor import Monitor
from predictor import files
from predictor.checkpoints.find import fingerprint_at, locate
from predictor.checkpoints.follow import layout_for
from predictor.checkpoints.layouts.bundle import BUNDLE
from predictor.checkpoints.pin import require_unchanged
from predictor.engines.choose import worker_of
from predictor.models.base import Capability, ModelOptions
from predictor.models.language import LanguageModel
from predictor.models.open import open_model
from runner.generate.continuous import ContinuousGeneration
from runner.generate.generation import GenerateContext, Generation
from runner.generate.seq2seq import Seq2SeqGeneration, Transcription
from runner.generate.settings import GenerateSettings
from runner.generate.windows import WindowedGeneration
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
        layout = (settings.ckpt_dir and layout_for(settings.ckpt_dir, settings.policy)) or BUNDLE
    with contextlib.ExitStack() as stack:
        prefix = None
        if settings.startup.random_weights:
            log.warning("the weights are random, so the continuations mean nothing")
        else:
            worker, task = worker_of(settings.engine, settings.session), settings.model.task
            held = checkpoint.held(settings.ckpt_dir, rows, worker, settings.policy, task, layout)
            prefix = stack.enter_context(held)
        options = ModelOptions(
            spec=settings.model,
            prompts=settings.prompts,
            language=settings.language,
            engine=settings.engine,
            session=settings.session,
        )
        source = locate(settings.ckpt_dir, layout) if settings.ckpt_dir else settings.model
        model = open_model(
            source, Capability.GENERATE | Capability.SAMPLE, options, layout, prefix or ""
        )
        assert isinstance(model, LanguageModel)
        monitor.describe(model=model.name)
        is_plain = dataclasses.replace(settings.continuation, chat=False).are_plain
        kind = _way_of(model)
        if kind is WindowedGeneration and not is_plain:
            raise BadInputError(
                "--json_schema, --max_tokens, --stop and sampling are not offered: "
                f"{model.why_no_sampling}"
            )
        fingerprint = prefix and fingerprint_at(prefix, layout)
        verify = functools.partial(
            require_unchanged, prefix, fingerprint, lambda path: fingerprint_at(path, layout)
        )
        context = GenerateContext(
            settings, model, prefix, fingerprint, verify, rows, monitor, stop, progress
        )
        kind(context).run()


def _way_of(model: LanguageModel) -> type[Generation]:
    if model.can(Capability.TRANSCRIBE):
        return Transcription
    if model.can(Capability.TRANSLATE):
        return Seq2SeqGeneration
    return ContinuousGeneration if model.can(Capability.SAMPLE) else WindowedGeneration
