"""Predict calls to a GShard language model, as requests to its generator."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError

from heartbeat.monitor import Monitor
from predictor.generation import search
from predictor.generation.generator import Generator
from predictor.language.completion import Completion
from predictor.models.language import LanguageModel
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.api.rpc import encoded_size, start_offloaded

# Tokenizing feeds of more bytes than this would hold up the event loop.
_SHORT_FEEDS = 8 << 10


class SearchQueue:
    """Answers the predict calls of a GShard model's signatures, through one version's generator."""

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

        if encoded_size(feeds) < _SHORT_FEEDS:
            start()
        else:
            queued = start_offloaded(start)
            whole.add_done_callback(lambda _: queued.cancel())
        return whole

    def _start(
        self, signature: Signature, feeds: Tensors, fetches: tuple[str, ...], is_urgent: bool
    ) -> tuple[list[Completion], Callable[[], Tensors]]:
        """A completion for each row, and a function that gives the outputs once all have ended."""
        from runner.serve.manager.hosts.language import outputs_of, prompts_of

        began, tokenizer, sizes = time.monotonic(), self.generator.tokenizer, self._search
        assert sizes
        prompts, eos = prompts_of(signature.name, feeds, tokenizer), tokenizer.vocabulary.eos
        requests = [search.request_for(prompt.ids, sizes.steps, eos) for prompt in prompts]
        completions = self.generator.submit(requests, is_urgent=is_urgent)

        def outputs() -> Tensors:
            every = outputs_of(prompts, [each.beams for each in completions], sizes, tokenizer)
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
    """Gives `whole` its outputs when the last completion ends. Its ending cancels the rest."""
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
