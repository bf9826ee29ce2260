"""Tokenising, and packing prompts into batches."""

import io
import json

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from heartbeat.errors import BadInputError
from predictor.models.gshard import batches
from predictor.text.codecs import SentencePieces
from predictor.text.tokenizer import PromptSettings, Tokenizer, Vocabulary
from predictor.text.tokenizer_files import TokenizerFiles
from runner.generate.formats import Item, RowFormat
from runner.rows.records import Record

VOCABULARY = Vocabulary(32, bos=0, eos=1)


def tokenizer(limit=4, spm=None, **settings):
    codec = spm and SentencePieces(spm, "--spm_model")
    return Tokenizer(PromptSettings(**settings), VOCABULARY, limit, TokenizerFiles(codec))


def letters_model():
    """A real SentencePiece model of 28 pieces: one for each of a few letters."""
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["abcdefghijkl mnopqrstuvwé"] * 5),
        model_writer=written,
        model_type="char",
        vocab_size=28,
        bos_id=0,
        eos_id=1,
        unk_id=2,
        minloglevel=2,
    )
    return written.getvalue()


def test_start_and_end_tokens_are_added_but_not_shown():
    assert tokenizer().from_text(" 5\t6\u00a0 7 ").ids == (0, 5, 6, 7)
    assert tokenizer(add_bos=False).from_text("5 6 7 8").ids == (5, 6, 7, 8)
    prompt = tokenizer(add_eos=True, truncate=True).from_text("5 6 7 8")
    assert (prompt.text, prompt.ids) == ("5 6", (0, 5, 6, 1))


@pytest.mark.parametrize(
    "text, cause",
    [
        ("5 32", "id 32 is outside the vocabulary, 0 to 31"),
        ("-1", "id -1 is outside"),
        ("5,6", "'5,6' is not a token id"),
        ("5.0", "not a token id"),
        ("1_0", "not a token id"),
        ("9" * 5000, "not a token id"),
        ("hello", "pass --spm_model"),
        ("5 6 7 8", "4 tokens and 1 added, and the limit is 4.*--truncate"),
    ],
)
def test_a_prompt_that_the_model_cannot_take_says_why(text, cause):
    with pytest.raises(BadInputError, match=cause):
        tokenizer().from_text(text)


def test_ids_must_be_whole_numbers_and_there_must_be_one():
    for ids in ([1.5], [True], ["3"], []):
        with pytest.raises(BadInputError):
            tokenizer(add_bos=False).from_ids(ids)


def test_text_goes_through_sentencepiece_and_back():
    words = tokenizer(16, letters_model())
    prompt = words.from_text("a café")
    assert (prompt.text, len(prompt.ids)) == ("a café", 8)
    assert words.text_of([*prompt.ids[1:], 1], prompt) == "a café"
    assert words.decode([31]) == words.decode([2])
    assert tokenizer(4, letters_model(), truncate=True).from_text("abcdef").text == "ab"
    with pytest.raises(BadInputError, match="not a SentencePiece"):
        tokenizer(spm=b"<unk>\t0\n")


def test_a_tab_in_a_prompt_makes_no_new_column():
    words = tokenizer(16, letters_model())
    record = Record("in", 3, "text", None, b"a\tb")
    beams = [batches.Beam([1], -0.126), batches.Beam([1], -2)]
    arguments = (Item(record, words.from_text("a\tb")), beams, words)
    assert RowFormat("tsv", True, True).rows(*arguments) == b"a\\tb\t\t-0.13\na\\tb\t\t-2.00\n"
    assert json.loads(RowFormat("jsonl").rows(*arguments)) == {
        **{"file": "in", "line": 3, "prompt": "a\tb"},
        **{"continuation": "", "ids": [1], "score": -0.126},
    }


def test_prompts_are_right_aligned_in_the_narrowest_width():
    ids, lengths = batches.pack([[5], [6, 7, 8]], 3, [2, 4, 8])
    assert ids.tolist() == [[0, 0, 0, 5], [0, 6, 7, 8], [0, 0, 0, 0]]
    assert lengths.tolist() == [1, 3, 1]


def test_a_width_is_compiled_only_if_enough_batches_use_it():
    assert batches.widths_for({5: 10, 70: 10}, 96, 4, 4) == [80]
    assert batches.widths_for({5: 1000, 20: 10, 60: 1000, 90: 1}, 96, 4, 4) == [16, 64, 96]


@given(
    st.dictionaries(st.integers(1, 2000), st.integers(1, 10**6), min_size=1),
    st.integers(0, 500),
    st.integers(1, 20),
)
def test_the_widths_hold_every_prompt_and_suit_the_search(lengths, spare, beams):
    widths = batches.widths_for(lengths, max(lengths) + spare, beams, 4)
    assert len(widths) <= 4
    assert widths[-1] >= max(lengths)
    assert not any(width % beams for width in widths)
