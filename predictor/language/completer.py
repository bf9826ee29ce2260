"""Runs many requests on one cache, a turn at a time. They join and leave between turns.

One thread owns the schedule and the cache. Others hand it arrivals under a lock, and read their
completions. Several checkpoints' weights may be in use at once, each stream keeping its own.
"""

import contextlib
import dataclasses
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import InvalidStateError

from prometheus_client import Gauge

from heartbeat.errors import BadInputError, DecoderError, ModelError, StoppedError
from heartbeat.metrics import Metrics
from predictor.batching import OverloadedError
from predictor.engines.pjrt.runtime import Runtime
from predictor.language import schedule
from predictor.language.architecture import BLOCK
from predictor.language.completion import Completion, require_finite
from predictor.language.family import Transformer
from predictor.language.model import Caches, LanguageModel
from predictor.language.products import Array
from predictor.language.programs import Placed
from predictor.language.prompts import Tokenizer
from predictor.language.requests import Request, Token
from predictor.language.sampling import Draw
from predictor.language.schedule import Advance, Pass, Row, Schedule
from predictor.language.settings import LanguageSettings

log = logging.getLogger(__name__)

_LOOK_UP_SECONDS = 1.0
_WIND_DOWN_SECONDS = 2.0
_MOST_IN_A_CALL = 16384


@dataclasses.dataclass(frozen=True, eq=False)
class LoadedWeights:
    """A checkpoint on the device. Its arrays and its prefixes go with the last reference to it."""

    number: int
    arrays: Placed
    tokenizer: Tokenizer


