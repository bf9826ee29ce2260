"""Decides what runs in each turn, and which blocks of the cache hold what. Pure functions.

Streams get blocks in the order of their arrival, so those that have any come first. When the
running ones outgrow the cache, the youngest gives its blocks back and waits to be computed again.
The oldest is never put back, and always fits, so every stream ends.

A full block is known by its weights and by every token up to its end. It is shared by all streams
with that prefix, and kept after them until its room is needed. A stream's last block is kept too,
however full. A stream that agrees with only the start of a kept block goes on from a copy of it.
"""

import array
import hashlib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from predictor.language.architecture import BLOCK
from predictor.language.settings import Capacity

# Part of a block is reused in runs of this many tokens. Fewer would save less than a chunk, and
# would let a caller find out another's prompt a token at a time.
_RUN = 8
_RUN_BYTES = _RUN * array.array("i").itemsize


class Prefix(NamedTuple):
    """What a block holds."""

    weights: int
    before: bytes
    """The hash of the tokens in the blocks before it."""
    content: bytes
    """Its own tokens."""


class Stream(NamedTuple):
    key: int
    weights: int
    tokens: tuple[int, ...]
    """The prompt and its continuation. The last is never in the cache yet."""
    prefixes: tuple[Prefix, ...]
    """Of each full block of `tokens`."""
    must_compute_from: float = math.inf
    """The hidden states from here on are wanted, so no shared block can stand in for them."""
    draft: tuple[int, ...] = ()
    """A guess at the next tokens."""
    blocks: tuple[int, ...] = ()
    done: int = 0
    """How many of its tokens are in its blocks."""
    salt: bytes = b""

    @property
    def unread(self) -> int:
        """What must be prefilled before it can take a step."""
        return len(self.tokens) - 1 - self.done

    @property
    def most_reused(self) -> int:
        return int(min(len(self.tokens) - 1, self.must_compute_from))


class Schedule(NamedTuple):
    streams: tuple[Stream, ...] = ()
    kept: Mapping[Prefix, int] = {}
    """The block of each known prefix. The first is the first to go."""
    turn: int = 0


class Row(NamedTuple):
    """Tokens of one stream to compute."""

    key: int
    start: int
    tokens: tuple[int, ...]
    blocks: tuple[int, ...]


class Pass(NamedTuple):
    """A chunk of a prompt, a step of some streams, a check of a draft, or a copy of a block."""

    kind: str
    weights: int
    rows: Sequence[Row]
    source: int = -1
    """For a copy, the block that already holds the tokens of its row."""


def new_stream(
    key: int, weights: int, prompt: Sequence[int], scored_from: int | None, salt: str = ""
) -> Stream:
    first = math.inf if scored_from is None else scored_from - 1
    digest = hashlib.sha512(salt.encode(errors="surrogatepass")).digest()
    return _extended(Stream(key, weights, (), (), first, salt=digest), prompt)


def joined(schedule: Schedule, stream: Stream, is_urgent: bool = False) -> Schedule:
    streams = schedule.streams
    at = sum(bool(each.blocks) for each in streams) if is_urgent else len(streams)
    return schedule._replace(streams=(*streams[:at], stream, *streams[at:]))


def plan(schedule: Schedule, capacity: Capacity) -> tuple[Schedule, list[Pass]]:
    """The passes of one turn, in order: at most a copy and a chunk, and then each next token."""
    streams, kept = _with_blocks(schedule, capacity)
    running = list(itertools.takewhile(lambda stream: stream.blocks, streams))
    passes, ready = [], [stream for stream in running if not stream.unread]
    if unread := [stream for stream in running if stream.unread]:
        # By turns, so that a short prompt need not wait for a long one, nor a long one for ever.
        stream = min(unread, key=lambda each: each.unread) if schedule.turn % 2 else unread[0]
        size, source = _longest_match(stream, kept)
        if size >= _RUN:
            passes.append(Pass("copy", stream.weights, [_row(stream, size)], source))
            stream = stream._replace(done=stream.done + size)
        if size := _chunk_size(stream.unread, capacity.chunks):
            passes.append(Pass("chunk", stream.weights, [_row(stream, size)]))
        if size == stream.unread:
            ready.append(stream._replace(done=stream.done + size))
    if len(running) == 1 and not passes and (draft := _draft_that_fits(running[0], capacity)):
        row = _row(running[0], 1)
        passes.append(Pass("draft", running[0].weights, [row._replace(tokens=row.tokens + draft)]))
    else:
        for weights in dict.fromkeys(stream.weights for stream in ready):
            rows = [_row(stream, 1) for stream in ready if stream.weights == weights]
            passes.append(Pass("step", weights, rows))
    return Schedule(tuple(streams), kept, schedule.turn + 1), passes


