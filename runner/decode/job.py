"""The decode loop.

The calling thread waits for the run, and builds a scorer for each dataset. Then it scans for new
checkpoints, pins them, hands them to the threads of a `WorkerPool`, and collects their scores.
"""

import contextlib
import dataclasses
import logging
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from heartbeat.errors import (
    BadInputError,
    DecoderError,
    DeviceLostError,
    StoppedError,
    WrongCheckpointError,
)
from heartbeat.monitor import Monitor
from predictor import files
from predictor.checkpoints.layouts import Checkpoint, Layout, Run
from predictor.checkpoints.scores import (
    DIRECTORY_PREFIX,
    EVAL_DIRECTORY_PREFIX,
    Score,
)
from predictor.engines.choose import worker_of
from runner.decode.arrival import wait_for_run
from runner.decode.dataset import Dataset
from runner.decode.early_pins import EarlyPins
from runner.decode.hook import Hook
from runner.decode.patience import Patience
from runner.decode.scanner import LOCAL_POLL_SECONDS, Scanner
from runner.decode.scorers import (
    RANDOM_WEIGHTS,
    PublishedScore,
    Scorer,
    ScoringTask,
    is_fatal,
)
from runner.decode.scorers.choose import make_scorer, model_of
from runner.decode.scorers.example_categories import require_column, store_categories
from runner.decode.settings import MEAN_DATASET, DecodeSettings, engine_for
from runner.decode.trackers import Trackers, require_installed
from runner.decode.workers import WorkerPool
from runner.startup import BUILDING
from runner.supervisor import Supervisor, waited_out
from runner.supervisors import GuestSupervisor, Supervisors

log = logging.getLogger(__name__)

_STOP_CHECK_SECONDS = 1.0
_EXTRA_INSTANCES_IDLE_SECONDS = 60.0


class Listener(Protocol):
    """Receives the job's progress and scores. `progress` is called from other threads."""

    def progress(self, label: str, step: int, examples: float, expected: float) -> None:
        """`expected` is 0 when it is not known."""

    def scored(self, label: str, score: Score) -> None:
        """The score has been published."""


