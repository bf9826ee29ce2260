"""Scores a model with an encoder and a decoder on pairs of texts, or on recordings."""

import contextlib
import hashlib
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from heartbeat.errors import (
    BadInputError,
    MissingTokenizerError,
    TransientError,
    UnscorableError,
    excerpt,
    listed,
)
from heartbeat.monitor import Monitor
from predictor.audio.spectrogram import FRAMES_PER_SECOND
from predictor.generation.completion import Completion
from predictor.generation.generator import Generator
from predictor.models import params_text
from predictor.models.base import Capability
from predictor.models.hugging_face.seq2seq import Seq2SeqModel
from predictor.seq2seq.answers import Seq2SeqRequest, recording_of
from predictor.seq2seq.tokenizer import Seq2SeqTokenizer
from predictor.text.codecs import are_ids
from runner.decode import provenance
from runner.decode.results import Result
from runner.decode.scorers import Scorer, ScoringRequest, ScoringTask
from runner.decode.scorers.example_files import FileRow
from runner.decode.scorers.example_metrics import measures_of, sources_and_measures
from runner.decode.scorers.judge import Judge
from runner.decode.scorers.language.base import EngineScorer, SharedEngine, completed
from runner.rows import audio

log = logging.getLogger(__name__)

_SOURCES = ("source", "prompt", "input", "text", "article", "document", "dialogue")
_TARGETS = ("completion", "output", "reference", "summary", "highlights")
_TRANSCRIPTS = ("text", "sentence", "transcript", "transcription")
_TEXTS_UNDER_WAY = 256
# A recording that is under way holds its spectrogram, so the longer they are the fewer may be.
_AUDIO_BYTES_UNDER_WAY = 64 << 20


class _Example(NamedTuple):
    row: FileRow
    source: str
    """A text, or the name of an audio file."""
    targets: list[str]
    path: str = ""
    digest: str = ""
    """These two are the audio file's."""

    @property
    def language(self) -> str:
        return str(self.row.columns.get("language") or "") if self.path else ""


