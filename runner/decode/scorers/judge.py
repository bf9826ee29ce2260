"""Turns a checkpoint's outputs into metrics: `--extract`, samples, and the user's functions."""

import contextlib
import dataclasses
import statistics
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import regex

from heartbeat.errors import BadInputError, ModelError, UnscorableError, excerpt
from predictor import files
from predictor.models import params_text
from runner import answers, measures
from runner.decode import provenance
from runner.decode.results import Result
from runner.decode.scorers import ScoringRequest, ScoringTask
from runner.decode.scorers.example_metrics import measured
from runner.decode.scorers.user_function import ScorerFailure, UserFunction
from runner.decode.settings import ExamplesSettings
from runner.measures import Measure

Output = dict[str, Any]
Outputs = Sequence[tuple[Any, Output]]

_EXTRACT_SECONDS = 5.0
_RIGHT_OR_WRONG = ("accuracy", "exact_match", "numeric_match", "tool_call_accuracy")


@dataclasses.dataclass(frozen=True)
class Verdict:
    values: dict[str, float]
    signatures: dict[str, str] | None
    modules: provenance.Modules

    def recorded_in(self, result: Result) -> Result:
        modules = {**(result.modules or {}), **self.modules}
        return dataclasses.replace(result, signatures=self.signatures, modules=modules or None)


class Judge:
    """It adds to each output all that its metrics need, so a report can compute them again."""

    def __init__(
        self,
        task: ScoringTask,
        asked: ExamplesSettings,
        named: Mapping[str, Measure],
        stop: threading.Event,
    ) -> None:
        self._measures = named
        self._pattern = pattern_of(asked.extract)
        self._normalizer = asked.normalize_text
        self._counts_samples = any(each.takes == "samples" for each in named.values())
        directories = task.run.log_dir, task.directory
        self._functions = {
            measures.name_of(spec): UserFunction(
                spec.strip(), "--metrics", task.settings, stop, directories
            )
            for spec in asked.metrics
            if measures.is_function(spec)
        }
        self._decider = next(
            (name for name in named if name in (*self._functions, *_RIGHT_OR_WRONG)), None
        )
        """The metric that says whether a sample is right."""
        options = {
            "extract": asked.extract,
            "normalize_text": asked.normalize_text,
            "right_by": self._decider if self._counts_samples or asked.samples > 1 else None,
        }
        imports: dict[str, str] = {}
        for name, function in self._functions.items():
            with files.reading(task.directory):
                imports |= function.imports(provenance.stored_inputs(task.directory).modules)
            options[f"metric.{name}"] = function.digest
        self.params = provenance.option_lines(options) + params_text.written(imports)

    def judge(
        self, outputs: Outputs, rows: Sequence[Mapping[str, Any]], request: ScoringRequest
    ) -> Verdict:
        """Changes `outputs`. `rows` are what the user's functions are given beside each answer."""
        values = [output for _, output in outputs]
        for output in values if self._pattern else ():
            self._extract(output)
        if self._normalizer:
            _normalize(values, self._normalizer)
        modules: dict[str, Mapping[str, str]] = {}
        marks = {}
        for name, function in self._functions.items():
            calls = [[_answers(output), row] for output, row in zip(values, rows, strict=True)]
            marks[name] = _called(function, calls, request, modules)
            for output, own in zip(values, marks[name], strict=True):
                output[name] = statistics.fmean(own)
        for index, output in enumerate(values):
            if "samples" in output or self._counts_samples:
                self._vote(output, marks[self._decider][index] if self._decider in marks else None)
        return Verdict(*measured(self._measures, outputs), modules)

    def _extract(self, output: Output) -> None:
        assert self._pattern
        for field, whole in (("answer", "response"), ("samples", "responses")):
            if field in output:
                output[whole] = output[field]
                output[field] = _each(output[field], lambda text: self._extracted(text) or "")
        # A target may be a worked solution, or the bare answer.
        for field in ("target", "other_targets"):
            if field in output:
                output[field] = _each(output[field], lambda text: self._extracted(text) or text)

    def _extracted(self, text: str) -> str | None:
        assert self._pattern
        try:
            found = list(self._pattern.finditer(text, timeout=_EXTRACT_SECONDS))
        except TimeoutError as error:
            raise ModelError(
                f"--extract took over {_EXTRACT_SECONDS:g} s on '{excerpt(text, 60)}'"
            ) from error
        if not found:
            return None
        return next(
            (group for group in found[-1].groups() if group is not None), found[-1][0]
        ).strip()

    def _vote(self, output: Output, marks: Sequence[float] | None) -> None:
        """Counts the right samples, and makes the majority's answer the output's own."""
        output["samples"] = drawn = _answers(output)
        meaning = answers.as_number if self._decider == "numeric_match" else answers.as_meant
        votes = [meaning(str(each)) for each in drawn]
        first = answers.majority(votes)
        output["answer"] = drawn[first]
        if marks is None and self._decider:
            tried = [output | {"answer": each} for each in drawn]
            marks = self._measures[self._decider].statistics(tried)[:, 0].tolist()
        elif marks is None:
            right = [meaning(str(each)) for each in measures.targets_of(output)]
            marks = [vote in right for vote in votes]
        output["passed"] = sum(mark >= 1 for mark in marks)
        output["majority_passed"] = int(marks[first] >= 1)


