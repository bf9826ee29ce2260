"""The decode loop.

The calling thread scans, pins, starts tasks and takes in their outcomes, in the order in which
they started. A task is a daemon thread that decodes and publishes one checkpoint on one dataset,
or that only gets an instance ready.
"""

import collections
import contextlib
import dataclasses
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, Protocol

import tensorflow as tf

from heartbeat.errors import (
    BadInputError,
    DecoderError,
    DeviceLostError,
    StoppedError,
    TransientError,
    WrongCheckpointError,
    excerpt,
)
from heartbeat.monitor import Monitor
from heartbeat.threads import cores, in_daemon_thread
from predictor import files
from predictor.checkpoints.layouts import Checkpoint, Layout, Run
from predictor.checkpoints.rank import Ranking
from predictor.checkpoints.scores import (
    DIRECTORY_PREFIX,
    EVAL_DIRECTORY_PREFIX,
    EVAL_METRIC_PREFIX,
    Score,
)
from predictor.engines.choose import worker_of
from runner.decode import parallel
from runner.decode.arrival import look_for_run
from runner.decode.dataset import Dataset
from runner.decode.engines import engine_for
from runner.decode.hook import Hook
from runner.decode.scorers import (
    RANDOM_WEIGHTS,
    Assignment,
    Scored,
    Scorer,
    ScoringInstance,
    is_fatal,
)
from runner.decode.scorers.choose import check_ahead, make_scorer, model_of
from runner.decode.settings import DecodeSettings
from runner.supervisor import Supervisor, waited_out

log = logging.getLogger(__name__)

_LOCAL_POLL_SECONDS = 0.05
_REMOTE_POLL_SECONDS = 1.0
_STOP_CHECK_SECONDS = 1.0
_WIND_DOWN_SECONDS = 20.0
_SECONDS_BETWEEN_NOTES = 60.0
_EXTRA_INSTANCES_IDLE_SECONDS = 60.0
# A further instance takes about as long to warm up as a few small checkpoints take to decode.
_BACKLOG_WORTH_AN_INSTANCE = 4


class Listener(Protocol):
    """Is told how the job goes. `progress` is called from other threads."""

    def progress(self, label: str, step: int, examples: float, expected: float) -> None:
        """`expected` is 0 when it is not known."""

    def scored(self, label: str, score: Score) -> None:
        """The score has been published."""


