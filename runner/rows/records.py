"""The one reader of every job's input files. It needs no TensorFlow."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from heartbeat.errors import BadInputError
from predictor.tensors.json_codec import jsonable
from runner.rows import documents, lines, saved_datasets, tables
from runner.rows.loop import STDOUT
from runner.rows.writer import is_stream

FORMATS = ("jsonl", "csv", "tsv", "parquet", "arrow", "text", "tfrecord", "tfrecord_bytes")

_BY_SUFFIX = {
    **dict.fromkeys(["jsonl", "ndjson", "json"], "jsonl"),
    "csv": "csv",
    **dict.fromkeys(["tsv", "tab"], "tsv"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    "arrow": "arrow",
    **dict.fromkeys(["txt", "text"], "text"),
    **dict.fromkeys(["tfrecord", "tfrecords", "tfrec"], "tfrecord"),
}
_SUFFIX = re.compile(r"\.([a-z]+)(?:-\d+-of-\d+|\.gz)*$")
_JSON_DOCUMENT = re.compile(r"\.json(?:-\d+-of-\d+|\.gz)*$")
_CHUNK_BYTES = 32 << 20


class Wanted(NamedTuple):
    """The fields that a job reads."""

    needed: Collection[str]
    """A table must have a column for at least one of these."""
    others: Collection[str] = ()
    is_one_row: Callable[[str], bool] = lambda text: False
    """Whether a JSON array is a single row, and not an array of rows."""
    takes_all: bool = False
    """Whether a table's remaining columns are read too, under their own names."""


class Record(NamedTuple):
    source: str
    number: int
    """Of the line, or else of the record, the row or the array's item, from 1."""
    format: str
    problem: str | None
    content: bytes

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.number}"

    def key(self) -> bytes:
        """It has the place too, since the output names that."""
        return b"%b:%d:%b" % (os.fsencode(self.source), self.number, self.content)


class Input(NamedTuple):
    path: str
    format: str


def inputs_of(
    patterns: Sequence[str], format: str | None, otherwise: str | None = None
) -> list[Input]:
    """The files that `patterns` name. Without a `format`, each file's name gives its own.

    A name that gives none is an error, unless there is a format to take `otherwise`.
    """
    patterns = [path for each in patterns for path in saved_datasets.files_in(each) or [each]]
    inputs = [Input(path, format or _format_of(path, otherwise)) for path in lines.expand(patterns)]
    for path, its_format in inputs:
        if its_format.startswith(("tfrecord", "parquet", "arrow")) and (
            path == lines.STDIN or is_stream(path)
        ):
            raise BadInputError("TFRecords and Parquet are read from files, not from a pipe")
    return inputs


def _format_of(path: str, otherwise: str | None) -> str:
    match = _SUFFIX.search(path.lower())
    if format := _BY_SUFFIX.get(match[1] if match else "", otherwise):
        return format
    name = "standard input" if path == lines.STDIN else path
    raise BadInputError(
        f"cannot tell the format of {name}; set --input_format to one of: {', '.join(FORMATS)}"
    )


def read_records(inputs: Iterable[Input], wanted: Wanted) -> Iterator[Record]:
    for path, format in inputs:
        if format.startswith("tfrecord"):
            from runner.rows.tfrecords import read_tfrecords

            for number, content in enumerate(read_tfrecords(path), 1):
                yield Record(path, number, format, None, content)
        elif format in ("parquet", "arrow"):
            rows = tables.read_columnar(
                path, format, wanted.needed, wanted.others, wanted.takes_all
            )
            for number, row in enumerate(rows, 1):
                yield Record(path, number, "jsonl", None, json.dumps(jsonable(row)).encode())
        elif format in ("csv", "tsv"):
            for line in tables.read_delimited(
                path, format, wanted.needed, wanted.others, wanted.takes_all
            ):
                yield Record(line.source, line.number, "cells", line.problem, line.text.encode())
        else:
            found = lines.read_lines([path])
            if format == "jsonl" and _JSON_DOCUMENT.search(path.lower()):
                found = documents.items_or_lines(found, wanted.is_one_row)
            for line in found:
                yield Record(line.source, line.number, format, line.problem, line.text.encode())


def in_chunks(
    records: Iterable[Record], most: int, most_bytes: int = _CHUNK_BYTES
) -> Iterator[list[Record]]:
    """A chunk is the unit of batching, of committing and of work on Beam.

    Its bounds depend on the input alone, so a resumed or a distributed job makes the very batches
    that an undisturbed one does.
    """
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += len(record.content)
        if len(chunk) == most or size >= most_bytes:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def output_paths(prefix: str) -> list[str]:
    """The outputs' file and the errors' file."""
    if prefix == STDOUT:
        return [STDOUT, STDOUT]
    if is_stream(prefix) or not os.path.basename(prefix):
        raise BadInputError(f"--output is a prefix like results/run1, or -; not {prefix}")
    prefix = prefix.removesuffix(".jsonl")
    return [f"{prefix}.jsonl", f"{prefix}.errors.jsonl"]
