"""Scores a Hugging Face language model's checkpoints on examples, on the language engine."""

import collections
import dataclasses
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from heartbeat.errors import BadInputError, TransientError, UnscorableError
from heartbeat.monitor import Monitor
from predictor.language.completion import Completion
from predictor.language.family import engine_for_steps
from predictor.language.requests import Request, usual_max_tokens
from predictor.models import llama, params_text
from runner.decode.results import Result
from runner.decode.scorers import Assignment, Attempt, Scorer
from runner.decode.scorers.examples import measured, measures_of, sources_and_measures
from runner.decode.scorers.language_examples import FIELDS, LanguageExample, example_of
from runner.supervisor import Supervised, Supervisor

log = logging.getLogger(__name__)

_OF_LOSS = ("loss", "perplexity")
_UNDER_WAY = 256
# It goes up whenever the same checkpoint and examples would get another score than before.
_REVISION = 2


class LanguageScorer(Scorer):
    def __init__(self, assignment: Assignment, monitor: Monitor, stop: threading.Event) -> None:
        super().__init__(assignment, monitor, stop)
        settings = self._settings
        assert settings.examples
        self._asked = asked = settings.examples
        if named := [
            name for name in ("inference_graph", "subgraph", "fetch") if getattr(asked, name)
        ]:
            raise BadInputError(f"--{named[0]} is not for a language model")
        try:
            self._transformer = llama.transformer_of(
                assignment.run, assignment.layout, asked.prompts
            )
        except TransientError:
            raise
        except BadInputError as error:
            raise BadInputError(f"{error}; --scorer MODULE:FUNCTION can score any model") from error
        self._engine = engine_for_steps(settings.engine, settings.session)
        self._tokenizer = tokenizer = self._transformer.tokenizer_at(None)
        sources, _ = sources_and_measures(settings, assignment.dataset, _OF_LOSS, checks_best=False)
        self._examples = []
        for place, key, fields, target in sources.fields(FIELDS):
            try:
                self._examples.append(example_of(place, key, fields, target, tokenizer))
            except BadInputError as error:
                raise BadInputError(f"{place}: {error}") from error
        unprompted = next((each for each in self._examples if not each.prompt), None)
        usual = _OF_LOSS if unprompted else (*_OF_LOSS, "exact_match", "chrf")
        self._measures = measures_of(settings, usual)
        of_answers = [name for name in self._measures if name not in _OF_LOSS]
        for name in of_answers:
            if self._measures[name].takes == "numbers":
                raise BadInputError(f"{name} needs numbers, and a language model answers in text")
            if unprompted:
                raise BadInputError(
                    f"{name} needs a prompt and a target; {unprompted.place} has a text"
                )
        self._generates = bool(of_answers)
        self.engine, self.name = self._engine.label, self._transformer.name
        self.expected_examples = len(self._examples)
        log.info("scoring %s on %s examples", ", ".join(self._measures), f"{len(self._examples):,}")
        self.params = params_text.written(
            {
                "scorer": "language",
                "scorer.revision": str(_REVISION),
                "scorer.examples": sources.digest,
                "scorer.metrics": ",".join(sorted(self._measures)),
                "scorer.bleu_tokenizer": asked.bleu_tokenizer,
                "scorer.target_field": asked.target_field,
                "scorer.tokenizer": tokenizer.codec.digest or "none",
                "scorer.dtype": asked.language.dtype,
                "scorer.max_tokens": str(asked.max_tokens or "the default"),
                "scorer.stop": ascii(list(asked.stop)),
            }
        )

    def new_instance(self, supervisor: Supervisor) -> Supervised:
        from predictor.language.instance import CompleterInstance

        supervisor.use(self._engine)
        monitor, asked = self._monitor, self._asked
        return Supervised(
            supervisor,
            lambda connection: CompleterInstance(
                *(self._transformer, connection.device, asked.language, monitor),
                *(asked.batch_size, self._settings.startup.stall_limit),
            ),
        )

    def measure(self, instance: Supervised, attempt: Attempt) -> tuple[Result, Any]:
        def work(restored: Any) -> tuple[list[tuple[Any, dict[str, Any]]], float]:
            began, outputs = self._monitor.clock(), []
            try:
                self._require_unchanged(attempt)
                for example, row in zip(self._examples, self._rows(restored), strict=True):
                    outputs.append((example.key, row))
                    attempt.on_progress(len(outputs))
            finally:
                restored.weights = None
            return outputs, self._monitor.clock() - began

        outputs, seconds = instance.run(attempt.copy.path, work, reload=True)
        values, signatures = measured(self._measures, outputs)
        result = self._result(attempt, values, outputs, seconds)
        return dataclasses.replace(result, signatures=signatures), {}

    def _rows(self, instance: Any) -> Iterator[dict[str, Any]]:
        under_way: collections.deque[tuple[LanguageExample, list[Completion]]] = collections.deque()
        try:
            for example in self._examples:
                try:
                    requests = self._requests(example, instance.capacity.context)
                    under_way.append((example, instance.submit(requests)))
                except BadInputError as error:
                    raise UnscorableError(f"{example.place}: {error}") from error
                if len(under_way) >= max(_UNDER_WAY, self._asked.batch_size):
                    yield _row(*under_way.popleft())
            while under_way:
                yield _row(*under_way.popleft())
        finally:
            for _, completions in under_way:
                for completion in completions:
                    completion.ended.cancel()

    def _requests(self, example: LanguageExample, context: int) -> list[Request]:
        requests = [Request(example.ids, 0, scored_from=example.scored_from)]
        if self._generates and (prompt := example.prompt):
            most = self._asked.max_tokens or usual_max_tokens(len(prompt.ids), context)
            ends, stop = self._tokenizer.vocabulary.ends, self._asked.stop
            requests.append(Request(prompt.ids, most, ends=ends, stop=stop))
        return requests


def _row(example: LanguageExample, completions: Sequence[Completion]) -> dict[str, Any]:
    """It waits for them, which closing the instance or the watchdog of a step would end."""
    for completion in completions:
        completion.ended.result()
    scored, *answers = completions
    row: dict[str, Any] = {}
    if example.prompt:
        target, *others = (each.strip() for each in example.targets)
        row = {"source": example.prompt.text, "target": target}
        row |= {"other_targets": others} if others else {}
        row |= {"answer": answers[0].text.strip()} if answers else {}
    count = len(scored.prompt_tokens)
    return row | {"loss": -sum(t.logprob for t in scored.prompt_tokens) / count, "tokens": count}
