"""The host starts a step before it has the tokens of the last, as it does on an accelerator."""

import dataclasses

import pytest

from heartbeat.errors import OutOfMemoryError
from predictor.backends import CpuBackend, backend_for
from predictor.generation.model_runner import ModelRunner
from predictor.generation.requests import Request, Sampling
from predictor.text.grammar import json_grammar
from tests.language.support import checkpoint, running
from tests.predictor.generation.test_engine import requests
from tests.processes import PATIENCE

GRAMMAR = json_grammar({"type": "array", "items": {"enum": ["the sea", 7]}, "minItems": 6})


@pytest.fixture(scope="module", autouse=True)
def programs():
    """While one engine is open, the others share its programs and need not load them."""
    with running(checkpoint(80)):
        yield


@pytest.fixture
def calls(monkeypatch):
    """For each `forward` the number of its rows, and for each wait "tokens"."""
    calls, forward, tokens = [], ModelRunner.forward, ModelRunner.tokens
    monkeypatch.setattr(ModelRunner, "forward", lambda *a: calls.append(len(a[3])) or forward(*a))
    monkeypatch.setattr(ModelRunner, "tokens", lambda *a: calls.append("tokens") or tokens(*a))
    return calls


@pytest.fixture
def ahead(monkeypatch):
    monkeypatch.setattr(CpuBackend, "plans_ahead", True)


def test_only_a_cpu_waits(calls):
    assert all(backend_for(each, "bfloat16").plans_ahead for each in ("tpu", "gpu"))
    with running(checkpoint(80), draft_tokens=0) as engine:
        engine.complete(Request([5], 3))
    assert calls == [1, "tokens"] * 3


@pytest.mark.parametrize("how", [Sampling(), Sampling(1, frequency_penalty=1)])
def test_each_step_is_started_before_the_last_is_fetched_and_none_is_wasted(ahead, calls, how):
    with running(checkpoint(80), draft_tokens=0) as engine:
        engine.complete(Request([5], 4, how), Request([6], 2, how))
    assert calls == [2, 2, "tokens", 1, "tokens", 1, "tokens", "tokens"]


def test_an_end_that_was_not_foreseen_wastes_one_token(ahead, calls):
    with running(checkpoint(80), draft_tokens=0) as engine:
        first = engine.complete(Request([5], 1))[0].ids
        calls.clear()
        stopped, _ = engine.complete(Request([5], 9, ends=first), Request([6], 4))
    assert stopped.ids == first and [each for each in calls if each != "tokens"] == [2, 2, 1, 1]


@pytest.mark.parametrize("cache_mib", [1, 0.15], ids=["roomy", "streams are put back"])
def test_no_answer_changes(monkeypatch, cache_mib):
    plain = requests(9, longest=120, most=200)
    asked = [
        *plain[:3],
        *(dataclasses.replace(each, ends=range(3, 30), min_tokens=5) for each in plain[3:6]),
        *(dataclasses.replace(each, scored_from=1) for each in plain[6:]),
        *(dataclasses.replace(each, grammar=GRAMMAR) for each in plain[:3]),
        Request(range(3, 200), 0, scored_from=1),
        Request([7, 8, 9] * 9, 90),
    ]
    found = []
    for plans_ahead in (False, True):
        monkeypatch.setattr(CpuBackend, "plans_ahead", plans_ahead)
        with running(checkpoint(80), cache_mib=cache_mib) as engine:
            other = engine.engine.submit(engine.load(checkpoint(160)), plain[:2])
            found.append([*engine.complete(*asked), *other])
            assert all(each.ended.result(PATIENCE) for each in other)
            assert cache_mib == 1 or engine.metric("streams_put_back_total")
    for waited, ahead in zip(*found, strict=True):
        assert (ahead.ids, ahead.ended.result()) == (waited.ids, waited.ended.result())
        right, own = ([t.logprob for t in c.prompt_tokens + c.tokens] for c in (waited, ahead))
        assert own == pytest.approx(right, abs=1e-3)


def test_a_prompt_is_still_read_once_for_its_loss_and_its_answer(ahead):
    prompt = list(range(200, 159, -1))
    with running(checkpoint(80)) as engine:
        loss = Request([*prompt, 5, 6], 0, scored_from=len(prompt))
        assert engine.complete(loss, Request(prompt, 4))[1].reused == 40


def test_a_failure_reaches_a_stream_whose_last_step_is_not_yet_fetched(ahead, monkeypatch):
    def fail(*_):
        monkeypatch.undo()
        raise OutOfMemoryError("no room")

    with running(checkpoint(80)) as engine:
        monkeypatch.setattr(ModelRunner, "tokens", fail)
        found = engine.submit([Request([5], 1), Request([6], 9)])
        assert {type(each.ended.exception(PATIENCE)) for each in found} == {OutOfMemoryError}
        assert len(engine.complete(Request([5], 3))[0].ids) == 3