class Seq2SeqScorer(EngineScorer):
    def __init__(
        self,
        task: ScoringTask,
        model: Any,
        monitor: Monitor,
        stop: threading.Event,
        others: Sequence[Scorer] = (),
    ) -> None:
        super().__init__(task, model, monitor, stop, others)
        settings, asked, is_speech = self._settings, self._asked, model.can(Capability.TRANSCRIBE)
        self._seq2seq: Seq2SeqModel = model
        if given := asked.for_a_language_model:
            raise BadInputError(f"{given[0]} is for a decoder-only language model")
        usual = ("wer", "cer") if is_speech else ("loss", "bleu", "chrf")
        sources, _ = sources_and_measures(settings, task.dataset, usual, checks_best=False)
        self._measures = measures_of(settings, usual)
        for name, measure in self._measures.items():
            if measure.takes not in ("text", "labels", "likelihoods", "function"):
                raise BadInputError(f"{name} does not go with this model; {', '.join(usual)} do")
        takes = {each.takes for each in self._measures.values()}
        self._has_loss, self._has_answers = "likelihoods" in takes, takes != {"likelihoods"}
        names = (audio.COLUMNS, _TRANSCRIPTS) if is_speech else (_SOURCES, _TARGETS)
        self._largest_file = 0
        self._examples = [
            self._example(row, is_speech, names[1])
            for row in sources.rows(names[0], (*names[1], "language"))
        ]
        first = model.tokenizer_at(None)
        # A bad row shows at once, unless the tokenizer is still to come.
        with contextlib.suppress(MissingTokenizerError):
            for example in self._examples:
                with _at(example.row):
                    self._text_of(example, first)
        self._judge = Judge(task, asked, self._measures, stop)
        self.expected_examples, self.metric_names = len(self._examples), list(self._measures)
        log.info("scoring %s on %s examples", ", ".join(self._measures), f"{len(self._examples):,}")
        recordings = hashlib.sha256("".join(each.digest for each in self._examples).encode())
        options = {"max_tokens": asked.max_tokens, "stop": list(asked.stop) or None}
        options |= {"prefix_max_len": asked.prompts.prefix_max_len, **model.identity}
        self.params = self._judge.params + provenance.option_lines(options)
        self.params += params_text.written(
            {
                "scorer": "seq2seq",
                "scorer.examples": sources.digest,
                **({"scorer.audio": recordings.hexdigest()[:16]} if is_speech else {}),
                "scorer.metrics": ",".join(sorted(self._measures)),
                "scorer.bleu_tokenizer": asked.bleu_tokenizer,
                "scorer.target_field": asked.target_field,
                "scorer.tokenizer": first.files.fingerprint
                if asked.prompts.tokenizer
                else "the checkpoint's own",
                "scorer.dtype": self._model.dtype,
            }
        )

    def measure(self, instance: SharedEngine, request: ScoringRequest) -> tuple[Result, Any]:
        tokenizer, most = self._seq2seq.tokenizer_at(request.copy.path), _TEXTS_UNDER_WAY
        if self._largest_file:
            most = min(max(_AUDIO_BYTES_UNDER_WAY // self._largest_file, 4), 64)

        def work(generator: Generator) -> list[tuple[Any, dict[str, Any]]]:
            calls = ((each.row.place, [self._request(each, tokenizer)]) for each in self._examples)
            outputs = []
            with contextlib.closing(completed(generator, calls, most, self._shared)) as found:
                for example, (completion,) in zip(self._examples, found, strict=True):
                    outputs.append((example.row.key, self._output(example, completion)))
                    request.on_progress(len(outputs))
            return outputs

        outputs, seconds = self._timed(instance, request, work)
        verdict = self._judge.judge(outputs, [each.row.columns for each in self._examples], request)
        return verdict.recorded_in(self._result(request, verdict.values, outputs, seconds)), {}

    def _example(self, row: FileRow, is_speech: bool, usual_targets: Sequence[str]) -> _Example:
        field, columns = self._asked.target_field, row.columns
        with _at(row):
            fields = [field, *(usual_targets if field == "target" else ())]
            target = next((columns[name] for name in fields if columns.get(name) is not None), None)
            if target is None:
                raise BadInputError("the row has no target; --target_field names another field")
            given = target if isinstance(target, list) else [target]
            if not given or not all(type(each) in (str, int) for each in given):
                raise BadInputError(f"the model answers in text, not in {excerpt(target, 60)}")
            targets = [str(each).strip() for each in given]
            if is_speech:
                self._check_stop()
                name = audio.name_in(columns)
                path = audio.path_of(name, row.place.rpartition(", line ")[0])
                content = audio.content_at(path)
                self._largest_file = max(self._largest_file, len(content))
                return _Example(row, name, targets, path, hashlib.sha256(content).hexdigest())
            source = next((columns[n] for n in _SOURCES if n != field and columns.get(n)), None)
            if not isinstance(source, str):
                raise BadInputError(f"the row must have a text in one of {listed(_SOURCES, 10)}")
            return _Example(row, source, targets)

    def _text_of(self, example: _Example, tokenizer: Seq2SeqTokenizer) -> tuple[Any, Any]:
        """The ids of the source, and those of the target if the loss is wanted."""
        if not (tokenizer.prefers_text or are_ids(example.targets[0])):
            raise MissingTokenizerError("the checkpoint has no tokenizer yet; pass --tokenizer")
        target = tokenizer.target(example.targets[0], example.language) if self._has_loss else ()
        if tokenizer.speech:
            tokenizer.speech.opening(example.language, "")
            return (), target
        return tokenizer.from_exact_text(example.source).ids, target

    def _request(self, example: _Example, tokenizer: Seq2SeqTokenizer) -> Seq2SeqRequest:
        with _at(example.row):
            (ids, target), recording = self._text_of(example, tokenizer), None
            if speech := tokenizer.speech:
                content = audio.content_at(example.path)
                if hashlib.sha256(content).hexdigest() != example.digest:
                    raise BadInputError(f"{example.path} has changed since the job began")
                samples = audio.samples_in(content, example.path)
                recording = recording_of(samples, speech, language=example.language)
                if target and recording.spectrogram.shape[1] > speech.window:
                    raise BadInputError(
                        f"only a recording of up to {speech.window / FRAMES_PER_SECOND:g} s has a "
                        "loss; leave the loss out of --metrics"
                    )
        most = self._asked.max_tokens if self._has_answers else 0
        return Seq2SeqRequest(ids, most, stop=self._asked.stop, target=target, recording=recording)

    def _output(self, example: _Example, completion: Completion) -> dict[str, Any]:
        target, *others = example.targets
        output: dict[str, Any] = {"source": example.source, "target": target}
        output |= {"other_targets": others} if others else {}
        output |= {"answer": completion.text.strip()} if self._has_answers else {}
        if self._has_loss:
            logprobs = [token.logprob for token in completion.prompt_tokens]
            output |= {"loss": -sum(logprobs) / max(len(logprobs), 1), "tokens": len(logprobs)}
        return output


@contextlib.contextmanager
def _at(row: FileRow) -> Iterator[None]:
    try:
        yield
    except TransientError:
        raise
    except BadInputError as error:
        raise UnscorableError(f"{row.place}: {error}") from error