Delegate = Callable[[Sequence[Dataset], threading.Event], None]
"""Given the scanned datasets and the job's end, it may replace each dataset's `score`."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    reason: str
    """Why the job ended."""
    scored: int = 0
    failed: int = 0
    interrupted: bool = False


def decode(
    settings: DecodeSettings,
    monitor: Monitor | None = None,
    stop: threading.Event | None = None,
    listener: Listener | None = None,
    trial: Any = None,
    delegate: Delegate | None = None,
    trainer_ended: threading.Event | None = None,
) -> Outcome:
    """Scores checkpoints until training has finished, `stop` is set, or `settings` say to end.

    A Lingvo `trial` may override params and end the job, and is told the first dataset's metrics.
    Once `trainer_ended` is set, the job ends with the last checkpoint, whatever its step.
    """
    settings.check()
    job = _Job(settings, monitor or Monitor(), stop or threading.Event(), listener, trial, delegate)
    with contextlib.closing(job):
        try:
            return job.run(trainer_ended or threading.Event())
        except StoppedError:
            return job.outcome("stopped by a signal", interrupted=True)


@dataclasses.dataclass(frozen=True)
class _Task:
    dataset: Dataset
    instance: ScoringInstance
    checkpoint: Checkpoint | None
    future: futures.Future


class _Job:
    def __init__(
        self,
        settings: DecodeSettings,
        monitor: Monitor,
        stop: threading.Event,
        listener: Listener | None,
        trial: Any,
        delegate: Delegate | None,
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
        self._supervisor = Supervisor(engine_for(settings), settings.startup, monitor, self._ending)
        self._scorers: list[Scorer] = []
        self._datasets: list[Dataset] = []
        self._ranking: Ranking | None = None
        self._since_best = 0
        self._hook = (
            Hook(settings.on_score, settings.on_score_timeout, stop) if settings.on_score else None
        )
        self._tasks: collections.deque[_Task] = collections.deque()
        self._scored = 0
        self._mismatch: WrongCheckpointError | None = None
        self._parallel = settings.parallel_checkpoints
        self._resident_at_start = 0
        self._busy_at = self._clock()
        self._scan_at = self._stop_check_at = -float("inf")
        self._scan_seconds = 0.0
        self._scan_trouble: str | None = None
        self._contents = ""
        """What was found in place of a checkpoint at the start."""

    def run(self, trainer_ended: threading.Event) -> Outcome:
        patience = 0 if self._settings.once else self._settings.startup.recovery_timeout
        if not waited_out(self._set_up, patience, self._monitor, self._stop):
            return self.outcome(self._idle_reason())
        self._busy_at = self._clock()
        while True:
            self._check_stop()
            is_last_scan = trainer_ended.is_set() and self._clock() >= self._scan_at
            # A file system can hang too.
            with self._monitor.watchdog.guard("scanning", self._settings.startup.stall_limit):
                self._collect_tasks()
                with files.one_look():
                    self._scan()
            for dataset in self._datasets:
                dataset.queue.catch_up_on_best()
            with self._monitor.watchdog.guard("pinning", self._settings.startup.stall_limit):
                is_impatient = self._is_out_of_patience(self._scored > 0)
                is_idle = not is_impatient and self._start_tasks()
            ended = "the trainer has ended" if is_last_scan and is_idle else None
            if is_impatient or self._is_out_of_patience(is_idle):
                metric, count = self._settings.best_metric, self._since_best
                ended = f"{metric} has not improved for {count} checkpoints"
            if reason := self._reason_to_end(is_idle) or ended:
                if self._trial:
                    self._trial.ReportDone()
                return self.outcome(reason)
            pause = min(max(self._scan_at - self._clock(), 0), _LOCAL_POLL_SECONDS)
            if self._tasks:
                futures.wait([self._tasks[0].future], pause)
            else:
                self._stop.wait(pause)

    def outcome(self, reason: str, interrupted: bool = False) -> Outcome:
        failed = sum(len(dataset.queue.failed) for dataset in self._datasets)
        return Outcome(reason, self._scored, failed, interrupted)

    def close(self) -> None:
        self._ending.set()
        self._monitor.health.set_hold("job", "stopping")
        futures.wait([task.future for task in self._tasks], _WIND_DOWN_SECONDS)
        for task in self._tasks:
            if task.future.done():
                task.dataset.return_instance(task.instance)
        for dataset in self._datasets:
            dataset.close()
        self._supervisor.close()
        if self._hook:
            self._hook.close()

    def _set_up(self) -> bool:
        """Builds every dataset's scorer. False if the idle timeout came before the run did."""
        settings = self._settings
        if not self._scorers:
            if (found := self._wait_for_run()) is None:
                return False
            self._scorers = self._make_scorers(*found)
        is_read_here = not (self._delegate or worker_of(settings.engine, settings.session))
        # Those of an earlier try, which a passing fault ended, are kept.
        for scorer in self._scorers[len(self._datasets) :]:
            self._datasets.append(Dataset(scorer, self._supervisor, is_read_here))
        self._resident_at_start = parallel.resident_bytes()
        if settings.best_metric:
            best, asked = self._ranked.queue.best, settings.best_lower_is_better
            self._ranking = best.ranking if best else Ranking.of(settings.ranked_metric, asked)
            log.info("%s", self._ranking.explained())
            better = "lower" if self._ranking.lower_is_better else "higher"
            self._monitor.describe(best_metric=self._ranking.metric, better=better)
            self._check_patience()
        self._monitor.health.set_hold("job", None)
        for dataset in self._datasets:
            log.info("decoding %s into %s", dataset.scorer.name, dataset.results.directory)
            self._show_newest_score(dataset)
        if self._contents and not (settings.once or settings.startup.random_weights):
            log.info("waiting for a checkpoint; %s", self._contents)
        if self._delegate:
            self._scan()
            self._delegate(self._datasets, self._ending)
        return True

    def _make_scorers(self, run: Run, layout: Layout) -> list[Scorer]:
        settings, scorers = self._settings, []
        spec = model_of(run, layout, settings)
        output_dir = files.absolute(settings.output_dir or run.log_dir)
        self._monitor.describe(model=spec.name, output_dir=output_dir, ckpt_dir=run.train_dir)
        with self._monitor.phase("build", spec.name):
            for prefix, names in (
                (DIRECTORY_PREFIX, settings.dataset_names),
                (EVAL_DIRECTORY_PREFIX, settings.eval_dataset_names),
            ):
                for name in names:
                    self._check_stop()
                    label = "_".join(filter(None, [name, spec.task]))
                    directory = os.path.join(output_dir, prefix + label)
                    assignment = Assignment(name, directory, run, layout, spec, settings)
                    scorers.append(
                        make_scorer(assignment, self._monitor, self._ending, self._trial)
                    )
        self._monitor.describe(model=scorers[0].name)
        return scorers

    def _wait_for_run(self) -> tuple[Run, Layout] | None:
        """A daemon may be started a little before its trainer."""
        told = None
        while True:
            sight = look_for_run(self._settings)
            self._contents = sight.contents
            if sight.layout:
                return sight.run, sight.layout
            if told is None:
                check_ahead(self._settings, self._stop)
            if told is None or (told[0] != sight.contents and self._clock() > told[1]):
                log.info(
                    "waiting for a training run to appear in %s; %s",
                    sight.run.log_dir,
                    sight.contents,
                )
                self._monitor.health.set_hold("job", f"waiting for a run; {sight.contents}")
                told = sight.contents, self._clock() + _SECONDS_BETWEEN_NOTES
            if self._has_idled_out():
                return None
            self._stop.wait(max(_poll_seconds(sight.run), 4 * sight.seconds))
            self._check_stop()

    @property
    def _ranked(self) -> Dataset:
        return next(dataset for dataset in self._datasets if dataset.is_ranked)

    def _check_stop(self) -> None:
        if self._stop.is_set():
            raise StoppedError("stopped")

    def _scan(self) -> None:
        began = self._clock()
        if began < self._scan_at:
            return
        trouble = None
        for dataset in self._datasets:
            try:
                dataset.queue.scan()
            except (OSError, tf.errors.OpError, TransientError) as error:
                self._monitor.metrics.storage_errors.inc()
                trouble = f"cannot read {dataset.run.train_dir}: {excerpt(files.reason(error))}"
        if trouble and self._settings.once:
            raise TransientError(trouble)
        if trouble and trouble != self._scan_trouble:
            log.warning("%s; still trying", trouble)
        self._scan_trouble = trouble
        self._monitor.health.set_hold("scan", trouble)
        # However large the directory, scanning takes about a fifth of the time at most. One slow
        # scan, such as the first, does not put off the next.
        before, self._scan_seconds = self._scan_seconds, self._clock() - began
        pause = max(_poll_seconds(self._datasets[0].run), 4 * min(before, self._scan_seconds))
        self._scan_at = float("inf") if self._settings.once else self._clock() + pause

    def _start_tasks(self) -> bool:
        """Starts what there is room for. Returns whether there is nothing to decode."""
        now = self._clock()
        busy = {
            dataset: [f.checkpoint for f in self._tasks if f.dataset is dataset and f.checkpoint]
            for dataset in self._datasets
        }
        due = {dataset: self._due(dataset, busy[dataset]) for dataset in self._datasets}
        self._show_lag()
        while waiting := [dataset for dataset in self._datasets if due[dataset]]:
            dataset = min(waiting, key=lambda d: due[d][0].step)
            if not self._has_room(dataset, len(due[dataset])):
                if self._should_compile_a_spare(dataset, len(due[dataset])):
                    self._start(dataset, None)
                return False
            self._start(dataset, due[dataset].pop(0))
        if any(task.checkpoint for task in self._tasks):
            return False
        for dataset in self._datasets:
            if now - self._busy_at > _EXTRA_INSTANCES_IDLE_SECONDS:
                dataset.close_extra_instances()
            if dataset.needs_instance and not self._settings.once:
                self._start(dataset, None)
        return True

    def _due(self, dataset: Dataset, busy: list[Checkpoint]) -> list[Checkpoint]:
        if not self._settings.startup.random_weights:
            return dataset.queue.due(busy)
        return [] if busy or dataset.has_spare else [RANDOM_WEIGHTS]

    def _has_room(self, dataset: Dataset, backlog: int) -> bool:
        if not self._tasks:
            return True
        is_asked_for = self._settings.parallel_checkpoints > 0
        return (
            len(self._tasks) < self._parallel
            and dataset.scorer.can_run_ahead
            and all(task.checkpoint for task in self._tasks)
            and (dataset.has_spare or is_asked_for or backlog >= _BACKLOG_WORTH_AN_INSTANCE)
        )

    def _should_compile_a_spare(self, dataset: Dataset, backlog: int) -> bool:
        """Until a decode has shown what memory it takes, only a compile may run beside it."""
        return (
            not self._parallel
            and len(self._tasks) == 1
            and dataset.scorer.can_compile_beside
            and not dataset.has_spare
            and backlog >= _BACKLOG_WORTH_AN_INSTANCE
            and cores() > 1
        )

    def _start(self, dataset: Dataset, checkpoint: Checkpoint | None) -> None:
        instance = dataset.take_instance()
        future: futures.Future
        if checkpoint is None:
            future = in_daemon_thread("prepare", instance.prepare)
        else:

            def on_progress(examples: float) -> None:
                if self._listener:
                    expected = dataset.scorer.expected_examples
                    self._listener.progress(dataset.label, checkpoint.step, examples, expected)

            earlier = [task.future for task in self._tasks]
            path = dataset.queue.readable(checkpoint)

            def score() -> Scored:
                dataset.queue.wait_for_pin(checkpoint)
                scored = dataset.score(instance, checkpoint, path, earlier, on_progress)
                dataset.queue.keep_best()
                return scored

            future = in_daemon_thread("decode", score)
        self._tasks.append(_Task(dataset, instance, checkpoint, future))

    def _collect_tasks(self) -> None:
        while self._tasks and self._tasks[0].future.done():
            task = self._tasks.popleft()
            task.dataset.return_instance(task.instance)
            try:
                scored = task.future.result()
            except (DeviceLostError, StoppedError):
                raise
            except DecoderError as error:
                is_of_the_program = is_fatal(error, task.instance)
                if task.checkpoint in (None, RANDOM_WEIGHTS) or is_of_the_program:
                    raise
                assert task.checkpoint
                if isinstance(error, WrongCheckpointError):
                    self._mismatch = error
                task.dataset.queue.reject(task.checkpoint, error)
                log.debug("the cause:", exc_info=error)
            else:
                if task.checkpoint:
                    self._take_in(task.dataset, task.checkpoint, scored)

    def _take_in(self, dataset: Dataset, checkpoint: Checkpoint, scored: Scored) -> None:
        score, metrics = scored.score, self._monitor.metrics
        self._scored += 1
        self._busy_at = self._clock()
        self._stop_check_at = -float("inf")
        self._parallel = self._parallel or parallel.affordable_here(self._resident_at_start)
        metrics.checkpoints.labels("scored").inc()
        metrics.examples.labels(dataset.label).inc(score.examples or 0)
        dataset.scorer.published(score)
        self._show_newest_score(dataset)
        if self._listener:
            self._listener.scored(dataset.label, score)
        dataset.queue.scored(checkpoint)
        if self._trial and dataset is self._datasets[0]:
            self._trial.ReportEvalMeasure(score.global_step, scored.metrics, checkpoint.prefix)
        if self._ranking and dataset is self._ranked:
            self._check_patience()
        if self._hook:
            self._hook.add(
                score,
                dataset=dataset.label,
                directory=dataset.results.directory,
                **self._standing(dataset, score.step),
            )

    def _standing(self, dataset: Dataset, step: int | None) -> dict[str, Any]:
        """Whether `step` is the best, and how long ago the best was. Abandoned scores compete."""
        if not (self._ranking and dataset.is_ranked):
            return {}
        metric, results = self._ranking.metric, dataset.results
        tag = metric.removeprefix(EVAL_METRIC_PREFIX) if self._settings.ranks_by_loss else metric
        scores = results.scores
        if scores and not any(tag in score.metrics for score in scores.values()):
            valid = ", ".join(scores[max(scores)].metrics)
            raise BadInputError(f"--best_metric={metric} is not a metric; use one of: {valid}")
        live = [score for score in scores.values() if score.step not in results.abandoned]
        abandoned = [*results.replaced, *(scores[s] for s in results.abandoned & scores.keys())]
        ranked = self._ranking.best_of([*abandoned, *live], tag)
        return {
            "is_best": bool(ranked) and step is not None and ranked[0] is scores.get(step),
            "scores_since_best": self._ranking.scores_since_best(live, abandoned, tag),
        }

    def _check_patience(self) -> None:
        if self._ranking and self._settings.patience:
            self._since_best = self._standing(self._ranked, None)["scores_since_best"]

    def _is_out_of_patience(self, may_end: bool) -> bool:
        """The other datasets first catch up. After a restart, what waits gets one chance."""
        if not (may_end and 0 < self._settings.patience <= self._since_best):
            return False
        newest = self._ranked.results.newest_step or 0
        return not any(dataset.queue.waits_up_to(newest) for dataset in self._datasets)

    def _show_newest_score(self, dataset: Dataset) -> None:
        step = dataset.results.newest_step
        if step is not None and (score := dataset.results.scores.get(step)):
            for tag, value in score.metrics.items():
                self._monitor.metrics.score.labels(dataset.label, tag).set(value)

    def _show_lag(self) -> None:
        self._monitor.metrics.checkpoint_lag.set(max(d.queue.lag_steps for d in self._datasets))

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


def _poll_seconds(run: Run) -> float:
    return _LOCAL_POLL_SECONDS if files.is_local(run.train_dir) else _REMOTE_POLL_SECONDS
