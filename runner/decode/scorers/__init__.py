"""The `Scorer` base class. Each module here is one way to turn a checkpoint into a score."""

import abc
import contextlib
import dataclasses
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, Protocol

from tensorboard.compat.proto.summary_pb2 import Summary

from heartbeat.errors import (
    BadCheckpointError,
    CompileError,
    DecoderError,
    OutputError,
    StoppedError,
    UnfinishedCheckpointError,
    UnscorableError,
)
from heartbeat.monitor import Monitor
from predictor.checkpoints.follow import has_changed
from predictor.checkpoints.layouts import BASE, Checkpoint, Layout, Run
from predictor.checkpoints.layouts.pattern import SETTLED_SECONDS
from predictor.checkpoints.pin import at_hand
from predictor.checkpoints.scores import DIRECTORY_PREFIX, EVAL_DIRECTORY_PREFIX, Score
from predictor.engines.choose import worker_of
from predictor.models import ModelSpec
from runner.decode.results import Publisher, Result
from runner.decode.settings import DecodeSettings
from runner.supervisor import Supervisor

RANDOM_WEIGHTS = Checkpoint(0, "random-weights")
_LOOK_UP_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class ScoringTask:
    """A run to score on one dataset, into one directory. A scorer is made from this alone."""

    dataset: str
    directory: str
    run: Run
    layout: Layout
    spec: ModelSpec
    settings: DecodeSettings

    @property
    def is_of_the_loss(self) -> bool:
        return os.path.basename(self.directory).startswith(EVAL_DIRECTORY_PREFIX)

    @property
    def label(self) -> str:
        return os.path.basename(self.directory).removeprefix(DIRECTORY_PREFIX)


@dataclasses.dataclass(frozen=True)
class PublishedScore:
    score: Score
    metrics: Any
    """A Lingvo task's own metric objects, which are reported to a Lingvo trial."""


@dataclasses.dataclass(frozen=True)
class ScoringRequest:
    """One checkpoint for a scorer to measure."""

    checkpoint: Checkpoint
    copy: Checkpoint
    """What to read: a pin, a download, or the checkpoint itself."""
    fingerprint: str
    earlier: Sequence[futures.Future]
    """The workers whose scores must be published before this one."""
    on_progress: Callable[[float], None]


class ScoringInstance(Protocol):
    """A loaded model or a process, for one checkpoint at a time. See `Supervised`."""

    @property
    def lost(self) -> bool: ...

    @property
    def is_compiled(self) -> bool: ...

    def prepare(self) -> None: ...

    def close(self) -> None: ...


