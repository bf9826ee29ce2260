"""Runs Lingvo's UniTransformer on the generation engine, if that computes the same as Lingvo."""

import functools
import logging
from typing import Any

import tensorflow as tf

from predictor.checkpoints.layouts import Run
from predictor.engines.pjrt import devices
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.generation.settings import LanguageSettings
from predictor.language.family import Transformer, why_not_stepped
from predictor.language.prompts import PromptSettings
from predictor.models.gshard import GShardModel

log = logging.getLogger(__name__)


def stepped(
    model: GShardModel,
    run: Run | None,
    prompts: PromptSettings,
    language: LanguageSettings,
    engine: EngineSettings,
    session: SessionSettings,
) -> Transformer | str:
    """The model for the language engine, or else why each call must be a whole `DecodeIds`."""
    flags = why_not_stepped(engine, session) or devices.jax_problem()
    if model.beams > 1:
        reason = f"it searches with {model.beams} beams (task.decoder_beam_size)"
    elif model.rows_interact:
        reason = "it has experts or convolutions"
    elif flags:
        reason = f"the language engine is ruled out: {flags}"
    elif translation := _translation(model, engine.compile_cache):
        tokenizer = model.tokenizer(prompts, run)
        context = max(tokenizer.limit + model.steps, model.task.max_length)
        architecture = translation.architecture(model.task, context)
        read = functools.partial(translation.read, model.task, architecture)
        return Transformer(
            model.spec.name,
            architecture,
            read,
            lambda _: tokenizer,
            model.steps,
            model.task.dtype == tf.bfloat16,
        )
    else:
        reason = "its layers compute something that the language engine does not"
        log.info("%s runs a whole DecodeIds for each call, since %s", model.spec.name, reason)
    reason = f"{model.spec.name} does not run a step at a time, since {reason}"
    language.require_unused(reason)
    return reason


def _translation(model: GShardModel, compile_cache: bool) -> Any:
    # It imports JAX, which the older stack lacks and a model with beams never needs.
    from predictor.models.unitransformer.translation import translation_that_agrees

    return translation_that_agrees(model, compile_cache)
