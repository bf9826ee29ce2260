"""`decoder predict` on Beam: each chunk of the input is a task for RunInference.

A task's name is a digest of the job and of the chunk, so results that a killed job never committed
are found again, and those of another job never are.
"""

import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf1
from apache_beam.ml.inference.base import RunInference

from heartbeat.errors import BadInputError, OutputError
from predictor import files, sessions
from predictor.engines.session_instance import default_config
from predictor.errors import Phase, classified
from runner.beam.cluster import Cluster, Running
from runner.beam.exchange import Exchange, Message
from runner.beam.handler import PredictorHandler, PredictorRunner
from runner.predict.graph import HeldGraph
from runner.predict.job import Work
from runner.predict.rows import Written, rows_of
from runner.rows.records import Record

log = logging.getLogger(__name__)


class OnBeam:
    """An Answerer. It works beside `output`, which the workers must be able to reach."""

    def __init__(self, cluster: Cluster, output: str) -> None:
        self._cluster = cluster
        output = os.path.realpath(output) if files.is_local(output) else output
        self._exchange = Exchange(f"{output}.partial/beam")

    def __call__(self, work: Work) -> Generator[tuple[list[Record], Written], None, None]:
        exchange, running, finished = self._exchange, None, False
        exchange.open()
        try:
            with work.monitor.phase("read_input"):
                names = [
                    self._stage(chunk, work.identity)
                    for (chunk,) in iter(lambda: work.chunks.take(1), [])
                ]
            if due := [name for name in names if not exchange.get(f"results/{name}")]:
                log.info("handing %s chunks to Beam", f"{len(due):,}")
                inference = RunInference(_ChunkHandler(exchange, self._model_path(work), work))
                running = Running(self._cluster, exchange, due, inference)
            work.monitor.health.set_hold("job", None)
            for name in names:
                result = running.result(name, work.stop) if running else self._get("results", name)
                outputs, errors = result.parts
                chunk = _chunk_of(self._get("tasks", name))
                yield chunk, Written(outputs, errors, result.fields["objection"])
                exchange.remove(f"tasks/{name}")
                exchange.remove(f"results/{name}")
            finished = True
        finally:
            exchange.remove("tasks")
            if running:
                running.close(finished)
        exchange.remove()

    def _stage(self, chunk: Sequence[Record], identity: Mapping[str, Any]) -> str:
        task = Message({"records": [r[:-1] for r in chunk]}, [r.content for r in chunk])
        digest = hashlib.sha256(json.dumps([identity, task.fields]).encode())
        for record in chunk:
            digest.update(b"%d:%b" % (len(record.content), record.content))
        name = digest.hexdigest()[:32]
        # A file that is named twice gives the same chunk twice.
        while self._exchange.has(f"tasks/{name}"):
            name += "+"
        self._exchange.put(f"tasks/{name}", task)
        return name

    def _get(self, kind: str, name: str) -> Message:
        if message := self._exchange.get(f"{kind}/{name}"):
            return message
        raise OutputError(f"{self._exchange.directory} lost files while the job ran")

    def _model_path(self, work: Work) -> str:
        """Workers get the exported graph, so they need none of the model's code."""
        if isinstance(work.model.source, str):
            return work.model.source
        path = self._exchange.path("inference.pb")
        with self._exchange.writing():
            files.write_atomically(path, work.model.source.SerializeToString())
        return path


class _ChunkHandler(PredictorHandler):
    """Its examples are the names of tasks."""

    def __init__(self, exchange: Exchange, model: str, work: Work) -> None:
        # A Keras file's export lies in this machine's temporary directory.
        is_temporary = isinstance(work.model, HeldGraph) and work.model.graph.keeps_alive
        super().__init__(
            model,
            checkpoint=None if is_temporary else work.model.checkpoint,
            **dataclasses.asdict(work.settings.batching),
            **_predictor_options(work),
        )
        self._exchange = exchange
        self._copy_fields = work.settings.copy_fields

    def load_model(self) -> PredictorRunner:
        self._exchange.require_visible()
        with self._exchange.reporting(), classified(Phase.RESTORE):
            self._exchange.note_life()
            return super().load_model()

    def run_inference(
        self, batch: Sequence[Any], model: PredictorRunner, inference_args: Any = None
    ) -> Iterable[Any]:
        with self._exchange.reporting(), classified(Phase.RUN):
            for name in batch:
                if task := self._exchange.get(f"tasks/{name}"):
                    written = rows_of(_chunk_of(task), model, self._copy_fields)
                    result = Message({"objection": written.objection}, written[:2])
                    self._exchange.put(f"results/{name}", result)
                    self._exchange.note_life()
        return batch

    def batch_elements_kwargs(self) -> Mapping[str, Any]:
        return {"max_batch_size": 1}


def _predictor_options(work: Work) -> dict[str, Any]:
    settings = work.settings
    if settings.engine.tpu:
        raise BadInputError("Beam's workers cannot share one --tpu")
    options = {"subgraph_name": settings.subgraph or None, "engine": work.engine.settings}
    if not isinstance(work.model, HeldGraph):
        return options | {"language": settings.language, "prompts": settings.prompts}
    config = tf1.ConfigProto()
    config.CopyFrom(default_config())
    config.operation_timeout_in_ms = sessions.milliseconds(settings.startup.stall_timeout)
    return options | {
        "tf_master": settings.session.master,
        "session_config": config,
        "retry_timeout": settings.startup.recovery_timeout,
    }


def _chunk_of(task: Message) -> list[Record]:
    heads = task.fields["records"]
    return [Record._make([*head, part]) for head, part in zip(heads, task.parts, strict=True)]
