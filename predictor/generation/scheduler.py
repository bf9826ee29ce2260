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
"""

import collections
import hashlib
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from predictor.backends.base import BLOCK_SIZE
from predictor.generation.block_pool import MATCH_UNIT, BlockPool, Prefix
from predictor.generation.capacity import Capacity


class Stream:
    """One prompt and its continuation. Only the scheduler changes it, but for `draft`."""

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
        self.caller = caller
        self.computed = 0
        """How many of its tokens are in its blocks. The last one never is."""
        self.must_compute_from = math.inf if scored_from is None else scored_from - 1
        """The hidden states from here on are wanted, so no shared block can stand in for them."""
        self.draft: Sequence[int] = ()
        """A guess at its next tokens."""
        self.blocks: list[int] = []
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

    def prefix(self, nth: int, end: float = math.inf) -> Prefix:
        """What its `nth` block holds, without the tokens from `end` on."""
        while len(self.parents) <= nth:
            self.parents.append(self.prefix(len(self.parents) - 1).digest)
        tokens = self.tokens[nth * BLOCK_SIZE : int(min((nth + 1) * BLOCK_SIZE, end))]
        return Prefix.of(self.weights, self.parents[nth], tokens)


class Row(NamedTuple):
    """Tokens of one stream to compute. Any beyond the stream's own are its draft."""

    stream: Stream
    start: int
    tokens: Sequence[int]


class Step(NamedTuple):
    copies: list[tuple[int, int]]
    """Blocks to copy first, from one to another."""
    batches: list[list[Row]]
    """One for each set of weights. Rows of one token come first."""
    started: list[Stream]
    put_back: list[Stream]


