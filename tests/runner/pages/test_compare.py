"""Pairing examples, and judging each change."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from predictor.tensors.json_codec import jsonable
from runner.report.compare import compare_outputs
from runner.report.fields import Numbers, edit_distance, fields_of, shown
from tests.runner.pages.stored import translation


def judged(old, new):
    comparison = compare_outputs("dev", 1, 2, jsonable(old), jsonable(new))
    return [(change.key, change.kind, change.errors) for change in comparison.changes]


@given(st.text("abc", max_size=80), st.text("abc", max_size=80))
def test_the_edit_distance_is_that_of_the_whole_table(first, second):
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        above, row = row, [i]
        for j, b in enumerate(second, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (a != b)))
    assert edit_distance(first, second) == row[-1]


def test_a_translation_is_split_into_fields():
    assert fields_of(translation("a b", "c d", "", "c score0: x", score=-1e-05)[1]) == {
        "src": "a b",
        "tgt": "c d",
        "hyp0": "",
        "score0": Numbers(("-1e-05",)),
        "hyp1": "c score0: x",
        "score1": Numbers(("-1.00001",)),
    }


def test_a_string_that_only_looks_like_a_translation_stays_whole():
    text = "src: a tgt: b  hyp0: c score0: -1.0 and a remark"
    assert fields_of(text) == {"output": text}


def test_examples_are_paired_by_key_and_then_by_order():
    old = [("twice", "a"), ("twice", "b"), ("gone", "c"), ([1, 2], "d"), (None, "e")]
    new = [(None, "e"), ([1, 2], "x"), ("twice", "a"), ("new", "c"), ("twice", "y")]
    assert judged(old, new) == [
        ("twice", "changed", None),
        ("[1, 2]", "changed", None),
        ("gone", "only_before", None),
        ("new", "only_after", None),
    ]


def test_logits_count_as_changed_only_when_the_class_does():
    old = [("nudged", [0.1, 0.9]), ("flipped", [0.1, 0.9]), ("diverged", [0.9, 0.1])]
    new = [("nudged", [0.2, 0.8]), ("flipped", [0.6, 0.4]), ("diverged", [math.nan, math.nan])]
    assert [change[:2] for change in judged(old, new)] == [
        ("flipped", "changed"),
        ("diverged", "changed"),
        ("nudged", "minor"),
    ]


@pytest.mark.parametrize(
    ("truth", "before", "after", "kind", "errors"),
    [
        ("1234", "1234", "134", "worse", (0, 1)),
        ("the black cat", "a block cut", "the block cat", "better", (3, 1)),
        ([5, 6, 7], [5, 6, 8], [5, 9, 7], "changed", (1, 1)),
        (12, 12, 345, "worse", (0, 1)),
        (1, [0.9, 0.1], [0.1, 0.9], "better", (1, 0)),
    ],
)
def test_changes_are_judged_against_the_reference(truth, before, after, kind, errors):
    old, new = ([("k", {"label": truth, "guess": guess})] for guess in (before, after))
    assert judged(old, new) == [("k", kind, errors)]


def test_the_answer_is_the_field_that_matches_the_reference():
    def example(key, answer):
        return key, {"question": f"what is {key}", "said": answer, "truth": key}

    old, new = [example("a", "a"), example("b", "b")], [example("a", "a"), example("b", "c")]
    comparison = compare_outputs("dev", 1, 2, old, new)
    assert (comparison.answer, comparison.reference) == ("said", "truth")
    assert (comparison.counts["worse"], comparison.unchanged) == (1, 1)


def test_nothing_is_judged_if_the_reference_itself_changed():
    assert judged([translation("a", "x", "x")], [translation("a", "y", "y")]) == [
        ("a", "changed", None)
    ]


def test_a_change_beyond_what_is_shown_is_found():
    old, new = ("word " * 10_000 + end for end in "ab")
    assert shown(old) == shown(new)
    assert judged([("k", old)], [("k", new)]) == [("k", "changed", None)]


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["truth", "hyp0", "x", ""]), inner)
    ),
    max_leaves=6,
)


@given(_JSON, _JSON)
def test_any_two_outputs_can_be_compared(before, after):
    changes = judged([("k", before)], [("k", after)])
    assert len(changes) == (jsonable(before) != jsonable(after))
    assert all(kind in ("worse", "better", "changed", "minor") for _, kind, _ in changes)
    assert all(isinstance(shown(field), str) for field in fields_of(jsonable(before)).values())
