"""Runs many requests on one KV cache, a step at a time. They join and leave between steps.

One thread owns the scheduler and the cache. Other threads hand it requests under a lock, and read
their completions. Several checkpoints' weights may be in use at once. Each stream keeps its own.
A request with a grammar first goes to a worker, which compiles the grammar.
"""

import collections
import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from prometheus_client import Gauge

from heartbeat.errors import BadInputError, DecoderError, StoppedError
from heartbeat.resources import free_memory, reserving
from predictor.backends import backend_for, candidate_for
from predictor.batching import OverloadedError
from predictor.engines.pjrt.runtime import Runtime
from predictor.generation.adapters import AdapterWeights
from predictor.generation.capacity import Capacity, can_spare
from predictor.generation.completion import Completion
from predictor.generation.constraints import compile_grammar
from predictor.generation.generator import Supervision
from predictor.generation.model_runner import ModelRunner
from predictor.generation.priority import PriorityScheduler
from predictor.generation.requests import Request
from predictor.generation.scheduler import Stream
from predictor.generation.settings import LanguageSettings
from predictor.generation.stepper import LoadedWeights, OpenRequest, Stepper
from predictor.layers.causal_lm import CausalLM
from predictor.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_LOOK_UP_SECONDS = 1.0
_WIND_DOWN_SECONDS = 2.0
_MOST_IN_A_CALL = 16384
_MOST_STREAMS = 4096
_GRAMMAR_WORKERS = 2


