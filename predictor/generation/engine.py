"""Runs many requests on one KV cache, a step at a time. They join and leave between steps.

One thread owns the scheduler and the cache. Other threads hand it requests under a lock, and read
their completions. Several checkpoints' weights may be in use at once. Each stream keeps its own.

On an accelerator the thread is one step ahead. It starts a step's layers on tokens that are still
on the device, hands out the tokens of the step before while those layers run, and only then says
how to sample. So penalties and grammars see every earlier token, and the device does not wait.
A request with a grammar first goes to a worker, which compiles the grammar.
"""

import collections
import dataclasses
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from prometheus_client import Gauge

from heartbeat.errors import BadInputError, DecoderError, StoppedError
from heartbeat.resources import free_memory, reserving
from predictor.backends import backend_for, candidate_for
from predictor.backends.base import Array
from predictor.batching import OverloadedError
from predictor.engines.pjrt.runtime import Runtime
from predictor.generation.adapters import AdapterPool, AdapterWeights, BatchAdapters, Factors
from predictor.generation.capacity import Capacity, can_spare
from predictor.generation.completion import Completion, require_finite
from predictor.generation.constraints import banned_tokens, compile_grammar
from predictor.generation.generator import Supervision
from predictor.generation.model_runner import Caches, ModelRunner, Sampled
from predictor.generation.placement import PlacedWeights
from predictor.generation.priority import PriorityScheduler
from predictor.generation.requests import Request, Token
from predictor.generation.sampling import Draw
from predictor.generation.scheduler import Row, Stream
from predictor.generation.settings import LanguageSettings
from predictor.layers.causal_lm import CausalLM
from predictor.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_LOOK_UP_SECONDS = 1.0
_WIND_DOWN_SECONDS = 2.0
_MOST_IN_A_CALL = 16384
_MOST_STREAMS = 4096
_GRAMMAR_WORKERS = 2


@dataclasses.dataclass(frozen=True, eq=False)
class LoadedWeights:
    """A checkpoint on the device. Its arrays and its prefixes go with the last reference to it."""

    number: int
    arrays: PlacedWeights
    tokenizer: Tokenizer
    factors: Factors | None = None
    """Those of an adapter, which goes with `arrays`."""
    base: "LoadedWeights | None" = None
    """Set if it has the very arrays of its base, and so can share a batch with that."""


class _OpenRequest(NamedTuple):
    completion: Completion
    weights: LoadedWeights


class _SampledRow(NamedTuple):
    row: Row
    completion: Completion
    scored: range
    """Which of its batch's draws score its prompt."""
    chosen: range
    """Which give its new tokens: one, and another for each token of its draft."""


