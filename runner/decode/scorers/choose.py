"""Picks the scorer that the settings ask for. Each is imported only if it is wanted."""

import importlib.util
import threading
from collections.abc import Sequence
from typing import Any

from heartbeat.errors import BadInputError
from heartbeat.monitor import Monitor
from predictor.checkpoints.layouts import Layout, Run
from predictor.checkpoints.layouts.bundle import refuse_object_based
from predictor.models import ModelSpec
from predictor.models.base import Capability, ModelOptions, TaskModel, WrongKindOfModelError
from predictor.models.open import open_model
from runner import measures
from runner.decode.scorers import Scorer, ScoringTask
from runner.decode.settings import MEAN_DATASET, DecodeSettings

_OF_ENCODERS = Capability.CLASSIFY | Capability.EMBED


def model_of(run: Run, layout: Layout, settings: DecodeSettings) -> ModelSpec:
    """For a Lingvo task, the model as the run was trained. Otherwise what the flags name."""
    if not settings.builds_the_task:
        return settings.model
    refuse_object_based(run.train_dir)
    try:
        model = open_model(run, Capability.DECODE, ModelOptions(settings.model), layout)
    except WrongKindOfModelError as error:
        raise BadInputError(
            f"--eval_dataset needs a Lingvo run, and {run.train_dir} holds {layout.title}"
            if settings.eval_dataset_names
            else f"to score {layout.title}, pass --scorer MODULE:FUNCTION, or for Keras models, "
            "SavedModels and language models --examples FILE --metrics NAMES"
        ) from error
    assert isinstance(model, TaskModel)
    return model.spec


def make_scorer(
    task: ScoringTask,
    monitor: Monitor,
    stop: threading.Event,
    trial: Any = None,
    others: Sequence[Scorer] = (),
) -> Scorer:
    """`others` are the job's scorers so far, with which this one may share a model."""
    settings = task.settings
    if settings.mean_of and task.dataset == MEAN_DATASET and not task.is_of_the_loss:
        from runner.decode.scorers.mean import MeanScorer

        return MeanScorer(task, monitor, stop, others)
    if task.is_of_the_loss or not (settings.scorer or settings.examples):
        from runner.decode.scorers.lingvo_task import LingvoTaskScorer

        return LingvoTaskScorer(task, monitor, stop, trial)
    if settings.scorer:
        from runner.decode.scorers.function import FunctionScorer

        return FunctionScorer(task, monitor, stop)
    model = _model_for_examples(task)
    if model.capabilities & (Capability.TRANSLATE | Capability.TRANSCRIBE):
        from runner.decode.scorers.language.seq2seq import Seq2SeqScorer

        return Seq2SeqScorer(task, model, monitor, stop, others)
    assert settings.examples
    prompts, is_encoder = settings.examples.prompts, model.capabilities & _OF_ENCODERS
    if (prompts.truncate or prompts.prefix_max_len) and not is_encoder:
        raise BadInputError(
            "in scoring, --truncate and --prefix_max_len are for an encoder's input"
        )
    if settings.examples and settings.examples.task:
        if not model.can(Capability.SCORE):
            raise BadInputError("--tasks is for a Hugging Face language model")
        _require_lm_eval()
        from runner.decode.scorers.language.lm_eval_task import LmEvalScorer

        return LmEvalScorer(task, model, monitor, stop, others)
    if model.can(Capability.SCORE):
        from runner.decode.scorers.language.scorer import LanguageScorer

        return LanguageScorer(task, model, monitor, stop, others)
    if is_encoder:
        from runner.decode.scorers.encoder.scorer import EncoderScorer

        return EncoderScorer(task, model, monitor, stop)
    from runner.decode.scorers.graph import GraphScorer

    return GraphScorer(task, model, monitor, stop)


def _require_lm_eval() -> None:
    if not importlib.util.find_spec("lm_eval"):
        raise BadInputError("--tasks needs lm-eval: pip install 'tpu-decoder[lm-eval]'")


def _model_for_examples(task: ScoringTask) -> Any:
    settings, asked = task.settings, task.settings.examples
    assert asked
    options = ModelOptions(
        spec=task.spec,
        inference_graph=asked.inference_graph,
        output_dir=settings.output_dir or "",
        prompts=asked.prompts,
        language=asked.language,
        engine=settings.engine,
        session=settings.session,
    )
    wanted = Capability.SCORE | Capability.PREDICT
    try:
        return open_model(task.run, wanted, options, task.layout)
    except BadInputError as error:
        raise BadInputError(f"{error}; --scorer MODULE:FUNCTION can score any model") from error


def check_ahead(settings: DecodeSettings, stop: threading.Event) -> None:
    """Finds the mistakes that show without a checkpoint, before a long wait for the first."""
    from runner.decode.scorers.example_metrics import sources_and_measures
    from runner.decode.scorers.judge import pattern_of
    from runner.decode.scorers.user_function import UserFunction

    functions = {settings.scorer: "--scorer"} if settings.scorer else {}
    for dataset in settings.dataset_names:
        own = settings.of_dataset(dataset)
        if (asked := own.examples or own.output_metrics) and asked.task:
            _require_lm_eval()
        elif asked:
            measures.named(asked.metrics or ["loss"])
            pattern_of(asked.extract)
            functions |= dict.fromkeys(filter(measures.is_function, asked.metrics), "--metrics")
            if own.examples:
                # The run may turn out to be a language model's, which needs no --metrics.
                sources_and_measures(own, dataset, ["loss"], checks_best=False)
    for name, flag in functions.items():
        UserFunction(name.strip(), flag, settings, stop).start()[0].close()
