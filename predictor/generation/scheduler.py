"""Decides which tokens each step computes, and which blocks of the cache each stream has.

A step gives a token to every running stream that has read its prompt, and fills the rest of the
batch with pieces of prompts. The scheduler does no I/O and has no clock, so the same calls always
give the same plans. Its work for a step follows the number of streams, and not their lengths.

Callers share the places and the blocks. The next stream to start is that of the caller with the
fewest running, and takes a place from a caller with at least two more if it must. When running
streams outgrow the cache, the caller with the most gives one up. A stream that is put back in
either way is computed again later. The oldest running stream is never put back, and always fits,
so every stream ends.

A full block is shared by all streams with the same weights, salt and tokens up to its end, and is
kept after them until its room is needed. A stream's last block is kept too, however full. A stream
that agrees with only the start of a kept block goes on from a copy of it.

A block holds the keys and values of one group of layers, and a stream has a table of blocks for
each group. A group with a sliding window gives up the blocks that the window has passed, and a
later stream needs only a window's blocks of it to go on from a prefix. Where there are several
groups, the windowed ones take a long prompt's blocks as it is read, so it never needs them all at
once.
"""

import collections
import dataclasses
import hashlib
import heapq
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from predictor.backends.base import BLOCK_SIZE
from predictor.generation.block_pool import MATCH_UNIT, BlockPool, Prefix
from predictor.generation.capacity import Capacity, fit


@dataclasses.dataclass(slots=True)
class Table:
    """A stream's blocks for one group of layers."""

    blocks: list[int] = dataclasses.field(default_factory=list)
    passed: int = 0
    """How many of the first it has given up. Their numbers in `blocks` mean nothing."""


class Stream:
    """One prompt and its continuation.

    Only the scheduler changes it, but for its draft and its last token. That token may be a
    negative stand-in while the device is still choosing it.
    """

    def __init__(
        self,
        prompt: Iterable[int],
        weights: int,
        caller: Hashable,
        salt: str = "",
        scored_from: int | None = None,
        is_only_read: bool = False,
    ) -> None:
        self.tokens = list(prompt)
        self.is_only_read = is_only_read
        """Whether it ends as soon as its prompt has been read."""
        self.weights = weights
        self.batch = weights
        """Streams that have this in common go in one batch, as a base and its adapters do."""
        self.needs_slot = False
        """Whether its weights are an adapter, which takes one of a few slots while it runs."""
        self.caller = caller
        self.is_background = False
        """Whether it gives way to a server's requests."""
        self.computed = 0
        """How many of its tokens are in its blocks. The last one never is."""
        self.must_compute_from = math.inf if scored_from is None else scored_from - 1
        """The hidden states from here on are wanted, so no shared block can stand in for them."""
        self.draft: Sequence[int] = ()
        """A guess at its next tokens."""
        self.is_draft_forced = False
        """Whether a grammar allows nothing but its drafts."""
        self.tables: list[Table] = []
        """One for each group of layers, while it runs."""
        self.room = 0
        """The position at which its shortest table ends."""
        # The digest of a salt is longer than that of a block, so neither can pass for the other.
        self.parents = [hashlib.sha512(salt.encode(errors="surrogatepass")).digest()]

    @property
    def reusable(self) -> int:
        """How many of its first tokens may come from the cache."""
        return int(min(len(self.tokens) - 1, self.must_compute_from))

    def can_lend_to(self, other: "Stream") -> bool:
        """Whether it will soon leave all in the cache that `other` may reuse."""
        return (
            self.is_only_read
            and (self.weights, self.parents[0]) == (other.weights, other.parents[0])
            and self.tokens[: other.reusable] == other.tokens[: other.reusable]
        )

    def prefix(self, nth: int, end: float = math.inf, group: int = 0) -> Prefix:
        """What its `nth` block holds, without the tokens from `end` on."""
        while len(self.parents) <= nth:
            self.parents.append(self.prefix(len(self.parents) - 1).digest)
        tokens = self.tokens[nth * BLOCK_SIZE : int(min((nth + 1) * BLOCK_SIZE, end))]
        return Prefix.of(self.weights, self.parents[nth], tokens, group)


class Row(NamedTuple):
    """Tokens of one stream to compute. Any beyond the stream's own are its draft."""

    stream: Stream
    start: int
    tokens: Sequence[int]


class Step(NamedTuple):
    copies: list[tuple[int, int]]
    """Blocks to copy first, from one to another."""
    batches: list[list[Row]]
    """One for each value of `Stream.batch`. Rows of one token come first."""
    started: list[Stream]
    put_back: list[Stream]