Delegate = Callable[[Sequence[Dataset], threading.Event], None]
"""Takes scoring over, as Beam does, by replacing each dataset's `score`.

It is called once, after the first scan, with an event that is set when the job ends."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    reason: str
    """Why the job ended."""
    scored: int = 0
    failed: int = 0
    interrupted: bool = False
    is_best_behind: bool = False
    """Whether a checkpoint that belongs in `best/` could not be copied there."""


def decode(
    settings: DecodeSettings,
    monitor: Monitor | None = None,
    stop: threading.Event | None = None,
    listener: Listener | None = None,
    trial: Any = None,
    delegate: Delegate | None = None,
    trainer_ended: threading.Event | None = None,
    supervisors: Supervisors | None = None,
) -> Outcome:
    """Scores checkpoints until training has finished, `stop` is set, or `settings` say to end.

    A Lingvo `trial` may override params and end the job, and is told the first dataset's metrics.
    Once `trainer_ended` is set, the job ends with the last checkpoint, whatever its step.
    With `supervisors`, it runs on the devices of the job that they belong to.
    """
    settings.check()
    require_installed(settings.report_to)
    monitor, stop = monitor or Monitor(), stop or threading.Event()
    job = _Job(settings, monitor, stop, listener, trial, delegate, supervisors)
    with contextlib.closing(job):
        try:
            return job.run(trainer_ended or threading.Event())
        except StoppedError:
            return job.outcome("stopped by a signal", interrupted=True)


class _Job:
    def __init__(
        self,
        settings: DecodeSettings,
        monitor: Monitor,
        stop: threading.Event,
        listener: Listener | None,
        trial: Any,
        delegate: Delegate | None,
        supervisors: Supervisors | None,
    ) -> None:
        self._settings = settings
        self._monitor = monitor
        self._clock = monitor.clock
        self._stop = stop
        # Also set when the job ends by itself, which must not set the caller's event.
        self._ending = threading.Event()
        self._listener = listener
        self._delegate = delegate
        self._trial = trial
        own = engine_for(settings), settings.startup, monitor, self._ending
        self._supervisor = GuestSupervisor(supervisors, *own) if supervisors else Supervisor(*own)
        self._scorers: list[Scorer] = []
        self._datasets: list[Dataset] = []
        self._patience: Patience | None = None
        self._early_pins: EarlyPins | None = None
        self._trackers: Trackers | None = None
        self._hook = (
            Hook(settings.on_score, settings.on_score_timeout, stop) if settings.on_score else None
        )
        self._scanner = Scanner(monitor, settings.once)
        self._workers = WorkerPool(settings.parallel_checkpoints, self._show_progress)
        self._scored = 0
        self._mismatch: WrongCheckpointError | None = None
        self._busy_at = self._clock()
        self._stop_check_at = -float("inf")
        self._contents = ""
        """What was found in place of a checkpoint at the start."""

    def run(self, trainer_ended: threading.Event) -> Outcome:
        timeout = 0 if self._settings.once else self._settings.startup.recovery_timeout
        if not waited_out(self._set_up, timeout, self._monitor, self._stop):
            return self.outcome(self._idle_reason())
        self._busy_at = self._clock()
        while True:
            self._check_stop()
            is_last_scan = trainer_ended.is_set() and not self._scanner.seconds_until_due
            # A file system can hang too.
            with self._monitor.watchdog.guard("scanning", self._settings.startup.stall_limit):
                self._collect_workers()
                with files.one_look():
                    self._scanner.scan_if_due(self._datasets)
            for dataset in self._datasets:
                dataset.queue.catch_up_on_best()
            with self._monitor.watchdog.guard("pinning", self._settings.startup.stall_limit):
                # After a restart, the checkpoints that wait get one chance to beat the best.
                is_impatient = self._scored > 0 and self._is_out_of_patience()
                is_idle = not is_impatient and self._start_workers()
            ended = "the trainer has ended" if is_last_scan and is_idle else None
            if self._patience and (is_impatient or (is_idle and self._is_out_of_patience())):
                metric, count = self._settings.best_metric, self._patience.scores_since_best
                ended = f"{metric} has not improved for {count} checkpoints"
            if reason := self._reason_to_end(is_idle) or ended:
                if self._trial:
                    self._trial.ReportDone()
                return self.outcome(reason)
            pause = min(self._scanner.seconds_until_due, LOCAL_POLL_SECONDS)
            if self._workers:
                self._workers.wait_for_oldest(pause)
            else:
                self._stop.wait(pause)

    def outcome(self, reason: str, interrupted: bool = False) -> Outcome:
        failed = sum(len(dataset.queue.failed) for dataset in self._datasets)
        is_best_behind = any(dataset.queue.is_best_behind for dataset in self._datasets)
        return Outcome(reason, self._scored, failed, interrupted, is_best_behind)

    def close(self) -> None:
        self._ending.set()
        self._monitor.health.set_hold("job", "stopping")
        if self._early_pins:
            self._early_pins.close()
        self._workers.close()
        if self._trackers:
            self._trackers.close(is_in_a_hurry=self._stop.is_set())
        for dataset in self._datasets:
            dataset.close()
        self._supervisor.close()
        if self._hook:
            self._hook.close()

    def _set_up(self) -> bool:
        """Builds every dataset's scorer. False if the idle timeout came before the run did."""
        settings = self._settings
        if not self._scorers:
            status = wait_for_run(settings, self._monitor, self._stop, self._has_idled_out)
            if status.layout is None:
                return False
            self._contents = status.contents
            if self._early_pins is None:
                self._early_pins = EarlyPins(status.run, status.layout, settings)
                if status.was_awaited:
                    self._early_pins.start()
            with BUILDING:
                self._scorers = self._make_scorers(status.run, status.layout)
        is_read_here = not (self._delegate or worker_of(settings.engine, settings.session))
        assert self._early_pins
        pinned = self._early_pins.stop()
        # This is called again after a passing fault, and keeps the datasets that it has opened.
        for scorer in self._scorers[len(self._datasets) :]:
            self._datasets.append(Dataset(scorer, self._supervisor, is_read_here, pinned))
        self._early_pins.close()
        with files.reading(self._datasets[0].results.directory):
            columns = [name for each in self._scorers for name in store_categories(each.task)]
        if not settings.scorer:
            require_column(settings.slice_by, columns)
        self._monitor.describe(slice_by=settings.slice_by)
        if settings.report_to and not self._trackers:
            results = {dataset.label: dataset.results for dataset in self._datasets}
            name = os.path.basename(self._datasets[0].run.log_dir)
            self._trackers = Trackers(settings.report_to, results, f"{name} scores")
        self._workers.note_memory_before_scoring()
        if settings.best_metric:
            self._patience = Patience(settings, self._datasets)
            ranking = self._patience.ranking
            log.info("%s", ranking.explained())
            better = "lower" if ranking.lower_is_better else "higher"
            self._monitor.describe(best_metric=ranking.metric, better=better)
            self._patience.update()
        self._monitor.health.set_hold("job", None)
        for dataset in self._datasets:
            log.info("decoding %s into %s", dataset.scorer.name, dataset.results.directory)
            self._show_newest_score(dataset)
        if self._contents and not (settings.once or settings.startup.random_weights):
            log.info("waiting for a checkpoint; %s", self._contents)
        if self._delegate:
            self._scanner.scan_if_due(self._datasets)
            self._delegate(self._datasets, self._ending)
        return True

    def _make_scorers(self, run: Run, layout: Layout) -> list[Scorer]:
        settings = self._settings
        scorers: list[Scorer] = []
        spec = model_of(run, layout, settings)
        output_dir = files.absolute(settings.output_dir or run.log_dir)
        self._monitor.describe(model=spec.name, output_dir=output_dir, ckpt_dir=run.train_dir)
        with self._monitor.phase("build", spec.name):
            for prefix, names in (
                (DIRECTORY_PREFIX, settings.dataset_names),
                (EVAL_DIRECTORY_PREFIX, settings.eval_dataset_names),
                (DIRECTORY_PREFIX, [MEAN_DATASET] if settings.mean_of else []),
            ):
                for name in names:
                    self._check_stop()
                    label = "_".join(filter(None, [name, spec.task]))
                    directory = os.path.join(output_dir, prefix + label)
                    own = settings.of_dataset(name) if prefix == DIRECTORY_PREFIX else settings
                    task = ScoringTask(name, directory, run, layout, spec, own)
                    scorers.append(
                        make_scorer(task, self._monitor, self._ending, self._trial, scorers)
                    )
        for scorer in scorers:
            scorer.params += scorer.base_params
        self._monitor.describe(model=scorers[0].name)
        return scorers

    def _check_stop(self) -> None:
        if self._stop.is_set():
            raise StoppedError("stopped")

    def _start_workers(self) -> bool:
        """Starts what there is room for. Returns whether there is nothing to score."""
        due = {dataset: self._due(dataset) for dataset in self._datasets}
        self._monitor.metrics.checkpoint_lag.set(max(d.queue.lag_steps for d in self._datasets))
        if self._workers.start(due):
            return False
        for dataset in self._datasets:
            if self._clock() - self._busy_at > _EXTRA_INSTANCES_IDLE_SECONDS:
                dataset.close_extra_instances()
            if dataset.needs_instance and not self._settings.once:
                self._workers.prepare(dataset)
        return True

    def _due(self, dataset: Dataset) -> list[Checkpoint]:
        busy = self._workers.checkpoints_of(dataset)
        if not self._settings.startup.random_weights:
            return dataset.queue.due_base(busy) + dataset.queue.due(busy)
        return [] if busy or dataset.has_spare else [RANDOM_WEIGHTS]

    def _collect_workers(self) -> None:
        for worker in self._workers.collect():
            try:
                scored = worker.future.result()
            except (DeviceLostError, StoppedError):
                raise
            except DecoderError as error:
                is_of_the_program = is_fatal(error, worker.instance)
                if worker.checkpoint in (None, RANDOM_WEIGHTS) or is_of_the_program:
                    raise
                assert worker.checkpoint
                if isinstance(error, WrongCheckpointError):
                    self._mismatch = error
                worker.dataset.queue.reject(worker.checkpoint, error)
                log.debug("the cause:", exc_info=error)
            else:
                if worker.checkpoint:
                    self._note_score(worker.dataset, worker.checkpoint, scored)

    def _note_score(self, dataset: Dataset, checkpoint: Checkpoint, scored: PublishedScore) -> None:
        score, metrics = scored.score, self._monitor.metrics
        self._scored += 1
        self._busy_at = self._clock()
        self._stop_check_at = -float("inf")
        self._workers.note_score()
        metrics.checkpoints.labels("scored").inc()
        metrics.examples.labels(dataset.label).inc(score.examples or 0)
        dataset.scorer.published(score)
        self._show_newest_score(dataset)
        if self._listener:
            self._listener.scored(dataset.label, score)
        dataset.queue.scored(checkpoint)
        if self._trial and dataset is self._datasets[0]:
            self._trial.ReportEvalMeasure(score.global_step, scored.metrics, checkpoint.prefix)
        patience = self._patience if self._patience and dataset.is_ranked else None
        if patience and dataset is patience.dataset:
            patience.update()
        if self._trackers:
            self._trackers.note_score()
        if self._hook:
            rank = patience.hook_fields(dataset, score.step) if patience else {}
            directory = dataset.results.directory
            self._hook.add(score, dataset=dataset.label, directory=directory, **rank)

    def _is_out_of_patience(self) -> bool:
        return self._patience is not None and self._patience.has_run_out

    def _show_progress(self, dataset: Dataset, checkpoint: Checkpoint, examples: float) -> None:
        if self._listener:
            expected = dataset.scorer.expected_examples
            self._listener.progress(dataset.label, checkpoint.step, examples, expected)

    def _show_newest_score(self, dataset: Dataset) -> None:
        step = dataset.results.newest_step
        if step is not None and (score := dataset.results.scores.get(step)):
            for tag, value in score.metrics.items():
                self._monitor.metrics.score.labels(dataset.label, tag).set(value)

    def _reason_to_end(self, is_idle: bool) -> str | None:
        now = self._clock()
        may_check = now >= self._stop_check_at
        if may_check:
            self._stop_check_at = now + _STOP_CHECK_SECONDS
            if self._trial and self._trial.ShouldStop():
                return "the trial has ended"
        if not is_idle:
            return None
        if self._mismatch and not self._scored:
            raise BadInputError(str(self._mismatch))
        if self._settings.once or all(self._is_one_shot(dataset) for dataset in self._datasets):
            if not self._scored and not any(d.queue.follower.found for d in self._datasets):
                contents = self._datasets[0].queue.follower.describe_contents()
                raise BadInputError(f"there is no checkpoint; {contents}")
            return "handled what was there"
        followed = (dataset for dataset in self._datasets if not self._is_one_shot(dataset))
        if None not in (ends := [d.queue.last_step(d.scorer.max_steps) for d in followed]):
            return f"training has finished, at max_steps={ends[0]}"
        if may_check and self._datasets[0].scorer.stopped_early():
            return "training has finished, by its early-stop rule"
        return self._idle_reason() if self._has_idled_out() else None

    def _is_one_shot(self, dataset: Dataset) -> bool:
        return bool(dataset.run.only) or self._settings.startup.random_weights

    def _has_idled_out(self) -> bool:
        limit = self._settings.idle_timeout
        return limit is not None and self._clock() - self._busy_at > limit

    def _idle_reason(self) -> str:
        return f"nothing new to score for {self._settings.idle_timeout:g} s"
