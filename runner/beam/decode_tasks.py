"""A worker's half of decoding on Beam, and the messages that it reads and writes."""

import dataclasses
import json
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from absl import flags
from tensorboard.compat.proto.summary_pb2 import Summary

from heartbeat.errors import (
    DecoderError,
    DeviceLostError,
    OutputError,
)
from heartbeat.monitor import Monitor
from predictor import files
from predictor.checkpoints.find import locate
from predictor.checkpoints.layouts import Checkpoint, Layout
from predictor.checkpoints.layouts.bundle import BUNDLE
from predictor.checkpoints.layouts.keras import suffix_of
from predictor.checkpoints.scores import DIRECTORY_PREFIX, Score
from predictor.models import ModelSpec
from predictor.tensors.json_codec import jsonable
from runner.beam.exchange import Exchange, Message
from runner.decode.results import Result
from runner.decode.scorers import Scorer, ScoringInstance, ScoringTask, is_fatal
from runner.decode.scorers.choose import make_scorer
from runner.decode.settings import DecodeSettings, engine_for
from runner.supervisor import Supervisor

_PLAIN_FIELDS = (
    "fingerprint",
    "global_step",
    "model",
    "examples",
    "seconds",
    "signatures",
    "modules",
)
_SECONDS_BETWEEN_NOTES = 1.0
# Lingvo builds a model through process-wide state, and a worker may have several threads.
_building = threading.Lock()


def task_of(
    dataset: str, directory: str, checkpoint: Checkpoint, prefix: str, dtype: str | None = None
) -> Message:
    """`dtype` is that of a language model's scores, which a worker's own device must not decide."""
    fields = {"dataset": dataset, "directory": directory, "prefix": prefix, "dtype": dtype}
    return Message({**fields, "checkpoint": dataclasses.astuple(checkpoint)})


def result_of(message: Message, checkpoint: Checkpoint, exchange: Exchange) -> Result:
    outputs, *serialized = message.parts
    summaries = list(map(Summary.FromString, serialized))
    count = message.fields["summaries"]
    finalized = exchange.path(message.fields["files"])
    return Result(
        checkpoint=checkpoint,
        summaries=summaries[:count],
        extra_summaries=summaries[count:],
        outputs=json.loads(outputs),
        finalize=lambda path: _copy_tree(finalized, os.path.dirname(path)),
        **{name: message.fields[name] for name in _PLAIN_FIELDS if name in message.fields},
    )


def _copy_tree(source: str, target: str) -> None:
    files.make_directory(target)
    for name in files.names_in(source):
        inner, copy = os.path.join(source, name), os.path.join(target, name)
        if files.is_directory(inner):
            _copy_tree(inner, copy)
        else:
            files.copy(inner, copy)


@dataclasses.dataclass
class _Staging:
    """A Publisher that hands each result to the job instead."""

    directory: str
    exchange: Exchange
    task: str = ""

    def publish(self, result: Result) -> Score:
        # A runner may run one task twice at once.
        folder = f"results/files-{uuid.uuid4().hex}"
        # Lingvo's own DecodeFinalize can write only to a local directory.
        with self.exchange.writing(), tempfile.TemporaryDirectory() as local:
            result.finalize(os.path.join(local, f"decoder_out_{result.checkpoint.step:09d}"))
            self.exchange.require_visible()
            _copy_tree(local, self.exchange.path(folder))
        fields = {name: getattr(result, name) for name in _PLAIN_FIELDS}
        fields |= {"files": folder, "summaries": len(result.summaries)}
        outputs = json.dumps([jsonable([pair[0], pair[1]]) for pair in result.outputs])
        summaries = [s.SerializeToString() for s in (*result.summaries, *result.extra_summaries)]
        self.exchange.put(f"results/{self.task}", Message(fields, [outputs.encode(), *summaries]))
        return Score(result.checkpoint.step, result.global_step, {})


