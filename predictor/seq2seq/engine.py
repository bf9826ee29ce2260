"""Runs many searches on one device. They join and leave between steps.

One thread owns the cache and the running streams. Other threads hand it requests under a lock. In
each turn it starts the streams that fit, encodes their sources, and takes one step of every beam.
"""

import collections
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from heartbeat.errors import (
    BadInputError,
    DecoderError,
    DeviceLostError,
)
from heartbeat.resources import free_memory, reserving
from predictor.backends import backend_for
from predictor.batching import OverloadedError
from predictor.engines.pjrt.runtime import Runtime, translated
from predictor.generation.capacity import can_spare
from predictor.generation.completion import Completion
from predictor.generation.generator import UNLOADED, Supervision
from predictor.generation.requests import Request
from predictor.generation.settings import LanguageSettings
from predictor.layers.seq2seq_lm import Seq2SeqLM
from predictor.seq2seq import programs
from predictor.seq2seq.answers import Seq2SeqCompletion
from predictor.seq2seq.capacity import Capacity
from predictor.seq2seq.programs import Caches, Programs, Ranking, StepInputs, Weights, blocks_for
from predictor.seq2seq.search import Source, Step
from predictor.seq2seq.streams import Stream, assign, packs_of
from predictor.seq2seq.tokenizer import Seq2SeqTokenizer

log = logging.getLogger(__name__)

_MOST_WAITING = 1 << 16
# Running streams wait while new ones are encoded.
_SOURCE_TOKENS_IN_A_TURN = 2048
_LOOK_UP_SECONDS = 1.0
_WIND_DOWN_SECONDS = 2.0


@dataclasses.dataclass(frozen=True, eq=False)
class Loaded:
    """A checkpoint on the device. Its arrays go with the last reference to it."""

    weights: Weights
    tokenizer: Seq2SeqTokenizer


