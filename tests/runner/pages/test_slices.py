"""Comparisons by the metric, by category, and against the base."""

import json

import pytest

from predictor.checkpoints import categories
from predictor.checkpoints.layouts import BASE
from tests.runner.pages.stored import store


def answers(run, step, said, targets):
    outputs = [
        (key, {"source": "?", "target": target, "answer": answer})
        for key, (answer, target) in enumerate(zip(said, targets, strict=True))
    ]
    share = sum(a.endswith(t) for a, t in zip(said, targets, strict=True)) / len(said)
    store(run, "dev", step, {"numeric_match": share}, outputs)


@pytest.fixture
def fine_tune(tmp_path):
    """It learns every sum, and forgets half of its history."""
    targets = ["49"] * 40 + ["1066"] * 40
    answers(tmp_path, 0, ["7"] * 40 + ["1066"] * 40, targets)
    answers(tmp_path, 200, ["49"] * 40 + ["1066", "1067"] * 20, targets)
    record = tmp_path / "decoder_dev" / "record-00000000.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"checkpoint": BASE.prefix}))
    topics = ["sums"] * 40 + ["history"] * 40
    categories.write(str(tmp_path / "decoder_dev"), list(range(80)), {"Topic": topics})
    return tmp_path


def test_an_answer_with_fewer_edits_is_not_better_unless_the_metric_says_so(report, tmp_path):
    targets = ["6 + 43 = 49", "1,000", "5"]
    for step, said, share in (
        (1, ["no idea at all, sorry", "999", "5"], 1 / 3),
        (2, ["6 + 43 = 21", "1000.0", "five or 6"], 1 / 3),
    ):
        outputs = [(n, {"target": targets[n], "answer": each}) for n, each in enumerate(said)]
        store(tmp_path, "dev", step, {"numeric_match": share}, outputs)
    found = json.loads(report("--ckpt_dir", tmp_path, "--compare=1,2", "--format=json")[1])
    assert found["metric"] == "numeric_match"
    assert [(each["key"], each["kind"], each["values"]) for each in found["changes"]] == [
        ("2", "worse", [1, 0]),
        ("1", "better", [0, 1]),
        ("0", "changed", None),
    ]


def test_the_report_says_whether_the_best_beats_the_base(report, fine_tune):
    out = report("--ckpt_dir", fine_tune)[1]
    assert "step 200 is better than the base (numeric_match +0.25, 95% interval +0.0" in out


def test_slices_show_what_was_forgotten(report, fine_tune):
    given = "--ckpt_dir", fine_tune, "--slice_by=topic"
    rows = [line.split() for line in report(*given)[1].splitlines()]
    at = rows.index(["topic", "examples", "numeric_match"])
    assert rows[at + 1 : at + 3] == [
        ["history", "40", "1", "to", "0.5", "worse"],
        ["sums", "40", "0", "to", "1", "better"],
    ]
    history = json.loads(report(*given, "--format=json")[1])["slices"]["history"]
    low, high = history["scores"]["numeric_match"]["interval"]
    assert history["examples"] == 40 and low < -0.5 < high < 0
    assert (
        report(*given, "--format=csv")[1]
        .splitlines()[2]
        .startswith("sums,40,numeric_match,0.0,1.0")
    )


def test_a_field_of_the_outputs_slices_too_and_an_unknown_column_is_named(report, fine_tune):
    found = report("--ckpt_dir", fine_tune, "--slice_by=target", "--format=json")[1]
    assert list(json.loads(found)["slices"]) == ["1066", "49"]
    code, _, error = report("--ckpt_dir", fine_tune, "--slice_by=level")
    assert code == 2 and "no categories in a column 'level'; use one of 'Topic'" in error


def test_a_column_is_of_categories_if_its_values_are_short_and_repeat():
    rows = [
        {"id": n, "level": [1, 1.0, " 1", None][n], "tags": ["a"], "text": "x" * 300}
        for n in range(4)
    ]
    assert categories.of_rows(rows) == {"level": ["1", "1", "1", "(none)"]}
    assert categories.of_rows(rows, "ID")["id"] == ["0", "1", "2", "3"]
