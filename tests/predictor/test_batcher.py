"""The batcher, without a server or TensorFlow."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from heartbeat.errors import BadInputError, StoppedError
from heartbeat.metrics import Metrics
from predictor.batching import Batcher, BatchSettings, DeadlineError, OverloadedError
from predictor.batching.merge import same_answer
from tests.processes import PATIENCE, wait_for

RANDOM = np.random.default_rng(0)


class Rig:
    """A batcher with one thread, which can be held so that requests queue up together."""

    def __init__(self, function, **settings):
        self.function, self.shapes = function, []
        self._held, self._release = threading.Event(), threading.Event()
        settings = BatchSettings(**{"threads": 1, **settings})
        self.registry = CollectorRegistry()
        self.batcher = Batcher(self._run, settings, registry=self.registry)

    @property
    def state(self):
        (family,) = self.registry.restricted_registry(["decoder_batching"]).collect()
        (sample,) = family.samples
        return sample.labels["state"], sample.labels["reason"]

    def _run(self, feeds):
        if "hold" in feeds:
            self._held.set()
            assert self._release.wait(PATIENCE)
            return {}
        self.shapes.append(next(iter(feeds.values())).shape)
        return self.function(**feeds)

    def hold(self):
        self._held.clear()
        self._release.clear()
        self.batcher.submit({"hold": 0})
        assert self._held.wait(PATIENCE)
        self.shapes.clear()

    def release(self):
        self._release.set()
        self.batcher({"hold": 0}, PATIENCE)

    def burst(self, requests):
        self.hold()
        futures = [self.batcher.submit(feeds) for feeds in requests]
        self.release()
        return futures

    def check(self, requests):
        """Sends `requests` together, and requires each answer to be its solo answer."""
        for feeds, future in zip(requests, self.burst(requests), strict=True):
            answer = future.result(PATIENCE)
            for name, value in self.function(**feeds).items():
                np.testing.assert_array_equal(answer[name], value, strict=True)

    def prove(self, make=None):
        for _ in range(5):
            self.check((make or rows)(4))


def rows(count):
    return [{"x": RANDOM.random((1, 3), np.float32)} for _ in range(count)]


def double(x):
    return {"y": 2 * x}


def test_a_lone_request_runs_at_once_and_once():
    rig = Rig(double)
    assert rig.batcher({"x": [[1, 2]]})["y"].tolist() == [[2, 4]]
    assert rig.shapes == [(1, 2)]


def test_requests_are_merged_only_after_trials():
    rig = Rig(double)
    rig.check(rows(4))
    assert rig.shapes == [(1, 3)] * 4 + [(4, 3)]
    rig.prove()
    rig.check(rows(4))
    assert rig.shapes == [(4, 3)]


def test_a_batch_is_no_larger_than_allowed_and_a_large_request_runs_alone():
    rig = Rig(double, max_batch_size=4, declared_safe=True)
    rig.check([*rows(6), {"x": np.ones((9, 3), "f")}])
    assert sorted(rig.shapes) == [(2, 3), (4, 3), (9, 3)]


COUPLED = {
    "centred": lambda x: {"y": x - x.mean(0)},
    "normalised": lambda x: {"y": x / x.max()},
    "running": lambda x: {"y": x.cumsum(0)},
    "reversed": lambda x: {"y": x[::-1]},
    "scalar": lambda x: {"y": x, "loss": np.asarray(x.sum())},
    "time major": lambda x: {"y": x.T},
    "one row only": lambda x: {"y": x.reshape(1, 3)},
}


@pytest.mark.parametrize("name", COUPLED)
@pytest.mark.parametrize("alike_at_first", [False, True])
def test_rows_that_affect_each_other_are_never_merged(name, alike_at_first):
    rig = Rig(COUPLED[name])
    if alike_at_first:
        rig.prove(lambda count: rows(1) * count)
    rig.prove()
    rig.check(rows(20))
    assert set(rig.shapes) == {(1, 3)}


def embedded(x):
    return {"y": np.arange(8.0)[x]}


REPEATED = {
    "halves": (double, np.full((1, 3), 0.5, "f")),
    "zeros": (double, np.zeros((1, 3), "f")),
    "one class nearby": (lambda x: {"y": x.argmax(1)}, np.array([[3, 0, 0, 0, 0, 0]], "f")),
    "constant ids": (embedded, np.full((1, 3), 7)),
    "zero ids": (embedded, np.zeros((1, 3), np.uint8)),
    "a palindrome": (embedded, np.array([[1, 7, 1]])),
    "truths": (lambda x: {"y": ~x}, np.ones((1, 3), bool)),
    "a string": (lambda x: {"y": x + b"!"}, np.array([b"hello"], object)),
    "a text": (lambda x: {"y": x + "!"}, np.array(["hello"], object)),
    "a count of words": (
        lambda x: {"y": np.array([len(each.decode().split()) for each in x])},
        np.array(["déjà vu".encode()], object),
    ),
}


@pytest.mark.parametrize("name", REPEATED)
def test_a_load_of_one_repeated_request_is_merged_too(name):
    function, x = REPEATED[name]
    rig = Rig(function)
    assert rig.state[0] == "on trial"
    for _ in range(20):
        rig.check([{"x": x}] * 4)
    assert rig.shapes == [(4, *x.shape[1:])] and rig.state == ("merging", "")


@pytest.mark.parametrize("name", COUPLED)
def test_one_repeated_request_does_not_hide_rows_that_affect_each_other(name):
    rig = Rig(COUPLED[name])
    for _ in range(20):
        rig.check([{"x": np.full((1, 3), 0.5, "f")}] * 4)
    # A centred row is all zeros when it runs alone, so there is never anything to compare.
    assert set(rig.shapes) == {(1, 3)}
    assert rig.state[0] == ("on trial" if name == "centred" else "off")


def test_one_repeated_sequence_is_tried_with_its_own_paddings():
    def strict(ids, paddings):
        assert paddings.tolist() == [[0, 0, 1]] * len(ids)
        return masked(ids, paddings)

    rig = Rig(strict, pad_values={"ids": 0, "paddings": 1})
    request = {"ids": np.array([[9, 9, 0]]), "paddings": np.array([[0.0, 0, 1]])}
    rig.prove(lambda count: [request] * count)
    assert rig.shapes == [(4, 3)]


def test_a_function_with_one_answer_stays_on_trial_and_says_why():
    rig = Rig(lambda x: {"y": np.zeros(len(x))})
    for _ in range(65):
        rig.check(rows(2))
    assert rig.shapes == [(1, 3)] * 2
    assert rig.state == ("on trial", "no request with another answer has been found to compare")


def test_a_state_that_has_not_changed_keeps_its_series():
    rig = Rig(lambda x: {"y": np.zeros(len(x))})
    rig.check(rows(2))
    gauge, labels = Metrics.of(rig.registry).batching, ("default", *rig.state)
    series = gauge.labels(*labels)
    rig.check(rows(2))
    assert gauge.labels(*labels) is series


@pytest.mark.parametrize("error, times", [(ConnectionError, 2), (DeadlineError, 9)])
def test_a_fault_that_passes_does_not_end_the_trial(error, times):
    faults = [error] * times

    def flaky(x):
        if len(x) > 1 and faults:
            raise faults.pop()
        return double(x)

    rig = Rig(flaky)
    for _ in range(times):
        rig.check(rows(4))
    rig.prove()
    assert not faults and rig.shapes == [(4, 3)]


def test_a_capacity_that_only_large_batches_overflow_is_caught():
    rig = Rig(lambda x: {"y": x * (np.arange(len(x)) < 10)[:, None]})
    rig.prove()
    assert rig.shapes == [(4, 3)]
    rig.check(rows(30))
    assert rig.shapes[0] == (30, 3) and set(rig.shapes[1:]) == {(1, 3)}
    rig.check(rows(4))
    assert rig.shapes == [(1, 3)] * 4


def test_a_random_function_is_merged_only_if_declared_safe():
    def sample(x):
        return {"y": RANDOM.random(x.shape)}

    for declared, last in ((False, [(1, 3)] * 4), (True, [(4, 3)])):
        rig = Rig(sample, declared_safe=declared)
        for _ in range(5):
            rig.burst(rows(4))
        assert rig.shapes == last


def test_beams_go_back_to_their_rows():
    rig = Rig(lambda x: {"beams": np.repeat(x, 3, axis=0)})
    rig.prove()
    rig.check([{"x": RANDOM.random((n, 3), np.float32)} for n in (1, 3, 2)])
    assert rig.shapes == [(6, 3)]


def test_requests_merge_only_with_the_same_scalars_types_and_shapes():
    rig = Rig(lambda x, scale: {"y": x * scale}, declared_safe=True)
    kinds = [((1, 3), "f", 2), ((1, 3), "f", 3), ((1, 3), "d", 2), ((1, 4), "f", 2)] * 2
    rig.check([{"x": np.ones(s, t), "scale": np.asarray(k)} for s, t, k in kinds])
    assert rig.shapes == [(2, 3), (2, 3), (2, 3), (2, 4)]


def sequences(lengths):
    return [
        {"ids": RANDOM.integers(1, 99, (1, n)), "paddings": np.zeros((1, n), int)} for n in lengths
    ]


def masked(ids, paddings):
    kept = (ids + 1) * (1 - paddings)
    return {"sum": kept.sum(1), "running": kept.cumsum(1), "first three": kept[:, :3]}


def test_sequences_of_length_3_and_18_share_a_batch_and_keep_their_answers():
    rig = Rig(masked, pad_values={"ids": 0, "paddings": 1})
    rig.prove(lambda count: sequences([3, 18]))
    assert rig.shapes == [(2, 18)]
    rig.check(sequences([7, 4, 11]))


def test_a_wrong_pad_value_stops_padding_but_not_merging():
    rig = Rig(masked, pad_values={"ids": 0, "paddings": 0})
    rig.prove(lambda count: sequences([3, 18, 3, 18]))
    assert rig.shapes == [(2, 3), (2, 18)]
    assert rig.state[0] == "merging" and rig.state[1].startswith("only equal lengths")


def test_an_output_that_might_follow_either_of_two_feeds_is_not_guessed():
    def pair(source, target):
        return {"source": np.ones((1, source), int), "target": RANDOM.integers(9, 99, (1, target))}

    rig = Rig(lambda source, target: {"y": target * 2}, pad_values={"source": 0, "target": 0})
    rig.prove(lambda count: [pair(3, 3), pair(5, 5)])
    rig.check([pair(2, 6), pair(6, 2)])
    rig.check([pair(2, 6), pair(6, 2)])
    assert rig.shapes == [(2, 6)]


def test_one_long_request_does_not_inflate_a_batch_of_short_ones():
    rig = Rig(masked, pad_values={"ids": 0, "paddings": 1})
    rig.prove(lambda count: sequences([3, 18]))
    rig.check(sequences([3] * 40 + [20000]))
    assert (41, 20000) not in rig.shapes


def test_batches_are_filled_to_an_allowed_size():
    rig = Rig(double, max_batch_size=8, allowed_batch_sizes=(2, 8), declared_safe=True)
    for count, size in ((1, 2), (3, 8), (8, 8)):
        rig.check(rows(count))
        assert rig.shapes == [(size, 3)]


@pytest.mark.parametrize("sizes", [(8, 2), (2, 4), (0, 8), (8, 8)])
def test_allowed_sizes_must_rise_to_the_largest_batch(sizes):
    with pytest.raises(BadInputError, match="must rise"):
        BatchSettings(max_batch_size=8, allowed_batch_sizes=sizes)


@pytest.mark.parametrize("proven", [False, True])
def test_one_bad_request_fails_alone(proven):
    def picky(x):
        if (x < 0).any():
            raise ValueError("negative")
        return double(x)

    rig = Rig(picky)
    if proven:
        rig.prove()
    requests = rows(9)
    requests[4]["x"] *= -1
    futures = rig.burst(requests)
    assert [index for index, future in enumerate(futures) if future.exception(PATIENCE)] == [4]
    rig.prove()
    assert rig.shapes == [(4, 3)]


def test_a_batch_too_large_for_the_device_is_split_and_not_tried_again():
    def small(x):
        if len(x) > 10:
            raise MemoryError
        return double(x)

    rig = Rig(small, declared_safe=True)
    rig.check(rows(20))
    rig.check(rows(20))
    assert rig.shapes == [(10, 3)] * 2


def test_strings_of_any_length_share_a_batch():
    rig = Rig(lambda x: {"y": x + b"!"}, declared_safe=True)
    futures = rig.burst([{"x": [b"a\0"]}, {"x": [b"longer"]}])
    assert [future.result()["y"].tolist() for future in futures] == [[b"a\0!"], [b"longer!"]]
    assert rig.shapes == [(2,)]


def test_a_full_queue_refuses_at_once_and_withdrawn_requests_make_room():
    rig = Rig(double, max_queued_requests=3)
    rig.hold()
    futures = [rig.batcher.submit(feeds) for feeds in rows(3)]
    with pytest.raises(OverloadedError):
        rig.batcher.submit(rows(1)[0])
    assert all(future.cancel() for future in futures)
    last = rig.batcher.submit(rows(1)[0])
    rig.release()
    assert last.done() and rig.shapes == [(1, 3)]


def test_the_queue_is_bounded_in_bytes_too():
    rig = Rig(double, max_queued_bytes=1000)
    rig.hold()
    rig.batcher.submit({"x": [b"x" * 900]})
    with pytest.raises(OverloadedError):
        rig.batcher.submit({"x": [b"x" * 900]})
    rig.release()


def test_a_request_that_expires_in_the_queue_is_never_run():
    rig = Rig(double)
    rig.hold()
    late = rig.batcher.submit(rows(1)[0], timeout=0)
    with pytest.raises(DeadlineError):
        rig.batcher(rows(1)[0], timeout=0.01)
    rig.release()
    assert isinstance(late.exception(PATIENCE), DeadlineError) and not rig.shapes


def test_closing_fails_what_waits_and_ends_the_threads():
    before = set(threading.enumerate())
    rig = Rig(double)
    rig.hold()
    waiting = rig.batcher.submit(rows(1)[0])
    rig.batcher.close()
    assert isinstance(waiting.exception(0), StoppedError)
    with pytest.raises(StoppedError):
        rig.release()
    wait_for(lambda: set(threading.enumerate()) <= before)


def test_many_threads_each_get_their_own_answers():
    wrong = []

    def call(number):
        for turn in range(100):
            x = np.full((1 + turn % 3, 2), number * 1000 + turn)
            if not np.array_equal(batcher({"x": x}, PATIENCE)["y"], 2 * x):
                wrong.append(x)

    batcher = Batcher(lambda feeds: double(**feeds), registry=CollectorRegistry())
    with batcher, ThreadPoolExecutor(12) as pool:
        list(pool.map(call, range(12)))
    assert not wrong


def test_only_the_rounding_of_floats_counts_as_the_same_answer():
    logits = np.array([-1e9, 0.5, 2.0, 1e-9], "f")
    assert same_answer({"y": logits}, {"y": logits + np.float32(1e-6)})
    assert not same_answer({"y": logits}, {"y": logits + np.float32(1e-2)})
    assert not same_answer({"y": np.array([10**9])}, {"y": np.array([10**9 + 1])})
