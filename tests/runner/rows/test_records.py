"""Every job reads a type of file in the same way."""

import csv
import gzip
import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

from heartbeat.errors import BadInputError
from runner.decode.scorers.example_files import ExampleFiles
from runner.decode.settings import ExamplesSettings
from runner.rows import examples, records

ROWS = [
    {"id": "a", "prompt": "The capital of France is", "target": " Paris"},
    {"id": "b", "prompt": ' def f(a, b="c"):\n', "target": "    return 1 "},
]


def write_table(path, separator):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(ROWS[0]), delimiter=separator)
        writer.writeheader()
        writer.writerows(ROWS)


WRITERS = {
    "a.jsonl": lambda path: path.write_text("\n".join(map(json.dumps, ROWS))),
    "lines.json": lambda path: path.write_text("\n".join(map(json.dumps, ROWS))),
    "array.json": lambda path: path.write_text(json.dumps(ROWS, indent=1), "utf-16"),
    "a.json.gz": lambda path: path.write_bytes(gzip.compress(json.dumps(ROWS).encode())),
    "a.csv": lambda path: write_table(path, ","),
    "semicolons.csv": lambda path: write_table(path, ";"),
    "a.tsv": lambda path: write_table(path, "\t"),
    "a.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path),
}


def sources(path, references=(), **settings):
    paths = [str(path)]
    return ExampleFiles(
        paths, list(map(str, references)), ExamplesSettings(files=paths, **settings)
    )


def pairs(found):
    return [(row.columns["prompt"], row.columns["target"]) for row in found.rows(["prompt"])]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_keeps_every_space(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert pairs(sources(tmp_path / name)) == [(row["prompt"], row["target"]) for row in ROWS]


def test_a_tfrecord_gives_the_same_fields(tmp_path):
    import tensorflow as tf

    with tf.io.TFRecordWriter(path := str(tmp_path / "a.tfrecord"), "GZIP") as writer:
        for row in ROWS:
            example = tf.train.Example()
            for key, value in row.items():
                example.features.feature[key].bytes_list.value.append(value.encode())
            writer.write(example.SerializeToString())
    assert pairs(sources(path)) == [(row["prompt"], row["target"]) for row in ROWS]


# As a record's first bytes, these lengths are also the magic numbers of zlib and gzip.
@pytest.mark.parametrize("length", [0, 0x9C78, 0x088B1F])
def test_a_plain_tfrecord_is_never_taken_for_a_compressed_one(tmp_path, length):
    import tensorflow as tf

    with tf.io.TFRecordWriter(path := str(tmp_path / "a.tfrecord")) as writer:
        writer.write(bytes(length))
    found = records.read_records(records.inputs_of([path], None), records.Wanted(()))
    assert [record.content for record in found] == [bytes(length)]


def test_a_header_with_a_space_after_each_comma_makes_those_spaces_padding(tmp_path):
    (tmp_path / "a.csv").write_text('prompt, target\nred, sky\n"a, b", " c, d"\n')
    assert pairs(sources(tmp_path / "a.csv")) == [("red", "sky"), ("a, b", " c, d")]


def test_references_are_never_the_lines_of_a_table(tmp_path):
    for name in ("news.en", "news.de", "a.csv", "a.jsonl"):
        (tmp_path / name).write_text("one, two\n")
    assert pairs(sources(tmp_path / "news.en", [tmp_path / "news.de"]))[0][0] == "one, two"
    for source, reference in (("a.csv", "news.de"), ("news.en", "a.jsonl")):
        with pytest.raises(BadInputError, match=r"pairs lines of plain text, and .*/a\."):
            sources(tmp_path / source, [tmp_path / reference])
        assert pairs(sources(tmp_path / source, [tmp_path / reference], input_format="text"))


def test_a_bad_line_of_a_json_file_fails_alone_and_a_bad_document_names_its_line(tmp_path):
    def read(text):
        (tmp_path / "a.json").write_text(text)
        inputs = records.inputs_of([str(tmp_path / "a.json")], None)
        return list(records.read_records(inputs, records.Wanted(["x"])))

    first, bad, last = read('{"x": 1}\n{"x":\n{"x": 3}\n')
    assert [examples.fields_of(each, ["x"]) for each in (first, last)] == [{"x": 1}, {"x": 3}]
    with pytest.raises(BadInputError, match="not JSON"):
        examples.fields_of(bad, ["x"])
    with pytest.raises(BadInputError, match="line 5 column 1"):
        read('\n[\n{"x": 1}\n\n{"x": 2}\n]')


def test_reading_imports_no_tensorflow(tmp_path):
    for name, write in WRITERS.items():
        write(tmp_path / name)
    program = """if True:
        import sys
        from runner.rows import examples, records
        rows = records.read_records(records.inputs_of(sys.argv[1:], None), records.Wanted(["id"]))
        found = (examples.fields_of(row, ["id"])["id"] for row in rows)
        print(len(list(found)), "tensorflow" in sys.modules)
    """
    command = [sys.executable, "-c", program, f"{tmp_path}/*"]
    assert subprocess.check_output(command, text=True, timeout=120).split() == ["16", "False"]
