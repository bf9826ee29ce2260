"""Grammars, `min_tokens` and `skip_special_tokens`, on an engine with random weights."""

import json
import re
import threading

import llguidance
import numpy as np
import pytest
import sentencepiece

from heartbeat.errors import BadInputError
from predictor.generation.constraints import banned_tokens, compile_grammar
from predictor.generation.model_runner import ModelRunner
from predictor.generation.requests import Request, Sampling
from predictor.generation.scheduler import Scheduler
from predictor.text.grammar import json_grammar
from predictor.text.tokenizer import PromptSettings, Tokenizer, Vocabulary
from predictor.text.tokenizer_files import find_tokenizer
from tests.language.support import checkpoint, model_at, running
from tests.processes import PATIENCE

regex = llguidance.LLMatcher.grammar_from_regex
KEYS = "the first of the names", "another name that is long", "東京"
RIGID = json_grammar(
    {
        "type": "object",
        "properties": {key: {"type": "boolean"} for key in KEYS},
        "required": list(KEYS),
        "additionalProperties": False,
    }
)


@pytest.fixture(scope="module", autouse=True)
def programs():
    """While one engine is open, the others share its programs and need not load them."""
    with running(checkpoint(80)):
        yield


@pytest.fixture
def engine():
    weights = model_at(checkpoint(80)).architecture.random_weights()
    with running(checkpoint(80), given=weights, draft_tokens=0) as engine:
        yield engine


def request(engine, grammar, seed=0, most=200, **fields):
    how = Sampling(seed % 2, frequency_penalty=seed % 3 // 2, seed=seed)
    fields.setdefault("ends", engine.tokenizer.vocabulary.ends)
    return Request([5 + seed], most, how, grammar=grammar, **fields)


@pytest.mark.parametrize(
    "pattern", [r" ?[a-c]{2,5}(é|東京)!", r"[0-9]{1,9}", "", r"a(<\|endoftext\|>)+b?"]
)
def test_an_answer_that_ends_by_itself_matches(engine, pattern):
    found = engine.complete(*(request(engine, regex(pattern), seed) for seed in range(8)))
    whole = [each.text for each in found if each.ended.result() == "stop"]
    assert whole and all(re.fullmatch(pattern, text) for text in whole)


def test_forced_tokens_save_steps_and_change_nothing(engine, monkeypatch):
    steps, forward = [], ModelRunner.forward
    monkeypatch.setattr(ModelRunner, "forward", lambda *a: steps.append(0) or forward(*a))
    asked = [request(engine, RIGID, seed) for seed in range(4)]
    found, count = engine.complete(*asked), len(steps)
    assert all(list(json.loads(each.text)) == list(KEYS) for each in found)
    assert count < min(len(each.ids) for each in found) / 3
    monkeypatch.setattr(Scheduler, "_with_drafts", lambda self, rows, may_guess: rows)
    for fast, slow in zip(found, engine.complete(*asked), strict=True):
        assert fast.ids == slow.ids
        right = [token.logprob for token in slow.tokens]
        assert [token.logprob for token in fast.tokens] == pytest.approx(right, abs=1e-3)


def test_forced_tokens_keep_within_max_tokens(engine):
    found = engine.complete(*(request(engine, RIGID, most=most) for most in (0, 1, 5)))
    assert [(len(each.ids), each.ended.result()) for each in found] == [
        (most, "length") for most in (0, 1, 5)
    ]


def test_a_finished_grammar_ends_an_answer_that_has_no_end_token(engine):
    (found,) = engine.complete(request(engine, regex("yes|no"), ends=(), min_tokens=50))
    assert found.text in ("yes", "no") and found.ended.result() == "stop"


@pytest.mark.parametrize("grammar", [None, regex("a*")])
def test_min_tokens_puts_off_the_end(engine, grammar):
    eos = engine.tokenizer.vocabulary.eos
    how = Sampling(logit_bias={eos: 100})
    asked = [Request([5], 20, how, [eos], grammar=grammar, min_tokens=n) for n in (0, 7)]
    assert [each.ids.index(eos) for each in engine.complete(*asked)] == [0, 7]


def test_min_tokens_puts_off_a_stop_string_and_cannot_pass_max_tokens(engine):
    how = Sampling(logit_bias={engine.tokenizer.encode("a")[0]: 100})
    assert engine.complete(Request([5], 20, how, stop=["a"], min_tokens=3))[0].text == "aaa"
    with pytest.raises(BadInputError, match="min_tokens must be from 0 to 2"):
        engine.complete(Request([5], 2, min_tokens=3))


def test_special_tokens_can_be_left_out_of_the_text(engine):
    special = min(engine.tokenizer.codec.special_ids)
    how = Sampling(logit_bias={special: 100})
    shown, skipped = engine.complete(*(Request([5], 2, how, skip_special_tokens=s) for s in (0, 1)))
    assert shown.text == engine.tokenizer.decode([special] * 2)
    assert (skipped.text, skipped.ids) == ("", [special] * 2)


def test_a_bad_grammar_fails_its_own_request_alone(engine):
    bad, good = engine.submit([request(engine, "start: nothing"), Request([5], 3)])
    assert good.ended.result(PATIENCE) == "length"
    with pytest.raises(BadInputError, match="cannot be enforced"):
        bad.ended.result(PATIENCE)


def test_a_slow_grammar_holds_up_nobody_and_can_be_cancelled(engine, monkeypatch):
    may_go, name = threading.Event(), "predictor.generation.engine.compile_grammar"
    monkeypatch.setattr(name, lambda *a: may_go.wait(PATIENCE) and compile_grammar(*a))
    cancelled, slow = engine.submit([request(engine, RIGID)] * 2)
    cancelled.ended.cancel()
    assert len(engine.complete(Request([5], 9))[0].ids) == 9 and not slow.tokens
    may_go.set()
    assert slow.ended.result(PATIENCE) == "stop" and not cancelled.tokens


def test_checkpoints_with_one_tokenizer_share_a_compiled_grammar(engine):
    other = model_at(checkpoint(160)).tokenizer_at(str(checkpoint(160)))
    assert compile_grammar(RIGID, other) is compile_grammar(RIGID, engine.tokenizer)


def test_forced_text_gains_no_space_from_a_tokenizer_that_puts_one_first(tmp_path):
    lines = [f"the first of the names {n}, " + '{"is": true}' for n in range(50)]
    options = {"vocab_size": 300, "byte_fallback": True, "model_type": "bpe", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_prefix=tmp_path / "pieces", **options
    )
    found = find_tokenizer([], "", str(tmp_path / "pieces.model"), {})
    tokenizer = Tokenizer(PromptSettings(), Vocabulary(300, 1, 2), 99, found)
    matcher, text = compile_grammar(RIGID, tokenizer).copy(), b""
    assert len(matcher.forced) > 5
    while not matcher.is_finished:
        if matcher.forced:
            token = matcher.forced[0]
        else:
            banned = banned_tokens(Request([1]), 1, 300, matcher)
            token = int(np.unpackbits(banned.view(np.uint8), bitorder="little").argmin())
        matcher.add(token)
        text += tokenizer.codec.bytes_of(token)
    assert list(json.loads(text)) == list(KEYS) and text.startswith(b"{")
