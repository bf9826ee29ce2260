"""The scheduler's promises, on a cache that holds in each place the tokens that led up to it."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from predictor.language import schedule
from predictor.language.architecture import BLOCK
from predictor.language.schedule import Advance, Schedule
from predictor.language.settings import Capacity


def next_token(weights, tokens):
    return (weights + len(tokens) // 5 + tokens[-1]) % 2


class World:
    """Runs passes as the model would, and fails if one reads anything but its own stream."""

    def __init__(self, capacity):
        self.capacity, self.state, self.cache = capacity, Schedule(), {}
        self.keys, self.ends, self.scored, self.finished = itertools.count(), {}, {}, []
        self.computed = 0

    def add(self, prompt, more, weights=0, scored_from=None, is_urgent=False):
        key = next(self.keys)
        self.ends[key] = len(prompt) + more
        if scored_from:
            self.scored[key] = set(range(scored_from - 1, len(prompt) - 1))
        stream = schedule.new_stream(key, weights, prompt, scored_from)
        self.state = schedule.joined(self.state, stream, is_urgent)
        return key

    def turn(self, draft=()):
        given = self.state
        copy = given._replace(kept=dict(given.kept))
        self.state, passes = schedule.plan(given, self.capacity)
        assert given == copy and schedule.plan(given, self.capacity) == (self.state, passes)
        self._check(passes)
        streams, outcomes = {each.key: each for each in self.state.streams}, {}
        for each in passes:
            for row in each.rows:
                outcomes[row.key] = self._run(each, row, streams[row.key], draft)
        self.state = schedule.after(self.state, outcomes)
        ended = [s.key for s in self.state.streams if len(s.tokens) >= self.ends[s.key]]
        assert not any(self.scored.get(key) for key in ended)
        self.state, self.finished = schedule.without(self.state, ended), self.finished + ended
        return passes

    def _check(self, passes):
        streams, capacity = self.state.streams, self.capacity
        running = [each for each in streams if each.blocks]
        assert list(streams[: len(running)]) == running and len(running) <= capacity.rows[-1]
        assert bool(passes) == bool(streams)
        blocks = [*schedule.blocks_in_use(streams), *self.state.kept.values()]
        assert all(0 <= block < capacity.blocks for block in blocks)
        chunks = [each.rows[0] for each in passes if each.kind == "chunk"]
        assert len(chunks) <= 1 and all(len(row.tokens) <= capacity.chunks[-1] for row in chunks)
        stepped = {r.key for each in passes if each.kind in ("step", "draft") for r in each.rows}
        assert stepped >= {each.key for each in running if not each.unread}

    def _run(self, each, row, stream, draft):
        assert each.weights == stream.weights
        tokens = stream.tokens[: row.start] + row.tokens
        assert len(tokens) <= self.capacity.context
        if each.kind == "copy":
            target = row.blocks[row.start // BLOCK]
            for nth in range(BLOCK):
                self.cache[target, nth] = self.cache.get((each.source, nth))
        for position in range(len(tokens)):
            place = row.blocks[position // BLOCK], position % BLOCK
            content = hash((each.weights, tokens[: position + 1]))
            if position >= row.start and each.kind != "copy":
                self.cache[place], self.computed = content, self.computed + 1
            assert self.cache[place] == content
        if each.kind == "chunk":
            self.scored.get(row.key, set()).difference_update(range(row.start, len(tokens)))
        if each.kind in ("copy", "chunk"):
            return Advance(len(tokens))
        chosen = []
        for end in range(row.start + 1, len(tokens) + 1):
            chosen.append(next_token(each.weights, tokens[:end]))
            if tokens[end : end + 1] != (chosen[-1],):
                break
        return Advance(row.start + len(chosen), chosen, draft)

    def drain(self):
        for _ in range(5000):
            if not self.turn():
                return
        raise AssertionError("some stream never ends")


def capacity(blocks=8, rows=4):
    return Capacity(blocks, min(blocks, 4) * BLOCK, (1, rows), (8, 32, 128))


def prompt(length, turning_at=0):
    """Prompts are alike up to where they turn, so that they share blocks."""
    return [0] * min(turning_at, length) + [1] * max(length - turning_at, 0)


ARRIVAL = st.tuples(
    st.just("add"),
    *(st.integers(1, 250), st.sampled_from([0, 64, 100, 300]), st.integers(1, 140)),
    *(st.integers(0, 1), st.none() | st.integers(1, 200), st.booleans()),
)
TURNS = st.tuples(st.just("turns"), st.integers(1, 30), st.lists(st.integers(0, 1), max_size=7))
OTHERS = st.tuples(st.sampled_from(["leave", "forget", "lose"]), st.integers(0, 8))


@settings(max_examples=120)
@given(st.integers(1, 9), st.integers(2, 5), st.lists(ARRIVAL | TURNS | OTHERS, max_size=16))
def test_no_stream_is_corrupted_starved_or_over_the_budget(blocks, rows, events):
    world = World(capacity(blocks, rows))
    context, left = world.capacity.context, set()
    for kind, *values in events:
        if kind == "add":
            length, turning_at, more, *rest = values
            length = min(length, context - 1)
            world.add(prompt(length, turning_at), min(more, context - length), *rest)
        elif kind == "turns":
            for _ in range(values[0]):
                world.turn(tuple(values[1]))
        elif kind == "leave":
            left |= {each.key for each in world.state.streams} & set(values)
            world.state = schedule.without(world.state, values)
        elif kind == "lose":
            world.state, world.cache = schedule.emptied(world.state), {}
        else:
            world.state = schedule.forget(world.state, [values[0] % 2])
    world.drain()
    assert set(world.finished) == set(world.ends) - left


def test_a_shared_prefix_is_computed_once_even_by_streams_that_come_together():
    world = World(capacity(16))
    for _ in range(4):
        world.add(prompt(193), 1)
    world.drain()
    assert world.computed < 2 * 193
    before = world.computed
    world.add(prompt(193), 1)
    world.drain()
    assert world.computed == before + 1


@pytest.mark.parametrize("first_length", [110, 200])
@pytest.mark.parametrize(("alike", "computed"), [(100, 24), (70, 56), (30, 96)])
def test_a_prefix_is_reused_to_within_eight_tokens(first_length, alike, computed):
    world = World(capacity(16))
    world.add(prompt(first_length, 100), 1)
    world.drain()
    before = world.computed
    world.add([0] * alike + [2] * (120 - alike), 1)
    world.drain()
    assert world.computed - before == computed


def test_other_weights_share_nothing_and_forgotten_ones_keep_nothing():
    world = World(capacity(16))
    for weights in (0, 1):
        world.add(prompt(193), 1, weights)
        world.drain()
    assert world.computed == 2 * 193
    assert [each.weights for each in schedule.forget(world.state, [0]).kept] == [1] * 3


def test_the_prefix_that_was_used_last_goes_last():
    world = World(capacity(3))
    for turning_at in (0, 10, 0, 20):
        world.add(prompt(65, turning_at), 1)
        world.drain()
    before = world.computed
    world.add(prompt(65, 0), 1)
    world.drain()
    assert world.computed == before + 1


def test_a_short_prompt_need_not_wait_for_a_long_one():
    world = World(Capacity(40, 2048, (1, 4), (8, 32, 128)))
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
        waited |= {each.key for each in world.state.streams if not each.blocks}
    assert waited == {young} and world.finished == [old, young]
