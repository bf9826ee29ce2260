"""Requests before scoring, on the cache of test_scheduler.py, which checks all that a row reads."""

from hypothesis import given, settings
from hypothesis import strategies as st

from predictor.generation.capacity import Capacity
from predictor.generation.priority import PriorityScheduler
from predictor.generation.scheduler import Stream
from tests.predictor.generation.test_scheduler import World


class SharedWorld(World):
    def __init__(self, blocks, windows=(None,), context=None):
        super().__init__(Capacity(blocks, context or 64 * blocks, 4, (1, 4, 32, 128), windows))
        self.scheduler = PriorityScheduler(self.capacity)

    def new(self, length, more, is_background):
        first = 2 + len(self.salts)
        stream = Stream([first] * length, int(is_background), is_background)
        stream.is_background = is_background
        self.ends[stream], self.salts[stream], self.unscored[stream] = length + more, "", set()
        self.scheduler.add(stream)
        return stream

    def _check(self, step):
        pool, held = self.scheduler.pool, self.held()
        assert pool.free == pool.size - len(held)
        assert len({row.stream.is_background for rows in step.batches for row in rows}) <= 1

    def turn(self):
        """Whose step it was, and its size."""
        # Here the oldest stream may be put back, for a request.
        step = self.scheduler.plan()
        self._check(step)
        self.run(step)
        rows = [row for batch in step.batches for row in batch]
        return bool(rows) and rows[0].stream.is_background, sum(len(row.tokens) for row in rows)


def test_a_request_starts_at_once_though_scoring_has_every_place_and_block():
    world = SharedWorld(blocks=12)
    for _ in range(8):
        world.new(100, 200, True)
    assert [world.turn() for _ in range(2)] == [(True, 128)] * 2
    request = world.new(600, 1, False)
    assert [world.turn() for _ in range(5)] == [(False, 128)] * 4 + [(False, 88)]
    assert request in world.finished


def test_a_request_whose_windows_slide_is_never_put_back_for_scoring():
    world = SharedWorld(24, (64, 64, None), 1024)
    for _ in range(8):
        world.new(100, 200, True)
    world.turn()
    request = world.new(1000, 1, False)
    assert [world.turn() for _ in range(8)] == [(False, 128)] * 7 + [(False, 104)]
    assert request in world.finished


def test_scoring_gets_a_few_short_steps_beside_requests_and_full_ones_after():
    world = SharedWorld(blocks=256)
    world.new(8000, 1, True)
    world.new(1, 60, False)
    turns = [world.turn() for _ in range(63)]
    assert [each for each in turns if each[0]] == [(True, 32)] * 3
    assert [world.turn()[1] for _ in range(66)] == [32] * 64 + [128] * 2


def test_requests_that_never_pause_do_not_stop_the_scoring():
    world = SharedWorld(blocks=64)
    scored = world.new(60, 1, True)
    for _ in range(128):
        world.new(100, 1, False)
        world.turn()
    assert scored in world.finished


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 200), st.integers(1, 50), st.booleans()), max_size=12))
def test_in_a_small_cache_every_stream_ends(streams):
    world = SharedWorld(blocks=5)
    for each in streams:
        world.new(*each)
        world.turn()
    for _ in range(2000):
        world.turn()
    assert len(world.finished) == len(streams)
