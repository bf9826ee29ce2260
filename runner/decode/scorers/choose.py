"""Picks the scorer that the settings ask for. Each is imported only if it is wanted."""

import threading
from typing import Any

from heartbeat.errors import BadInputError
from heartbeat.monitor import Monitor
from predictor.checkpoints.layouts import Layout, Run
from predictor.checkpoints.layouts.bundle import BundleLayout
from predictor.checkpoints.layouts.hugging_face import HuggingFaceLayout
from predictor.models import ModelSpec, registered
from runner.decode.scorers import Assignment, Scorer
from runner.decode.settings import DecodeSettings


def model_of(run: Run, layout: Layout, settings: DecodeSettings) -> ModelSpec:
    if not settings.builds_the_task:
        return settings.model
    if not isinstance(layout, BundleLayout):
        raise BadInputError(
            f"--eval_dataset needs a Lingvo run, and {run.train_dir} holds {layout.title}"
            if settings.eval_dataset_names
            else f"to score {layout.title}, pass --scorer MODULE:FUNCTION, or for Keras models, "
            "SavedModels and language models --examples FILE --metrics NAMES"
        )
    from runner.decode.scorers.task import refuse_object_based

    refuse_object_based(run.train_dir)
    return registered.with_run_defaults(settings.model, run)


def make_scorer(
    assignment: Assignment, monitor: Monitor, stop: threading.Event, trial: Any = None
) -> Scorer:
    if assignment.settings.scorer and not assignment.is_of_the_loss:
        from runner.decode.scorers.function import FunctionScorer

        return FunctionScorer(assignment, monitor, stop)
    if assignment.settings.examples and isinstance(assignment.layout, HuggingFaceLayout):
        from runner.decode.scorers.language import LanguageScorer

        return LanguageScorer(assignment, monitor, stop)
    if assignment.settings.examples and not assignment.is_of_the_loss:
        from runner.decode.scorers.examples import ExamplesScorer

        return ExamplesScorer(assignment, monitor, stop)
    from runner.decode.scorers.task import TaskScorer

    return TaskScorer(assignment, monitor, stop, trial)


def check_ahead(settings: DecodeSettings, stop: threading.Event) -> None:
    """Finds the mistakes that show without a checkpoint, before a long wait for the first."""
    if settings.scorer:
        from runner.decode.scorers.function import try_importing

        try_importing(settings, stop)
    elif settings.examples:
        from runner.decode.scorers.examples import sources_and_measures

        for dataset in settings.dataset_names:
            # The run may turn out to be a language model's, which needs no --metrics.
            sources_and_measures(settings, dataset, ["loss"], checks_best=False)