class GenerationEngine:
    """Thread-safe. Jobs use it through a `SteppedGenerator`."""

    def __init__(
        self,
        model: CausalLM,
        runtime: Runtime,
        settings: LanguageSettings,
        supervision: Supervision,
        streams: int | None = None,
    ) -> None:
        chips, streams = len(runtime.devices), streams and min(streams, _MOST_STREAMS)
        backend = backend_for(runtime.platform, settings.dtype or "float32", settings.backend)
        self.capacity = Capacity.of(
            model, backend, chips, settings.cache_mib, streams, runtime.memory()
        )
        size = self.capacity.blocks * model.block_bytes(backend.dtype, chips)
        # An accelerator reports its own lack of memory, but a host's kernel kills the process.
        in_host = len(runtime.local_devices) if runtime.platform == "cpu" else 0
        self._host_cache_bytes = (size + model.slot_bytes) * in_host
        self._weight_bytes = model.weight_bytes(backend.dtype, chips)
        self._host_weight_bytes = self._weight_bytes * in_host
        self._memory = runtime.memory
        self.description = (
            f"{self.capacity.tokens:,} tokens in {size / 2**20:,.0f} MiB"
            f"{f' on each of {chips} chips' * (chips > 1)}; a context of {self.capacity.context:,}"
        )
        self._model = model
        candidate = None if settings.backend else candidate_for(runtime.platform, backend.dtype)
        self._runner = ModelRunner.of(model, backend, self.capacity, runtime, candidate)
        self._plans_ahead = backend.plans_ahead
        self._most_drafted = settings.draft_tokens
        self._metrics = supervision.monitor.metrics
        self._supervision = supervision
        self._starting = threading.Lock()
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._open: dict[Stream, OpenRequest] = {}
        self._open_by_caller: collections.Counter[Hashable] = collections.Counter()
        self._queue_length = 0
        """A caller counts for a batch of streams at most, so that one cannot fill the queue."""
        self._arrivals: list[tuple[Stream, bool]] = []
        self._ended: collections.deque[Stream] = collections.deque()
        self._dropped_weights: list[int] = []
        self._closed: DecoderError | None = None
        self._base: LoadedWeights | None = None
        self._loading_base = threading.Lock()
        self._grammar_workers = ThreadPoolExecutor(_GRAMMAR_WORKERS, "grammar")
        self._shown: tuple[int, ...] = ()
        self._gauge_shares: dict[Gauge, int] = {}
        self.thread = threading.Thread(target=self._loop, name="generation", daemon=True)

    def start(self) -> None:
        """Takes the cache's memory, and compiles every program, unless that has been done."""
        with self._starting:
            if self.thread.ident:
                return
            slots = self._model.adapter_slots
            with reserving(self._host_cache_bytes, "the cache (--cache_mib)"):
                self._scheduler = PriorityScheduler(self.capacity, slots.count if slots else 0)
                self._stepper = Stepper(
                    *(self._model, self._runner, self._scheduler, self._open, self._metrics),
                    *(self._most_drafted, self._plans_ahead),
                )
            self._runner.compile()
            log.info("cache: %s", self.description)
            self._supervision.monitor.describe(cache=self.description)
            self.thread.start()

    def join(self, supervision: Supervision) -> None:
        """Another job is to use the engine too. The limits are those of the one in front."""
        supervision.monitor.describe(cache=self.description)
        if not supervision.is_background:
            self._supervision = supervision

    def load(
        self, tokenizer: Tokenizer, weights: Iterable[tuple[str, np.ndarray]]
    ) -> LoadedWeights:
        """Steps go on meanwhile."""
        with reserving(self._host_weight_bytes, "the model's weights"):
            arrays = self._runner.put(weights)
        return self._tracked(LoadedWeights(next(self._numbers), arrays, tokenizer))

    def load_adapter(
        self, tokenizer: Tokenizer, adapter: AdapterWeights, base: Iterable[tuple[str, np.ndarray]]
    ) -> LoadedWeights:
        """The weights of `base` are taken only the first time, and then stay."""
        with self._loading_base:
            self._base = shared = self._base or self.load(tokenizer, base)
        arrays, factors = self._runner.put_adapter(shared.arrays, adapter)
        same = shared if arrays is shared.arrays else None
        return self._tracked(LoadedWeights(next(self._numbers), arrays, tokenizer, factors, same))

    def _tracked(self, loaded: LoadedWeights) -> LoadedWeights:
        weakref.finalize(loaded, self._dropped_weights.append, loaded.number)
        return loaded

    @property
    def has_memory_to_spare(self) -> bool:
        """Whether to load more weights before they are needed."""
        if memory := self._memory():
            return can_spare(memory, self._weight_bytes)
        return free_memory() >= 2 * self._host_weight_bytes > 0

    @property
    def _most_requests(self) -> float:
        return self._supervision.most_waiting + self.capacity.streams

    @property
    def is_full(self) -> bool:
        return self._queue_length >= self._most_requests

    def submit(
        self,
        weights: LoadedWeights,
        requests: Sequence[Request],
        on_token: Callable[[], object] = lambda: None,
        is_urgent: bool = False,
        caller: Hashable = None,
        is_background: bool = False,
    ) -> list[Completion]:
        """As `Generator.submit`, with the weights to use.

        Background work gives way to the rest. It is not timed, and takes no room in the queue.
        """
        if len(requests) > _MOST_IN_A_CALL:
            raise BadInputError(f"one call may ask for {_MOST_IN_A_CALL:,} completions at most")
        vocab_size, caller = self._model.vocab_size, caller or object()
        limits = [request.room(vocab_size, self.capacity.context) for request in requests]
        new = {
            Stream(
                r.read, weights.number, caller, r.cache_salt, r.scored_from, is_only_read=not limit
            ): OpenRequest(Completion(r, weights.tokenizer, limit, on_token), weights)
            for r, limit in zip(requests, limits, strict=True)
        }
        ended = self._ended
        for stream, (completion, _) in new.items():
            stream.batch = (weights.base or weights).number
            stream.needs_slot, stream.is_background = bool(weights.factors), is_background
            completion.ended.add_done_callback(lambda _, stream=stream: ended.append(stream))  # type: ignore[misc]
        with self._changed:
            if self._closed:
                raise type(self._closed)(str(self._closed))
            is_over = (
                self._queue_length + min(len(new), self.capacity.streams) > self._most_requests
                or len(self._open) + len(new) > self._most_requests + 2 * _MOST_IN_A_CALL
            )
            if is_over and not (is_urgent or is_background):
                raise OverloadedError("the queue is full")
            self._open |= new
            self._count(caller, 0 if is_background else len(new))
            if any(request.grammar is not None for request in requests):
                self._grammar_workers.submit(self._compile_grammars, new, is_urgent)
            else:
                self._arrive(new, is_urgent)
        return [each.completion for each in new.values()]

    def _compile_grammars(self, new: dict[Stream, OpenRequest], is_urgent: bool) -> None:
        """The requests of one call still arrive together."""
        for stream, (completion, weights) in new.items():
            if (grammar := completion.request.grammar) is None or completion.ended.done():
                continue
            try:
                completion.start_of_grammar = start = compile_grammar(grammar, weights.tokenizer)
            except Exception as error:
                completion.end(error)
            else:
                stream.is_draft_forced = True
                stream.draft = list(start.forced)[: max(completion.max_tokens - 1, 0)]
        self._arrive([s for s, each in new.items() if not each.completion.ended.done()], is_urgent)

    def _arrive(self, streams: Iterable[Stream], is_urgent: bool) -> None:
        with self._changed:
            self._arrivals += [(stream, is_urgent) for stream in streams]
            self._changed.notify()

    def close(self, reason: DecoderError | None = None) -> None:
        """Fails every open completion. It returns even if the device is frozen."""
        with self._changed:
            self._closed = self._closed or reason or StoppedError("stopped")
            self._changed.notify()
            abandoned = list(self._open.values())
            self._set_gauge_shares({})
        self._grammar_workers.shutdown(wait=False, cancel_futures=True)
        for completion, _ in abandoned:
            completion.end(self._closed)
        if self.thread.is_alive() and self.thread is not threading.current_thread():
            self.thread.join(_WIND_DOWN_SECONDS)
        self._supervision.monitor.watchdog.forget(self.thread)

    def _loop(self) -> None:
        while self._take_changes():
            try:
                with self._supervision.guard("a step"):
                    step = self._scheduler.plan()
                    self._update_gauges()
                    self._stepper.run(step, self._queue_length <= self.capacity.drafting_size // 4)
            except Exception as error:
                log.error("a step failed: %s", error, exc_info=not isinstance(error, DecoderError))
                # The failed run has used the cache up. Streams that still wait have lost nothing.
                under_way = [*self._scheduler.running, *self._stepper.unfetched]
                for stream in under_way or list(self._open):
                    if stream in self._open:
                        self._open[stream].completion.end(error)
                self._stepper.clear()
                self._scheduler.clear_cache()
        self._stepper.clear()
        self._base = None
        self._open.clear()

    def _take_changes(self) -> bool:
        """Takes in who has come and gone, and waits until there is work. False once closed."""
        with self._changed:
            while not self._closed:
                self._take_arrivals()
                while self._ended:
                    self._scheduler.remove(stream := self._ended.popleft())
                    del self._open[stream]
                    self._count(stream.caller, 0 if stream.is_background else -1)
                while self._dropped_weights:
                    self._scheduler.pool.forget(self._dropped_weights.pop())
                if self._scheduler.has_streams or self._stepper.unfetched:
                    return True
                self._update_gauges()
                self._changed.wait(_LOOK_UP_SECONDS)
            return False

    def _take_arrivals(self) -> None:
        for stream, is_urgent in self._arrivals:
            # It may have been cancelled while its grammar was compiled.
            if stream in self._open:
                self._scheduler.add(stream, is_urgent)
        self._arrivals = []

    def _count(self, caller: Hashable, change: int) -> None:
        before, most = self._open_by_caller.pop(caller, 0), self.capacity.streams
        self._queue_length += min(before + change, most) - min(before, most)
        if before + change:
            self._open_by_caller[caller] = before + change

    def _update_gauges(self) -> None:
        pool, running = self._scheduler.pool, len(self._scheduler.running)
        counts = (
            running,
            len(self._open) - running,
            pool.size - pool.free,
            pool.kept,
            pool.free - pool.kept,
        )
        if counts != self._shown:
            self._shown = counts
            gauges = (
                *map(self._metrics.streams.labels, ("running", "waiting")),
                *map(self._metrics.cache_blocks.labels, ("used", "kept", "free")),
            )
            self._set_gauge_shares(dict(zip(gauges, counts, strict=True)))

    def _set_gauge_shares(self, shares: dict[Gauge, int]) -> None:
        """The gauges add up all the engines of a process, and one that is closed has no share."""
        with self._changed:
            shares = {} if self._closed else shares
            for gauge in shares.keys() | self._gauge_shares.keys():
                gauge.inc(shares.get(gauge, 0) - self._gauge_shares.get(gauge, 0))
            self._gauge_shares = shares