class Completer:
    """Thread-safe. Each turn runs inside `guard()`, which may translate its errors."""

    def __init__(
        self,
        transformer: Transformer,
        runtime: Runtime,
        settings: LanguageSettings,
        metrics: Metrics,
        streams: int | None = None,
        most_waiting: float = 1024,
        guard: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
    ) -> None:
        settings = transformer.settings_from(settings)
        architecture, chips = transformer.architecture, len(runtime.devices)
        self.capacity = settings.capacity(architecture, runtime.platform, chips, streams)
        size = self.capacity.blocks * architecture.block_bytes(settings.dtype, chips) / 2**20
        self.description = (
            f"{self.capacity.blocks * BLOCK:,} tokens in {size:,.0f} MiB"
            f"{f' on each of {chips} chips' * (chips > 1)}; a context of {self.capacity.context:,}"
        )
        self._transformer = transformer
        self._model = LanguageModel(architecture, settings.dtype, self.capacity, runtime)
        self._most_drafted = settings.draft_tokens
        self._most_requests = most_waiting + self.capacity.rows[-1]
        self._metrics = metrics
        self._guard = guard
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._open: dict[int, tuple[Completion, LoadedWeights]] = {}
        self._arrivals: list[tuple[schedule.Stream, bool]] = []
        self._dropped_weights: list[int] = []
        self._closed: DecoderError | None = None
        self._schedule = Schedule()
        self._cache: Caches | None = None
        self._shown: object = None
        self._shares: dict[Gauge, int] = {}
        self.thread = threading.Thread(target=self._loop, name="completer", daemon=True)

    def start(self) -> None:
        """Compiles every program, and takes the cache's memory."""
        self._model.compile()
        self._cache = self._model.new_cache()
        log.info("cache: %s", self.description)
        self.thread.start()

    def load(self, prefix: str | None) -> LoadedWeights:
        """Random weights for None. It may overlap anything else."""
        tokenizer = self._transformer.tokenizer_at(prefix)
        arrays = self._model.put(self._transformer.parts_at(prefix))
        loaded = LoadedWeights(next(self._numbers), arrays, tokenizer)
        weakref.finalize(loaded, self._dropped_weights.append, loaded.number)
        return loaded

    @property
    def is_full(self) -> bool:
        return len(self._open) >= self._most_requests

    def submit(
        self,
        weights: LoadedWeights,
        requests: Sequence[Request],
        on_token: Callable[[], object] = lambda: None,
        is_urgent: bool = False,
    ) -> list[Completion]:
        """Takes all of them or none. Raises BadInputError and OverloadedError.

        Urgent ones go before all that wait, however many those are.
        """
        if len(requests) > _MOST_IN_A_CALL:
            raise BadInputError(f"one call may ask for {_MOST_IN_A_CALL:,} completions at most")
        architecture, context = self._transformer.architecture, self.capacity.context
        limits = [request.room(architecture.vocabulary, context) for request in requests]
        completions = [
            Completion(request, weights.tokenizer, limit, on_token)
            for request, limit in zip(requests, limits, strict=True)
        ]
        streams = [
            schedule.new_stream(
                next(self._numbers), weights.number, r.prompt, r.scored_from, r.cache_salt
            )
            for r in requests
        ]
        with self._changed:
            if self._closed:
                raise type(self._closed)(str(self._closed))
            # A call that is larger than the queue is taken when it has it to itself.
            is_over = self._open and len(self._open) + len(requests) > self._most_requests
            if is_over and not is_urgent:
                raise OverloadedError("the queue is full")
            self._open |= {s.key: (c, weights) for s, c in zip(streams, completions, strict=True)}
            self._arrivals += [(stream, is_urgent) for stream in streams]
            self._changed.notify()
        return completions

    def close(self, reason: DecoderError | None = None) -> None:
        """Fails every open completion. It returns even if the device is frozen."""
        with self._changed:
            self._closed = self._closed or reason or StoppedError("stopped")
            self._changed.notify()
            abandoned = list(self._open.values())
            self._share({})
        for completion, _ in abandoned:
            _end(completion, self._closed)
        if self.thread.is_alive() and self.thread is not threading.current_thread():
            self.thread.join(_WIND_DOWN_SECONDS)

    def _loop(self) -> None:
        while self._gather():
            try:
                if self._schedule.streams:
                    with self._guard():
                        self._turn()
            except Exception as error:
                log.error("a step failed: %s", error, exc_info=not isinstance(error, DecoderError))
                # The failed run has used the cache up. Those that still wait have lost nothing.
                for stream in self._schedule.streams:
                    if stream.blocks or not any(each.blocks for each in self._schedule.streams):
                        _end(self._open[stream.key][0], error)
                self._cache, self._schedule = None, schedule.emptied(self._schedule)
        self._cache = None
        self._open.clear()

    def _gather(self) -> bool:
        """Takes in who has come and gone, and waits if nobody is left. False once it is closed."""
        with self._changed:
            if gone := {key for key, (c, _) in self._open.items() if c.ended.done()}:
                self._arrivals = [each for each in self._arrivals if each[0].key not in gone]
                self._schedule = schedule.without(self._schedule, gone)
                self._open = {key: each for key, each in self._open.items() if key not in gone}
            while self._dropped_weights:
                self._schedule = schedule.forget(self._schedule, [self._dropped_weights.pop()])
            if not (self._open or self._closed):
                self._show()
                self._changed.wait(_LOOK_UP_SECONDS)
            for arrival in self._arrivals:
                self._schedule = schedule.joined(self._schedule, *arrival)
            self._arrivals = []
            return not self._closed

    def _turn(self) -> None:
        before = self._schedule.streams
        self._schedule, passes = schedule.plan(self._schedule, self.capacity)
        for old, new in zip(before[: self.capacity.rows[-1]], self._schedule.streams, strict=False):
            if new.blocks and not (completion := self._open[new.key][0]).admitted_at:
                completion.admitted_at = time.monotonic()
            if old.blocks and not new.blocks:
                self._metrics.streams_put_back.inc()
        self._show()
        outcomes: dict[int, Advance] = {}
        for each in passes:
            run = {"copy": self._copy, "chunk": self._read}.get(each.kind, self._continue)
            outcomes |= run(each)
        self._schedule = schedule.after(self._schedule, outcomes)

    def _taken_cache(self) -> Caches:
        cache, self._cache = self._cache or self._model.new_cache(), None
        return cache

    def _copy(self, copy: Pass) -> dict[int, Advance]:
        (row,) = copy.rows
        target = row.blocks[row.start // BLOCK]
        self._cache = self._model.copy(self._taken_cache(), copy.source, target)
        return {row.key: Advance(row.start + len(row.tokens))}

    def _run(self, each: Pass) -> tuple[LoadedWeights, Array]:
        weights, cache = self._open[each.rows[0].key][1], self._taken_cache()
        if each.kind == "step":
            self._cache, hidden = self._model.step(weights.arrays, cache, each.rows)
        else:
            self._cache, hidden = self._model.prefill(weights.arrays, cache, each.rows[0])
        for row in each.rows:
            if (completion := self._open[row.key][0]).reused is None:
                completion.reused = row.start
                self._metrics.tokens.labels("prompt").inc(len(completion.request.prompt))
                self._metrics.tokens.labels("reused").inc(row.start)
        return weights, hidden

    def _read(self, chunk: Pass) -> dict[int, Advance]:
        weights, hidden = self._run(chunk)
        (row,), end = chunk.rows, weights.tokenizer.vocabulary.eos
        completion, done = self._open[row.key][0], row.start + len(row.tokens)
        request = completion.request
        first = (request.scored_from or len(request.prompt)) + len(completion.prompt_tokens)
        positions = range(first, min(done + 1, len(request.prompt)))
        if draws := [Draw(request, position, request.prompt[position]) for position in positions]:
            tokens = self._model.choose(weights.arrays, hidden, draws, end, first - 1 - row.start)
            completion.prompt_tokens += tokens
            try:
                for token in tokens:
                    require_finite(token)
            except ModelError as error:
                _end(completion, error)
        else:
            self._model.wait(hidden)
        return {row.key: Advance(done)}

    def _continue(self, each: Pass) -> dict[int, Advance]:
        weights, hidden = self._run(each)
        draws = [draw for row in each.rows for draw in self._draws(row)]
        end = weights.tokenizer.vocabulary.eos
        chosen = iter(self._model.choose(weights.arrays, hidden, draws, end))
        outcomes = {}
        for row in each.rows:
            completion, draft = self._open[row.key][0], row.tokens[1:]
            tokens = list(itertools.islice(chosen, len(row.tokens)))
            # Each token is what a plain step would have chosen, as far as the draft was right.
            right = next((n for n, id_ in enumerate(draft) if tokens[n].id != id_), len(draft))
            if draft:
                completion.drafter.learn(right)
                self._metrics.tokens.labels("drafted").inc(len(draft))
                self._metrics.tokens.labels("accepted").inc(right)
            self._deliver(completion, tokens[: right + 1])
            ids = [token.id for token in tokens[: right + 1]]
            outcomes[row.key] = Advance(row.start + len(ids), ids, self._draft(completion))
        return outcomes

    def _draws(self, row: Row) -> list[Draw]:
        completion = self._open[row.key][0]
        request = completion.request
        so_far = [*request.prompt, *completion.ids] if request.sampling.adjusts else ()
        return [Draw(request, row.start + 1 + n, -1, so_far) for n in range(len(row.tokens))]

    def _draft(self, completion: Completion) -> tuple[int, ...]:
        most = min(self._most_drafted, completion.max_tokens - len(completion.tokens) - 1)
        is_wanted = most > 0 and len(self._open) == 1 and not completion.request.sampling.adjusts
        return completion.drafter.guess(most) if is_wanted else ()

    def _deliver(self, completion: Completion, tokens: Sequence[Token]) -> None:
        now, had = time.monotonic(), len(completion.tokens)
        try:
            ending: str | Exception | None = next(filter(None, map(completion.add, tokens)), None)
        except ModelError as error:
            ending = error
        if count := len(completion.tokens) - had:
            self._metrics.tokens.labels("generated").inc(count)
            timer = self._metrics.time_between_tokens if had else self._metrics.time_to_first_token
            for _ in range(count):
                timer.observe((now - completion.last_at) / count)
            completion.last_at = now
        if ending:
            _end(completion, ending)
        else:
            completion.on_token()

    def _show(self) -> None:
        streams, kept = self._schedule.streams, self._schedule.kept
        state = [stream.blocks for stream in streams], len(kept)
        if state != self._shown:
            self._shown, used = state, schedule.blocks_in_use(streams)
            running = sum(bool(stream.blocks) for stream in streams)
            spare = len(set(kept.values()) - used)
            by_state, blocks = self._metrics.streams.labels, self._metrics.cache_blocks.labels
            self._share(
                {
                    by_state("running"): running,
                    by_state("waiting"): len(streams) - running,
                    blocks("used"): len(used),
                    blocks("kept"): spare,
                    blocks("free"): self.capacity.blocks - len(used) - spare,
                }
            )

    def _share(self, shares: dict[Gauge, int]) -> None:
        """The gauges add up all the models of a process, and one that is closed has no share."""
        with self._changed:
            shares = {} if self._closed else shares
            for gauge in shares.keys() | self._shares.keys():
                gauge.inc(shares.get(gauge, 0) - self._shares.get(gauge, 0))
            self._shares = shares


def _end(completion: Completion, ending: str | BaseException) -> None:
    # Its caller may have cancelled it just now.
    with contextlib.suppress(InvalidStateError):
        if isinstance(ending, str):
            completion.ended.set_result(ending)
        else:
            completion.ended.set_exception(ending)