class Seq2SeqEngine:
    """Thread-safe. `first` is the tokenizer by whose config the cache and programs are sized."""

    def __init__(
        self,
        model: Seq2SeqLM,
        runtime: Runtime,
        settings: LanguageSettings,
        supervision: Supervision,
        first: Seq2SeqTokenizer,
        rows: int | None,
    ) -> None:
        backend = backend_for(runtime.platform, settings.dtype or "float32")
        self.model = model
        self._programs = Programs(model, backend, runtime)
        self._supervision, self._metrics = supervision, supervision.monitor.metrics
        self._first = first
        capacity = Capacity.of(model, first.generation, backend.dtype, settings.cache_mib, rows)
        self._rows, self._blocks, self._sizes = *capacity, capacity.step_sizes
        block_bytes = model.block_bytes(backend.dtype)
        # An accelerator reports its own lack of memory, but a host's kernel kills the process.
        is_in_host = runtime.platform == "cpu"
        self._host_cache_bytes = self._blocks * block_bytes * is_in_host
        self._weight_bytes, self._memory = model.weight_bytes(backend.dtype), runtime.memory
        self._host_weight_bytes = self._weight_bytes * is_in_host
        self._description = f"{self._blocks * block_bytes / 2**20:,.0f} MiB, for {self._rows} beams"
        self._free = list(range(self._blocks))
        self._cache: Caches | None = None
        self._running: list[Stream] = []
        self._changed = threading.Condition()
        self._waiting: collections.OrderedDict[Hashable, collections.deque[Stream]] = (
            collections.OrderedDict()
        )
        """Each caller's streams, with the caller whose turn it is first."""
        self._shown = {"running": 0, "waiting": 0}
        self._is_compiled = self._is_closed = False
        self._thread = threading.Thread(target=self._loop, name="search", daemon=True)
        self._thread.start()

    def compile(self) -> None:
        """The programs for answering short sources. Others are compiled when they are needed."""
        if self._is_compiled:
            return
        model, run = self.model, self._programs
        weights, cache = run.weight_specs(), run.cache_specs(self._blocks)
        shapes: list[Any] = [n for n in run.pack_sizes if n // 4 < model.max_source_positions]
        if speech := self._first.speech:
            shapes = [(model.num_mel_bins, speech.window)]
        with translated():
            for shape in shapes:
                inputs = np.zeros(shape, np.float32 if speech else np.int32)
                run.encode(weights, cache, [Source(inputs)], [[0] * blocks_for(inputs.shape[-1])])
            for size in self._sizes:
                run.step(weights, cache, StepInputs.blank(model, size), _ranking(self._first))
            run.copy(weights, cache, [(0, 0)] * (self._first.generation.num_beams > 1))
        self._is_compiled = True
        log.info("cache: %s", self._description)
        self._supervision.monitor.describe(cache=self._description)

    def load(
        self, tokenizer: Seq2SeqTokenizer, weights: Iterable[tuple[str, np.ndarray]]
    ) -> Loaded:
        with reserving(self._host_weight_bytes, "the model's weights"):
            return Loaded(self._programs.put(weights), tokenizer)

    @property
    def has_memory_to_spare(self) -> bool:
        if memory := self._memory():
            return can_spare(memory, self._weight_bytes)
        return free_memory() >= 2 * self._host_weight_bytes > 0

    @property
    def is_full(self) -> bool:
        """A caller counts for a batch at most, so that one cannot fill the queue."""
        with self._changed:
            lengths = list(map(len, self._waiting.values()))
        length = sum(min(each, self._rows) for each in lengths)
        return length >= self._supervision.most_waiting + self._rows or sum(lengths) > _MOST_WAITING

    def submit(
        self,
        loaded: Loaded,
        requests: Sequence[Request],
        on_token: Callable[[], object],
        is_urgent: bool,
        caller: Hashable,
    ) -> list[Completion]:
        completions = (
            Seq2SeqCompletion(r, loaded.tokenizer, self.model, on_token) for r in requests
        )
        streams = [Stream(each, loaded) for each in completions]
        for stream in streams:
            if stream.rows > self._rows:
                raise BadInputError(f"{stream.rows} beams need a larger --batch_size")
            if stream.size > self._blocks:
                raise BadInputError("the prompt and its answer need a larger --cache_mib")
        caller = object() if is_urgent or caller is None else caller
        with self._changed:
            if self._is_closed:
                raise DeviceLostError(UNLOADED)
            if self.is_full and not is_urgent:
                raise OverloadedError("the queue is full")
            if streams:
                self._waiting.setdefault(caller, collections.deque()).extend(streams)
                if is_urgent:
                    self._waiting.move_to_end(caller, last=False)
                self._changed.notify()
        return [each.completion for each in streams]

    def close(self) -> None:
        """Fails every open completion. It returns even if the device is frozen."""
        with self._changed:
            self._is_closed = True
            abandoned = [*self._running, *(s for each in self._waiting.values() for s in each)]
            self._waiting.clear()
            self._show(running=0, waiting=0)
            self._changed.notify()
        for stream in abandoned:
            stream.completion.end(DeviceLostError(UNLOADED))
        if self._thread is not threading.current_thread():
            self._thread.join(_WIND_DOWN_SECONDS)
        self._supervision.monitor.watchdog.forget(self._thread)

    def _loop(self) -> None:
        while self._admit():
            try:
                with self._supervision.guard("a step"), translated():
                    self._turn()
            except Exception as error:
                log.error("a step failed: %s", error, exc_info=not isinstance(error, DecoderError))
                # The failed run may have used the cache up. Streams that wait have lost nothing.
                self._cache = None
                for stream in self._running:
                    stream.completion.end(error)
        self._cache, self._running = None, []

    def _admit(self) -> bool:
        """Lets streams leave and join, and waits until there is work. False once closed."""
        with self._changed:
            while not self._is_closed:
                self._drop_ended()
                self._take_waiting()
                self._show(running=len(self._running), waiting=self._count_waiting())
                if self._running:
                    return True
                self._changed.wait(_LOOK_UP_SECONDS)
            return False

    def _drop_ended(self) -> None:
        streams, self._running = self._running, []
        for stream in streams:
            if stream.completion.ended.done():
                self._free += stream.blocks
            else:
                self._running.append(stream)

    def _take_waiting(self) -> None:
        room = self._rows - sum(each.rows for each in self._running)
        # Short sources are encoded best in packs, so a long queue waits for room for several.
        if not self._first.speech and room < min(self._rows // 4, self._count_waiting()):
            return
        tokens = 0
        while self._waiting:
            caller, queue = next(iter(self._waiting.items()))
            if not (stream := queue[0]).completion.ended.done():
                tokens += stream.completion.source_length
                is_enough = tokens > max(_SOURCE_TOKENS_IN_A_TURN, stream.completion.source_length)
                if is_enough or stream.rows > room or stream.size > len(self._free):
                    return
                room -= stream.rows
                stream.completion.admitted_at = time.monotonic()
                stream.blocks = [self._free.pop() for _ in range(stream.size)]
                self._running.append(stream)
            queue.popleft()
            self._waiting.move_to_end(caller)
            if not queue:
                del self._waiting[caller]

    def _count_waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    def _turn(self) -> None:
        if self._cache is None:
            with reserving(self._host_cache_bytes, "the cache (--cache_mib)"):
                self._cache = self._programs.new_cache(self._blocks)
        by_checkpoint = collections.defaultdict(list)
        for stream in self._running:
            by_checkpoint[stream.loaded].append(stream)
            if stream.wanted is None:
                self._metrics.tokens.labels("prompt").inc(stream.completion.source_length)
                stream.start()
        for loaded, streams in by_checkpoint.items():
            self._encode(loaded, [s for s in streams if isinstance(s.wanted, Source)], self._cache)
            if stepping := [each for each in streams if isinstance(each.wanted, Step)]:
                self._step(loaded, stepping, self._cache)

    def _encode(self, loaded: Loaded, streams: Sequence[Any], cache: Caches) -> None:
        for indices in packs_of([each.wanted for each in streams], self._programs.pack_sizes):
            pack = [streams[index] for index in indices]
            sources, tables = [s.wanted for s in pack], [s.source_table for s in pack]
            encoded = self._programs.encode(loaded.weights, cache, sources, tables)
            try:
                found = self._programs.score(loaded.weights, encoded, [s.target for s in sources])
            except programs.NotFiniteError as error:
                for stream in pack:
                    stream.fail(error)
                continue
            for stream, logprobs in zip(pack, found, strict=True):
                stream.reply(logprobs)

    def _step(self, loaded: Loaded, streams: Sequence[Any], cache: Caches) -> None:
        count = sum(len(each.wanted.beams) for each in streams)
        inputs = StepInputs.blank(self.model, next(n for n in self._sizes if n >= count))
        copies, row = [], 0
        for stream in streams:
            step, source = (
                stream.wanted,
                [stream.completion.source_length - 1, *stream.source_table],
            )
            copies += assign(stream.slots, step)
            for tokens, slot in zip(step.beams, stream.slots, strict=False):
                inputs.tokens[row] = tokens[-1]
                inputs.places[row, : 1 + len(slot.blocks)] = len(tokens) - 1, *slot.blocks
                inputs.source_places[row, : len(source)] = source
                inputs.prefers_timestamps[row] = step.prefers_timestamps
                if step.ban:
                    step.ban(tokens, inputs.banned[row])
                row += 1
        self._programs.copy(loaded.weights, cache, copies)
        found = self._programs.step(loaded.weights, cache, inputs, _ranking(loaded.tokenizer))
        logprobs, ids = map(np.asarray, found)
        rows = list(map(list, map(zip, ids.tolist(), logprobs.tolist())))
        is_broken, row, now = np.isnan(logprobs).any(1).tolist(), 0, time.monotonic()
        self._metrics.tokens.labels("generated").inc(len(streams))
        for stream in streams:
            own = slice(row, row := row + len(stream.wanted.beams))
            timers = self._metrics.time_to_first_token, self._metrics.time_between_tokens
            timers[stream.has_stepped].observe(now - stream.completion.last_at)
            stream.has_stepped, stream.completion.last_at = True, now
            if any(is_broken[own]):
                stream.fail(programs.NotFiniteError())
            else:
                stream.reply(rows[own])

    def _show(self, **counts: int) -> None:
        """The gauges add up all the engines of a process."""
        for state, count in counts.items():
            self._metrics.streams.labels(state).inc(count - self._shown[state])
        self._shown = counts


def _ranking(tokenizer: Seq2SeqTokenizer) -> Ranking:
    config, speech = tokenizer.generation, tokenizer.speech
    zero = speech.no_timestamps + 1 if speech else 0
    return Ranking(config.candidates, config.renormalize_logits, zero % tokenizer.vocabulary.size)
