"""Scores a Hugging Face language model's checkpoints on examples, on the language engine."""

import contextlib
import dataclasses
import hashlib
import logging
import threading
from collections.abc import Sequence
from typing import Any

from heartbeat.errors import (
    BadInputError,
    MissingTokenizerError,
    UnscorableError,
    WrongCheckpointError,
    listed,
)
from heartbeat.monitor import Monitor
from predictor.generation.generator import Generator
from predictor.generation.requests import Sampling
from predictor.models import params_text
from predictor.models.language import SteppedModel
from predictor.text.codecs import are_ids
from predictor.text.messages import CHAT_COLUMNS, Chat
from predictor.text.structured import read_grammar
from predictor.text.tokenizer import Tokenizer
from runner import measures
from runner.decode import provenance
from runner.decode.results import Result
from runner.decode.scorers import Scorer, ScoringRequest, ScoringTask
from runner.decode.scorers.example_files import ExampleFiles, FileRow
from runner.decode.scorers.example_metrics import measures_of, sources_and_measures
from runner.decode.scorers.judge import Judge
from runner.decode.scorers.language import formats, rows
from runner.decode.scorers.language.base import EngineScorer, SharedEngine
from runner.decode.scorers.language.examples import LanguageExample, example_of
from runner.decode.scorers.language.outputs import Work
from runner.decode.scorers.language.rows import LanguageRow
from runner.decode.scorers.language.trainer_settings import TrainerSettings, trainer_settings

log = logging.getLogger(__name__)

