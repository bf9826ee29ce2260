"""The threads that score checkpoints, and how many of them may run at once."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures

from heartbeat.threads import cores, in_daemon_thread
from predictor.checkpoints.layouts import Checkpoint
from runner.decode import parallel
from runner.decode.dataset import Dataset
from runner.decode.scorers import PublishedScore, ScoringInstance

_WIND_DOWN_SECONDS = 20.0
# A further instance takes about as long to warm up as a few small checkpoints take to decode.
_BACKLOG_WORTH_AN_INSTANCE = 4


@dataclasses.dataclass(frozen=True)
class Worker:
    """A daemon thread that scores and publishes one checkpoint on one dataset."""

    dataset: Dataset
    instance: ScoringInstance
    checkpoint: Checkpoint | None
    """None if the thread only gets its instance ready."""
    future: futures.Future


class WorkerPool:
    """Workers publish, and are collected, in the order in which they started.

    Only the job's main thread uses this. `on_progress` is called from the workers' threads.
    """

    def __init__(
        self, asked_size: int, on_progress: Callable[[Dataset, Checkpoint, float], None]
    ) -> None:
        """With an `asked_size` of 0, the memory that the first score takes decides the size."""
        self._asked_size = self._size = asked_size
        self._on_progress = on_progress
        self._workers: collections.deque[Worker] = collections.deque()
        self._resident_before_scoring = 0

    def __len__(self) -> int:
        return len(self._workers)

    def note_memory_before_scoring(self) -> None:
        self._resident_before_scoring = parallel.resident_bytes()

    def note_score(self) -> None:
        self._size = self._size or parallel.affordable_here(self._resident_before_scoring)

    def checkpoints_of(self, dataset: Dataset) -> list[Checkpoint]:
        """Those that are being scored on `dataset`."""
        return [w.checkpoint for w in self._workers if w.dataset is dataset and w.checkpoint]

    def start(self, due: Mapping[Dataset, list[Checkpoint]]) -> bool:
        """Starts what there is room for, lowest step first. Returns whether anything is to score.

        The checkpoints that are started are taken out of `due`.
        """
        while waiting := [dataset for dataset in due if due[dataset]]:
            dataset = min(waiting, key=lambda d: due[d][0].step)
            if not self._has_room(dataset, len(due[dataset])):
                if self._should_compile_a_spare(dataset, len(due[dataset])):
                    self.prepare(dataset)
                self._announce_next(due)
                return True
            self._score(dataset, due[dataset].pop(0))
        return any(worker.checkpoint for worker in self._workers)

    def prepare(self, dataset: Dataset) -> None:
        """Gets an instance ready, so that the next checkpoint need not wait for it."""
        instance = dataset.take_instance()
        future = in_daemon_thread("prepare", instance.prepare)
        self._workers.append(Worker(dataset, instance, None, future))

    def collect(self) -> Iterator[Worker]:
        """The workers that have ended, up to the first that has not."""
        while self._workers and self._workers[0].future.done():
            worker = self._workers.popleft()
            worker.dataset.return_instance(worker.instance)
            yield worker

    def wait_for_oldest(self, seconds: float) -> None:
        futures.wait([self._workers[0].future], seconds)

    def close(self) -> None:
        """A worker that is stuck keeps its instance, which is then never closed."""
        futures.wait([worker.future for worker in self._workers], _WIND_DOWN_SECONDS)
        for worker in self._workers:
            if worker.future.done():
                worker.dataset.return_instance(worker.instance)

    def _has_room(self, dataset: Dataset, backlog: int) -> bool:
        if not self._workers:
            return True
        return (
            len(self._workers) < self._size
            and dataset.scorer.can_run_ahead
            and all(worker.checkpoint for worker in self._workers)
            and (dataset.has_spare or self._asked_size > 0 or backlog >= _BACKLOG_WORTH_AN_INSTANCE)
        )

    def _should_compile_a_spare(self, dataset: Dataset, backlog: int) -> bool:
        """Until a score has shown how much memory it takes, only a compile may run beside it."""
        return (
            not self._size
            and len(self._workers) == 1
            and dataset.scorer.can_compile_beside
            and not dataset.has_spare
            and backlog >= _BACKLOG_WORTH_AN_INSTANCE
            and cores() > 1
        )

    def _announce_next(self, due: Mapping[Dataset, list[Checkpoint]]) -> None:
        """Tells a scorer of the first checkpoint that waits and that no worker has begun."""
        begun = {worker.checkpoint.step for worker in self._workers if worker.checkpoint}
        firsts = [(d, c) for d in due for c in due[d][:2] if c.step not in begun]
        if begun and firsts:
            dataset, checkpoint = min(firsts, key=lambda pair: pair[1].step)
            wait = functools.partial(dataset.queue.wait_for_pin, checkpoint)
            dataset.scorer.expect(checkpoint, dataset.queue.readable(checkpoint), wait)

    def _score(self, dataset: Dataset, checkpoint: Checkpoint) -> None:
        instance, path = dataset.take_instance(), dataset.queue.readable(checkpoint)
        earlier = [worker.future for worker in self._workers]
        on_progress = functools.partial(self._on_progress, dataset, checkpoint)

        def score() -> PublishedScore:
            dataset.queue.wait_for_pin(checkpoint)
            published = dataset.score(instance, checkpoint, path, earlier, on_progress)
            dataset.queue.keep_best()
            return published

        future = in_daemon_thread("decode", score)
        self._workers.append(Worker(dataset, instance, checkpoint, future))
