"""The scheduler's promises, on a cache that holds in each place the tokens that led up to it."""

import collections

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from predictor.backends.base import BLOCK_SIZE
from predictor.generation.capacity import Capacity
from predictor.generation.scheduler import Scheduler, Stream


def next_token(weights, tokens):
    return (weights + len(tokens) // 5 + tokens[-1]) % 2


class World:
    """Runs steps as the model would, and fails if a row reads anything but its own stream."""

    def __init__(self, capacity):
        self.capacity, self.scheduler, self.cache = capacity, Scheduler(capacity), {}
        self.ends, self.salts, self.unscored, self.finished = {}, {}, {}, []
        self.computed = 0

    def add(self, prompt, more, weights=0, scored_from=None, is_urgent=False, caller=0, salt=""):
        stream = Stream(prompt, weights, caller, salt, scored_from)
        self.ends[stream], self.salts[stream] = len(prompt) + more, salt
        self.unscored[stream] = set(range((scored_from or len(prompt)) - 1, len(prompt) - 1))
        stream.is_draft_forced = caller == 1
        self.scheduler.add(stream, is_urgent)
        return stream

    def remove(self, stream):
        self.scheduler.remove(stream)
        del self.ends[stream]

    def turn(self, draft=()):
        oldest = next(iter(self.scheduler.running), None)
        step = self.scheduler.plan()
        assert oldest not in step.put_back
        self._check(step)
        return self.run(step, draft)

    def run(self, step, draft=()):
        for source, target in step.copies:
            for nth in range(BLOCK_SIZE):
                self.cache[target, nth] = self.cache.get((source, nth))
        for rows in step.batches:
            # A batch is stored as a whole before any of its tokens attends.
            for row in rows:
                for group in range(len(self.capacity.windows)):
                    self.cache.update(self._contents(row, group)[row.start :])
            for row in rows:
                for group, window in enumerate(self.capacity.windows):
                    first = max(row.start - window + 1, 0) if window else 0
                    assert first // BLOCK_SIZE >= row.stream.tables[group].passed
                    seen = self._contents(row, group)[first:]
                    assert all(self.cache[place] == content for place, content in seen)
                self._advance(row, draft)
        for stream in [each for each, end in self.ends.items() if len(each.tokens) >= end]:
            assert not self.unscored[stream]
            self.remove(stream)
            self.finished.append(stream)
        return step.batches

    def held(self):
        tables = (table for stream in self.ends for table in stream.tables)
        return collections.Counter(b for each in tables for b in each.blocks[each.passed :])

    def _check(self, step):
        running, pool = self.scheduler.running, self.scheduler.pool
        assert bool(step.batches) == bool(self.ends) and len(running) <= self.capacity.streams
        held = self.held()
        for stream in running:
            for table, most in zip(stream.tables, self.capacity.most_held, strict=True):
                assert len(table.blocks) - table.passed <= most
        assert pool.references == [held[block] for block in range(self.capacity.blocks)]
        assert pool.free == self.capacity.blocks - len(held) and 0 <= pool.kept <= pool.free
        rows = [row for batch in step.batches for row in batch]
        assert sum(len(row.tokens) for row in rows) <= self.capacity.batch_sizes[-1]
        assert all(row.tokens for row in rows)
        stepping = {each for each in running if each.computed + 1 == len(each.tokens)}
        assert stepping <= {row.stream for row in rows} <= running.keys()
        for batch in step.batches:
            assert len({row.stream.weights for row in batch}) == 1
            assert sorted(batch, key=lambda row: len(row.tokens) > 1) == batch

    def _contents(self, row, group):
        stream, content, found = row.stream, (self.salts[row.stream], group), []
        blocks = stream.tables[group].blocks
        for position, token in enumerate([*stream.tokens[: row.start], *row.tokens]):
            content = hash((stream.weights, content, token))
            found.append(((blocks[position // BLOCK_SIZE], position % BLOCK_SIZE), content))
        assert len(found) <= self.capacity.context
        return found

    def _advance(self, row, draft):
        stream, tokens = row.stream, [*row.stream.tokens[: row.start], *row.tokens]
        self.computed += len(row.tokens)
        self.unscored[stream] -= set(range(row.start, len(tokens)))
        chosen = []
        for end in range(len(stream.tokens), len(tokens) + 1):
            chosen.append(next_token(stream.weights, tokens[:end]))
            if tokens[end : end + 1] != chosen[-1:]:
                break
        computed = len(stream.tokens) + len(chosen) - 1 if chosen else len(tokens)
        self.scheduler.advance(stream, computed, chosen)
        if chosen:
            stream.draft = draft
        for table, window in zip(stream.tables, self.capacity.windows, strict=True):
            assert not window or computed - table.passed * BLOCK_SIZE < window + BLOCK_SIZE

    def drain(self):
        for _ in range(5000):
            if not self.turn():
                return
        raise AssertionError("some stream never ends")

    def cost_of(self, prompt, **options):
        """How many tokens are computed to answer it."""
        before = self.computed
        self.add(prompt, 1, **options)
        self.drain()
        return self.computed - before


def capacity(blocks=8, streams=4, window=None):
    return Capacity(blocks, min(blocks, 4) * BLOCK_SIZE, streams, (1, 8, 32, 128), (window,))


def mixed(windows, context=1024, spare=0, streams=4, largest=128):
    """Without spare blocks, it has just room for one stream that fills the context."""
    sizes = context, streams, (1, 8, 32, largest), windows
    return Capacity(Capacity(0, *sizes).blocks_for(context) + spare, *sizes)


def prompt(length, turning_at=0):
    """Prompts are alike up to where they turn, so that they share blocks."""
    return [0] * min(turning_at, length) + [1] * max(length - turning_at, 0)


ARRIVAL = st.tuples(
    st.just("add"),
    *(st.integers(1, 250), st.sampled_from([0, 64, 100, 300]), st.integers(1, 140)),
    *(st.integers(0, 1), st.none() | st.integers(1, 200), st.booleans()),
    *(st.integers(0, 2), st.sampled_from(["", "", "salt"])),
)
TURNS = st.tuples(st.just("turns"), st.integers(1, 30), st.lists(st.integers(0, 1), max_size=7))
WINDOW = st.none() | st.sampled_from([1, 20, 64, 65, 66, 130])
OTHERS = st.tuples(st.sampled_from(["leave", "forget", "lose"]), st.integers(0, 8))


@settings(max_examples=200)
@given(
    st.integers(1, 9), st.integers(2, 5), WINDOW, st.lists(ARRIVAL | TURNS | OTHERS, max_size=16)
)
def test_no_stream_is_corrupted_starved_or_over_the_budget(blocks, streams, window, events):
    play(World(capacity(blocks, streams, window)), events)


@settings(max_examples=150)
@given(
    st.lists(WINDOW, min_size=1, max_size=3).flatmap(lambda some: st.permutations([None, *some])),
    *(st.integers(0, 24), st.integers(2, 5), st.sampled_from([40, 128])),
    st.lists(ARRIVAL | TURNS | OTHERS, max_size=16),
)
def test_nor_is_one_whose_layers_mix_windows(windows, spare, streams, largest, events):
    play(World(mixed(tuple(windows), 512, spare, streams, largest)), events, stretch=2)


def play(world, events, stretch=1):
    context = world.capacity.context
    for kind, *values in events:
        if kind == "add":
            length, turning_at, more, *rest = values
            length = min(stretch * length, context - 1)
            world.add(prompt(length, turning_at), min(more, context - length), *rest)
        elif kind == "turns":
            for _ in range(values[0]):
                world.turn(tuple(values[1]))
        elif kind == "leave":
            for stream in list(world.ends)[values[0] :][:1]:
                world.remove(stream)
        elif kind == "lose":
            world.scheduler.clear_cache()
            world.cache = {}
        else:
            world.scheduler.pool.forget(values[0] % 2)
    world.drain()
    assert not world.ends


def test_a_shared_prefix_is_computed_once_even_by_streams_that_come_together():
    world = World(capacity(16))
    for _ in range(4):
        world.add(prompt(193), 1)
    world.drain()
    assert world.computed < 2 * 193
    assert world.cost_of(prompt(193)) == 1


@pytest.mark.parametrize("first_length", [110, 200])
@pytest.mark.parametrize(("alike", "computed"), [(100, 24), (70, 56), (30, 96)])
def test_a_prefix_is_reused_to_within_eight_tokens(first_length, alike, computed):
    world = World(capacity(16))
    world.cost_of(prompt(first_length, 100))
    assert world.cost_of([0] * alike + [2] * (120 - alike)) == computed


def test_other_weights_share_nothing_and_forgotten_ones_keep_nothing():
    world = World(capacity(16))
    assert [world.cost_of(prompt(193), weights=each) for each in (0, 1)] == [193, 193]
    world.scheduler.pool.forget(0)
    assert [world.cost_of(prompt(193), weights=each) for each in (0, 1)] == [193, 1]


@pytest.mark.parametrize("length", [41, 193])
def test_a_prefix_is_reused_only_within_its_salt(length):
    world = World(capacity(16))
    costs = [world.cost_of(prompt(length), salt=salt) for salt in ("a", "b", "", "a")]
    assert costs == [length, length, length, 1]


def test_the_prefix_that_was_used_last_goes_last():
    world = World(capacity(3))
    for turning_at in (0, 10, 0, 20):
        world.cost_of(prompt(65, turning_at))
    assert world.cost_of(prompt(65, 0)) == 1


def test_pieces_of_several_prompts_go_in_one_batch_with_the_steps_of_others():
    world = World(capacity(16))
    world.add(prompt(5), 9)
    world.turn()
    for turning_at in (1, 2, 3):
        world.add(prompt(50, turning_at), 1)
    (rows,) = world.turn()
    assert [len(row.tokens) for row in rows] == [1, 50, 50, 27]


def test_a_short_prompt_need_not_wait_for_a_long_one():
    world = World(Capacity(40, 2048, 4, (1, 8, 32, 128)))
    long, short = world.add(prompt(2000), 1), world.add(prompt(9, 3), 1)
    world.turn(), world.turn()
    assert world.finished == [short]
    world.drain()
    assert world.finished == [short, long]


def test_when_the_cache_is_full_the_youngest_is_put_back():
    world = World(capacity(4))
    old, young = (world.add(prompt(60, turning_at), 150) for turning_at in (1, 2))
    waited = set()
    while world.turn():
        waited |= {each for each in world.ends if not each.tables}
    assert waited == {young} and world.finished == [old, young]


@pytest.mark.parametrize("blocks", [7, 64], ids=["short of blocks", "short of places"])
def test_a_caller_with_many_streams_makes_room_for_another_at_once(blocks):
    world = World(capacity(blocks))
    for _ in range(64):
        world.add(prompt(5), 50, caller="many")
    world.turn()
    other = world.add(prompt(9, 3), 1, caller="one")
    world.turn()
    assert world.finished == [other]


def test_streams_that_outgrow_the_cache_together_fit_if_their_windows_do():
    put_back = {}
    for window in (None, 64):
        world = World(Capacity(8, 512, 3, (1, 8, 32, 128), (window,)))
        for turning_at in (1, 2, 3):
            world.add(prompt(5, turning_at), 500)
        world.drain()
        put_back[window] = world.computed > 3 * 505
    assert put_back == {None: True, 64: False}


def test_a_prefix_is_reused_if_only_its_last_window_is_left():
    world = World(Capacity(8, 512, 2, (1, 8, 32, 128), (100,)))
    assert world.cost_of(prompt(449)) == 449
    # This takes the blocks that were given up first.
    world.cost_of(prompt(300, 9))
    assert world.scheduler.pool.find(Stream(prompt(449), 0, 0).prefix(0)) is None
    assert world.cost_of(prompt(449)) == 1


def test_a_long_prompt_never_holds_all_the_blocks_of_its_windowed_layers():
    world = World(mixed((100, 100, 100, None)))
    assert world.capacity.blocks == 16 + 3 * 5
    assert world.cost_of(prompt(1020)) == 1020
    assert world.cost_of(prompt(1020)) == 4


def test_long_prompts_that_come_together_share_their_blocks_as_their_windows_slide():
    world = World(mixed((100, 100, None), spare=60))
    for _ in range(3):
        world.add(prompt(961), 1)
    world.drain()
    assert world.computed == 961 + 2


def test_a_prefix_is_computed_again_if_only_its_full_layers_are_left():
    world = World(mixed((100, None)))
    world.cost_of(prompt(1000))
    assert world.scheduler.pool.find(Stream(prompt(1000), 0, 0).prefix(3, group=1)) is not None
    assert world.cost_of(prompt(257)) == 257


@pytest.mark.parametrize(
    "is_forced, draft, tokens", [(False, 3, 16), (True, 1, 32), (True, 3, 32), (True, 7, 128)]
)
def test_forced_tokens_take_a_larger_batch_if_they_fill_it(is_forced, draft, tokens):
    world = World(Capacity(64, 256, 16, (1, 4, 16, 32, 128)))
    for turning_at in range(16):
        world.add(prompt(4, turning_at), 50).is_draft_forced = is_forced
    world.turn([0] * draft)
    (rows,) = world.turn()
    assert sum(len(row.tokens) for row in rows) == tokens