_OF_LOSS = ("loss", "perplexity")
_OF_CHOICES = ("accuracy", "accuracy_norm")
_OF_PAIRS = ("preference_accuracy", "preference_margin")
# With only these, a reply that is cut off in its reasoning is judged as the text that it is.
_OF_OVERLAP = ("accuracy", "exact_match", "bleu", "chrf", "wer", "cer")
_SHOWN_CHARACTERS = 600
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
        settings, asked, first = self._settings, self._asked, self._model.tokenizer_at(None)
        sources, _ = sources_and_measures(settings, task.dataset, _OF_LOSS, checks_best=False)
        self._found = rows.read(sources, asked.prompt_template)
        self._shots, shots_digest = self._read_shots()
        self._reading = self._how_to_read()
        parsed, shots = self._parsed(first)
        self._measures = measures_of(settings, self._usual_metrics(parsed))
        self._work = self._work_for(parsed, shots)
        # The trainer's settings are for the rows that it could have been trained on.
        is_a_task = shots or any(r.choices or r.rejected is not None or r.is_open for r in parsed)
        trainer = TrainerSettings() if is_a_task else trainer_settings(self._model.folder)
        self._trainer = dataclasses.replace(trainer, loss_on=asked.loss_on)
        self._tokenised: tuple[Tokenizer, list[LanguageExample]] | None = None
        # A bad row shows at once, unless the tokenizer is still to come.
        with contextlib.suppress(MissingTokenizerError):
            self._examples_for(first, "the checkpoint")
        self._judge = Judge(task, asked, self._measures, stop)
        self.expected_examples, self.metric_names = len(parsed), list(self._measures)
        always = {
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
            "scorer.dtype": self._model.dtype,
            "scorer.max_tokens": str(asked.max_tokens or "the default"),
            "scorer.stop": ascii(list(asked.stop)),
        }
        options = provenance.option_lines(self._options(parsed, shots_digest))
        self.params = params_text.written(always) + options + self._judge.params

    def _read_shots(self) -> tuple[list[FileRow], str]:
        """The few-shot examples, and their digest."""
        asked, count = self._asked, self._asked.num_fewshot
        if not asked.fewshot_examples:
            if count:
                raise BadInputError("--num_fewshot needs --fewshot_examples")
            return [], ""
        source = ExampleFiles([asked.fewshot_examples], (), asked)
        if len(shots := rows.read(source, asked.prompt_template)) < (count or 0):
            raise BadInputError(f"{asked.fewshot_examples} has only {len(shots)} examples")
        return shots, f"{len(shots[:count])} of {source.digest}"

    def _how_to_read(self) -> formats.Reading:
        """Columns that make a task are used if the metrics that were named leave room for it."""
        asked = self._asked
        names = {measures.name_of(each) for each in asked.metrics if not measures.is_function(each)}
        # Without --metrics, a directory goes on with the task that its scores are of.
        is_free = not asked.metrics and (
            not self._stored or f"{provenance.OPTION}columns" in self._stored
        )
        draws = bool(asked.extract) or asked.samples > 1
        return formats.Reading(
            asked.target_field,
            asked.prompt_template,
            asked.apply_chat_template,
            takes_choices=(is_free or bool(names & set(_OF_CHOICES))) and not draws,
            takes_pairs=is_free or bool(names & set(_OF_PAIRS)),
            needs_answers=draws or any(measures.name_of(m) not in _OF_LOSS for m in asked.metrics),
        )

    def _parsed(self, tokenizer: Tokenizer) -> tuple[list[LanguageRow], list[LanguageRow]]:
        """The rows and the few-shot examples. A question is a chat if there is a chat template."""
        reading = dataclasses.replace(self._reading, has_chat_template=bool(tokenizer.template))
        kinds = {each.takes for each in measures.named(self._asked.metrics or _OF_LOSS).values()}
        needs_target = "function" not in kinds or bool(kinds - {"function", "samples"})
        parsed = rows.rows_of(self._found, reading, needs_target)
        shots = rows.rows_of(self._shots, reading)[: self._asked.num_fewshot]
        return [rows.with_shots(row, shots) for row in parsed] if shots else parsed, shots

    def _usual_metrics(self, parsed: Sequence[LanguageRow]) -> Sequence[str]:
        asked = self._asked
        if parsed[0].choices:
            return _OF_CHOICES
        if asked.samples > 1:
            return "pass@1", f"pass@{asked.samples}", "majority_accuracy"
        if asked.extract:
            return (*_OF_LOSS, "exact_match", "numeric_match")
        if parsed[0].rejected is not None:
            return _OF_PAIRS
        has_targets = all(row.has_target for row in parsed)
        return (*_OF_LOSS, "exact_match", "chrf") if has_targets else _OF_LOSS

    def _work_for(self, parsed: Sequence[LanguageRow], shots: Sequence[LanguageRow]) -> Work:
        """Raises BadInputError if the rows cannot give one of the metrics."""
        asked, first = self._asked, parsed[0]
        unprompted = next((row for row in parsed if not row.has_target), None)
        of_answers = []
        for name, measure in self._measures.items():
            if measure.takes == "numbers":
                raise BadInputError(f"{name} needs numbers, and a language model answers in text")
            if measure.takes == "choices" and not first.choices:
                raise BadInputError(
                    f"{name} needs rows with 'choices', and no --extract or --samples"
                )
            if measure.takes == "pairs" and first.rejected is None:
                raise BadInputError(f"{name} needs rows with 'chosen' and 'rejected'")
            if (k := measures.PASS_AT.fullmatch(name)) and int(k[1]) > asked.samples:
                raise BadInputError(f"{name} needs --samples {k[1]} or more")
            if measure.takes not in ("likelihoods", "pairs"):
                of_answers.append(name)
        if of_answers and unprompted:
            raise BadInputError(
                f"{of_answers[0]} needs a prompt and a target; {unprompted.place} has no target"
            )
        generates = bool(of_answers) and not first.choices
        temperature = float(asked.samples > 1) if asked.temperature is None else asked.temperature
        if (asked.extract or temperature) and not generates:
            raise BadInputError("--extract, --samples and --temperature need a metric of answers")
        if asked.json_schema and not generates:
            raise BadInputError("--json_schema needs a metric of answers")
        if asked.samples > 1 and not temperature:
            raise BadInputError("at --temperature 0 all of the --samples would be the same")
        # A model that has seen solved examples goes on to make up the next one.
        ends_at_a_gap = shots and all(
            isinstance(shot.completion, str) and rows.BETWEEN_SHOTS not in shot.completion
            for shot in shots
        )
        is_a_task = first.choices or first.rejected is not None or any(r.is_open for r in parsed)
        return Work(
            loss=not is_a_task or bool(self._measures.keys() & set(_OF_LOSS)),
            answers=asked.samples * generates,
            sampling=Sampling(temperature, seed=asked.seed),
            max_tokens=asked.max_tokens,
            grammar=read_grammar(asked.json_schema),
            stop=(*asked.stop, *[rows.BETWEEN_SHOTS] * bool(ends_at_a_gap)),
            drops_unfinished=bool(
                asked.extract
                or asked.reasoning_end
                or temperature
                or set(of_answers) - set(_OF_OVERLAP)
            ),
        )

    def _options(self, parsed: Sequence[LanguageRow], shots_digest: str) -> dict[str, object]:
        """The settings that are recorded only when they are used."""
        asked, sampling, grammar = self._asked, self._work.sampling, self._work.grammar
        columns = {name for row in parsed for name in row.read_from}
        usual = {*formats.TRL_INPUTS, *CHAT_COLUMNS, "completion", asked.target_field}
        is_usual = columns <= usual and not any(row.has_parsed_cells for row in parsed)
        return {
            "columns": None if is_usual else sorted(columns),
            "prompt_template": asked.prompt_template,
            "apply_chat_template": asked.apply_chat_template,
            "loss_on": asked.loss_on,
            "reasoning_end": asked.reasoning_end,
            "json_schema": grammar and hashlib.sha256(grammar.encode()).hexdigest(),
            "fewshot_examples": shots_digest,
            "samples": asked.samples if asked.samples > 1 else None,
            "temperature": sampling.temperature or None,
            "seed": sampling.seed if sampling.temperature else None,
        }

    def measure(self, instance: SharedEngine, request: ScoringRequest) -> tuple[Result, Any]:
        tokenizer = self._model.tokenizer_at(request.copy.path)
        examples, work = self._examples_for(tokenizer, request.copy.name), self._work

        def answer(generator: Generator) -> list[tuple[Any, dict[str, Any]]]:
            outputs = []
            calls = (
                (example.row.place, work.requests(example, number, tokenizer, generator.context))
                for number, example in enumerate(examples)
            )
            with contextlib.closing(self._completed(generator, calls)) as found:
                for example, completions in zip(examples, found, strict=True):
                    outputs.append((example.row.key, work.output(example, completions)))
                    request.on_progress(len(outputs))
            return outputs

        outputs, seconds = self._timed(instance, request, answer)
        if self._trainer.batch_size:
            weights = self._trainer.weights([output["tokens"] for _, output in outputs])
            for (_, output), weight in zip(outputs, weights, strict=True):
                output["weight"] = weight
        verdict = self._judge.judge(outputs, [row.columns for row in self._found], request)
        return verdict.recorded_in(self._result(request, verdict.values, outputs, seconds)), {}

    def _examples_for(self, tokenizer: Tokenizer, name: str) -> list[LanguageExample]:
        """The rows as the tokenizer of checkpoint `name` makes them. The last result is kept."""
        if self._tokenised and self._tokenised[0].fingerprint == tokenizer.fingerprint:
            return self._tokenised[1]
        examples = []
        for row in self._parsed(tokenizer)[0]:
            if _awaits(row, tokenizer):
                raise MissingTokenizerError(
                    f"{name} has no tokenizer yet; --tokenizer can name one"
                )
            try:
                examples.append(
                    example_of(row, tokenizer, self._trainer, self._asked.reasoning_end)
                )
            except BadInputError as error:
                if self._tokenised:
                    # Another checkpoint's tokenizer took this row, so the row is not at fault.
                    raise WrongCheckpointError(
                        f"{name} cannot take {row.place}: {error}"
                    ) from error
                raise UnscorableError(f"{row.place}: {error}") from error
        if not any(any(example.counted) for example in examples):
            raise UnscorableError(f"no token counts in the loss with {self._trainer.described()}")
        if not self._tokenised:
            self._announce(examples, tokenizer)
        self._tokenised = tokenizer, examples
        return examples

    def _announce(self, examples: Sequence[LanguageExample], tokenizer: Tokenizer) -> None:
        """Says how the rows were read, and shows one, so that a misreading is seen at once."""
        first = next(example for example in examples if any(example.counted))
        if first.candidates:
            ids, start = first.candidates[0]
            first = dataclasses.replace(
                first, ids=ids, counted=[n >= start for n in range(len(ids))]
            )
        text, half = first.shown(tokenizer), _SHOWN_CHARACTERS // 2
        log.info(
            "%s: read %s rows from %s as %s, for %s; scoring %s, between « and » in %r",
            self.task.label,
            f"{len(examples):,}",
            listed(list({name: None for each in examples for name in each.row.read_from}), 12),
            "chats" if isinstance(first.row.prompt, Chat) else "plain text",
            ", ".join(self._measures),
            _scored_tokens(first.row, self._trainer),
            text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}",
        )
        if self._trainer.is_trl:
            log.info("TRL trained the run with %s", self._trainer.described())


def _scored_tokens(row: LanguageRow, trainer: TrainerSettings) -> str:
    is_chat = isinstance(row.prompt, Chat)
    if row.choices or row.rejected is not None:
        return "each choice" if row.choices else "each side of a pair"
    if row.is_open:
        return "the answer that is generated"
    if row.has_target and not trainer.counts_prompt(row.is_whole, is_chat):
        return "the last turn" if is_chat else "what follows the prompt"
    is_the_assistants = is_chat and trainer.counts_only_the_assistant
    return "each of the assistant's turns" if is_the_assistants else "every token"


def _awaits(row: LanguageRow, tokenizer: Tokenizer) -> bool:
    """Whether the row needs a file of the tokenizer that has not been saved."""
    if isinstance(row.prompt, str):
        return not (tokenizer.prefers_text or are_ids(f"{row.prompt} {row.completion}"))
    return not (tokenizer.template or tokenizer.files.has_settings)
