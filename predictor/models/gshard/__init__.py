"""Lingvo's GShard language models.

One runs a step at a time on the generation engine if that computes what its own code does.
Otherwise each batch of prompts runs the model's whole `DecodeIds`.
"""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from predictor.checkpoints.layouts import Run
from predictor.engines.pjrt import devices
from predictor.models import ModelSpec
from predictor.models.base import Capability, ModelOptions
from predictor.models.gshard.generator import DecodeIdsGenerator
from predictor.models.gshard.shapes import SearchShapes
from predictor.models.gshard.task import GShardTask, is_language_model
from predictor.models.language import LanguageModel, Plan, Search, SteppedModel
from predictor.models.layered import why_not_stepped

__all__ = ["DecodeIdsModel", "is_language_model", "model_of"]

log = logging.getLogger(__name__)

_CAPABILITIES = Capability.PREDICT | Capability.GENERATE


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class DecodeIdsModel(LanguageModel):
    task: GShardTask

    def plan(
        self,
        batch_size: int | None,
        lengths: Mapping[int, int] | None = None,
        more_to_come: bool = False,
    ) -> Plan:
        tokenizer, engine, session = (
            self.tokenizer_at(None),
            self.options.engine,
            self.options.session,
        )
        shapes = SearchShapes(
            self.task, tokenizer.limit, engine, session, batch_size, lengths, more_to_come
        )
        return Plan(
            shapes.engine, functools.partial(DecodeIdsGenerator, shapes, tokenizer), shapes.window
        )


def model_of(
    spec: ModelSpec, run: Run | None, options: ModelOptions, tries_steps: bool
) -> LanguageModel:
    task = GShardTask(spec)
    tokenizer = functools.cache(lambda: task.tokenizer(options.prompts, run))
    common: dict[str, Any] = {
        "name": spec.name,
        "tokenizer_at": lambda path: tokenizer(),
        "search": Search(task.steps, task.beams, task.rows_interact),
        "identity": {"model": task.identity},
    }
    reason = _why_whole(task, options) if tries_steps else "that was not asked for"
    if not reason:
        # It imports JAX, which the older stack lacks.
        from predictor.models.gshard.translation import translation_that_agrees

        if translation := translation_that_agrees(task, options.engine.compile_cache):
            context = max(tokenizer().limit + task.steps, task.params.max_length)
            architecture = translation.architecture(task.params, context)
            return SteppedModel(
                **common,
                capabilities=_CAPABILITIES | Capability.SAMPLE,
                options=_no_wider_than_trained(options, task),
                architecture=architecture,
                read=functools.partial(translation.read, task.params, architecture),
            )
        reason = "its layers compute something that the language engine does not"
        log.info("%s runs a whole DecodeIds for each call, since %s", spec.name, reason)
    reason = f"{spec.name} does not run a step at a time, since {reason}"
    options.language.require_unused(reason)
    return DecodeIdsModel(
        **common, capabilities=_CAPABILITIES, options=options, why_no_sampling=reason, task=task
    )


def _why_whole(task: GShardTask, options: ModelOptions) -> str | None:
    """What rules out running a step at a time, to judge by the params and the flags."""
    if task.beams > 1:
        return f"it searches with {task.beams} beams (task.decoder_beam_size)"
    if task.rows_interact:
        return "it has experts or convolutions"
    flags = why_not_stepped(options.engine, options.session) or devices.jax_problem()
    return flags and f"the language engine is ruled out: {flags}"


def _no_wider_than_trained(options: ModelOptions, task: GShardTask) -> ModelOptions:
    """A model whose own code holds its weights in bfloat16 may not fit in float32."""
    if task.params.dtype != tf.bfloat16 or options.language.dtype not in (None, "float32"):
        return options
    return dataclasses.replace(
        options, language=dataclasses.replace(options.language, dtype="bfloat16")
    )