class _Known(NamedTuple):
    """Full blocks in the pool that a stream can go on from."""

    end: int
    """How many blocks into the stream they take it."""
    runs: list[list[int]]
    """For each group, those that it needs, which are the last before `end`."""


class Scheduler:
    """Not thread-safe. After `plan`, each row that was computed is reported to `advance`."""

    def __init__(self, capacity: Capacity, adapter_slots: int = 0) -> None:
        self._adapter_slots = adapter_slots
        self.pool = BlockPool(capacity.blocks)
        self.running: dict[Stream, None] = {}
        """In the order in which they started."""
        self._capacity = capacity
        self._groups = range(len(capacity.windows))
        self._windowed = [group for group in self._groups if capacity.windows[group]]
        self._running_by_caller: collections.Counter[Hashable] = collections.Counter()
        self._waiting: collections.OrderedDict[Hashable, collections.OrderedDict[Stream, None]]
        self._waiting = collections.OrderedDict()
        self._steps = 0

    def add(self, stream: Stream, first: bool = False) -> None:
        """With `first`, the stream goes before all that wait."""
        queue = self._waiting.setdefault(stream.caller, collections.OrderedDict())
        queue[stream] = None
        if first:
            queue.move_to_end(stream, last=False)
            self._waiting.move_to_end(stream.caller, last=False)

    @property
    def has_streams(self) -> bool:
        return bool(self.running or self._waiting)

    @property
    def is_reading(self) -> bool:
        """Whether any stream waits for a place, or for its prompt to be read."""
        return bool(self._waiting) or any(s.computed + 1 < len(s.tokens) for s in self.running)

    @property
    def blocks_wanted(self) -> int:
        """The next plan lacks no block if this many are free."""
        capacity, groups = self._capacity, len(self._groups)
        places = capacity.streams - len(self.running)
        queues = (itertools.islice(each, places) for each in self._waiting.values())
        sizes = (capacity.blocks_for(len(s.tokens)) + groups for s in itertools.chain(*queues))
        sliding = sum(capacity.most_held[group] for group in self._windowed)
        readers = sum(map(_reads_beyond_its_room, self.running))
        return (
            2 * groups * len(self.running) + sliding * readers + sum(heapq.nlargest(places, sizes))
        )

    def make_room(self, blocks: int) -> list[Stream]:
        """Puts streams back until that many blocks are free, or none is running."""
        put_back = []
        while self.running and self.pool.free < blocks:
            put_back.append(self._put_back(self._victim()))
        return put_back

    def remove(self, stream: Stream) -> None:
        """Nothing happens if it is not here."""
        if stream in self.running:
            self._stop(stream)
        elif stream in self._waiting.get(stream.caller, ()):
            del self._waiting[stream.caller][stream]
            if not self._waiting[stream.caller]:
                del self._waiting[stream.caller]

    def clear_cache(self) -> None:
        """After the loss of all that the cache held. Running streams start again."""
        for stream in reversed(list(self.running)):
            self._put_back(stream)
        self.pool = BlockPool(self._capacity.blocks)

    def plan(self, most_tokens: int | None = None) -> Step:
        """With `most_tokens`, prompts fill the batch only up to that size."""
        step = Step([], [], [], [])
        self._steps += 1
        self._grow(step)
        if not step.put_back:
            self._start_waiting(step)
        rows, readers = [], []
        for stream in self.running:
            if (start := stream.computed) + 1 == len(stream.tokens):
                rows.append(Row(stream, start, stream.tokens[start:]))
            else:
                readers.append(stream)
        if readers:
            size = min(most_tokens or math.inf, self._capacity.batch_sizes[-1])
            rows += self._read(readers, max(int(size) - len(rows), 0), step)
        if any(row.stream.draft for row in rows):
            rows = self._with_drafts(rows, may_guess=not readers)
        batches = collections.defaultdict(list)
        for row in sorted(rows, key=lambda row: len(row.tokens) > 1):
            batches[row.stream.batch].append(row)
        step.batches.extend(batches.values())
        return step

    def advance(self, stream: Stream, computed: int, new_tokens: Sequence[int] = ()) -> None:
        """The stream's blocks now hold its first `computed` tokens."""
        stream.tokens += new_tokens
        for nth in range(stream.computed // BLOCK_SIZE, computed // BLOCK_SIZE):
            self._remember(stream, nth, computed)
        stream.computed = computed
        self._pass(stream)
        # What has been scored need not be computed again if the stream is put back.
        stream.must_compute_from = (
            math.inf if new_tokens else max(stream.must_compute_from, computed)
        )

    def _remember(self, stream: Stream, nth: int, end: int) -> None:
        for group, table in enumerate(stream.tables):
            self.pool.remember(table.blocks[nth], stream.prefix(nth, end, group))

    def _pass(self, stream: Stream) -> None:
        """Gives up the blocks that no later token of the stream attends to."""
        for group in self._windowed:
            first = self._capacity.first_block_seen(group, stream.computed)
            self._give_up(stream.tables[group], first)

    def _give_up(self, table: Table, end: int) -> None:
        for block in table.blocks[table.passed : end]:
            self.pool.release(block)
        table.blocks += [0] * (end - len(table.blocks))
        table.passed = end

    def _grow(self, step: Step) -> None:
        """Gives blocks to each running stream whose last token has none."""
        for stream in [s for s in self.running if len(s.tokens) > s.room]:
            if stream.tables and _reads_beyond_its_room(stream):
                self._share_blocks(stream)
                self._pass(stream)
            wanted = sum(self._table_lengths(stream, stream.computed))
            missing = wanted - sum(len(table.blocks) for table in stream.tables)
            while stream.tables and self.pool.free < missing:
                step.put_back.append(self._put_back(self._victim()))
            if stream.tables:
                self._allocate(stream)

    def _table_lengths(self, stream: Stream, computed: int) -> list[int]:
        """How long each of its tables should be, to go on from that many tokens."""
        capacity, whole = self._capacity, math.ceil(len(stream.tokens) / BLOCK_SIZE)
        return [
            min(whole, capacity.first_block_seen(group, computed) + most)
            for group, most in enumerate(capacity.most_held)
        ]

    def _allocate(self, stream: Stream) -> None:
        lengths = self._table_lengths(stream, stream.computed)
        for table, length in zip(stream.tables, lengths, strict=True):
            table.blocks += [self.pool.allocate() for _ in range(len(table.blocks), length)]
        stream.room = min(lengths) * BLOCK_SIZE

    def _start_waiting(self, step: Step) -> None:
        while self._waiting:
            counts = self._running_by_caller
            # At most `len(counts)` callers have a stream running, so the rest need no look.
            caller = min(itertools.islice(self._waiting, len(counts) + 1), key=counts.__getitem__)
            stream = next(iter(self._waiting[caller]))
            while not self._has_room(stream):
                if max(counts.values(), default=0) <= counts[caller] + 1:
                    return
                step.put_back.append(self._put_back(self._victim()))
            self._waiting.move_to_end(caller)
            self.remove(stream)
            self.running[stream] = None
            counts[caller] += 1
            stream.tables = [Table() for _ in self._groups]
            self._share_blocks(stream)
            self._allocate(stream)
            step.started.append(stream)

    def _has_room(self, stream: Stream) -> bool:
        if len(self.running) >= self._capacity.streams:
            return False
        if stream.needs_slot:
            adapters = {each.weights for each in (*self.running, stream) if each.needs_slot}
            if len(adapters) > self._adapter_slots:
                return False
        end, runs = self._known_blocks(stream)
        needed = sum(length - end for length in self._table_lengths(stream, end * BLOCK_SIZE))
        needed += sum(not self.pool.references[block] for run in runs for block in run)
        # Each running table is left a spare block, or the new stream would soon be put back.
        return self.pool.free - needed >= len(self.running) * len(self._groups)

    def _victim(self) -> Stream:
        """The youngest stream of the callers that have the most running."""
        counts = self._running_by_caller
        most = max(counts.values())
        return next(stream for stream in reversed(self.running) if counts[stream.caller] == most)

    def _put_back(self, stream: Stream) -> Stream:
        self._stop(stream)
        self.add(stream, first=True)
        return stream

    def _stop(self, stream: Stream) -> None:
        nth, rest = divmod(stream.computed, BLOCK_SIZE)
        if rest >= MATCH_UNIT:
            self._remember(stream, nth, stream.computed)
        # The end of a prefix is of no use without its start, so the end is the first to go.
        held = (enumerate(table.blocks[table.passed :], table.passed) for table in stream.tables)
        for _, block in sorted(itertools.chain(*held), reverse=True):
            self.pool.release(block)
        stream.tables, stream.room, stream.computed, stream.draft = [], 0, 0, ()
        del self.running[stream]
        self._running_by_caller[stream.caller] -= 1
        if not self._running_by_caller[stream.caller]:
            del self._running_by_caller[stream.caller]

    def _known_blocks(self, stream: Stream) -> _Known:
        """Those that take the stream furthest. A window may skip blocks that are gone."""
        start, end = stream.computed // BLOCK_SIZE, stream.reusable // BLOCK_SIZE
        # A stream that has blocks for its whole prompt only exchanges them, one after another.
        skipping = self._windowed if stream.room < len(stream.tokens) else []
        runs: list[list[int]] = [[] for _ in self._groups]
        for group, run in enumerate(runs):
            if group not in skipping:
                run += self._find(stream, group, range(start, end))
                end = start + len(run)
        while True:
            for group in skipping:
                first = max(self._capacity.first_block_seen(group, end * BLOCK_SIZE), start)
                runs[group] = self._find(stream, group, reversed(range(first, end)))[::-1]
                if len(runs[group]) < end - first:
                    end -= len(runs[group]) + 1
                    break
            else:
                return _Known(end, [run[: end - start] for run in runs])

    def _find(self, stream: Stream, group: int, places: Iterable[int]) -> list[int]:
        """The pool's blocks for these places in a table, as far as the first that it lacks."""
        found = []
        for nth in places:
            if (block := self.pool.find(stream.prefix(nth, group=group))) is None:
                break
            found.append(block)
        return found

    def _share_blocks(self, stream: Stream) -> None:
        start, (end, runs) = stream.computed // BLOCK_SIZE, self._known_blocks(stream)
        if end == start:
            return
        for table, run in zip(stream.tables, runs, strict=True):
            for block in run:
                self.pool.acquire(block)
            if (first := end - len(run)) > start:
                self._give_up(table, first)
            for block in table.blocks[first:end]:
                self.pool.release(block)
            table.blocks[first:end] = run
        stream.computed = end * BLOCK_SIZE

    def _read(self, readers: list[Stream], room: int, step: Step) -> list[Row]:
        """Pieces of prompts, of `room` tokens in all."""
        # The requests for one example come together, such as that for its loss and for its answer.
        before = {later: earlier for earlier, later in itertools.pairwise(readers)}
        # By turns, so that a short prompt need not wait for a long one, nor a long one for ever.
        if self._steps % 2:
            readers.sort(key=lambda stream: len(stream.tokens) - stream.computed)
        rows: list[Row] = []
        being_filled: set[Prefix] = set()
        for stream in readers:
            if not room:
                break
            # Any other stream has shared what it could when it was given its next blocks.
            if stream.room >= len(stream.tokens):
                self._share_blocks(stream)
            nth = stream.computed // BLOCK_SIZE
            reusable = stream.prefix(nth, stream.reusable)
            if reusable in being_filled:
                continue
            matches = [self.pool.longest_match(reusable._replace(group=g)) for g in self._groups]
            length = min(length for length, _ in matches)
            if length - stream.computed % BLOCK_SIZE >= MATCH_UNIT:
                for (_, source), table in zip(matches, stream.tables, strict=True):
                    step.copies.append((source, table.blocks[nth]))
                stream.computed = nth * BLOCK_SIZE + length
            start = stream.computed
            is_worth_a_wait = stream.reusable - start >= MATCH_UNIT
            if is_worth_a_wait and stream in before and before[stream].can_lend_to(stream):
                continue
            end = min(start + room, len(stream.tokens), stream.room)
            rows.append(Row(stream, start, stream.tokens[start:end]))
            being_filled.update(map(stream.prefix, range(nth, end // BLOCK_SIZE)))
            room -= end - start
        return rows

    def _with_drafts(self, rows: list[Row], may_guess: bool) -> list[Row]:
        """Guesses take the room that a small step leaves. Forced tokens may fill a larger one."""
        capacity, drafts = self._capacity, {}
        for stream, start, tokens in rows:
            if start + len(tokens) == len(stream.tokens) and (may_guess or stream.is_draft_forced):
                limit = min(stream.room, capacity.context)
                drafts[stream] = stream.draft[: max(limit - len(stream.tokens), 0)]
        used = sum(len(row.tokens) for row in rows)
        sure = used + sum(len(draft) for stream, draft in drafts.items() if stream.is_draft_forced)
        filled = [size for size in capacity.batch_sizes if size <= sure]
        size = max(fit(used, capacity.batch_sizes), capacity.drafting_size, *filled)
        for stream in sorted(drafts, key=lambda stream: not stream.is_draft_forced):
            room = (size if stream.is_draft_forced else capacity.drafting_size) - used
            drafts[stream] = drafts[stream][: max(room, 0)]
            used += len(drafts[stream])
        return [row._replace(tokens=[*row.tokens, *drafts.get(row.stream, ())]) for row in rows]


def _reads_beyond_its_room(stream: Stream) -> bool:
    """Whether it is reading a prompt that its windowed tables do not yet reach the end of."""
    return len(stream.tokens) > max(stream.room, stream.computed + 1)
