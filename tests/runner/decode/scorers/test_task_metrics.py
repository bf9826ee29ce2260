"""The metrics of answers, by themselves and on the outputs of a scorer or of a graph."""

import itertools
import json

import numpy as np
import pytest

from heartbeat.errors import BadInputError
from runner import answers, measures
from runner.decode.settings import ExamplesSettings
from tests.runner.decode.scorers.support import (
    PATTERN,
    Line,
    examples,
    export,
    outputs,
    save_numbers,
    scorer,
    write_rows,
)
from tests.runner.decode.support import once, qualities

SOLVES = """
def score(checkpoint):
    said = ["So it is 1,000.", "It is 7, or rather it is 8", "I give up"]
    return {}, [{"answer": a, "target": t} for a, t in zip(said, ["1000.0", "8", "9"])]

def short(answer, row):
    return len(answer) <= len(row["target"])

def near(answer, row):
    return abs(answer - row["target"]) <= row["tolerance"]
"""


def value(metric, answer, target, **more):
    measure = measures.named([metric])[measures.name_of(metric)]
    return measure.value(measure.statistics([{"answer": answer, "target": target, **more}]).sum(0))


@pytest.mark.parametrize(
    "answer, target, is_equal",
    [
        *((text, "1000", True) for text in ("1,000", "1000.0", "$1,000.00", "1e3", "1{,}000")),
        ("6 + 43 = 49.", "So 6 + 43 is\n#### 49", True),
        ("6 + 43 = 21", "49", False),
        *((text, "0.5", True) for text in (".5", "1/2", r"\boxed{\frac{1}{2}}")),
        *((text, "-3", True) for text in ("x = -3", "\u22123", "-$3")),
        ("2,5", "2.5", True),
        ("2,5", "7,5", False),
        ("10-3", "-3", False),
        ("1,2,3", "123", False),
        ("1,0000", "10000", False),
        ("12345678901234567890", "12345678901234567891", False),
        ("no idea", "0", False),
        ("yes", "yes", True),
    ],
)
def test_numbers_match_however_they_are_written(answer, target, is_equal):
    assert value("numeric_match", answer, target) == is_equal


def test_pass_at_k_is_the_share_of_all_draws_of_k_that_hold_a_right_one():
    for k, passed in itertools.product(range(1, 7), range(7)):
        draws = itertools.combinations([True] * passed + [False] * (6 - passed), k)
        found = value(f"pass@{k}", "", "", samples=[""] * 6, passed=passed)
        assert found == pytest.approx(np.mean(list(map(any, draws))))


def test_the_majority_counts_equal_numbers_together_and_no_empty_answer():
    said = ["", "", "", "7", "1,000", "1000.0"]
    assert said[answers.majority(list(map(answers.as_meant, said)))] == "1,000"


@pytest.mark.parametrize(
    "answer, target, right",
    [
        # These two are the figures of rouge-score 0.1.2.
        ("The cat, the cat sat on a mat.", "On the mat the cat sat down", (0.8, 4 / 13, 8 / 15)),
        ("it's 3.5 km", "It is 3.5 km away", (8 / 11, 4 / 9, 8 / 11)),
        ("東京です", "東京だ", (4 / 7, 2 / 5, 4 / 7)),
        ("Ça va", "ça va", (1, 1, 1)),
        ("", "", (0, 0, 0)),
    ],
)
def test_rouge(answer, target, right):
    found = [value(name, answer, target) for name in ("rouge1", "rouge2", "rougel")]
    assert found == pytest.approx(right)


def test_tool_calls_are_right_if_their_names_and_arguments_are():
    def written(*calls):
        return "".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)

    add, now = {"name": "add", "arguments": {"a": 2, "b": [1]}}, {"name": "now", "arguments": {}}
    for answer, target, is_right in [
        ("Sure. " + written({"arguments": {"b": [1], "a": 2.0}, "name": "add"}), [add], True),
        ('{"name": "add", "parameters": {"a": 2, "b": [1]}}', [add], True),
        ('[TOOL_CALLS]add[ARGS]{"a": 2, "b": [1]}', [add], True),
        (written(now, add), [add, now], True),
        (written(add), [add, now], False),
        (written(add | {"name": "sub"}), [add], False),
        (written(add | {"arguments": {"a": "2", "b": [1]}}), [add], False),
        (written(add)[:-16], [add], False),
        (written(add), [], False),
        ("Four.", [], True),
    ]:
        assert value("tool_call_accuracy", answer, written(*target)) == is_right, answer
    assert not value("tool_call_accuracy", "<f=add>3</f>", "<f=add>2</f>", calls_a_tool=True)


def test_the_metrics_judge_a_scorers_outputs(tmp_path):
    run, function = save_numbers(tmp_path / "run", {1: 1}), scorer(tmp_path, SOLVES)

    def judge(*metrics, **more):
        asked = ExamplesSettings(files=(), metrics=metrics, extract=r"it is ([\d,]+)")
        return once(run, checkpoint_pattern=PATTERN, scorer=function, output_metrics=asked, **more)

    judge("exact_match", "numeric_match", function.replace(":score", ":short"))
    right = {"exact_match": 1 / 3, "numeric_match": 2 / 3, "short": 1}
    assert qualities(run) == {1: pytest.approx(right)}
    assert [each["answer"] for each in outputs(run / "decoder_dev", 1)] == ["1,000", "8", ""]
    with pytest.raises(BadInputError, match="metrics was"):
        judge("exact_match")
    with pytest.raises(BadInputError, match="and cannot: one has no 'tokens'"):
        judge("loss", rescore=True)


def test_a_function_judges_a_graphs_answers_with_their_rows(tmp_path):
    export(Line(2), tmp_path / "run" / "1")
    rows = [{"x": 1.0, "target": 3.0, "tolerance": tolerance} for tolerance in (0.5, 1, 2, 3)]
    near = scorer(tmp_path, SOLVES).replace(":score", ":near")
    once(tmp_path / "run", examples=examples(write_rows(tmp_path / "a.jsonl", rows), f"mae,{near}"))
    assert qualities(tmp_path / "run") == {1: {"mae": 1, "near": 0.75}}
