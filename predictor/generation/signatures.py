"""The signatures of a model that generates: a row is a request, and gets its best answer."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from heartbeat.errors import BadInputError
from predictor.generation.completion import Completion
from predictor.generation.generator import Generator
from predictor.generation.requests import Request, Sampling, usual_max_tokens
from predictor.models.base import Capability
from predictor.tensors import Tensors
from predictor.tensors.dtypes import FLOAT32, INT32, STRING, specs_of
from predictor.tensors.signature import DEFAULT_SIGNATURE, Signature
from predictor.tensors.specs import IncompleteFeedsError
from predictor.text.tokenizer import Tokenizer

Row = Mapping[str, Any]

_MOST_ROWS = 16384
# Spectrograms take about 115 MB an hour, and a call holds all of its own at once.
_MOST_SECONDS = 2 * 3600.0
_OUTPUTS = specs_of(STRING, "text", "finish_reason") | specs_of(FLOAT32, "score")
_OUTPUTS |= specs_of(INT32, "tokens")


def signatures_of(capabilities: Capability) -> dict[str, Signature]:
    names, feeds = ["text"], specs_of(INT32, "max_tokens", optional=True)
    if Capability.TRANSCRIBE in capabilities:
        feeds |= specs_of(STRING, "audio", holds_a_file=True)
        feeds |= specs_of(STRING, "language", optional=True)
    else:
        feeds |= specs_of(STRING, "prompt")
    if Capability.SAMPLE in capabilities:
        names.append("chat")
        feeds |= specs_of(FLOAT32, "temperature", "top_p", optional=True)
        feeds |= specs_of(INT32, "seed", optional=True)
    found = {name: Signature(name, feeds, _OUTPUTS, rows_are_independent=True) for name in names}
    return found | dict.fromkeys(["default", DEFAULT_SIGNATURE], found["text"])


def requests_of(signature: Signature, feeds: Tensors, generator: Generator) -> list[Request]:
    """Raises BadInputError."""
    (main,) = signature.required
    if main not in feeds:
        raise IncompleteFeedsError(f"the feed '{main}' is missing")
    if feeds[main].ndim != 1 or any(each.shape != feeds[main].shape for each in feeds.values()):
        raise BadInputError("each feed must have one value for each row")
    if len(feeds[main]) > _MOST_ROWS:
        raise BadInputError(f"a call may have {_MOST_ROWS:,} rows at most")
    columns = zip(*(each.tolist() for each in feeds.values()), strict=True)
    rows = [dict(zip(feeds, values, strict=True)) for values in columns]
    if any(row.get("max_tokens", 1) < 1 for row in rows):
        raise BadInputError("max_tokens must be 1 or more")
    try:
        if main == "audio":
            return list(_transcriptions(rows, generator.tokenizer))
        return [_continuation(signature, row, generator) for row in rows]
    except UnicodeError as error:
        raise BadInputError("a text is not valid UTF-8") from error


def _continuation(signature: Signature, row: Row, generator: Generator) -> Request:
    tokenizer, text, is_chat = generator.tokenizer, row["prompt"].decode(), signature.name == "chat"
    message = {"role": "user", "content": text}
    ids = (tokenizer.from_messages([message]) if is_chat else tokenizer.from_exact_text(text)).ids
    # A model that cannot sample has a length in its generation config.
    usual = usual_max_tokens(len(ids), generator.context) if "seed" in signature.feeds else None
    sampling = Sampling(**{k: row[k] for k in ("temperature", "top_p", "seed") if k in row})
    ends = tokenizer.vocabulary.ends
    return Request(ids, row.get("max_tokens", usual), sampling, ends, continues_text=not is_chat)


def _transcriptions(rows: Sequence[Row], tokenizer: Any) -> Iterator[Request]:
    from predictor.audio.decoding import samples_of
    from predictor.seq2seq.answers import Seq2SeqRequest, recording_of

    seconds_left = _MOST_SECONDS
    for row in rows:
        samples, language = samples_of(row["audio"], seconds_left), row.get("language", b"")
        recording = recording_of(samples, tokenizer.speech, language=language.decode())
        seconds_left -= recording.seconds
        yield Seq2SeqRequest((), row.get("max_tokens"), recording=recording)


def outputs_of(completions: Sequence[Completion]) -> Tensors:
    """Of completions that have ended."""
    best = [each.beams[0] for each in completions]
    return {
        "text": np.array([(each.text or "").encode() for each in best], object),
        "finish_reason": np.array([(each.finish_reason or "").encode() for each in best], object),
        "score": np.array([each.score for each in best], np.float32),
        "tokens": np.array([len(each.ids) for each in best], np.int32),
    }


@dataclasses.dataclass(frozen=True, eq=False)
class GeneratorInstance:
    """A generator as a TextInstance."""

    generator: Generator
    signature_named: Callable[[str], Signature]

    @property
    def tokenizer(self) -> Tokenizer:
        return self.generator.tokenizer

    def restore(self, prefix: str | None) -> None:
        self.generator.restore(prefix)

    def compile(self, timeout: float) -> None:
        self.generator.compile(timeout)

    def close(self) -> None:
        self.generator.close()

    def sibling(self) -> "GeneratorInstance":
        return GeneratorInstance(self.generator.sibling(), self.signature_named)

    def run(self, signature: str, feeds: Tensors, fetches: Sequence[str]) -> Tensors:
        """A completion ends with an error if its engine closes or stalls, so the wait ends too."""
        requests = requests_of(self.signature_named(signature), feeds, self.generator)
        completions = self.generator.submit(requests)
        try:
            for each in completions:
                each.ended.result()
        finally:
            for each in completions:
                each.ended.cancel()
        outputs = outputs_of(completions)
        return {name: outputs[name] for name in fetches}
