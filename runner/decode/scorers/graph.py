"""Scores a Keras model, a SavedModel or a Lingvo inference graph on the user's examples."""

import dataclasses
import logging
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from heartbeat.errors import (
    BadInputError,
    CompileError,
    DecoderError,
    ModelError,
    UnscorableError,
    listed,
)
from heartbeat.monitor import Monitor
from predictor import digests, files
from predictor.engines.choose import Engine
from predictor.engines.device import Device
from predictor.engines.graphs import (
    graph_for,
    graph_of_version,
    has_effects,
    open_instance,
    require_runnable,
)
from predictor.engines.instance import GraphInstance
from predictor.models import ModelSpec, params_text
from predictor.models.graphs import keras_models
from predictor.models.graphs.graph import ModelGraph
from predictor.models.graphs.graph_model import GraphModel
from predictor.models.run_params import max_steps_of_run, model_of_run
from predictor.tensors import Tensors
from predictor.tensors.json_codec import jsonable
from predictor.tensors.signature import Signature
from runner.decode import provenance
from runner.decode.results import Result
from runner.decode.scorers import Scorer, ScoringRequest, ScoringTask, code_digests
from runner.decode.scorers.example_files import Example
from runner.decode.scorers.example_metrics import sources_and_measures
from runner.decode.scorers.judge import Judge
from runner.decode.settings import engine_for
from runner.measures import Measure
from runner.rows.batches import Batching, BatchRunner, RowShapes
from runner.startup import BUILDING
from runner.supervisor import Supervised, Supervisor

log = logging.getLogger(__name__)

_BATCHES_IN_A_CHUNK = 16
_USUAL_ANSWERS = ("translation", "logits", "probs", "probabilities", "prediction", "predictions")
_NUMBERS_KEPT = 32
_OF_LANGUAGE = ("likelihoods", "choices", "pairs", "samples")


class _AnyGraph:
    """An Instance of the run's one graph, or of the graph that each checkpoint brings."""

    def __init__(
        self, shared: ModelGraph | None, spec: ModelSpec, engine: Engine, device: Device
    ) -> None:
        self._is_shared = shared is not None
        self._spec = spec
        self._engine = engine
        self._device = device
        self.instance: GraphInstance | None = open_instance(shared, device) if shared else None

    def restore(self, prefix: str | None) -> None:
        if not self._is_shared:
            assert prefix
            self.close()
            with BUILDING:
                graph = graph_of_version(self._engine, prefix, self._spec)
            self.instance, prefix = open_instance(graph, self._device), graph.checkpoint
        assert self.instance
        self.instance.restore(prefix)

    def compile(self, timeout: float) -> None:
        """Nothing can be compiled before the examples have given the shapes."""

    def close(self) -> None:
        if instance := self.instance:
            self.instance = None
            instance.close()