class Scorer(abc.ABC):
    """Scores one dataset's checkpoints. Several threads may be in `score` at once."""

    name: str
    """The model's or the function's name, which goes into each record."""
    params: str
    """All that can alter a score, as lines of `key : value`."""
    engine: str
    path: str
    """The run or checkpoint to score."""
    metric_names: Sequence[str] | None = None
    """None if only a score will show them."""
    first_step = 0
    max_steps = math.inf
    expected_examples = 0.0
    can_compile_beside = False
    """Whether to get a second instance ready while the first works."""
    input_varies = False
    """Whether the input is endless or shuffled, so that each pass reads other examples."""
    base_fingerprint = ""
    """Set if the scorer takes `BASE`, which is then scored as step 0."""
    base_params = ""
    """The job adds these to `params`. The scores of adapters hold for their base alone."""

    def __init__(self, task: ScoringTask, monitor: Monitor, stop: threading.Event) -> None:
        self.task = task
        self.path = task.settings.ckpt_dir
        self._settings = task.settings
        self._monitor = monitor
        self._stop = stop

    def begin(self, results: Publisher) -> None:
        """Called once the output directory is locked and its scores are known to be comparable."""
        self._results = results

    @abc.abstractmethod
    def new_instance(self, supervisor: Supervisor) -> ScoringInstance: ...

    @abc.abstractmethod
    def measure(self, instance: Any, request: ScoringRequest) -> tuple[Result, Any]:
        """The result and `PublishedScore.metrics`. It must not publish anything."""

    @property
    def can_run_ahead(self) -> bool:
        """Whether a checkpoint may be begun before those ahead of it are done."""
        return False

    @property
    def knows_its_examples(self) -> bool:
        """Whether the examples are fixed, so that another process would score on the same ones."""
        return True

    def stopped_early(self) -> bool:
        """Whether the model's own rule has ended its training."""
        return False

    def expect(self, checkpoint: Checkpoint, path: str, wait: Callable[[], None]) -> None:  # noqa: B027
        """Called in the job's main thread with the checkpoint that will probably be scored next.

        It can be read from `path` once `wait` has returned.
        """

    def published(self, score: Score) -> None:  # noqa: B027
        """Called with each published score, in the job's main thread."""

    def score(
        self,
        instance: ScoringInstance,
        checkpoint: Checkpoint,
        path: str,
        earlier: Sequence[futures.Future],
        on_progress: Callable[[float], None],
    ) -> PublishedScore:
        """Scores `checkpoint`, read from `path`, and publishes it once `earlier` are done."""
        detail = f"step {checkpoint.step} into {os.path.basename(self.task.directory)}"
        limit = self._settings.startup.stall_limit
        with self._readable_copy(checkpoint.at(path)) as copy:
            with self._monitor.watchdog.guard("reading an index", limit):
                fingerprint = "random" if checkpoint is RANDOM_WEIGHTS else self._identify(copy)
            with self._monitor.phase("decode", detail):
                request = ScoringRequest(checkpoint, copy, fingerprint, earlier, on_progress)
                result, metrics = self.measure(instance, request)
        self._wait_for(earlier)
        with self._monitor.phase("publish", detail, limit):
            return PublishedScore(self._results.publish(result), metrics)

    @contextlib.contextmanager
    def _readable_copy(self, checkpoint: Checkpoint) -> Iterator[Checkpoint]:
        if worker_of(self._settings.engine, self._settings.session) and not checkpoint.overwritten:
            yield checkpoint
            return
        with at_hand(checkpoint, self.task.layout) as local:
            yield local

    def _identify(self, copy: Checkpoint) -> str:
        if copy is BASE:
            return self.base_fingerprint
        identify = functools.partial(self.task.layout.identify, copy)
        if self._settings.once:
            # There is no second try, and a trainer that has just ended leaves a fresh file.
            with contextlib.suppress(UnfinishedCheckpointError):
                return identify()
            self._stop.wait(min(copy.written_at / 1e9 - time.time(), 0) + SETTLED_SECONDS)
        return identify()

    def _require_unchanged(self, request: ScoringRequest) -> None:
        if request.checkpoint not in (RANDOM_WEIGHTS, BASE) and has_changed(
            self.task.layout, request.copy, request.fingerprint
        ):
            raise BadCheckpointError(f"{request.checkpoint.name} changed while it was being read")

    def _wait_for(self, earlier: Sequence[futures.Future]) -> None:
        while futures.wait(earlier, _LOOK_UP_SECONDS).not_done:
            self._check_stop()
        self._check_stop()

    def _check_stop(self) -> None:
        if self._stop.is_set():
            raise StoppedError("stopped")

    def _result(
        self,
        request: ScoringRequest,
        metrics: Mapping[str, float],
        outputs: Sequence[tuple[Any, Any]],
        seconds: float,
    ) -> Result:
        """A result from plain numbers, with the count and speed that Lingvo's decoder adds."""
        named = dict(metrics)
        if examples := named.get("total_samples") or len(outputs):
            named |= {"total_samples": examples, "examples/sec": examples / max(seconds, 1e-9)}
        values = [Summary.Value(tag=tag, simple_value=named[tag]) for tag in sorted(named)]
        return Result(
            checkpoint=request.checkpoint,
            fingerprint=request.fingerprint,
            global_step=request.checkpoint.step,
            model=self.name,
            examples=float(examples) or None,
            seconds=seconds,
            summaries=[Summary(value=values)],
            outputs=outputs,
        )


def is_fatal(error: DecoderError, instance: ScoringInstance) -> bool:
    """Whether an error of `score` would recur with any checkpoint, and so must end the job."""
    if isinstance(error, CompileError | UnscorableError):
        return True
    return not (isinstance(error, BadCheckpointError | OutputError) or instance.is_compiled)
