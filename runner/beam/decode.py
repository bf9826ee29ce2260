"""Decodes a backlog on Beam: each checkpoint on each dataset is a task.

The ordinary job stays in charge of the queue, the pins and the files, and so publishes in step
order. Only its scoring is replaced, by waiting for a worker's result.
"""

import contextlib
import dataclasses
import logging
import os
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import apache_beam as beam

from heartbeat.errors import BadCheckpointError, BadInputError
from heartbeat.monitor import Monitor
from predictor.checkpoints.layouts import Checkpoint
from predictor.models import params_text
from runner.beam import decode_tasks
from runner.beam.cluster import Cluster, Running
from runner.beam.exchange import Exchange, Message
from runner.decode.dataset import Dataset
from runner.decode.job import Listener, Outcome, decode
from runner.decode.scorers import PublishedScore
from runner.decode.settings import DecodeSettings

log = logging.getLogger(__name__)


def decode_on_beam(
    settings: DecodeSettings,
    cluster: Cluster,
    monitor: Monitor | None = None,
    stop: threading.Event | None = None,
    listener: Listener | None = None,
) -> Outcome:
    if not settings.once:
        raise BadInputError("Beam decodes a backlog and follows no run: add --once")
    if settings.startup.random_weights:
        raise BadInputError("--random_weights leaves no backlog for Beam to decode")
    if settings.engine.tpu:
        raise BadInputError("Beam's workers cannot share one --tpu")
    monitor = monitor or Monitor()
    with contextlib.closing(_Handover(settings, cluster, monitor)) as handover:
        settings = dataclasses.replace(settings, parallel_checkpoints=1)
        return decode(settings, monitor, stop, listener, delegate=handover.take_over)


class _Handover:
    """The job runs one task at a time, so only `close` can overlap another call."""

    def __init__(self, settings: DecodeSettings, cluster: Cluster, monitor: Monitor) -> None:
        self._settings = settings
        self._cluster = cluster
        self._monitor = monitor
        self._scorers: list[_WaitingScorer] = []
        self._exchange: Exchange | None = None
        self._handed_over: dict[str, Running] = {}
        self._pipelines: list[Running] = []

    def take_over(self, datasets: Sequence[Dataset], ending: threading.Event) -> None:
        settings, monitor = self._settings, self._monitor
        for dataset in datasets:
            if dataset.scorer.input_varies and not settings.same_examples:
                raise BadInputError(
                    f"with --nosame_examples, the examples of {dataset.label} would depend on "
                    "which worker decodes a checkpoint; leave it out"
                )
            scorer = _WaitingScorer(self, dataset, monitor)
            dataset.score = scorer.score
            self._scorers.append(scorer)
        # The directory's next owner removes what a killed job left under such a name.
        name = f".beam-{uuid.uuid4().hex}.partial"
        self._exchange = Exchange(os.path.join(datasets[0].results.directory, name))
        first = datasets[0].scorer.task
        self._work = decode_tasks.Decode(first.spec, settings, self._exchange, first.layout)
        self._ending = ending

    def result(self, task: str) -> tuple[Exchange, Message]:
        assert self._exchange
        if task not in self._handed_over:
            self._hand_over(self._exchange)
        result = self._handed_over[task].result(task, self._ending)
        del self._handed_over[task]
        return self._exchange, result

    def close(self) -> None:
        if self._exchange:
            self._exchange.remove("tasks")
            for pipeline in self._pipelines:
                pipeline.close(finished=not self._handed_over)
            self._exchange.remove()

    def _hand_over(self, exchange: Exchange) -> None:
        """Starts a pipeline for every waiting checkpoint whose examples are settled."""
        if not self._pipelines:
            exchange.open()
        waiting = [
            (checkpoint.step, task, scorer.task_of(checkpoint, prefix))
            for scorer in self._scorers
            if scorer.own.knows_its_examples
            for checkpoint, (task, prefix) in scorer.waiting.items()
            if task not in self._handed_over
        ]
        names = []
        for _, task, message in sorted(waiting, key=lambda each: each[:2]):
            exchange.put(f"tasks/{task}", message)
            names.append(task)
        log.info("handing %d decodes to Beam", len(names))
        self._pipelines.append(Running(self._cluster, exchange, names, beam.ParDo(self._work)))
        self._handed_over.update(dict.fromkeys(names, self._pipelines[-1]))


class _WaitingScorer:
    """It leaves to the dataset's own scorer what no worker can do."""

    def __init__(self, handover: _Handover, dataset: Dataset, monitor: Monitor) -> None:
        self.own = dataset.scorer
        self._handover = handover
        self._results = dataset.results
        self._monitor = monitor
        self._limit = self.own.task.settings.startup.stall_limit
        self.waiting = {
            checkpoint: (f"{dataset.label}-{checkpoint.name}", dataset.queue.readable(checkpoint))
            for checkpoint in dataset.queue.due([])
        }
        """The task and the readable prefix of each checkpoint that has not been asked for."""

    def task_of(self, checkpoint: Checkpoint, prefix: str) -> Message:
        name, dtype = self.own.task.dataset, params_text.parse(self.own.params).get("scorer.dtype")
        return decode_tasks.task_of(name, self._results.directory, checkpoint, prefix, dtype)

    def score(
        self,
        instance: Any,
        checkpoint: Checkpoint,
        prefix: str,
        earlier: Sequence[futures.Future],
        on_progress: Callable[[float], None],
    ) -> PublishedScore:
        try:
            if self.own.knows_its_examples and checkpoint in self.waiting:
                task, handed_prefix = self.waiting[checkpoint]
                with self._monitor.phase("decode", f"step {checkpoint.step} on Beam"):
                    exchange, message = self._handover.result(task)
                if not (error := message.error):
                    return self._publish_from(exchange, task, checkpoint, message)
                if prefix == handed_prefix:
                    # This also keeps the job from taking a model's error for a fatal one.
                    raise BadCheckpointError(str(error))
                # It was pinned after the handover, and the trainer may have deleted the original.
            return self.own.score(instance, checkpoint, prefix, earlier, on_progress)
        finally:
            self.waiting.pop(checkpoint, None)

    def _publish_from(
        self, exchange: Exchange, task: str, checkpoint: Checkpoint, message: Message
    ) -> PublishedScore:
        with self._monitor.phase("publish", task, self._limit):
            score = self._results.publish(decode_tasks.result_of(message, checkpoint, exchange))
        for name in (f"tasks/{task}", f"results/{task}", message.fields["files"]):
            exchange.remove(name)
        return PublishedScore(score, {})
