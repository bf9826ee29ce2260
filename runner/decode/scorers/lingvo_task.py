"""Scores with a Lingvo task's own decode or loss, alone or side by side.

Side by side, each checkpoint has an instance of its own, and those behind the first only run the
device's part ahead. The task's Python methods see one checkpoint after another, as under Lingvo.
"""

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import Any

import numpy as np
import tensorflow as tf
from lingvo.core import base_model, early_stop
from tensorboard.compat.proto.summary_pb2 import Summary

from heartbeat.errors import BadCheckpointError, BadInputError
from heartbeat.monitor import Monitor
from predictor import files, sessions
from predictor.checkpoints.follow import pick
from predictor.checkpoints.layouts import Checkpoint
from predictor.checkpoints.layouts.bundle import refuse_object_based
from predictor.checkpoints.scores import Score
from predictor.models import ModelSpec
from predictor.models.graphs import registered, trained_params
from predictor.models.run_params import max_steps_of_run
from predictor.models.user_code import model_code
from runner.decode import provenance
from runner.decode.lingvo.kept_examples import KeptExamples
from runner.decode.lingvo.program import Batch, DecodeInstance, DecodeProgram
from runner.decode.lingvo.session import session_program
from runner.decode.lingvo.tally import LossTask, Tally, post_process
from runner.decode.results import Publisher, Result
from runner.decode.scorers import RANDOM_WEIGHTS, Scorer, ScoringRequest, ScoringTask, code_digests
from runner.decode.settings import DecodeSettings, engine_for
from runner.supervisor import Supervised, Supervisor

_BYTES_AHEAD_AT_MOST = 256 << 20


class LingvoTaskScorer(Scorer):
    """A `trial` may override the model's params."""

    def __init__(
        self, task: ScoringTask, monitor: Monitor, stop: threading.Event, trial: Any
    ) -> None:
        super().__init__(task, monitor, stop)
        spec, settings, of_the_loss = task.spec, self._settings, task.is_of_the_loss
        params = _params(task)
        trained_params.require_input_decided(spec.trained, params, spec.params_override)
        params = trial.OverrideModelParams(params) if trial else params
        evaluation = registered.task_params(spec, params).eval
        self.first_step = (
            evaluation.start_eval_after if of_the_loss else evaluation.start_decoder_after
        )
        self.max_steps = math.inf if params.train.max_steps is None else params.train.max_steps
        of_the_run = max_steps_of_run(task.run)
        if of_the_run < math.inf and "train.max_steps" not in registered.overridden_keys(spec):
            # The larger, since the trainer may be about to go on under the model's new value.
            self.max_steps = max(self.max_steps, of_the_run)
        # A checkpoint named by the caller comes before one that the model's params name.
        if evaluation.load_checkpoint_from and not task.run.only:
            self.path = _checkpoint_named(evaluation.load_checkpoint_from)
        self._early_stop = None
        if params.train.early_stop and params.train.early_stop.window:
            early_stop.MetricHistory.SetLogdirInMetricHistories(params, params.cluster.logdir)
            self._early_stop = params.train.early_stop.Instantiate()
        self.program = program = _build_program(spec, params, settings, monitor)
        self.name, text = spec.name, program.model.params.ToText()
        classes = code_digests.classes_in(text)
        self.params = text + provenance.code_lines(code_digests.of_a_model(classes))
        self.engine = engine_for(settings).label
        self.can_compile_beside = program.side_by_side
        self.input_varies = program.draws_differ
        self._lingvo_task = LossTask(program.task) if of_the_loss else program.task
        input_params = program.task.input.params
        self._resettable = input_params.resettable
        if not program.samples and not self._resettable:
            raise BadInputError(
                f"samples_per_summary is 0, which means a whole pass, but the input of {spec.name} "
                f"is not resettable; set task.eval.{'' if of_the_loss else 'decoder_'}"
                "samples_per_summary"
            )
        self._kept: KeptExamples | None = None
        self.expected_examples = float(program.samples or input_params.num_samples or 0)

    def begin(self, results: Publisher) -> None:
        super().begin(results)
        if self._settings.same_examples and self.program.draws_differ:
            self._kept = KeptExamples(results.directory, self.program, self.program.samples)

    def new_instance(self, supervisor: Supervisor) -> Supervised[DecodeInstance]:
        return Supervised(supervisor, lambda each: self.program.open(each.device))

    @property
    def can_run_ahead(self) -> bool:
        """Running ahead needs a checkpoint's batches to be known before any is post-processed."""
        return self.program.side_by_side and (
            self._kept.exist if self._kept else not self.program.samples
        )

    @property
    def knows_its_examples(self) -> bool:
        return self._kept is None or self._kept.exist

    def stopped_early(self) -> bool:
        if self._early_stop is None:
            return False
        # Each check adds an op to its graph, so the graph is a new one.
        with sessions.open_session(tf.Graph(), sessions.SessionSettings()) as session:
            return bool(self._early_stop.Stop(session))

    def published(self, score: Score) -> None:
        job = os.path.basename(self.task.directory)
        with contextlib.suppress(*files.FILE_ERRORS):
            for tag, value in score.metrics.items():
                early_stop.MetricHistory.ConditionalAppend(job, tag, score.global_step, value)

    def measure(
        self, instance: Supervised[DecodeInstance], request: ScoringRequest
    ) -> tuple[Result, Any]:
        def work(restored: DecodeInstance) -> tuple[Tally, int, float]:
            self._require_unchanged(request)
            with self.program.context():
                return self._decode(restored, request)

        registered.require_as_trained(self.task.spec, self.task.run)
        refuse_object_based(os.path.dirname(request.checkpoint.prefix))
        weights = None if request.checkpoint is RANDOM_WEIGHTS else request.copy.path
        tally, global_step, seconds = instance.run(weights, work, reload=True)
        self.expected_examples = tally.examples
        with (
            self._monitor.watchdog.guard("summarising", self._settings.startup.stall_limit),
            self.program.context(),
        ):
            summaries = tally.summaries(None if self.task.is_of_the_loss else seconds)
        result = Result(
            checkpoint=request.checkpoint,
            fingerprint=request.fingerprint,
            global_step=global_step,
            model=self.name,
            examples=tally.examples,
            seconds=seconds,
            summaries=_for_tensorboard(summaries),
            outputs=tally.outputs,
            extra_summaries=_for_tensorboard(tally.extra_summaries),
            finalize=lambda path: self._finalize(path, tally.outputs),
        )
        return result, tally.metrics

    def _identify(self, copy: Checkpoint) -> str:
        """It skips reading the index, which the restore will check anyway."""
        layout = self.task.layout
        if lacking := layout.lacks(copy):
            raise BadCheckpointError(lacking)
        return layout.fingerprint(copy)

    def _decode(
        self, instance: DecodeInstance, request: ScoringRequest
    ) -> tuple[Tally, int, float]:
        clock, samples = self._monitor.clock, self.program.samples
        global_step = instance.global_step()
        if self._resettable and not (self._kept and self._kept.exist):
            instance.reset_input()
        began = clock()
        with (
            self._kept.of(instance) if self._kept else contextlib.nullcontext() as examples,
            contextlib.closing(instance.decode(examples)) as batches,
        ):
            ahead = _run_ahead(batches, request.earlier)
            paused = clock()
            self._wait_for(request.earlier)
            began += clock() - paused
            tally = post_process(
                self._lingvo_task,
                itertools.chain(ahead, batches),
                samples,
                self._monitor,
                self._settings.startup.stall_limit,
                request.on_progress,
            )
        if tally.examples < samples and not (self._resettable or self._kept):
            raise BadInputError(f"the input ended after {tally.examples:g} examples")
        return tally, global_step, clock() - began

    def _finalize(self, path: str, outputs: list[tuple[Any, Any]]) -> None:
        arguments = base_model.DecodeFinalizeArgs(decode_out_path=path, decode_out=outputs)
        try:
            with model_code("DecodeFinalize"), self.program.context():
                self._lingvo_task.DecodeFinalize(arguments)
        except BadInputError as error:
            # A full disk is not the model's fault, and passes.
            if isinstance(error.__cause__, files.FILE_ERRORS):
                raise error.__cause__ from None
            raise


