"""Carries out the scheduler's steps on the device, and hands their tokens to the completions.

On an accelerator it is one step ahead. It starts a step's layers on tokens that are still on the
device, hands out the tokens of the step before while those layers run, and only then says how to
sample. So penalties and grammars see every earlier token, and the device does not wait.
"""

import dataclasses
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from heartbeat.errors import DecoderError
from heartbeat.metrics import Metrics
from predictor.backends.base import Array
from predictor.generation.adapters import BatchAdapters, Factors
from predictor.generation.completion import Completion, require_finite
from predictor.generation.constraints import banned_tokens
from predictor.generation.model_runner import Caches, ModelRunner, Sampled
from predictor.generation.placement import PlacedWeights
from predictor.generation.priority import PriorityScheduler
from predictor.generation.requests import Token
from predictor.generation.sampling import Draw
from predictor.generation.scheduler import Row, Step, Stream
from predictor.layers.causal_lm import CausalLM
from predictor.text.tokenizer import Tokenizer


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


class OpenRequest(NamedTuple):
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


class Stepper:
    """It owns the cache. Only the engine's thread uses it."""

    def __init__(
        self,
        model: CausalLM,
        runner: ModelRunner,
        scheduler: PriorityScheduler,
        requests: Mapping[Stream, OpenRequest],
        metrics: Metrics,
        most_drafted: int,
        plans_ahead: bool,
    ) -> None:
        """`requests` is the engine's own table, and holds every stream that a step may have."""
        self._model = model
        self._runner = runner
        self._scheduler = scheduler
        self._open = requests
        self._metrics = metrics
        self._most_drafted = most_drafted
        self._plans_ahead = plans_ahead
        self._may_guess = False
        self._cache: Caches | None = runner.new_cache()
        self._adapters = runner.new_adapter_pool() if model.adapter_slots else None
        self._unfetched: dict[int, _SampledBatch] = {}
        """The batches of the last step, by their `Stream.batch`."""
        self._is_ahead = False
        """Whether the scheduler has already been told of those batches."""

    @property
    def unfetched(self) -> list[Stream]:
        """The streams whose newest tokens are still on the device."""
        return [each.row.stream for batch in self._unfetched.values() for each in batch.rows]

    def clear(self) -> None:
        """Drops all that is on the device. The next step makes a new cache."""
        self._cache, self._adapters, self._unfetched = None, None, {}

    def run(self, step: Step, may_guess: bool) -> None:
        """Carries a plan out. With `may_guess`, streams draft tokens for the next one."""
        self._may_guess = may_guess
        for stream in step.started:
            completion = self._open[stream].completion
            completion.admitted_at = completion.admitted_at or time.monotonic()
        if step.put_back:
            self._metrics.streams_put_back.inc(len(step.put_back))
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
        # A penalty depends on the tokens before it, which a step does not know of a draft.
        is_wanted = most > 0 and self._may_guess and not completion.request.sampling.adjusts
        return completion.drafter.guess(most) if is_wanted else ()


def _draws_to_score(row: Row, completion: Completion) -> list[Draw]:
    """The prompt's tokens that the row lets us score."""
    request, end = completion.request, row.start + len(row.tokens)
    unscored = (request.scored_from or len(request.prompt)) + len(completion.prompt_tokens)
    positions = range(unscored, min(end + 1, len(request.prompt)))
    return [Draw(request, position, request.prompt[position]) for position in positions]
