"""POST /v1/audio/transcriptions and /v1/audio/translations"""

import dataclasses
import math
import zlib
from collections.abc import Mapping
from typing import Any

import orjson
import python_multipart

from heartbeat.errors import excerpt
from predictor.seq2seq import languages
from predictor.seq2seq.answers import Seq2SeqCompletion, Seq2SeqRequest, recording_of
from predictor.seq2seq.speech import Segment
from predictor.seq2seq.tokenizer import Seq2SeqTokenizer
from runner.serve.api.http import JSON
from runner.serve.api.openai.fields import Fields, blaming
from runner.serve.errors import ParameterError, RequestError
from runner.serve.settings import Limits

MOST_SECONDS = 1800
TASKS = {"transcriptions": "transcribe", "translations": "translate"}
_TIMED_FORMATS = ("verbose_json", "srt", "vtt")
_FORMATS = ("json", "text", *_TIMED_FORMATS)
_MOST_FIELDS = 32
_TEXT = b"content-type: text/plain; charset=utf-8\r\n"


@dataclasses.dataclass(frozen=True)
class AudioRequest:
    model: str
    content: bytes
    language: str
    prompt: str
    format: str

    def request(self, task: str, tokenizer: Seq2SeqTokenizer) -> Seq2SeqRequest:
        """This decodes the recording, which may take seconds."""
        from predictor.audio.decoding import samples_of

        speech = tokenizer.speech
        assert speech
        with blaming("language" if self.language else "model"):
            speech.opening(self.language, task)
        with blaming("prompt"):
            context = tokenizer.context(self.prompt)
        with blaming("file"):
            samples = samples_of(self.content, MOST_SECONDS)
        asked = {"language": self.language, "task": task, "context": context}
        recording = recording_of(
            samples, speech, **asked, has_timestamps=self.format in _TIMED_FORMATS
        )
        return Seq2SeqRequest((), recording=recording)


def read(body: bytes, headers: Mapping[bytes, bytes], limits: Limits) -> AudioRequest:
    fields = Fields(_form(body, headers.get(b"content-type", b"")))
    if not isinstance(content := fields.raw("file"), bytes):
        raise ParameterError("file", "file must be a recording, sent as a file with a name")
    if (format := fields.take("response_format", str, "json")) not in _FORMATS:
        raise ParameterError("response_format", f"response_format is one of {', '.join(_FORMATS)}")
    if fields.take("temperature", str, "0").strip("0.") != "":
        raise ParameterError("temperature", "temperature must be 0, since the model only searches")
    for name, harmless in (("stream", "false"), ("timestamp_granularities[]", "segment")):
        if (value := fields.take(name, str, harmless)).lower() != harmless:
            raise ParameterError(name, f"{name} can only be {harmless}, not {excerpt(value, 40)}")
    model, language, prompt = (
        fields.take(name, str, "") for name in ("model", "language", "prompt")
    )
    fields.require_none_left()
    return AudioRequest(model, content, language, prompt, format)


def reply(
    format: str, completion: Seq2SeqCompletion, tokenizer: Seq2SeqTokenizer
) -> tuple[bytes, bytes]:
    """The headers and the body."""
    assert isinstance(completion.request, Seq2SeqRequest) and completion.transcript
    recording = completion.request.recording
    assert recording
    usage = {"type": "duration", "seconds": math.ceil(recording.seconds)}
    whole = {"text": completion.text, "usage": usage}
    if format not in _TIMED_FORMATS:
        return (JSON, orjson.dumps(whole)) if format == "json" else _lines([completion.text])
    spoken = (each for each in completion.transcript.segments if tokenizer.answer(each.tokens))
    segments = [_segment(*each, recording.seconds, tokenizer) for each in enumerate(spoken)]
    if format == "verbose_json":
        code = completion.transcript.language
        whole |= {"task": recording.task, "language": languages.NAMES.get(code, [code])[0]}
        return JSON, orjson.dumps(whole | {"duration": recording.seconds, "segments": segments})
    lines = ["WEBVTT", ""] if format == "vtt" else []
    for each in segments:
        times = " --> ".join(_clock(each[edge]) for edge in ("start", "end"))
        lines += [times] if format == "vtt" else [str(each["id"] + 1), times.replace(".", ",")]
        lines += [" ".join(each["text"].replace("-->", "->").split()), ""]
    return _lines(lines)


def _lines(lines: list[str]) -> tuple[bytes, bytes]:
    return _TEXT, "".join(f"{line}\n" for line in lines).encode()


def _segment(
    number: int, segment: Segment, seconds: float, tokenizer: Seq2SeqTokenizer
) -> dict[str, Any]:
    """Its last three figures are those of its whole window, as in OpenAI's answers."""
    window, text = segment.window, tokenizer.answer(segment.window.chosen).strip().encode()
    return {
        "id": number,
        "seek": segment.seek,
        "start": min(segment.start, seconds),
        "end": min(segment.end, seconds),
        "text": tokenizer.answer(segment.tokens),
        "tokens": segment.tokens,
        "temperature": 0.0,
        "avg_logprob": sum(window.logprobs) / len(window.logprobs),
        "compression_ratio": len(text) / len(zlib.compress(text)),
        "no_speech_prob": segment.no_speech,
    }


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest / 1000:06.3f}"


def _form(body: bytes, content_type: bytes) -> dict[str, Any]:
    """A file's content is bytes, and any other field is text."""
    kind, options = python_multipart.multipart.parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise RequestError("the body must be multipart/form-data")
    found: dict[str, Any] = {}
    ended: list[bool] = []

    def add(name: bytes | None, value: str | bytes) -> None:
        if found.setdefault(key := (name or b"").decode(), value) != value:
            raise ParameterError(excerpt(key, 60), f"'{excerpt(key, 60)}' may have only one value")

    def add_file(file: Any) -> None:
        add(file.field_name, file.file_object.getvalue())

    # The parser's work grows with the number of parts.
    if body.count(b"--" + options[b"boundary"]) > _MOST_FIELDS:
        raise RequestError(f"the form has over {_MOST_FIELDS} fields")
    try:
        parser = python_multipart.FormParser(
            "multipart/form-data",
            on_field=lambda field: add(field.field_name, (field.value or b"").decode()),
            on_file=add_file,
            on_end=lambda: ended.append(True),
            boundary=options[b"boundary"],
            # No file is ever written to disk.
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.write(body)
        parser.finalize()
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"the body is not a valid form: {excerpt(error)}") from None
    if not ended:
        raise RequestError("the body is not a valid form: it is cut short")
    return found