def _params(task: ScoringTask) -> Any:
    is_local = not task.settings.session.master
    cluster = registered.decoder_cluster(
        job="/job:localhost" if is_local else "",
        gpus=int(is_local and bool(tf.config.list_physical_devices("GPU"))),
        log_dir=os.path.dirname(task.directory),
    )
    if task.is_of_the_loss:
        cluster.job = "evaler"
    return registered.model_params(task.spec, task.dataset, cluster)


def _build_program(
    spec: ModelSpec, params: Any, settings: DecodeSettings, monitor: Monitor
) -> DecodeProgram:
    """`params` are the model's, with the dataset as input and a decoder's cluster."""
    if not engine_for(settings).compiles:
        return session_program(spec, params, settings, monitor)
    from runner.decode.lingvo.compiled import compiled_program

    return compiled_program(spec, params, settings, monitor)


def _checkpoint_named(path: str) -> str:
    try:
        return pick(path).prefix
    except BadCheckpointError as error:
        raise BadInputError(f"load_checkpoint_from names no checkpoint: {error}") from error


def _for_tensorboard(summaries: Sequence[Any]) -> list[Summary]:
    """TensorFlow's and TensorBoard's classes are of one format, but do not take each other."""
    return [Summary.FromString(summary.SerializeToString()) for summary in summaries]


def _run_ahead(batches: Iterator[Batch], earlier: Sequence[futures.Future]) -> list[Batch]:
    ahead: list[Batch] = []
    size = 0
    while size < _BYTES_AHEAD_AT_MOST and not all(future.done() for future in earlier):
        if (batch := next(batches, None)) is None:
            break
        ahead.append(batch)
        size += sum(map(_size, tf.nest.flatten(batch.outputs)))
    return ahead


def _size(value: Any) -> int:
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.nbytes + sum(map(len, value.flat))
    return getattr(value, "nbytes", 0)
