"""Reads one record as an example: a value for each feed. What cannot be read is a BadInputError."""

import json
import math
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from google.protobuf import message

from heartbeat.errors import BadInputError, excerpt
from predictor import files
from predictor.tensors import json_codec
from predictor.tensors.specs import TensorSpec
from runner.rows.records import Record, Wanted

Specs = Mapping[str, TensorSpec]
Fields = dict[str, Any]

_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.I | re.A)


def wanted(specs: Specs, copied: Collection[str]) -> Wanted:
    """What to read for a model with these feeds. An array that its one feed takes is one row."""

    def is_one_row(text: str) -> bool:
        try:
            ((key, value),) = _from_json(text, specs, ())[0].items()
            return bool(value) and specs[key].convert(value) is not None
        except ValueError:
            return False

    return Wanted(specs, copied, is_one_row)


def check_format(format: str, specs: Specs) -> None:
    """Refuses a format that no record could satisfy."""
    if format in ("text", "tfrecord_bytes"):
        _string_feed(format, specs)


def read(record: Record, specs: Specs, copied: Collection[str]) -> tuple[Fields, Fields]:
    """The record's feeds, and those of its fields that are named in `copied`."""
    feeds, fields = _read(record, specs, copied)
    for key in [key for key in feeds if specs[key].holds_a_file]:
        path = os.fsdecode(feeds[key]) if record.format == "text" else feeds[key]
        if isinstance(path, str):
            feeds[key] = _content_of(path, os.path.dirname(record.source))
    return feeds, fields


def _content_of(path: str, directory: str) -> bytes:
    """A relative `path` is taken from the directory of the file that names it."""
    path = path if "://" in path else os.path.join(directory, path)
    if not path.isprintable():
        raise BadInputError(f"{excerpt(ascii(path))} is not a path")
    try:
        return files.read_bytes(path)
    except files.FILE_ERRORS as error:
        raise BadInputError(f"cannot read {excerpt(path)}: {files.reason(error)}") from error


def _read(record: Record, specs: Specs, copied: Collection[str]) -> tuple[Fields, Fields]:
    if record.problem:
        raise BadInputError(record.problem)
    if record.format == "jsonl":
        return _from_json(record.content.decode(), specs, copied)
    if record.format == "cells":
        return _from_cells(json.loads(record.content), specs, copied)
    if record.format == "tfrecord":
        return _from_example(record.content, specs, copied)
    return {_string_feed(record.format, specs): record.content}, {}


def fields_of(record: Record, names: Collection[str]) -> Fields:
    """Those of the named fields that the record has, as they are written."""
    if record.format == "tfrecord":
        return json_codec.jsonable(_from_example(record.content, {}, names)[1])
    if record.format not in ("jsonl", "cells"):
        raise BadInputError(f"input of format {record.format} has no fields, and they are needed")
    return read(record, {}, names)[1]


def all_fields_of(record: Record, names: Collection[str]) -> Fields:
    """As `fields_of`, with all the others of a table's or a JSON file's row."""
    named = fields_of(record, names)
    return named if record.format == "tfrecord" else json.loads(record.content)


def _takes_text(spec: TensorSpec) -> bool:
    return spec.numpy_dtype == np.object_


def _needed(specs: Specs) -> Specs:
    """The feeds that a value without a name may be meant for."""
    required = {key: spec for key, spec in specs.items() if not spec.optional}
    return required if len(required) == 1 and any(map(_takes_text, required.values())) else specs


def _listed(specs: Specs) -> str:
    return ", ".join(f"'{key}' ({spec})" for key, spec in specs.items()) or "its fields"


def _string_feed(format: str, specs: Specs) -> str:
    keys = [key for key, spec in _needed(specs).items() if _takes_text(spec)]
    if len(keys) != 1 or specs[keys[0]].shape:
        raise BadInputError(
            f"input of format {format} needs one feed that takes a string, but an example has "
            f"{_listed(specs)}; write it as JSON Lines"
        )
    return keys[0]


def _unique(pairs: list[tuple[str, Any]]) -> Fields:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("an object has the same key twice")
    return fields


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{excerpt(text, 40)} is too large")
    return number


# Not orjson, which refuses NaN and rounds an id of over 64 bits.
_parse = json.JSONDecoder(object_pairs_hook=_unique).decode
_has_large_exponent = re.compile(r"[eE]\+?\d{3}").search
_parse_with_care = json.JSONDecoder(object_pairs_hook=_unique, parse_float=_finite).decode