class Scheduler:
    """Not thread-safe. After `plan`, each row that was computed is reported to `advance`."""

    def __init__(self, capacity: Capacity) -> None:
        self.pool = BlockPool(capacity.blocks)
        self.running: dict[Stream, None] = {}
        """In the order in which they started."""
        self._capacity = capacity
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

    def remove(self, stream: Stream) -> None:
        if stream in self.running:
            self._stop(stream)
            return
        del self._waiting[stream.caller][stream]
        if not self._waiting[stream.caller]:
            del self._waiting[stream.caller]

    def clear_cache(self) -> None:
        """After the loss of all that the cache held. Running streams start again."""
        for stream in reversed(list(self.running)):
            self._put_back(stream)
        self.pool = BlockPool(self._capacity.blocks)

    def plan(self) -> Step:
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
            rows += self._read(readers, self._capacity.batch_sizes[-1] - len(rows), step)
        elif len(rows) < self._capacity.drafting_size:
            rows = self._with_drafts(rows)
        batches = collections.defaultdict(list)
        for row in sorted(rows, key=lambda row: len(row.tokens) > 1):
            batches[row.stream.weights].append(row)
        step.batches.extend(batches.values())
        return step

    def advance(self, stream: Stream, computed: int, new_tokens: Sequence[int] = ()) -> None:
        """The stream's blocks now hold its first `computed` tokens."""
        stream.tokens += new_tokens
        for nth in range(stream.computed // BLOCK_SIZE, computed // BLOCK_SIZE):
            self.pool.remember(stream.blocks[nth], stream.prefix(nth))
        stream.computed = computed
        # What has been scored need not be computed again if the stream is put back.
        stream.must_compute_from = (
            math.inf if new_tokens else max(stream.must_compute_from, computed)
        )

    def _grow(self, step: Step) -> None:
        """Gives a block to each running stream whose last token has none."""
        for stream in [s for s in self.running if len(s.tokens) > len(s.blocks) * BLOCK_SIZE]:
            while stream.blocks and not self.pool.free:
                step.put_back.append(self._put_back(self._victim()))
            if stream.blocks:
                stream.blocks.append(self.pool.allocate())

    def _start_waiting(self, step: Step) -> None:
        while self._waiting:
            counts = self._running_by_caller
            # At most `len(counts)` callers have a stream running, so the rest need no look.
            caller = min(itertools.islice(self._waiting, len(counts) + 1), key=counts.__getitem__)
            stream = next(iter(self._waiting[caller]))
            while not self._has_room(stream):
                if max(counts.values()) <= counts[caller] + 1:
                    return
                step.put_back.append(self._put_back(self._victim()))
            self._waiting.move_to_end(caller)
            self.remove(stream)
            self.running[stream] = None
            counts[caller] += 1
            self._share_blocks(stream)
            while len(stream.blocks) * BLOCK_SIZE < len(stream.tokens):
                stream.blocks.append(self.pool.allocate())
            step.started.append(stream)

    def _has_room(self, stream: Stream) -> bool:
        if len(self.running) >= self._capacity.streams:
            return False
        in_use = sum(self.pool.references[block] > 0 for block in self._known_blocks(stream))
        needed = math.ceil(len(stream.tokens) / BLOCK_SIZE) - in_use
        # Each running stream is left a spare block, or the new one would soon be put back.
        return self.pool.free - needed >= len(self.running)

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
            self.pool.remember(stream.blocks[nth], stream.prefix(nth, stream.computed))
        # The end of a prefix is of no use without its start, so the end is the first to go.
        for block in reversed(stream.blocks):
            self.pool.release(block)
        stream.blocks, stream.computed, stream.draft = [], 0, ()
        del self.running[stream]
        self._running_by_caller[stream.caller] -= 1
        if not self._running_by_caller[stream.caller]:
            del self._running_by_caller[stream.caller]

    def _known_blocks(self, stream: Stream) -> list[int]:
        """The full blocks of the pool that hold the stream's next tokens."""
        places = range(stream.computed // BLOCK_SIZE, stream.reusable // BLOCK_SIZE)
        found = (self.pool.find(stream.prefix(nth)) for nth in places)
        return list(itertools.takewhile(lambda block: block is not None, found))  # type: ignore[arg-type]

    def _share_blocks(self, stream: Stream) -> None:
        if not (known := self._known_blocks(stream)):
            return
        replaced = slice(stream.computed // BLOCK_SIZE, stream.computed // BLOCK_SIZE + len(known))
        for block in known:
            self.pool.acquire(block)
        for block in stream.blocks[replaced]:
            self.pool.release(block)
        stream.blocks[replaced] = known
        stream.computed = replaced.stop * BLOCK_SIZE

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
            self._share_blocks(stream)
            nth = stream.computed // BLOCK_SIZE
            reusable = stream.prefix(nth, stream.reusable)
            if reusable in being_filled:
                continue
            length, source = self.pool.longest_match(reusable)
            if length - stream.computed % BLOCK_SIZE >= MATCH_UNIT:
                step.copies.append((source, stream.blocks[nth]))
                stream.computed = nth * BLOCK_SIZE + length
            start = stream.computed
            is_worth_a_wait = stream.reusable - start >= MATCH_UNIT
            if is_worth_a_wait and stream in before and before[stream].can_lend_to(stream):
                continue
            end = min(start + room, len(stream.tokens))
            rows.append(Row(stream, start, stream.tokens[start:end]))
            being_filled.update(map(stream.prefix, range(nth, end // BLOCK_SIZE)))
            room -= end - start
        return rows

    def _with_drafts(self, rows: list[Row]) -> list[Row]:
        """Drafts take the room that a small step leaves, within the blocks that a stream has."""
        room, longer = self._capacity.drafting_size - len(rows), []
        for stream, start, tokens in rows:
            limit = min(len(stream.blocks) * BLOCK_SIZE, self._capacity.context)
            draft = stream.draft[: max(min(room, limit - len(stream.tokens)), 0)]
            longer.append(Row(stream, start, [*tokens, *draft]))
            room -= len(draft)
        return longer
