"""The queue that sends a language model's calls to its generator, and GShard's signatures."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError

import numpy as np

from heartbeat.errors import BadInputError
from heartbeat.monitor import Monitor
from predictor.generation import search, signatures
from predictor.generation.completion import Completion
from predictor.generation.generator import Generator
from predictor.generation.requests import Beam
from predictor.models.language import LanguageModel, Search
from predictor.tensors import Tensors
from predictor.tensors.signature import DEFAULT_SIGNATURE, Signature
from predictor.tensors.specs import TensorSpec
from predictor.text.tokenizer import Prompt, Tokenizer
from runner.serve.requests.offload import INLINE_CHARACTERS, encoded_size, start_offloaded

NO_TOKEN = -1
"""Fills the rows of `ids` to one length, in requests and in replies."""
_MOST_PROMPTS = 16384


class SearchQueue:
    """The PredictQueue of a language model. Each row of a call is one request to the generator."""

    def __init__(
        self, generator: Generator, model: LanguageModel, monitor: Monitor, metric_prefix: str
    ) -> None:
        self.generator = generator
        self._search = model.search
        self._metrics = monitor.metrics
        self._metric_prefix = metric_prefix

    @property
    def is_full(self) -> bool:
        return self.generator.is_full

    def submit(
        self,
        signature: Signature,
        feeds: Tensors,
        fetches: tuple[str, ...],
        timeout: float | None,
        on_done: Callable[["Future[Tensors]"], object] = lambda future: None,
        is_urgent: bool = False,
    ) -> "Future[Tensors]":
        """The caller cancels the future when its time is up."""
        whole: Future[Tensors] = Future()
        whole.add_done_callback(on_done)

        def start() -> None:
            try:
                _end_with_all(whole, *self._start(signature, feeds, fetches, is_urgent))
            except Exception as error:
                with contextlib.suppress(InvalidStateError):
                    whole.set_exception(error)

        # A small file may hold a long recording.
        if encoded_size(feeds) < INLINE_CHARACTERS and "audio" not in feeds:
            start()
        else:
            queued = start_offloaded(start)
            whole.add_done_callback(lambda _: queued.cancel())
        return whole

    def _start(
        self, signature: Signature, feeds: Tensors, fetches: tuple[str, ...], is_urgent: bool
    ) -> tuple[list[Completion], Callable[[], Tensors]]:
        """A completion for each row, and a function that gives the outputs once all have ended."""

        began, tokenizer, sizes = time.monotonic(), self.generator.tokenizer, self._search
        if sizes:
            prompts, eos = prompts_of(signature.name, feeds, tokenizer), tokenizer.vocabulary.eos
            requests = [search.request_for(prompt.ids, sizes.steps, eos) for prompt in prompts]
        else:
            requests = signatures.requests_of(signature, feeds, self.generator)
        completions = self.generator.submit(requests, is_urgent=is_urgent)

        def outputs() -> Tensors:
            if sizes:
                every = outputs_of(prompts, [each.beams for each in completions], sizes, tokenizer)
            else:
                every = signatures.outputs_of(completions)
            admitted = min((each.admitted_at or began for each in completions), default=began)
            for histogram, value in (
                (self._metrics.request_queue, admitted - began),
                (self._metrics.request_compute, time.monotonic() - admitted),
                (self._metrics.predict_latency, time.monotonic() - admitted),
                (self._metrics.batch_size, len(completions)),
            ):
                histogram.labels(self._metric_prefix + signature.name).observe(value)
            return {name: every[name] for name in fetches}

        return completions, outputs


def _end_with_all(
    whole: "Future[Tensors]", completions: Sequence[Completion], outputs: Callable[[], Tensors]
) -> None:
    """Completes `whole` when the last completion ends. Cancelling `whole` cancels the rest."""
    open_, lock = {each.ended for each in completions}, threading.Lock()

    def note(ended: "Future[str] | None") -> None:
        with lock:
            open_.discard(ended)
            is_last = not open_
        if whole.done():
            return
        with contextlib.suppress(InvalidStateError):
            try:
                if (ended is None or ended.result()) and is_last:
                    whole.set_result(outputs())
            except Exception as error:
                whole.set_exception(error)

    for completion in completions:
        whole.add_done_callback(functools.partial(lambda one, _: one.cancel(), completion.ended))
        completion.ended.add_done_callback(note)
    if not completions:
        note(None)


def signatures_of(search: Search, tokenizer: Tokenizer) -> dict[str, Signature]:
    # Hugging Face models share this module, and are served without TensorFlow.
    import tensorflow as tf

    outputs = {
        "ids": TensorSpec("ids", "", tf.int32, (None, search.beams, search.steps)),
        "lengths": TensorSpec("lengths", "", tf.int32, (None, search.beams)),
        "scores": TensorSpec("scores", "", tf.float32, (None, search.beams)),
        "text": TensorSpec("text", "", tf.string, (None, search.beams)),
    }
    independent = not search.rows_interact
    text = Signature(
        "text", {"text": TensorSpec("text", "", tf.string, (None,))}, outputs, independent
    )
    ids = Signature(
        "ids",
        {"ids": TensorSpec("ids", "", tf.int32, (None, None))},
        outputs,
        independent,
        {"ids": NO_TOKEN},
    )
    default = text if tokenizer.prefers_text else ids
    return {"text": text, "ids": ids, "default": default, DEFAULT_SIGNATURE: default}


def prompts_of(signature: str, feeds: Tensors, tokenizer: Tokenizer) -> list[Prompt]:
    if feeds[signature].ndim != (2 if signature == "ids" else 1):
        raise BadInputError("each row must be one prompt")
    if len(feeds[signature]) > _MOST_PROMPTS:
        raise BadInputError(f"a request may hold {_MOST_PROMPTS:,} prompts at most")

    def prompt(index: int, row: np.ndarray | bytes) -> Prompt:
        try:
            if isinstance(row, bytes):
                return tokenizer.from_text(row.decode())
            return tokenizer.from_ids(row[row != NO_TOKEN].tolist())
        except (BadInputError, UnicodeError) as error:
            raise BadInputError(f"feed '{signature}', row {index}: {error}") from error

    return [prompt(*row) for row in enumerate(feeds[signature])]


def outputs_of(
    prompts: Sequence[Prompt],
    found: Sequence[Sequence[Beam]],
    search: Search,
    tokenizer: Tokenizer,
) -> Tensors:
    shape = len(found), search.beams
    ids = np.full((*shape, search.steps), NO_TOKEN, np.int32)
    lengths = np.zeros(shape, np.int32)
    scores = np.full(shape, -np.inf, np.float32)
    text = np.full(shape, b"", object)
    for row, (prompt, its_beams) in enumerate(zip(prompts, found, strict=True)):
        for column, beam in enumerate(its_beams):
            ids[row, column, : len(beam.ids)] = beam.ids
            lengths[row, column] = len(beam.ids)
            scores[row, column] = beam.score
            text[row, column] = tokenizer.text_of(beam.ids, prompt).encode()
    return {"ids": ids, "lengths": lengths, "scores": scores, "text": text}
