"""Streams on one cache: each gets the answer that it would get alone."""

import gc
import threading

import numpy as np
import pytest

from heartbeat.errors import BadInputError, ContextError, ModelError, OutOfMemoryError, StoppedError
from predictor.batching import OverloadedError
from predictor.engines.pjrt.runtime import Runtime
from predictor.generation.model_runner import ModelRunner
from predictor.generation.requests import Request, Sampling
from tests.language.support import checkpoint, edited, overflow, running
from tests.processes import PATIENCE, wait_for

SAMPLINGS = (
    Sampling(),
    Sampling(1.5, seed=1),
    Sampling(1.2, 20, 0.95, frequency_penalty=0.5, repetition_penalty=1.2, seed=2**63 + 9),
)


@pytest.fixture
def engine():
    with running(checkpoint(80)) as engine:
        yield engine


def requests(count, longest=150, most=60):
    random = np.random.default_rng(count)
    return [
        Request(
            random.integers(3, 310, random.integers(1, longest)).tolist(),
            int(random.integers(most // 2, most)),
            SAMPLINGS[index % len(SAMPLINGS)],
        )
        for index in range(count)
    ]


def assert_as_alone(engine, found):
    for completion in found:
        (alone,) = engine.complete(completion.request)
        assert completion.ids == alone.ids and len(alone.ids) == alone.request.max_tokens
        logprobs = [token.logprob for token in alone.tokens]
        assert [token.logprob for token in completion.tokens] == pytest.approx(logprobs, abs=1e-3)


def test_an_answer_does_not_depend_on_its_neighbours(engine):
    found = engine.complete(*requests(12))
    with running(checkpoint(80), draft_tokens=0) as other:
        assert_as_alone(other, found)


def test_in_a_full_cache_streams_wait_or_start_again_and_none_is_corrupted(engine):
    with running(checkpoint(80), cache_mib=0.15) as tight:
        assert tight.capacity.blocks == 6
        found = tight.complete(*requests(9, longest=60, most=250))
        assert tight.metric("streams_put_back_total") > 0
        with pytest.raises(ContextError, match="within --cache_mib, holds 384"):
            tight.complete(Request([5] * 380, 5))
    assert_as_alone(engine, found)


def test_a_prefix_is_reused_and_gives_the_same_answer(engine):
    prefix = requests(1)[0].prompt[:1] * 7 + list(range(3, 200))
    first, second, scored = (
        engine.complete(Request([*prefix, 9], 8, scored_from=start))[0]
        for start in (None, None, 70)
    )
    assert (first.reused, second.reused, scored.reused) == (0, 200, 64)
    assert first.ids == second.ids == scored.ids and len(scored.prompt_tokens) == len(prefix) - 69
    assert engine.metric("tokens_total", kind="reused") == 200 + 64


def test_a_prompt_that_turns_off_within_a_block_goes_on_from_a_copy_of_it(engine):
    asked = [Request([*range(3, 103), *[last] * 9], 40) for last in (5, 6, 5)]
    found = [engine.complete(request)[0] for request in asked]
    assert [each.reused for each in found] == [0, 96, 104]
    for completion in found[1:]:
        with running(checkpoint(80)) as fresh:
            assert_as_alone(fresh, [completion])


def test_a_prompt_is_read_once_for_its_loss_and_its_answer(engine):
    prompt = list(range(200, 159, -1))
    alone = engine.complete(Request(prompt, 4, cache_salt="alone"))[0]
    loss = Request([*prompt, *alone.ids], 0, scored_from=len(prompt))
    scored, answered = engine.complete(loss, Request(prompt, 4))
    assert (answered.reused, answered.ids, scored.tokens) == (40, alone.ids, [])
    right = [token.logprob for token in alone.tokens]
    assert [token.logprob for token in scored.prompt_tokens] == pytest.approx(right, abs=1e-4)


@pytest.mark.parametrize("how", [Sampling(), Sampling(0.4, seed=3)])
def test_drafts_save_steps_and_change_no_token(engine, how):
    request = Request(engine.tokenizer.encode("sea sea! " * 6), 200, how)
    (drafted,) = engine.complete(request)
    assert engine.metric("tokens_total", kind="accepted") > 10
    with running(checkpoint(80), draft_tokens=0) as plain:
        assert_as_alone(plain, [drafted])
        assert not plain.metric("tokens_total", kind="drafted")


class Pace:
    """Lets the engine's thread on by one token at a time."""

    def __init__(self):
        self.arrived, self._go = threading.Semaphore(0), threading.Semaphore(0)

    def __call__(self):
        self.arrived.release()
        assert self._go.acquire(timeout=PATIENCE)

    def wait(self):
        assert self.arrived.acquire(timeout=PATIENCE)

    def step(self):
        self._go.release()
        self.wait()

    def free(self):
        self._go.release(10_000)


def test_a_caller_who_leaves_frees_the_place_at_the_next_step(engine):
    pace, long = Pace(), Request([5], 400, SAMPLINGS[2])
    engine.submit([long], pace)
    *_, leaving, waiting = engine.submit([long] * 4)
    pace.wait()
    while not leaving.tokens:
        pace.step()
    assert not waiting.admitted_at
    leaving.ended.cancel()
    pace.step()
    had = len(leaving.tokens)
    assert waiting.admitted_at
    pace.free()
    waiting.ended.result(PATIENCE)
    assert len(leaving.tokens) == had


def test_a_stream_gets_a_token_for_each_chunk_of_anothers_prompt(engine):
    pace = Pace()
    (stream,) = engine.submit([Request([5], 99, SAMPLINGS[2])], pace)
    pace.wait()
    (long,) = engine.submit([Request(range(3, 303), 1, scored_from=1)])
    read = []
    for _ in range(3):
        pace.step()
        read.append((len(stream.tokens), len(long.prompt_tokens)))
    pace.free()
    assert read == [(2, 0), (3, 127), (4, 254)]


def test_the_queue_is_bounded_and_a_call_is_taken_whole_or_not_at_all():
    with running(checkpoint(80), most_waiting=2) as engine:
        pace, request = Pace(), Request([5], 3)
        taken = engine.submit([request] * 4, pace)
        taken += engine.submit([request])
        with pytest.raises(OverloadedError):
            engine.submit([request] * 2)
        with pytest.raises(BadInputError, match="16,384 completions at most"):
            engine.submit([request] * 16385)
        taken += engine.submit([request])
        taken += engine.submit([request], is_urgent=True)
        pace.free()
        assert [each.ended.result(PATIENCE) for each in taken] == ["length"] * 7
        wait_for(lambda: engine.metric("streams", state="running") == 0)
        assert len(engine.complete(*[request] * 9)) == 9


def test_a_call_for_many_answers_shuts_nobody_out():
    with running(checkpoint(80), most_waiting=2) as engine:
        pace = Pace()
        many = engine.submit([Request([5], 400, SAMPLINGS[2])] * 64, pace)
        pace.wait()
        (one,) = engine.submit([Request([6], 2)])
        for _ in range(16):
            pace.step()
        assert one.ended.done() and not any(each.ended.done() for each in many)
        pace.free()


def test_equal_models_share_their_compiled_programs(engine, monkeypatch):
    monkeypatch.setattr(Runtime, "compile_jax", lambda *_: pytest.fail("it compiled again"))
    with running(checkpoint(160)) as other:
        assert other.complete(Request([5], 2))[0].ids


def test_a_cache_that_the_host_has_no_room_for_is_refused():
    with (
        pytest.raises(OutOfMemoryError, match="no room for the cache"),
        running(checkpoint(80), cache_mib=2**22),
    ):
        pass


def test_weights_that_overflow_fail_their_own_streams_and_leave_no_trace(engine, tmp_path):
    bad = engine.load(edited(checkpoint(80), tmp_path / "bad", overflow))
    for _ in range(engine.capacity.blocks):
        with pytest.raises(ModelError, match="not finite"):
            engine.complete(Request(np.random.randint(3, 300, 130).tolist(), 1), weights=bad)
    found = engine.complete(*requests(4))
    with running(checkpoint(80)) as clean:
        assert_as_alone(clean, found)


def test_prefixes_go_with_their_weights(engine):
    other = engine.load(checkpoint(160))
    request = Request(range(3, 203), 4)
    (first,), (second,) = engine.complete(request), engine.complete(request, weights=other)
    assert second.reused == 0 and first.tokens != second.tokens
    wait_for(lambda: engine.metric("cache_blocks", state="kept") == 8)
    del other
    gc.collect()
    wait_for(lambda: engine.metric("cache_blocks", state="kept") == 4)


def test_the_gauges_add_up_the_models_that_are_loaded(engine):
    def blocks():
        return [engine.metric("cache_blocks", state=state) for state in ("used", "kept", "free")]

    size = engine.capacity.blocks
    with running(checkpoint(160), registry=engine.registry) as other:
        engine.complete(Request(range(3, 68), 1))
        other.complete(Request(range(3, 132), 1))
        wait_for(lambda: blocks() == [0, 3, 2 * size - 3])
    assert blocks() == [0, 1, size - 1]


def test_a_failed_step_fails_those_in_it_and_the_rest_go_on(engine, monkeypatch):
    real, calls = ModelRunner.forward, []

    def fail_once(self, weights, cache, rows, *rest):
        result = real(self, weights, cache, rows, *rest)
        calls.append(len(rows))
        if calls.count(4) == 1 and len(rows) == 4:
            raise OutOfMemoryError("no room")
        return result

    monkeypatch.setattr(ModelRunner, "forward", fail_once)
    found = engine.submit(requests(6))
    failures = [each.ended.exception(PATIENCE) for each in found]
    assert list(map(type, failures)) == [OutOfMemoryError] * 4 + [type(None)] * 2
    assert_as_alone(engine, found[4:])


def test_closing_ends_every_stream(engine):
    pace = Pace()
    found = engine.submit([Request([5], 400)] * 6, pace)
    pace.wait()
    engine.engine.close()
    pace.free()
    assert all(isinstance(each.ended.exception(0), StoppedError) for each in found)
    with pytest.raises(StoppedError):
        engine.complete(Request([5], 1))
