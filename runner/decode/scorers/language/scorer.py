"""Scores a Hugging Face language model's checkpoints on examples, on the language engine."""

import contextlib
import dataclasses
import itertools
import logging
import threading
from collections.abc import Collection, Sequence
from typing import Any

from heartbeat.errors import (
    BadInputError,
    MissingTokenizerError,
    UnscorableError,
    WrongCheckpointError,
)
from heartbeat.monitor import Monitor
from predictor.generation.completion import Completion
from predictor.generation.generator import Generator
from predictor.generation.requests import Request, usual_max_tokens
from predictor.models import params_text
from predictor.models.language import SteppedModel
from predictor.text.codecs import are_ids
from predictor.text.tokenizer import Tokenizer
from runner.decode.results import Result
from runner.decode.scorers import Scorer, ScoringRequest, ScoringTask
from runner.decode.scorers.example_metrics import measured, measures_of, sources_and_measures
from runner.decode.scorers.language.base import EngineScorer, SharedEngine
from runner.decode.scorers.language.examples import LanguageExample, example_of
from runner.decode.scorers.language.rows import FIELDS, LanguageRow, rows_of
from runner.decode.scorers.language.trainer_settings import trainer_settings

log = logging.getLogger(__name__)

_OF_LOSS = ("loss", "perplexity")
# It goes up whenever the same checkpoint and examples would get another score than before.
_REVISION = 2


class LanguageScorer(EngineScorer):
    def __init__(
        self,
        task: ScoringTask,
        model: SteppedModel,
        monitor: Monitor,
        stop: threading.Event,
        others: Sequence[Scorer] = (),
    ) -> None:
        super().__init__(task, model, monitor, stop, others)
        settings, asked, model = self._settings, self._asked, self._model
        self._trainer = trainer_settings(model.folder)
        sources, _ = sources_and_measures(settings, task.dataset, _OF_LOSS, checks_best=False)
        self._rows = rows_of(sources.fields(FIELDS), asked.target_field)
        self._tokenised: tuple[Tokenizer, list[LanguageExample]] | None = None
        first = self._model.tokenizer_at(None)
        # A bad row shows at once, unless the tokenizer is still to come.
        with contextlib.suppress(MissingTokenizerError):
            self._examples_for(first, "the checkpoint")
        unprompted = next((row for row in self._rows if not row.has_target), None)
        usual = _OF_LOSS if unprompted else (*_OF_LOSS, "exact_match", "chrf")
        self._measures = measures_of(settings, usual)
        of_answers = [name for name in self._measures if name not in _OF_LOSS]
        for name in of_answers:
            if self._measures[name].takes == "numbers":
                raise BadInputError(f"{name} needs numbers, and a language model answers in text")
            if unprompted:
                raise BadInputError(
                    f"{name} needs a prompt and a target; {unprompted.place} has no target"
                )
        self._generates = bool(of_answers)
        self.expected_examples = len(self._rows)
        log.info("scoring %s on %s examples", ", ".join(self._measures), f"{len(self._rows):,}")
        if self._trainer.is_trl:
            log.info("the loss counts the tokens that TRL does with %s", self._trainer.described())
        self.params = params_text.written(
            {
                "scorer": "language",
                "scorer.revision": str(_REVISION),
                "scorer.examples": sources.digest,
                "scorer.metrics": ",".join(sorted(self._measures)),
                "scorer.bleu_tokenizer": asked.bleu_tokenizer,
                "scorer.target_field": asked.target_field,
                "scorer.tokenizer": first.files.fingerprint
                if asked.prompts.tokenizer
                else "the checkpoint's own",
                "scorer.trainer": self._trainer.described(),
                "scorer.dtype": model.dtype,
                "scorer.max_tokens": str(asked.max_tokens or "the default"),
                "scorer.stop": ascii(list(asked.stop)),
            }
        )

    def measure(self, instance: SharedEngine, request: ScoringRequest) -> tuple[Result, Any]:
        tokenizer = self._model.tokenizer_at(request.copy.path)
        examples = self._examples_for(tokenizer, request.copy.name)

        def work(generator: Generator) -> list[tuple[Any, dict[str, Any]]]:
            ends, outputs = tokenizer.vocabulary.ends, []
            calls = ((e.row.place, self._requests(e, ends, generator.context)) for e in examples)
            with contextlib.closing(self._completed(generator, calls)) as found:
                for example, completions in zip(examples, found, strict=True):
                    outputs.append((example.row.key, _output(example, completions)))
                    request.on_progress(len(outputs))
            return outputs

        outputs, seconds = self._timed(instance, request, work)
        if self._trainer.batch_size:
            weights = self._trainer.weights([output["tokens"] for _, output in outputs])
            for (_, output), weight in zip(outputs, weights, strict=True):
                output["weight"] = weight
        values, signatures = measured(self._measures, outputs)
        result = self._result(request, values, outputs, seconds)
        return dataclasses.replace(result, signatures=signatures), {}

    def _examples_for(self, tokenizer: Tokenizer, name: str) -> list[LanguageExample]:
        """The rows as the tokenizer of checkpoint `name` makes them. The last result is kept."""
        if self._tokenised and self._tokenised[0].fingerprint == tokenizer.fingerprint:
            return self._tokenised[1]
        examples = []
        for row in self._rows:
            if _awaits(row, tokenizer):
                raise MissingTokenizerError(
                    f"{name} has no tokenizer yet; --tokenizer can name one"
                )
            try:
                examples.append(example_of(row, tokenizer, self._trainer))
            except BadInputError as error:
                if self._tokenised:
                    # Another checkpoint's tokenizer took this row, so the row is not at fault.
                    raise WrongCheckpointError(
                        f"{name} cannot take {row.place}: {error}"
                    ) from error
                raise UnscorableError(f"{row.place}: {error}") from error
        if not any(any(example.counted) for example in examples):
            raise UnscorableError(f"no token counts in the loss with {self._trainer.described()}")
        self._tokenised = tokenizer, examples
        return examples

    def _requests(
        self, example: LanguageExample, ends: Collection[int], context: int
    ) -> list[Request]:
        """One request for the loss, and a second for the answer if a metric needs that."""
        first = example.counted.index(True) if any(example.counted) else None
        requests = [Request(example.ids, 0, scored_from=first)]
        if self._generates and (question := example.question):
            ids, stop = question.prompt.ids, (*self._asked.stop, *question.format.ends)
            most = self._asked.max_tokens or usual_max_tokens(len(ids), context)
            requests.append(Request(ids, most, ends=ends, stop=stop))
        return requests


def _awaits(row: LanguageRow, tokenizer: Tokenizer) -> bool:
    """Whether the row needs a file of the tokenizer that has not been saved."""
    if isinstance(row.prompt, str):
        return not (tokenizer.prefers_text or are_ids(f"{row.prompt} {row.completion}"))
    return not (tokenizer.template or tokenizer.files.has_settings)


def _output(example: LanguageExample, completions: Sequence[Completion]) -> dict[str, Any]:
    scored, *answers = completions
    output: dict[str, Any] = {}
    if question := example.question:
        target, *others = question.targets
        output = {"source": question.prompt.text, "target": target}
        output |= {"other_targets": others} if others else {}
        output |= {"answer": question.answer_in(answers[0].text)} if answers else {}
    counted = itertools.dropwhile(lambda counts: not counts, example.counted)
    logprobs = [token.logprob for token in itertools.compress(scored.prompt_tokens, counted)]
    return output | {"loss": -sum(logprobs) / max(len(logprobs), 1), "tokens": len(logprobs)}
