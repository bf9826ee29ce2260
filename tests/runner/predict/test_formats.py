"""Tables and JSON documents, as people save them."""

import json
import math

import pyarrow
import pyarrow.parquet
import pytest

from heartbeat.errors import BadInputError
from tests.runner.predict.support import predict

ROWS = [{"id": "a", "index": 0, "x": [1, 2]}, {"id": "b", "index": 1, "x": [0.5]}]
ANSWERS = [16, 21]


@pytest.fixture
def on(run, tmp_path):
    def call(name, text, subgraph="lookup"):
        (tmp_path / name).write_text(text, newline="")
        return predict(run, tmp_path / name, tmp_path / "out", subgraph=subgraph)

    return call


@pytest.mark.parametrize(
    "name, text",
    [
        ("in.json", json.dumps(ROWS)),
        ("in.JSON", json.dumps(ROWS, indent=2)),
        ("in.json", "\n".join(map(json.dumps, ROWS))),
        ("in.csv", 'id,index,x\na,0,"[1, 2]"\nb,1,[0.5]\n'),
        (
            "in.csv",
            "\ufeffsep=;\r\nMy rows;;\r\n\r\nID; Index ;X;\r\na;0;[1, 2];\r\n;;;\r\nb;+1.0;[0.5]",
        ),
        ("in.tsv", "other\tx\tindex\tid\n-\t[1,2]\t0\ta\n\t[5e-1]\t1\tb\n"),
    ],
)
def test_every_form_gives_the_same_rows(on, name, text):
    written = on(name, text)
    assert (written.outputs("y"), written.errors) == (ANSWERS, [])
    assert [row["fields"] for row in written.rows] == [{"id": "a"}, {"id": "b"}]


def test_parquet_gives_them_too(run, tmp_path):
    rows = [{"ID": row["id"], "index": row["index"], "X": row["x"], "scale": None} for row in ROWS]
    rows.append({"ID": "c", "index": 0, "X": [math.nan], "scale": 2.0})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.parquet")
    written = predict(run, tmp_path / "in.parquet", tmp_path / "out", subgraph="lookup")
    assert written.outputs("y") == [*ANSWERS, "NaN"] and written.rows[1]["fields"] == {"id": "b"}
    with pytest.raises(BadInputError, match="has no column 'text'; it has 'ID'"):
        predict(run, tmp_path / "in.parquet", tmp_path / "out", subgraph="text")
    (tmp_path / "in.parquet").write_text("x\n1\n")
    with pytest.raises(BadInputError, match="as Parquet"):
        predict(run, tmp_path / "in.parquet", tmp_path / "out")


@pytest.mark.parametrize(
    "text, answers", [("[1, 2]", [6]), ("[[1], [2]]", [2, 4]), ("[]", []), ('{\n"x": [3]\n}', [6])]
)
def test_a_lone_array_is_a_row_only_if_the_feed_takes_it(on, text, answers):
    assert on("in.json", text, "default").outputs("y") == answers


def test_a_cell_of_text_is_fed_as_it_is(on):
    written = on("in.csv", 'text\n"a, ""b""\n\nc"\n007\nNaN\n[1]\n', "text")
    assert written.outputs("same") == ['a, "b"\n\nc', "007", "NaN", "[1]"]
    assert [row["line"] for row in written.rows] == [2, 5, 6, 7]


def test_its_own_strings_for_what_is_not_finite_are_read(on):
    rows = ['["NaN", 1]', '["Infinity"]', '{"x": ["-Infinity"]}']
    assert on("in.jsonl", "\n".join(rows), "default").outputs("y") == [
        "NaN",
        "Infinity",
        "-Infinity",
    ]


def test_a_doubtful_row_fails_alone_and_says_why(on):
    written = on("in.csv", "index;scale;x\n0;1,5;[1]\n0;1;[1];9\n0;1\n1;;[1]\n")
    reasons = [row["reason"] for row in written.errors]
    assert written.outputs("y") == [22] and "column 'scale' holds '1,5'" in reasons[0]
    assert ["has 4 cells" in reasons[1], "has 2 cells" in reasons[2]] == [True, True]


@pytest.mark.parametrize(
    "name, text, cause",
    [
        ("in.csv", "0,[1]\n", "no header that names a column"),
        ("in.csv", "x,index,x\n", "2 columns named 'x'"),
        ("in.csv", 'index,x\n0,"[1]\n0,[2]\n0,[3]\n', "line 2: the row is badly quoted"),
        ("in.json", json.dumps(ROWS, indent=1)[:-20], "neither one JSON document nor JSON Lines"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(on, name, text, cause):
    with pytest.raises(BadInputError, match=cause):
        on(name, text)
