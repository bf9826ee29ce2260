"""Runs an encoder's checkpoints on a file of examples."""

import logging
import threading
from typing import Any

import numpy as np

from heartbeat.errors import BadCheckpointError, BadInputError, WrongCheckpointError
from heartbeat.monitor import Monitor
from predictor.models import params_text
from predictor.models.hugging_face.encoder import EncoderModel
from predictor.models.signatures import TextInstance
from predictor.tensors import Tensors
from runner.decode import provenance
from runner.decode.results import Result
from runner.decode.scorers import Scorer, ScoringRequest, ScoringTask
from runner.decode.scorers.encoder import labels, similarity
from runner.decode.scorers.encoder.examples import TARGETS, Examples
from runner.decode.scorers.example_metrics import measures_of, sources_and_measures
from runner.decode.scorers.judge import Judge
from runner.supervisor import Supervised, Supervisor

log = logging.getLogger(__name__)


class EncoderScorer(Scorer):
    def __init__(
        self, task: ScoringTask, model: EncoderModel, monitor: Monitor, stop: threading.Event
    ) -> None:
        super().__init__(task, monitor, stop)
        settings, asked = self._settings, self._settings.examples
        assert asked
        unused = "inference_graph", "subgraph", "fetch", "max_tokens", "stop", "extract"
        given = [f"--{name}" for name in unused if getattr(asked, name)]
        if given := given + asked.for_a_language_model:
            raise BadInputError(f"{given[0]} is not for a text encoder")
        if not (asked.language.dtype or settings.rescore):
            # The default depends on the device, and scores of two types cannot be compared.
            stored = provenance.stored_params(task.directory) or {}
            model = model.with_dtype(stored.get("scorer.dtype"))
        self._model, head, field = model, model.architecture.head, asked.target_field
        sources, _ = sources_and_measures(settings, task.dataset, ["loss"], checks_best=False)
        forms = labels.FORMS if head else similarity.FORMS
        names = list(dict.fromkeys(name for form in forms for name in form))
        self._rows = rows = sources.rows(names, TARGETS)
        self._examples: Examples = (
            labels.LabelledExamples(rows, field, head)
            if head
            else similarity.SimilarityExamples(rows, field)
        )
        usual = self._examples.usual_metrics
        self._measures = measures_of(settings, usual)
        for name, measure in self._measures.items():
            if measure.takes not in (*self._examples.takes, "function"):
                raise BadInputError(
                    f"{name} does not go with this model and these examples; {', '.join(usual)} do"
                )
        self._judge = Judge(task, asked, self._measures, stop)
        self.engine, self.name = model.engine().label, model.name
        self.expected_examples, self.metric_names = len(rows), list(self._measures)
        self.base_fingerprint = model.base_fingerprint() if model.base_fingerprint else ""
        log.info("scoring %s on %s examples", ", ".join(self._measures), f"{len(rows):,}")
        self.params = self._judge.params + params_text.written(
            {
                "scorer": "encoder",
                "scorer.examples": sources.digest,
                "scorer.metrics": ",".join(sorted(self._measures)),
                "scorer.target_field": field,
                "scorer.tokenizer": model.tokenizer_at(None).files.fingerprint
                if asked.prompts.tokenizer
                else "the checkpoint's own",
                "scorer.prefix_max_len": str(asked.prompts.prefix_max_len or "the model's own"),
                "scorer.dtype": model.dtype,
            }
        )

    def new_instance(self, supervisor: Supervisor) -> Supervised[TextInstance]:
        supervisor.use(self._model.engine())
        return Supervised(
            supervisor, lambda c: self._model.open(c.device, c.supervision(self._monitor))
        )

    def measure(
        self, instance: Supervised[TextInstance], request: ScoringRequest
    ) -> tuple[Result, Any]:
        def work(restored: TextInstance) -> tuple[Tensors, float]:
            began = self._monitor.clock()
            self._require_unchanged(request)
            return self._run(restored, request), self._monitor.clock() - began

        found, seconds = instance.run(request.copy.path, work, reload=True)
        if not all(np.isfinite(each).all() for each in found.values()):
            raise BadCheckpointError(f"{request.checkpoint.name} gives NaN or Inf")
        wants_labels = any(each.takes == "labels" for each in self._measures.values())
        keys = (row.key for row in self._rows)
        outputs = list(zip(keys, self._examples.outputs(found, wants_labels), strict=True))
        verdict = self._judge.judge(outputs, [row.columns for row in self._rows], request)
        return verdict.recorded_in(self._result(request, verdict.values, outputs, seconds)), {}

    def _run(self, instance: TextInstance, request: ScoringRequest) -> Tensors:
        feeds, fetches, parts = self._examples.feeds, self._examples.fetches, []
        count, size = len(feeds["text"]), self._model.rows_at_once
        for start in range(0, count, size):
            self._check_stop()
            some = {name: each[start : start + size] for name, each in feeds.items()}
            try:
                with self._monitor.phase("fetch"):
                    parts.append(instance.run("text", some, fetches))
            except BadInputError as error:
                name = request.checkpoint.name
                raise WrongCheckpointError(f"{name} cannot take the examples: {error}") from error
            request.on_progress(len(self._rows) * min(start + size, count) // count)
        return {name: np.concatenate([part[name] for part in parts]) for name in fetches}