class GraphScorer(Scorer):
    def __init__(
        self, task: ScoringTask, model: GraphModel, monitor: Monitor, stop: threading.Event
    ) -> None:
        super().__init__(task, monitor, stop)
        assert self._settings.examples
        self._asked = asked = self._settings.examples
        self._files, self._measures = sources_and_measures(self._settings, task.dataset)
        asked.language.require_unused("this run is not of a Hugging Face language model")
        wanted = [name for name, each in self._measures.items() if each.takes in _OF_LANGUAGE]
        given = {
            "--max_tokens": asked.max_tokens,
            "--stop": asked.stop,
            "--tokenizer": asked.prompts.tokenizer,
        }
        if (
            wanted := wanted
            + asked.for_a_language_model
            + [flag for flag, value in given.items() if value]
        ):
            raise BadInputError(f"{wanted[0]} is for a Hugging Face language model")
        self._engine = engine_for(self._settings)
        self._examples: tuple[object, list[Example]] | None = None
        self.engine, self.name = self._engine.label, task.spec.name or task.layout.title
        self.max_steps = max_steps_of_run(task.run)
        self._built_from: ModelSpec | None = None
        """The registered model, if the graph was exported from one."""
        self._graph, model_params = self._shared_graph(model)
        self.params = model_params + params_text.written(
            {
                "scorer": "examples",
                "scorer.examples": self._files.digest,
                "scorer.metrics": ",".join(sorted(self._measures)),
                "scorer.bleu_tokenizer": asked.bleu_tokenizer,
                "scorer.target_field": asked.target_field,
                "scorer.subgraph": asked.subgraph or "the default",
                "scorer.fetch": asked.fetch or "the default",
                "scorer.overrides": params_text.with_bearing(task.spec.params_override) or "none",
            }
        )
        self._judge = Judge(task, asked, self._measures, stop)
        self.params += self._judge.params
        self.metric_names = list(self._measures)
        if self._graph:
            self._plan(self._graph)

    def _shared_graph(self, model: GraphModel) -> tuple[ModelGraph | None, str]:
        """The graph of all checkpoints, if they have one, and the params that it was made from."""
        run, spec = self.task.run, self.task.spec
        if model.source is None:
            if spec.name:
                keras_models.build(spec)
            module, _, function = spec.name.partition(":")
            return None, provenance.code_lines(code_digests.of_a_model([(module, function)]))
        graph = graph_for(self._engine, model.source)
        if self._asked.inference_graph:
            with files.reading(path := files.absolute(self._asked.inference_graph)):
                return graph, params_text.written({"scorer.graph": digests.digest(path)[:16]})
        named = model_of_run(run)
        self.name = spec.name or (named.name if named else self.name)
        if not model.is_exported_now:
            return graph, params_text.written({"model": repr(self.name)} if named else {})
        from predictor.models.graphs import registered

        self._built_from = registered.with_run_defaults(spec, run)
        # Built without a dataset, whose params have no bearing here.
        plain = dataclasses.replace(self._built_from, params_override="")
        text = registered.model_params(plain, None).ToText()
        return graph, text + provenance.code_lines(
            code_digests.of_a_model(code_digests.classes_in(text))
        )

    def new_instance(self, supervisor: Supervisor) -> Supervised[_AnyGraph]:
        spec = self.task.spec
        return Supervised(
            supervisor, lambda c: _AnyGraph(self._graph, spec, self._engine, c.device)
        )

    def measure(
        self, instance: Supervised[_AnyGraph], request: ScoringRequest
    ) -> tuple[Result, Any]:
        def work(restored: _AnyGraph) -> tuple[list[tuple[Any, dict[str, Any]]], float]:
            assert restored.instance
            try:
                self._require_unchanged(request)
                return self._answer(restored.instance, request)
            finally:
                if self._graph is None:
                    restored.close()

        if self._built_from:
            from predictor.models.graphs import registered

            with BUILDING:
                registered.require_as_trained(self._built_from, self.task.run)
        outputs, seconds = instance.run(request.copy.path, work, reload=True)
        has_function = any(each.takes == "function" for each in self._measures.values())
        rows = [row.columns for row in self._files.rows()] if has_function else []
        verdict = self._judge.judge(outputs, rows, request)
        return verdict.recorded_in(self._result(request, verdict.values, outputs, seconds)), {}

    def _plan(self, graph: ModelGraph) -> tuple[Signature, Batching, RowShapes, list[Example]]:
        """Picks the output to score and reads the examples. Until that works, errors are fatal."""
        try:
            signature = graph.subgraph(self._asked.subgraph)
            fetch = self._asked.fetch or answer_among(signature, self._measures)
            batching = Batching([fetch], self._asked.batch_size)
            shapes = RowShapes(signature.feeds, signature.fetches, batching)
            is_text = signature.fetches[fetch].dtype == tf.string
            for name, measure in self._measures.items():
                if measure.takes == ("numbers" if is_text else "text"):
                    raise BadInputError(f"{name} needs {measure.takes}, which '{fetch}' is not")
            if self._asked.extract and not is_text:
                raise BadInputError(f"--extract needs text, which '{fetch}' is not")
            require_runnable(self._engine, graph, signature, [fetch])
            form = is_text, [(key, str(spec)) for key, spec in shapes.specs.items()]
            if not (self._examples and self._examples[0] == form):
                self._examples = form, self._files.read(shapes, is_text)
                self.expected_examples = len(self._examples[1])
                log.info("scoring '%s' on %s examples", fetch, f"{self.expected_examples:,}")
        except BadInputError as error:
            if self._examples or isinstance(error, CompileError):
                raise
            raise UnscorableError(str(error)) from error
        return signature, batching, shapes, self._examples[1]

    def _answer(
        self, instance: GraphInstance, request: ScoringRequest
    ) -> tuple[list[tuple[Any, dict[str, Any]]], float]:
        signature, batching, shapes, examples = self._plan(instance.graph)

        outputs: list[tuple[Any, dict[str, Any]]] = []

        def call(feeds: Tensors, fetches: Sequence[str]) -> Tensors:
            self._check_stop()
            request.on_progress(len(outputs))
            with self._monitor.phase("fetch", limit=self._settings.startup.stall_limit):
                return instance.run(signature.name, feeds, fetches)

        runner = BatchRunner(call, shapes, batching, has_effects(instance.graph, signature))
        began, size = self._monitor.clock(), batching.batch_size * _BATCHES_IN_A_CHUNK
        takes = {measure.takes for measure in self._measures.values()}
        for start in range(0, len(examples), size):
            chunk = examples[start : start + size]
            answers = runner.answer([example.feeds for example in chunk])[0]
            for example, answer in zip(chunk, answers, strict=True):
                if isinstance(answer, DecoderError):
                    raise ModelError(f"{example.place}: {answer}") from answer
                outputs.append((example.key, row_of(example, answer[shapes.fetch_keys[0]], takes)))
            request.on_progress(len(outputs))
        return outputs, self._monitor.clock() - began