def _from_anywhere(settings: DecodeSettings, spec: ModelSpec) -> DecodeSettings:
    """A worker has a working directory of its own."""

    def absolute(path: str, is_a_path: object = True) -> str:
        return files.absolute(path) if path and is_a_path else path

    here = [] if settings.builds_the_task else [os.curdir]
    search_path = tuple(map(os.path.abspath, [*spec.search_path, *here]))
    return dataclasses.replace(
        settings,
        ckpt_dir=absolute(settings.ckpt_dir),
        model=dataclasses.replace(
            spec, name=absolute(spec.name, suffix_of(spec.name)), search_path=search_path
        ),
        scorer=absolute(settings.scorer, ".py:" in settings.scorer),
        scorer_python=absolute(settings.scorer_python, "/" in settings.scorer_python),
        examples=settings.examples and settings.examples.with_paths(absolute),
        per_dataset={name: own.with_paths(absolute) for name, own in settings.per_dataset.items()},
        output_metrics=settings.output_metrics and settings.output_metrics.with_paths(absolute),
    )


class Decode(beam.DoFn):
    """Builds each dataset's scorer once, and keeps its session from task to task."""

    def __init__(
        self, spec: ModelSpec, settings: DecodeSettings, exchange: Exchange, layout: Layout = BUNDLE
    ):
        super().__init__()
        self._settings = _from_anywhere(settings, spec)
        self._layout = layout
        self._exchange = exchange
        given = {flag.name: flag for flag in map(flags.FLAGS.__getitem__, flags.FLAGS)}
        self._flags = {name: flag.value for name, flag in given.items() if flag.present}

    def setup(self) -> None:
        self._built: dict[str, tuple[Scorer, ScoringInstance, _Staging]] = {}
        self._noted_at = -float("inf")
        engine = engine_for(self._settings)
        self._supervisor = Supervisor(engine, self._settings.startup, Monitor(), threading.Event())

    def process(self, name: str) -> Iterator[str]:
        exchange = self._exchange
        exchange.require_visible()
        with exchange.reporting():
            if task := exchange.get(f"tasks/{name}"):
                self._note_life()
                self._decode(name, task.fields)
        yield name

    def teardown(self) -> None:
        for _, instance, _ in self._built.values():
            instance.close()
        self._supervisor.close()

    def _decode(self, name: str, task: dict[str, Any]) -> None:
        if (directory := task["directory"]) not in self._built:
            with _building:
                self._built[directory] = self._build(task["dataset"], directory, task.get("dtype"))
        scorer, instance, staging = self._built[directory]
        checkpoint = Checkpoint(*_as_tuples(task["checkpoint"]))
        staging.task = name
        try:
            scorer.score(instance, checkpoint, task["prefix"], [], lambda _: self._note_life())
        except (DeviceLostError, OutputError):
            raise
        except DecoderError as error:
            if is_fatal(error, instance):
                raise
            self._exchange.put(f"results/{name}", Message.of_error(error))

    def _build(
        self, dataset: str, directory: str, dtype: str | None
    ) -> tuple[Scorer, ScoringInstance, _Staging]:
        settings, layout, supervisor = self._settings, self._layout, self._supervisor
        if os.path.basename(directory).startswith(DIRECTORY_PREFIX):
            settings = settings.of_dataset(dataset)
        if dtype and (examples := settings.examples):
            language = dataclasses.replace(examples.language, dtype=dtype)
            examples = dataclasses.replace(examples, language=language)
            settings = dataclasses.replace(settings, examples=examples)
        if settings.builds_the_task:
            from predictor.models.graphs import registered

            registered.model_class(settings.model)
        for name, value in self._flags.items():
            if name in flags.FLAGS:
                flags.FLAGS[name].value = value
        run = locate(settings.ckpt_dir, layout)
        scoring_task = ScoringTask(dataset, directory, run, layout, settings.model, settings)
        scorer = make_scorer(scoring_task, supervisor.monitor, supervisor.stop)
        scorer.begin(staging := _Staging(directory, self._exchange))
        return scorer, scorer.new_instance(supervisor), staging

    def _note_life(self) -> None:
        if time.monotonic() - self._noted_at > _SECONDS_BETWEEN_NOTES:
            self._noted_at = time.monotonic()
            self._exchange.note_life()


def _as_tuples(value: Any) -> Any:
    """Undoes JSON, which turns tuples into lists."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value