class Advance(NamedTuple):
    """What a turn did for one stream."""

    done: int
    tokens: Sequence[int] = ()
    draft: tuple[int, ...] = ()


def after(schedule: Schedule, outcomes: Mapping[int, Advance]) -> Schedule:
    streams, filled = list(schedule.streams), {}
    for index, stream in enumerate(streams):
        if outcome := outcomes.get(stream.key):
            stream = _extended(stream, outcome.tokens)
            for nth in range(stream.done // BLOCK, outcome.done // BLOCK):
                filled[stream.prefixes[nth]] = stream.blocks[nth]
            wanted = max(stream.must_compute_from, outcome.done)
            streams[index] = stream._replace(
                done=outcome.done,
                draft=outcome.draft,
                must_compute_from=math.inf if outcome.tokens else wanted,
            )
    new = {prefix: block for prefix, block in filled.items() if prefix not in schedule.kept}
    kept = {**schedule.kept, **new} if new else schedule.kept
    return Schedule(tuple(streams), kept, schedule.turn)


def without(schedule: Schedule, keys: Collection[int]) -> Schedule:
    gone = [stream for stream in schedule.streams if stream.key in keys]
    streams = tuple(stream for stream in schedule.streams if stream.key not in keys)
    kept = dict(schedule.kept)
    for stream in gone:
        if stream.done % BLOCK >= _RUN:
            nth = stream.done // BLOCK
            kept.setdefault(_prefix(stream, nth, stream.done), stream.blocks[nth])
    return Schedule(streams, _touched(kept, gone), schedule.turn)


def emptied(schedule: Schedule) -> Schedule:
    """After the loss of all that the cache held."""
    streams = tuple(stream._replace(blocks=(), done=0, draft=()) for stream in schedule.streams)
    return Schedule(streams, {}, schedule.turn)


def forget(schedule: Schedule, weights: Collection[int]) -> Schedule:
    """Drops the prefixes that were computed with these weights."""
    kept = {each: block for each, block in schedule.kept.items() if each.weights not in weights}
    return schedule._replace(kept=kept)


def blocks_in_use(streams: Sequence[Stream]) -> set[int]:
    return set().union(*(stream.blocks for stream in streams))


def _with_blocks(
    schedule: Schedule, capacity: Capacity
) -> tuple[list[Stream], Mapping[Prefix, int]]:
    streams, kept = list(schedule.streams), schedule.kept
    count = sum(1 for _ in itertools.takewhile(lambda stream: stream.blocks, streams))
    running = [_sharing(stream, kept) if stream.unread else stream for stream in streams[:count]]
    if any(map(_lacking, running)) or count < min(len(streams), capacity.rows[-1]):

        def room(others: Sequence[Stream]) -> int:
            return capacity.blocks - len(blocks_in_use(others)) - sum(map(_lacking, others))

        while room(running) < 0:
            kept = _touched(kept, running[-1:])
            youngest = running.pop()
            streams[len(running)] = youngest._replace(blocks=(), done=0, draft=())
        for stream in streams[count : capacity.rows[-1]] if len(running) == count else ():
            stream = _sharing(stream, kept)
            # A spare block for each of the others, or it would soon be put back.
            if room([*running, stream]) < len(running):
                break
            running.append(stream)
        running, kept = _allocated(running, kept, capacity)
    return [*running, *streams[len(running) :]], kept


def _allocated(
    running: Sequence[Stream], kept: Mapping[Prefix, int], capacity: Capacity
) -> tuple[list[Stream], Mapping[Prefix, int]]:
    if not any(map(_lacking, running)):
        return list(running), kept
    used, known = blocks_in_use(running), set(kept.values())
    empty = (block for block in range(capacity.blocks) if block not in known)
    free: Iterator[int] = (b for b in itertools.chain(empty, kept.values()) if b not in used)
    grown = [s._replace(blocks=(*s.blocks, *itertools.islice(free, _lacking(s)))) for s in running]
    taken = blocks_in_use(grown) - used
    return grown, {prefix: block for prefix, block in kept.items() if block not in taken}


def _lacking(stream: Stream) -> int:
    return math.ceil(len(stream.tokens) / BLOCK) - len(stream.blocks)


def _sharing(stream: Stream, kept: Mapping[Prefix, int]) -> Stream:
    """With the known blocks that come next in place of its own."""
    first, last = stream.done // BLOCK, stream.most_reused // BLOCK
    found = [kept[p] for p in itertools.takewhile(kept.__contains__, stream.prefixes[first:last])]
    if not found:
        return stream
    end = first + len(found)
    blocks = (*stream.blocks[:first], *found, *stream.blocks[end:])
    return stream._replace(blocks=blocks, done=end * BLOCK)


def _longest_match(stream: Stream, kept: Mapping[Prefix, int]) -> tuple[int, int]:
    """The most of its next tokens that one kept block holds, and that block."""
    own = _prefix(stream, stream.done // BLOCK, stream.most_reused)
    starts = [own.content[:end] for end in range(_RUN_BYTES, len(own.content) + 1, _RUN_BYTES)]
    matches = (
        (_RUN * sum(map(other.content.startswith, starts)), block)
        for other, block in kept.items()
        if other.before == own.before and other.weights == own.weights
    )
    length, block = max(matches, default=(0, -1))
    return length - stream.done % BLOCK, block


def _touched(kept: Mapping[Prefix, int], streams: Sequence[Stream]) -> Mapping[Prefix, int]:
    """Their prefixes become the last to go, and of each the end goes before the start."""
    touched = dict(kept)
    for stream in streams:
        for prefix in filter(kept.__contains__, reversed(stream.prefixes)):
            touched[prefix] = touched.pop(prefix)
    return touched


def _extended(stream: Stream, more: Sequence[int]) -> Stream:
    stream = stream._replace(tokens=(*stream.tokens, *more))
    for nth in range(len(stream.prefixes), len(stream.tokens) // BLOCK):
        prefix = _prefix(stream, nth, len(stream.tokens))
        stream = stream._replace(prefixes=(*stream.prefixes, prefix))
    return stream


def _prefix(stream: Stream, nth: int, end: int) -> Prefix:
    """Of its `nth` block, without the tokens from `end` on."""
    tokens, before = stream.tokens[nth * BLOCK : min((nth + 1) * BLOCK, end)], stream.salt
    if nth:
        last = stream.prefixes[nth - 1]
        before = hashlib.sha256(last.before + last.content).digest()
    return Prefix(stream.weights, before, array.array("i", tokens).tobytes())


def _chunk_size(unread: int, sizes: Sequence[int]) -> int:
    """Padding costs as much as tokens do, so a size is taken only if they half fill it."""
    return min(unread, max(size for size in sizes if size == sizes[0] or 2 * unread > size))


def _draft_that_fits(stream: Stream, capacity: Capacity) -> tuple[int, ...]:
    room = min(len(stream.blocks) * BLOCK, capacity.context) - len(stream.tokens)
    return stream.draft[: max(min(room, capacity.chunks[0] - 1), 0)]


def _row(stream: Stream, size: int) -> Row:
    tokens = stream.tokens[stream.done : stream.done + size]
    return Row(stream.key, stream.done, tokens, stream.blocks)
