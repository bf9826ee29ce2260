"""The `predict` job. Who answers its chunks is an argument: this process, or Beam."""

import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import orjson

from heartbeat.monitor import Monitor
from heartbeat.threads import side_by_side
from predictor.checkpoints.pin import require_unchanged
from predictor.engines.choose import Engine
from predictor.tensors import Tensors
from runner.predict.model import HeldFolder, HeldModel, held_model
from runner.predict.rows import FORMAT, Written, rows_of
from runner.predict.settings import PredictSettings
from runner.rows import examples
from runner.rows.batches import BatchRunner, RowShapes
from runner.rows.loop import Answered, work_through
from runner.rows.read_ahead import ReadAhead
from runner.rows.records import Record, in_chunks, read_records
from runner.rows.writer import Rows
from runner.supervisor import Connection, Supervised, Supervisor

log = logging.getLogger(__name__)

# A longer chunk groups mixed shapes better, and loses more to a kill.
_BATCHES_IN_A_CHUNK = 16
_ROWS_IN_A_CHUNK_AT_LEAST = 256
_ERRORS_SHOWN = 3

Chunk = list[Record]


@dataclasses.dataclass(frozen=True)
class Work:
    settings: PredictSettings
    engine: Engine
    model: HeldModel
    shapes: RowShapes
    identity: dict[str, Any]
    """Everything but the records that decides the rows."""
    chunks: ReadAhead[Chunk]
    monitor: Monitor
    stop: threading.Event


Answerer = Callable[[Work], Generator[tuple[Chunk, Written], None, None]]
"""Yields each chunk with its rows, in order."""


def answer_here(work: Work) -> Generator[tuple[Chunk, Written], None, None]:
    """Each replica takes a chunk at a time."""
    # A model without variables has no checkpoint.
    startup = dataclasses.replace(work.settings.startup, random_weights=True)
    supervisor = Supervisor(work.engine, startup, work.monitor, work.stop)
    prefix = work.model.checkpoint
    fingerprint = work.model.fingerprint
    verify = functools.partial(
        require_unchanged, prefix, prefix and fingerprint(prefix), fingerprint
    )
    instance = Supervised(supervisor, functools.partial(_RowsInstance, work), verify=verify)
    with contextlib.closing(supervisor), contextlib.closing(instance):
        replicas = instance.run(prefix, lambda each: each.replicas)
        work.monitor.health.set_hold("job", None)
        while chunks := work.chunks.take(replicas, False, lambda: instance.keep_ready(prefix)):
            written = instance.run(prefix, functools.partial(_RowsInstance.rows_of, chunks=chunks))
            yield from zip(chunks, written, strict=True)


class _RowsInstance:
    """The model on the job's device, as a function of chunks."""

    def __init__(self, work: Work, connection: Connection) -> None:
        self._work = work
        signature, batching = work.model.signature, work.settings.batching
        self._name, effects = signature.name, signature.has_effects
        if effects:
            log.info("the model may change state, so each row is run once, alone and in order")
        self.replicas = 1 if effects else connection.device.replicas
        self._instance = work.model.open(connection.device, connection.supervision(work.monitor))
        self._runner = BatchRunner(self._call, work.shapes, batching, effects)
        self._latency = work.monitor.metrics.predict_latency.labels(self._name)

    def restore(self, prefix: str | None) -> None:
        self._instance.restore(prefix)

    def compile(self, timeout: float) -> None:
        # A graph is compiled for the shapes that its rows turn out to have.
        if isinstance(self._work.model, HeldFolder):
            self._instance.compile(timeout)

    def close(self) -> None:
        self._instance.close()

    def rows_of(self, chunks: Sequence[Chunk]) -> list[Written]:
        copied = self._work.settings.copy_fields
        calls = [functools.partial(rows_of, chunk, self._runner, copied) for chunk in chunks]
        return side_by_side("predict", calls)

    def _call(self, feeds: Tensors, fetches: Sequence[str]) -> Tensors:
        monitor, limit = self._work.monitor, self._work.settings.startup.stall_limit
        # A batch of long answers is no stall, so a Hugging Face model guards each of its steps.
        is_guarded = isinstance(self._work.model, HeldFolder)
        try:
            with (
                contextlib.nullcontext() if is_guarded else monitor.watchdog.guard("a batch", limit)
            ):
                began = monitor.clock()
                outputs = self._instance.run(self._name, feeds, fetches)
        except Exception as error:
            monitor.metrics.predict_errors.labels(self._name, type(error).__name__).inc()
            raise
        self._latency.observe(monitor.clock() - began)
        return outputs


def predict(
    settings: PredictSettings,
    rows: Rows,
    monitor: Monitor,
    stop: threading.Event,
    progress: Callable[[int], None] = lambda done: None,
    answerer: Answerer = answer_here,
    reader: str = "",
) -> int:
    """Answers each record that `rows` lacks, and finishes `rows`. Returns how many of them failed.

    `reader` names the answerer if it cannot see the directory of `rows`.
    """
    with held_model(settings, rows, reader) as model:
        signature, engine = model.signature, model.engine
        if isinstance(model, HeldFolder):
            size = (
                settings.batching.batch_size
                if settings.has_batch_size
                else model.model.rows_at_once
            )
            batching = dataclasses.replace(settings.batching, batch_size=size, batch_safe=True)
            settings = dataclasses.replace(settings, batching=batching)
        shapes = RowShapes(signature.feeds, signature.fetches, settings.batching)
        model.require_runnable(shapes.fetch_keys)
        identity = _checked_identity(settings, model, shapes)

        def answer(chunks: ReadAhead[Chunk]) -> Generator[Answered, None, None]:
            work = Work(settings, engine, model, shapes, identity, chunks, monitor, stop)
            with contextlib.closing(answerer(work)) as answered:
                yield from _told(answered)

        size = max(settings.batching.batch_size * _BATCHES_IN_A_CHUNK, _ROWS_IN_A_CHUNK_AT_LEAST)
        records = read_records(settings.inputs, examples.wanted(shapes.specs, settings.copy_fields))
        chunked = functools.partial(in_chunks, most=size)
        return work_through(
            rows, identity, records, Record.key, chunked, 1, answer, monitor, stop, progress
        )


def _told(answered: Iterable[tuple[Chunk, Written]]) -> Iterator[Answered]:
    """Logs the first errors, and the first reason for not batching."""
    failed, objected = 0, False
    for chunk, written in answered:
        errors = written.errors.splitlines()
        for error in map(orjson.loads, errors[: max(_ERRORS_SHOWN - failed, 0)]):
            log.warning("%(file)s, line %(line)d: %(reason)s", error)
        if written.objection and not objected:
            log.warning("rows are being run one at a time, because %s", written.objection)
            objected = True
        failed += len(errors)
        keys = [record.key() for record in chunk]
        yield Answered(keys, [written.outputs, written.errors], len(errors))


def _checked_identity(
    settings: PredictSettings, model: HeldModel, shapes: RowShapes
) -> dict[str, Any]:
    formats = sorted({each.format for each in settings.inputs})
    for format in formats:
        examples.check_format(format, shapes.specs)
    if not shapes.stacked:
        log.info("each row is the feeds of one call, with their full shapes")
    return {
        **model.identity(),
        "model settings": [settings.model.task, settings.model.params_override],
        "subgraph": model.signature.name,
        "fetches": shapes.fetch_keys,
        "whole feeds": not shapes.stacked,
        "copied fields": settings.copy_fields,
        "input format": formats,
        "output format": FORMAT,
    }