def pattern_of(extract: str) -> "regex.Pattern[str] | None":
    try:
        return regex.compile(extract) if extract else None
    except regex.error as error:
        raise BadInputError(f"--extract is not a regular expression: {error}") from error


def _normalize(outputs: Sequence[Output], kind: str) -> None:
    """The answer and the target as they were are kept, in `response` and `reference`."""
    from whisper_normalizer.basic import BasicTextNormalizer
    from whisper_normalizer.english import EnglishTextNormalizer

    normalizer = EnglishTextNormalizer() if kind == "english" else BasicTextNormalizer()
    for output in outputs:
        for field, whole in (("answer", "response"), ("target", "reference")):
            if field in output and not isinstance(output.setdefault(whole, output[field]), str):
                raise UnscorableError("--normalize_text needs answers and targets that are text")
        for field in output.keys() & {"answer", "samples", "target", "other_targets"}:
            output[field] = _each(output[field], lambda text: normalizer(text).strip())


def _answers(output: Output) -> list[Any]:
    return output["samples"] if "samples" in output else [output["answer"]]


def _each(value: Any, change: Callable[[str], str]) -> Any:
    return [change(str(item)) for item in value] if isinstance(value, list) else change(str(value))


def _called(
    function: UserFunction,
    calls: Sequence[Any],
    request: ScoringRequest,
    modules: dict[str, Mapping[str, str]],
) -> list[list[float]]:
    """Its value for each answer of each example, from one process. Adds to `modules`."""
    with contextlib.closing(function.start()[0]) as child:
        try:
            reply = child.ask(path=request.copy.path, calls=calls)
        except ScorerFailure as failure:
            function.show(failure)
            raise
    modules |= function.used_in(reply)
    return reply["values"]


def judged_outputs(judge: Judge, outputs: Outputs, request: ScoringRequest) -> Verdict:
    """For the outputs of a `--scorer`, which may hold anything. Each is its own row."""
    need = "--metrics judges the outputs of --scorer, each a dict with an 'answer' and a 'target'"
    if not outputs:
        raise UnscorableError(f"{need}, and it returned none")
    try:
        return judge.judge(outputs, [dict(output) for _, output in outputs], request)
    except BadInputError as error:
        raise UnscorableError(str(error)) from error
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"one has no {error}" if isinstance(error, KeyError) else excerpt(error)
        raise UnscorableError(f"{need}, and cannot: {cause}") from error
