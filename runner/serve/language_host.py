"""The Host of a language model that runs a step at a time. All versions share one cache."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future, InvalidStateError

from heartbeat.errors import DeadlineError, DeviceError, DeviceLostError, StoppedError
from heartbeat.monitor import Monitor
from predictor.checkpoints.layouts import Checkpoint
from predictor.engines.pjrt.device import PjrtDevice
from predictor.errors import Phase, classified
from predictor.generation.engine import GenerationEngine, LoadedWeights
from predictor.language import search
from predictor.language.completion import Completion
from predictor.language.family import Transformer
from predictor.language.prompts import Tokenizer
from predictor.language.requests import Request
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.settings import ServeSettings
from runner.serve.versions import Holders, Version
from runner.serve.wire.rpc import start_aside, weight_of
from runner.supervisor import Connection

_MOST_STREAMS = 4096
# Tokenizing feeds of more bytes than this would hold up the event loop.
_SHORT_FEEDS = 8 << 10


class LanguageHost:
    is_stuck = False

    def __init__(
        self,
        transformer: Transformer,
        signatures: Mapping[str, Signature],
        settings: ServeSettings,
        monitor: Monitor,
        connection: Connection,
        on_close: Callable[[], None],
    ) -> None:
        assert isinstance(connection.device, PjrtDevice)
        self._transformer = transformer
        self._signatures = signatures
        self._settings = settings
        self._monitor = monitor
        self._connection = connection
        self._on_close = on_close
        self._spare: LoadedWeights | None = None
        streams = settings.batch_size and min(settings.batch_size, _MOST_STREAMS)
        self._completer = GenerationEngine(
            *(transformer, connection.device.runtimes[0], settings.language, monitor.metrics),
            *(streams, settings.batching.max_queued_requests, self._guarded),
        )

    def compile(self, timeout: float) -> None:
        self._completer.start()
        self._monitor.describe(cache=self._completer.description)

    def restore(self, prefix: str | None) -> None:
        self._spare = None
        self._spare = self._completer.load(prefix)

    def promote(
        self, checkpoint: Checkpoint, home: str, verify: Callable[[], None], awaits_trial: bool
    ) -> Version:
        weights, self._spare = self._spare, None
        assert weights
        verify()
        answers = _Continuations(
            self._completer, weights, self._transformer, self._monitor, self._settings.metric_prefix
        )
        if self._settings.warm_up:
            with (
                classified(Phase.WARM_UP, checkpoint.name),
                self._monitor.phase("warm_up", checkpoint.name),
            ):
                self._warm(weights, answers, home)
        return Version(checkpoint.step, self._signatures, answers, Holders(), answers)

    def take_back(self, version: Version) -> None:
        assert isinstance(version.answers, _Continuations)
        version.answers.weights = None

    def close(self) -> None:
        self._on_close()
        self._spare = None
        self._completer.close(DeviceLostError("the model was unloaded before it could answer"))
        self._monitor.watchdog.forget(self._completer.thread)

    def _warm(self, weights: LoadedWeights, answers: "_Continuations", home: str) -> None:
        """Finite weights can still overflow. It waits for a place behind the running streams."""
        (trial,) = self._completer.submit(weights, [Request([0], 0)], is_urgent=True)
        self._await(trial.ended)
        if self._signatures:
            from runner.serve import warmup

            for each in warmup.stored_samples(home, self._signatures, self._settings, None):
                signature = self._signatures[each.signature]
                self._await(
                    answers.submit(signature, each.feeds, each.fetches, None, is_urgent=True)
                )

    def _await(self, future: Future) -> None:
        timeout = self._settings.startup.stall_timeout
        if not futures.wait([future], timeout).done and future.cancel():
            raise DeadlineError(f"it did not get its turn within {timeout:g} s (--stall_timeout)")
        future.result()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._monitor.watchdog.guard("a step", self._settings.startup.stall_limit):
                yield
        except DeviceError as error:
            self._connection.confirm(error)
            raise


class _Continuations:
    """One version's Answers and Completions."""

    def __init__(
        self,
        completer: GenerationEngine,
        weights: LoadedWeights,
        transformer: Transformer,
        monitor: Monitor,
        metric_prefix: str,
    ) -> None:
        self._metric_prefix = metric_prefix
        self.weights: LoadedWeights | None = weights
        self.tokenizer: Tokenizer = weights.tokenizer
        self._completer = completer
        self._steps = transformer.search_steps or 0
        self._metrics = monitor.metrics

    @property
    def is_full(self) -> bool:
        return self._completer.is_full

    def complete(
        self, requests: Sequence[Request], on_token: Callable[[], object], is_urgent: bool = False
    ) -> list[Completion]:
        if not (weights := self.weights):
            raise StoppedError("this version of the model is unloaded")
        return self._completer.submit(weights, requests, on_token, is_urgent)

    def submit(
        self,
        signature: Signature,
        feeds: Tensors,
        fetches: tuple[str, ...],
        timeout: float | None,
        on_done: Callable[["Future[Tensors]"], object] = lambda future: None,
        is_urgent: bool = False,
    ) -> "Future[Tensors]":
        """A Lingvo model's predict call. Its caller cancels it when the time is up."""
        whole: Future[Tensors] = Future()
        whole.add_done_callback(on_done)

        def start() -> None:
            try:
                _end_with_all(whole, *self._start(signature, feeds, fetches, is_urgent))
            except Exception as error:
                with contextlib.suppress(InvalidStateError):
                    whole.set_exception(error)

        if weight_of(feeds) < _SHORT_FEEDS:
            start()
        else:
            queued = start_aside(start)
            whole.add_done_callback(lambda _: queued.cancel())
        return whole

    def _start(
        self, signature: Signature, feeds: Tensors, fetches: tuple[str, ...], is_urgent: bool
    ) -> tuple[list[Completion], Callable[[], Tensors]]:
        """A completion for each row, and a function that gives the outputs once all have ended."""
        from runner.serve.models.language import outputs_of, prompts_of

        began, tokenizer, steps = time.monotonic(), self.tokenizer, self._steps
        prompts = prompts_of(signature.name, feeds, tokenizer)
        requests = [search.request_for(prompt, steps, tokenizer) for prompt in prompts]
        completions = self.complete(requests, lambda: None, is_urgent)

        def outputs() -> Tensors:
            found = [[search.beam_of(each, tokenizer)] for each in completions]
            every = outputs_of(prompts, found, 1, steps, tokenizer)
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