class _SampledBatch(NamedTuple):
    """A batch that the device has been given, and whose tokens the host has not fetched."""

    rows: list[_SampledRow]
    draws: list[Draw]
    sampled: Sampled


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
        self._open: dict[Stream, _OpenRequest] = {}
        self._open_by_caller: collections.Counter[Hashable] = collections.Counter()
        self._queue_length = 0
        """A caller counts for a batch of streams at most, so that one cannot fill the queue."""
        self._arrivals: list[tuple[Stream, bool]] = []
        self._ended: collections.deque[Stream] = collections.deque()
        self._dropped_weights: list[int] = []
        self._closed: DecoderError | None = None
        self._cache: Caches | None = None
        self._adapters: AdapterPool | None = None
        self._base: LoadedWeights | None = None
        self._loading_base = threading.Lock()
        self._unfetched: dict[int, _SampledBatch] = {}
        """The batches of the last step, by their `Stream.batch`."""
        self._is_ahead = False
        """Whether the scheduler has already been told of those batches."""
        self._grammar_workers = ThreadPoolExecutor(_GRAMMAR_WORKERS, "grammar")
        self._shown: tuple[int, ...] = ()
        self._gauge_shares: dict[Gauge, int] = {}
        self.thread = threading.Thread(target=self._loop, name="generation", daemon=True)

    def start(self) -> None:
        """Takes the cache's memory, and compiles every program, unless that has been done."""
        with self._starting:
            if self.thread.ident:
                return
            with reserving(self._host_cache_bytes, "the cache (--cache_mib)"):
                self._cache = self._runner.new_cache()
                slots = self._model.adapter_slots
                self._adapters = self._runner.new_adapter_pool() if slots else None
            self._scheduler = PriorityScheduler(self.capacity, slots.count if slots else 0)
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
            ): _OpenRequest(Completion(r, weights.tokenizer, limit, on_token), weights)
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

    def _compile_grammars(self, new: dict[Stream, _OpenRequest], is_urgent: bool) -> None:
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
                    self._step()
            except Exception as error:
                log.error("a step failed: %s", error, exc_info=not isinstance(error, DecoderError))
                # The failed run has used the cache up. Streams that still wait have lost nothing.
                unfetched = [e.row.stream for b in self._unfetched.values() for e in b.rows]
                for stream in [*self._scheduler.running, *unfetched] or list(self._open):
                    if stream in self._open:
                        self._open[stream].completion.end(error)
                self._cache, self._adapters, self._unfetched = None, None, {}
                self._scheduler.clear_cache()
        self._cache, self._adapters, self._base, self._unfetched = None, None, None, {}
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
                if self._scheduler.has_streams or self._unfetched:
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

    def _step(self) -> None:
        step = self._scheduler.plan()
        for stream in step.started:
            completion = self._open[stream].completion
            completion.admitted_at = completion.admitted_at or time.monotonic()
        if step.put_back:
            self._metrics.streams_put_back.inc(len(step.put_back))
        self._update_gauges()
        for source, target in step.copies:
            self._cache = self._runner.copy(self._take_cache(), source, target)
        hidden = [self._forward(rows) for rows in step.batches]
        self._fetch()
        # A draft follows from the newest token, so a stream that has one needs that token first.
        has_drafts = any(row.stream.draft for rows in step.batches for row in rows)
        self._is_ahead = self._plans_ahead and not has_drafts
        for rows, states in zip(step.batches, hidden, strict=True):
            self._unfetched[rows[0].stream.batch] = self._sample(rows, states)
        if self._is_ahead:
            self._look_ahead()
        else:
            self._fetch()

    def _take_cache(self) -> Caches:
        cache, self._cache = self._cache or self._runner.new_cache(), None
        return cache

    def _forward(self, rows: Sequence[Row]) -> Array:
        weights = self._open[rows[0].stream].weights
        before = self._unfetched.get(rows[0].stream.batch)
        previous = before.sampled.chosen if before else None
        self._cache, hidden = self._runner.forward(
            weights.arrays, self._take_cache(), rows, previous, self._adapters_of(rows)
        )
        return hidden

    def _adapters_of(self, rows: Sequence[Row]) -> BatchAdapters | None:
        if not self._model.adapter_slots:
            return None
        self._adapters = self._adapters or self._runner.new_adapter_pool()
        each_ones = (self._open[row.stream].weights for row in rows)
        return self._adapters.hold([(each.number, each.factors) for each in each_ones])

    def _sample(self, rows: Sequence[Row], hidden: Array) -> _SampledBatch:
        completions = [self._open[row.stream].completion for row in rows]
        for row, completion in zip(rows, completions, strict=True):
            if completion.reused is None:
                completion.reused = row.start
                self._metrics.tokens.labels("prompt").inc(len(completion.request.prompt))
                self._metrics.tokens.labels("reused").inc(row.start)
        draws: list[Draw] = []
        columns: list[int] = []
        places: dict[Callable[..., list[Draw]], list[range]] = {}
        # New tokens come first, since only the first draws can be fed to the next step.
        for draws_of in (self._draws_to_choose, _draws_to_score):
            first_column, places[draws_of] = 0, []
            for row, completion in zip(rows, completions, strict=True):
                own = draws_of(row, completion)
                places[draws_of].append(range(len(draws), len(draws) + len(own)))
                draws += own
                # A token is drawn from the hidden state of the one before it.
                columns += [first_column + draw.position - 1 - row.start for draw in own]
                first_column += len(row.tokens)
        weights, (chosen, scored) = self._open[rows[0].stream].weights, places.values()
        end = weights.tokenizer.vocabulary.eos
        sampled = self._runner.sample(weights.arrays, hidden, columns, draws, end)
        found = list(map(_SampledRow, rows, completions, scored, chosen))
        return _SampledBatch(found, draws, sampled)

    def _draws_to_choose(self, row: Row, completion: Completion) -> list[Draw]:
        request, tokens, matcher = completion.request, row.stream.tokens, completion.matcher
        if not completion.max_tokens:
            return []
        draws, forced = [], iter(matcher.forced if matcher else ())
        for position in range(len(tokens), row.start + len(row.tokens) + 1):
            if (known := next(forced, None)) is not None:
                draws.append(Draw(request, position, known))
                continue
            is_after_draft = position > len(tokens) and request.sampling.adjusts
            so_far = [*tokens[: row.start], *row.tokens] if is_after_draft else tokens
            banned = banned_tokens(request, position, self._model.vocab_size, matcher)
            draws.append(Draw(request, position, -1, so_far, banned))
        return draws

    def _look_ahead(self) -> None:
        """Tells the scheduler of the unfetched step, with a stand-in for each new token."""
        for batch in self._unfetched.values():
            for row, completion, _, chosen in batch.rows:
                stream, computed = row.stream, row.start + len(row.tokens)
                is_read = computed == len(stream.tokens)
                self._scheduler.advance(stream, computed, [-1 - index for index in chosen])
                if is_read and len(completion.tokens) + 1 >= completion.max_tokens:
                    self._scheduler.remove(stream)

    def _fetch(self) -> None:
        """Waits for the unfetched step, if there is one, and hands out its tokens."""
        for batch in self._unfetched.values():
            tokens = self._runner.tokens(batch.sampled, batch.draws)
            for row, completion, *places in batch.rows:
                scored, chosen = (tokens[each.start : each.stop] for each in places)
                if not self._is_ahead:
                    chosen = self._accepted(row, completion, chosen)
                    computed = len(row.stream.tokens) + len(chosen) - 1
                    computed = computed if chosen else row.start + len(row.tokens)
                    self._scheduler.advance(row.stream, computed, [each.id for each in chosen])
                elif chosen:
                    row.stream.tokens[-1] = chosen[0].id
                # A stream whose end was not foreseen has been in one step too many.
                if not completion.ended.done():
                    self._finish_row(row, completion, scored, chosen)
        self._unfetched = {}

    def _accepted(self, row: Row, completion: Completion, chosen: list[Token]) -> list[Token]:
        """Each token is what a plain step would have chosen, as far as the draft was right."""
        if not (draft := row.tokens[len(row.stream.tokens) - row.start :]):
            return chosen
        right = next((n for n, id_ in enumerate(draft) if chosen[n].id != id_), len(draft))
        completion.drafter.learn(right)
        self._metrics.tokens.labels("drafted").inc(len(draft))
        self._metrics.tokens.labels("accepted").inc(right)
        return chosen[: right + 1]

    def _finish_row(
        self, row: Row, completion: Completion, scored: list[Token], chosen: list[Token]
    ) -> None:
        completion.prompt_tokens += scored
        try:
            for token in scored:
                require_finite(token)
            if chosen:
                self._deliver(completion, chosen, is_timed=not row.stream.is_background)
                row.stream.draft = self._draft(completion)
            elif row.start + len(row.tokens) == len(row.stream.tokens) and row.stream.is_only_read:
                completion.end("length")
        except DecoderError as error:
            completion.end(error)

    def _deliver(self, completion: Completion, tokens: Sequence[Token], is_timed: bool) -> None:
        now, had = time.monotonic(), len(completion.tokens)
        ending = next(filter(None, map(completion.add, tokens)), None)
        if count := len(completion.tokens) - had:
            self._metrics.tokens.labels("generated").inc(count)
            timer = self._metrics.time_between_tokens if had else self._metrics.time_to_first_token
            for _ in range(count if is_timed else 0):
                timer.observe((now - completion.last_at) / count)
            completion.last_at = now
        if ending:
            completion.end(ending)
        else:
            completion.on_token()

    def _draft(self, completion: Completion) -> Sequence[int]:
        left = max(completion.max_tokens - len(completion.tokens) - 1, 0)
        if completion.matcher:
            return list(itertools.islice(completion.matcher.forced, left))
        most = min(self._most_drafted, left)
        has_room = self._queue_length <= self.capacity.drafting_size // 4
        # A penalty depends on the tokens before it, which a step does not know of a draft.
        is_wanted = most > 0 and has_room and not completion.request.sampling.adjusts
        return completion.drafter.guess(most) if is_wanted else ()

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


def _draws_to_score(row: Row, completion: Completion) -> list[Draw]:
    """The prompt's tokens that the row lets us score."""
    request, end = completion.request, row.start + len(row.tokens)
    unscored = (request.scored_from or len(request.prompt)) + len(completion.prompt_tokens)
    positions = range(unscored, min(end + 1, len(request.prompt)))
    return [Draw(request, position, request.prompt[position]) for position in positions]