def _from_json(text: str, specs: Specs, copied: Collection[str]) -> tuple[Fields, Fields]:
    try:
        # Only an exponent takes a number of sensible length to infinity.
        row = (_parse_with_care if _has_large_exponent(text) else _parse)(text)
        if not isinstance(row, dict) or json_codec.is_b64(row):
            if len(_needed(specs)) != 1:
                raise BadInputError(f"the row must be an object that names {_listed(specs)}")
            row = dict.fromkeys(_needed(specs), row)
        feeds = {
            key: _with_bytes(key, row[key]) if _takes_text(spec) else _with_floats(row[key], text)
            for key, spec in specs.items()
            if key in row
        }
    except BadInputError:
        raise
    except json.JSONDecodeError as error:
        raise BadInputError(f"not JSON: {error.msg}, at column {error.colno}") from error
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"not usable JSON: {excerpt(error)}") from error
    return feeds, {key: row[key] for key in copied if key in row}


def _with_floats(value: Any, text: str) -> Any:
    """Our own output writes what is not finite as a string. Few rows need the walk."""
    if '"NaN"' not in text and 'Infinity"' not in text:
        return value
    if isinstance(value, list):
        return [_with_floats(item, '"NaN"') for item in value]
    return json_codec.NOT_FINITE.get(value, value) if isinstance(value, str) else value


def _from_cells(
    cells: dict[str, str], specs: Specs, copied: Collection[str]
) -> tuple[Fields, Fields]:
    feeds: Fields = {}
    for key, spec in specs.items():
        text = cells.get(key, "")
        if key in cells and _takes_text(spec) and not spec.shape:
            feeds[key] = text
        elif text.strip().startswith("["):
            feeds |= _from_json(text, {key: spec}, ())[0]
        elif text.strip():
            value = text if _takes_text(spec) else number(key, text.strip())
            # A feed of shape [1] is one cell too.
            ones = [1] * len(spec.shape) if spec.shape and set(spec.shape) == {1} else []
            feeds[key] = np.full(ones, value, object)
    return feeds, {key: cells[key] for key in copied if key in cells}


def number(key: str, text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if not _NUMBER.fullmatch(text):
        raise BadInputError(
            f"column '{key}' holds '{excerpt(text, 40)}'; write a number as in 1234.5, "
            "and several as in [1, 2]"
        )
    try:
        return (
            int(text)
            if text.lstrip("+-").isdigit()
            else _finite(text)
            if text[-1] in "0123456789."
            else float(text)
        )
    except ValueError as error:
        raise BadInputError(f"column '{key}': {excerpt(error, 80)}") from error


def _with_bytes(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_with_bytes(key, item) for item in value]
    try:
        return json_codec.to_bytes(value) if json_codec.is_b64(value) else value
    except ValueError as error:
        raise BadInputError(f"feed '{key}' holds invalid base64") from error


def _from_example(content: bytes, specs: Specs, copied: Collection[str]) -> tuple[Fields, Fields]:
    import tensorflow as tf

    advice = "to feed each record as it is, pass --input_format=tfrecord_bytes"
    try:
        features = tf.train.Example.FromString(content).features.feature
    except message.DecodeError as error:
        raise BadInputError(f"the record is not a tf.train.Example; {advice}") from error

    def values(key: str) -> list[Any]:
        kind = features[key].WhichOneof("kind")
        return list(getattr(features[key], kind).value) if kind else []

    feeds = {key: _shaped(values(key), spec) for key, spec in specs.items() if key in features}
    if specs and not feeds:
        raise BadInputError(f"the record has no feature named like {_listed(specs)}; {advice}")
    fields = {key: values(key) for key in copied if key in features}
    return feeds, {key: each[0] if len(each) == 1 else each for key, each in fields.items()}


def _shaped(values: list[Any], spec: TensorSpec) -> Any:
    """A feature is a flat list, so the feed's shape may leave at most one size open."""
    if spec.shape is None:
        return values
    flat = np.array(values, object if values and isinstance(values[0], bytes) else None)
    try:
        return flat.reshape([-1 if size is None else size for size in spec.shape])
    except ValueError as error:
        raise BadInputError(
            f"feed '{spec.key}' wants {spec}, which a flat list of {len(values)} does not give"
        ) from error
