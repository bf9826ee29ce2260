"""A request to a model with an encoder and a decoder, and the search that completes it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from heartbeat.errors import BadInputError, ContextError
from predictor.audio import SAMPLE_RATE
from predictor.audio.spectrogram import log_mel
from predictor.generation.completion import Completion
from predictor.generation.requests import Beam, Request, Token
from predictor.seq2seq.config import Ids
from predictor.seq2seq.search import Hypothesis, Rules, Search, Source, search
from predictor.seq2seq.speech import Recording, SpeechConfig, Transcript, transcribe, window_at
from predictor.seq2seq.tokenizer import Seq2SeqTokenizer

if TYPE_CHECKING:
    from predictor.layers.seq2seq_lm import Seq2SeqLM

NO_SAMPLING = "this model answers by greedy or beam search, as its generation config says"


@dataclasses.dataclass(frozen=True)
class Seq2SeqRequest(Request):
    """`prompt` is the source. With no `max_tokens`, the generation config decides the length."""

    target: Ids = ()
    """From `Seq2SeqTokenizer.target`. Its labels are scored into the completion's prompt_tokens."""
    recording: Recording | None = None
    """A speech model's source."""


def recording_of(samples: np.ndarray, speech: SpeechConfig, **asked: object) -> Recording:
    """Raises BadInputError if the model lacks the language or the task that is `asked`."""
    spectrogram = log_mel(samples, speech.num_mel_bins, speech.window)
    recording = Recording(spectrogram, len(samples) / SAMPLE_RATE, **asked)  # type: ignore[arg-type]
    speech.opening(recording.language, recording.task)
    return recording


class Seq2SeqCompletion(Completion):
    """Its lists are filled all at once, just before it ends."""

    def __init__(
        self,
        request: Request,
        tokenizer: Seq2SeqTokenizer,
        model: "Seq2SeqLM",
        on_token: Callable[[], object],
    ) -> None:
        """Raises BadInputError if the model cannot take the request."""
        own = request if isinstance(request, Seq2SeqRequest) else Seq2SeqRequest(**vars(request))
        _check(own, model)
        config, speech = tokenizer.generation, tokenizer.speech
        most = config.max_tokens if own.max_tokens is None else own.max_tokens
        # A request for nothing is a trial of the weights, which takes one step.
        most = min(most if own.target else max(most, 1), model.max_positions - 1)
        super().__init__(request, tokenizer, most, on_token)
        self.transcript: Transcript | None = None
        self.beam_count = config.num_beams if most else 0
        self.max_length = model.max_positions if speech else 1 + most
        self.source_length = model.max_source_positions if speech else len(own.prompt)
        self._own, self._tokenizer = own, tokenizer

    def run(self) -> Search[str]:
        """Gives the reason for its end."""
        own, config, speech = self._own, self._tokenizer.generation, self._tokenizer.speech
        if speech:
            recording = own.recording or recording_of(np.zeros(0, np.float32), speech)
        inputs = (
            window_at(recording, 0, speech.window) if speech else np.array(own.prompt, np.int32)
        )
        logprobs = yield Source(inputs, own.target)
        self.prompt_tokens += _tokens(own.target[1:], logprobs)
        if not self.max_tokens:
            return "length"
        if own.min_tokens:
            config = dataclasses.replace(config, min_new_tokens=own.min_tokens)
        if speech:
            self.transcript = yield from transcribe(config, speech, recording, self.max_tokens)
            segments = self.transcript.segments
            windows = list({each.seek: each.window for each in segments}.values())
            ids = [token for each in segments for token in each.tokens]
            self.searched = [self._beam(ids, windows)]
        else:
            found = yield from search(Rules(config, (config.start,), self.max_length))
            self.searched, windows = [self._beam(each.chosen, [each]) for each in found], found[:1]
        best = self.searched[0]
        self.tokens += itertools.chain(*(_tokens(each.chosen, each.logprobs) for each in windows))
        self.offsets += [0] * len(self.tokens)
        self.texts += [best.text or "", *[""] * (len(self.tokens) - 1)]
        return best.finish_reason or "stop"

    def _beam(self, ids: Sequence[int], windows: Sequence[Hypothesis]) -> Beam:
        whole, ends = self._tokenizer.answer(ids), self._tokenizer.generation.ends
        whole = whole.strip() if self._tokenizer.speech else whole
        cut = min((at for each in self._own.stop if (at := whole.find(each)) >= 0), default=None)
        has_ended = cut is not None or all(each.tokens[-1] in ends for each in windows)
        score = sum(each.score for each in windows)
        return Beam(ids, score, whole[:cut], "stop" if has_ended else "length")


def _tokens(ids: Sequence[int], logprobs: Sequence[float]) -> list[Token]:
    return [Token(*each, math.nan, ()) for each in zip(ids, logprobs, strict=True)]


def _check(request: Seq2SeqRequest, model: "Seq2SeqLM") -> None:
    for what, is_asked in (
        ("a temperature above 0", request.sampling.temperature),
        ("a penalty or a logit_bias", request.sampling.adjusts),
        ("structured output", request.grammar),
        ("logprobs", request.alternatives or request.scored_from),
    ):
        if is_asked:
            raise BadInputError(f"{what} cannot be asked for: {NO_SAMPLING}")
    if model.num_mel_bins:
        if not request.recording and request.max_tokens != 0:
            raise BadInputError("this model takes a recording, and not a text")
        return
    if not len(request.prompt):
        raise BadInputError("the prompt has no tokens")
    if not 0 <= min(request.prompt) <= max(request.prompt) < model.vocab_size:
        raise BadInputError(f"an id is outside the vocabulary, 0 to {model.vocab_size - 1}")
    for what, size, limit in (
        ("the prompt has", len(request.prompt), model.max_source_positions),
        ("the answer may have", request.max_tokens or 0, model.max_positions - 1),
    ):
        if size > limit:
            raise ContextError(f"{what} {size} tokens, and the model's limit is {limit}")