def answer_among(signature: Signature, asked: Mapping[str, Measure]) -> str:
    """The output to score. Raises BadInputError if the user has to choose among several."""
    takes = {measure.takes for measure in asked.values()}
    kinds = {key: s.dtype == tf.string for key, s in signature.fetches.items() if s.dtype}
    fit = [key for key, is_text in kinds.items() if ("numbers" if is_text else "text") not in takes]
    usual = [] if "numbers" in takes else [name for name in _USUAL_ANSWERS if name in fit]
    for choice in (list(kinds), fit, usual[:1]):
        if len(choice) == 1:
            return choice[0]
    raise BadInputError(f"pick the output to score with --fetch: {listed(list(kinds), 20)}")


def row_of(example: Example, output: np.ndarray, takes: set[str]) -> dict[str, Any]:
    """What is stored for one example, which is all that a measure needs."""
    texts = [v.item() for v in example.feeds.values() if v.dtype == object and v.size == 1]
    row = {"source": texts[0]} if len(texts) == 1 else {}
    if output.dtype == object:
        # Of several, such as beams, the best comes first.
        answer = next(iter(output.flat), b"").decode(errors="replace").strip()
        others = {"other_targets": example.target[1:]} if example.target[1:] else {}
        return jsonable(row | {"target": example.target[0], **others, "answer": answer})
    output, target = np.squeeze(output), np.squeeze(example.target)
    output = output.astype(int if output.dtype.kind in "biu" else float)
    answer = output
    if "labels" in takes and output.dtype == float:
        is_one_hot = target.ndim and target.shape == output.shape and (target.sum(-1) == 1).all()
        if "numbers" in takes and target.shape == output.shape:
            row["target_numbers"] = target
        target = target.argmax(-1) if is_one_hot else target
        answer = _labels(output, target)
        if "numbers" in takes or output.size <= _NUMBERS_KEPT:
            row["numbers"] = output
    wanted = row.get("target_numbers", target)
    if answer.shape != target.shape or ("numbers" in takes and output.shape != wanted.shape):
        raise UnscorableError(
            f"{example.place}: the target has shape {list(example.target.shape)}, "
            f"which does not go with the model's {list(output.shape)}"
        )
    if "labels" in takes and (target % 1).any():
        raise UnscorableError(f"{example.place}: accuracy needs whole numbers as targets")
    return jsonable(
        row | {"target": target.astype(int) if "labels" in takes else target, "answer": answer}
    )


def _labels(scores: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The class with the highest score or, with one score a label, whether it is above 0.5."""
    if scores.shape == target.shape:
        return np.where(np.isnan(scores), -1, scores > 0.5)
    return np.where(np.isnan(scores).any(-1), -1, scores.argmax(-1)) if scores.ndim else scores
