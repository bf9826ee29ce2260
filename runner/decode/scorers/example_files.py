"""Reads examples, each with the model's feeds and a target. One bad row refuses the file."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from heartbeat.errors import BadInputError, excerpt, listed
from predictor import files
from predictor.tensors.json_codec import jsonable
from runner.decode.settings import ExamplesSettings
from runner.rows import examples, lines, records

if TYPE_CHECKING:
    from runner.rows.batches import RowShapes

_MOST_BYTES = 1 << 30
_ID_FIELD = "id"
# Keras makes up names such as input_layer_1, so a model's only feed also answers to these.
_ALIASES = ("input", "inputs", "x", "text", "source")


@dataclasses.dataclass(frozen=True)
class Example:
    place: str
    key: Any
    feeds: dict[str, Any]
    target: Any
    """Numbers as an array, or a list of one or more texts."""


class FileRow(NamedTuple):
    place: str
    key: Any
    columns: dict[str, Any]
    is_cells: bool = False
    """Whether it is of a CSV or TSV file, in which lists and numbers are text too."""


class ExampleFiles:
    """One dataset's files, as they were when this was made."""

    def __init__(
        self, patterns: Sequence[str], references: Sequence[str], settings: ExamplesSettings
    ) -> None:
        if lines.STDIN in (*patterns, *references):
            raise BadInputError("examples are read from files, not from standard input")
        format, otherwise = settings.input_format, "text" if references else None
        self._inputs = records.inputs_of(patterns, format, otherwise)
        answers = records.inputs_of(references, format, otherwise)
        self._references = [each.path for each in answers]
        if references and (odd := [i for i in (*self._inputs, *answers) if i.format != "text"]):
            raise BadInputError(
                f"--references pairs lines of plain text, and {odd[0].path} is {odd[0].format}. "
                "Put the targets in a field of --examples, or pass --input_format=text"
            )
        self._target = settings.target_field
        if references and len(self._inputs) > 1:
            raise BadInputError("with --references, --examples is one file for each dataset")
        if not references and any(i.format in ("text", "tfrecord_bytes") for i in self._inputs):
            raise BadInputError("examples in plain text need their targets: pass --references FILE")
        self._pairs = list(self._aligned()) if references else []
        self.digest = self._digest()

    def read(self, shapes: RowShapes, wants_text: bool) -> list[Example]:
        if self._references:
            examples.check_format("text", shapes.specs)
            return [_checked(self._of_pair(p, shapes), shapes, wants_text) for p in self._pairs]
        if self._digest() != self.digest:
            raise BadInputError(f"{self._inputs[0].path} has changed since the job began")
        found = [_checked(e, shapes, wants_text) for e in self._rows(self._naming(shapes), shapes)]
        if not found:
            raise BadInputError(f"{self._inputs[0].path} holds no examples")
        last = found[-1]
        cells = [last.key, *(jsonable(value) for value in last.feeds.values() if value.size == 1)]
        _refuse_totals(last.place, cells, [[each.target for each in found]])
        return found

    def rows(self, needed: Sequence[str] = (), others: Sequence[str] = ()) -> list[FileRow]:
        """Every column of each example, none of them checked.

        A table must have one of the columns `needed`, by default the target's. Those and `others`
        are found in any letter case. The lines that go with references are of the first name.
        """
        needed, others = needed or [self._target], [*others, self._target, _ID_FIELD]
        if self._pairs:
            name = "source" if needed[0] == self._target else needed[0]
            # Lines have no space at their ends, and a continuation needs one before it.
            return [
                FileRow(
                    source.place,
                    source.number,
                    {name: source.text.strip(), self._target: [f" {r.text.strip()}" for r in rest]},
                )
                for source, *rest in self._pairs
            ]
        wanted, found = records.Wanted(needed, others, takes_all=True), []
        for number, record in enumerate(records.read_records(self._inputs, wanted), 1):
            try:
                columns = examples.all_fields_of(record, [*needed, *others])
            except BadInputError as error:
                raise BadInputError(f"{record.place}: {error}") from error
            key = jsonable(columns.get(_ID_FIELD, number))
            found.append(FileRow(record.place, key, columns, record.format == "cells"))
        if not found:
            raise BadInputError(f"{self._inputs[0].path} holds no examples")
        if (last := found[-1]).is_cells:
            by_name = ([row.columns.get(name) for row in found] for name in last.columns)
            # Any column may be the one that is summed, and one of zeros would always seem to be.
            varied = (column for column in by_name if column.count(column[0]) < len(column))
            _refuse_totals(last.place, last.columns.values(), varied)
        return found

    def _digest(self) -> str:
        digest, size = hashlib.sha256(), 0
        for path in (*(each.path for each in self._inputs), *self._references):
            with files.reading(path):
                if (size := size + files.stamp(path)[0]) > _MOST_BYTES:
                    raise BadInputError(f"examples may take up to 1 GiB, and with {path} take more")
                digest.update(hashlib.sha256(files.read_bytes(path)).digest())
        return digest.hexdigest()[:16]

    def _naming(self, shapes: RowShapes) -> dict[str, str]:
        """Maps each column to the feed that it fills, to judge by the first row."""
        own = {key: key for key in shapes.specs}
        others = [{alias: key} for key in own for alias in _ALIASES] if len(own) == 1 else []
        for naming in (own, *others):
            try:
                if next(self._rows(naming, shapes)).feeds:
                    return naming
            except (BadInputError, StopIteration):
                continue
        return own

    def _rows(self, naming: dict[str, str], shapes: RowShapes) -> Iterator[Example]:
        specs = {column: shapes.specs[key] for column, key in naming.items()}
        copied = self._target, _ID_FIELD
        found = records.read_records(self._inputs, examples.wanted(specs, copied))
        for number, record in enumerate(found, 1):
            place = record.place
            try:
                feeds, fields = examples.read(record, specs, copied)
            except BadInputError as error:
                raise BadInputError(f"{place}: {error}") from error
            if fields.get(self._target) is None:
                raise BadInputError(
                    f"{place} has no '{self._target}'; --target_field names another field"
                )
            feeds = {naming[column]: value for column, value in feeds.items()}
            yield Example(
                place, jsonable(fields.get(_ID_FIELD, number)), feeds, fields[self._target]
            )

    def _of_pair(self, pair: Sequence[lines.Line], shapes: RowShapes) -> Example:
        source, *references = pair
        feeds = {
            key: source.text.strip() for key, spec in shapes.specs.items() if spec.dtype == "string"
        }
        return Example(source.place, source.number, feeds, [r.text.strip() for r in references])

    def _aligned(self) -> Iterator[tuple[lines.Line, ...]]:
        """Pairs sources with references by line. Blank lines are skipped if they are spacing."""
        paths = [self._inputs[0].path, *self._references]
        whole = [list(lines.read_lines([path], keep_blank=True)) for path in paths]
        for line in itertools.chain(*whole):
            if line.problem:
                raise BadInputError(f"{line.place}: {line.problem}")
        filled = [[line for line in side if line.text.strip()] for side in whole]
        if not filled[0]:
            raise BadInputError(f"{paths[0]} holds no examples")
        if len({len(side) for side in whole}) == 1:
            pairs = [p for p in zip(*whole, strict=True) if any(line.text.strip() for line in p)]
            if len(pairs) > len(filled[0]) and len({len(side) for side in filled}) == 1:
                blank = next(line for pair in pairs for line in pair if not line.text.strip())
                raise BadInputError(f"{blank.place} is blank and its counterpart is not")
            yield from pairs
        elif len({len(side) for side in filled}) == 1:
            yield from zip(*filled, strict=True)
        else:
            counts = (f"{path} has {len(side):,}" for path, side in zip(paths, filled, strict=True))
            raise BadInputError(f"the files must have a line for each example: {', '.join(counts)}")


def _checked(example: Example, shapes: RowShapes, wants_text: bool) -> Example:
    """Checks the example, and turns its feeds into arrays, which take less room than lists."""
    try:
        shapes.request(example.feeds)
        needed = [key for key, spec in shapes.specs.items() if not spec.optional]
        if missing := [key for key in needed if key not in example.feeds]:
            raise BadInputError(f"the row lacks the feed {listed(missing)}")
        feeds = {key: shapes.specs[key].convert(value) for key, value in example.feeds.items()}
        target = _texts(example.target) if wants_text else _numbers(example.target)
    except BadInputError as error:
        raise BadInputError(f"{example.place}: {error}") from error
    return Example(example.place, example.key, feeds, target)


def _refuse_totals(place: str, last: Iterable[Any], columns: Iterable[Sequence[Any]]) -> None:
    """A spreadsheet's row of totals is labelled so, and ends a column with the sum of the rest."""
    is_labelled = any(str(cell).strip(" :").lower() in ("total", "totals", "sum") for cell in last)
    if is_labelled and any(map(_ends_with_its_sum, columns)):
        raise BadInputError(f"{place} is a row of totals, not an example; remove it")


def _ends_with_its_sum(column: Sequence[Any]) -> bool:
    try:
        *others, last = map(float, column)
    except (TypeError, ValueError):
        return False
    return len(others) > 1 and bool(np.isclose(last, sum(others)))


def _texts(target: Any) -> list[str]:
    texts = jsonable(target if isinstance(target, list) else [target])
    if not texts or not all(isinstance(text, str | int) for text in texts):
        raise BadInputError(f"the model answers in text, but the target is {excerpt(target, 60)}")
    return [str(text).strip() for text in texts]


def _numbers(target: Any) -> np.ndarray:
    try:
        if isinstance(target, list) and len(target) == 1:
            return _numbers(target[0])
        if isinstance(target, str):
            text = target.strip()
            target = json.loads(text) if text.startswith("[") else examples.number("target", text)
        values = np.asarray(target)
        if values.size and values.dtype.kind in "biuf" and np.isfinite(values).all():
            return values.astype(int) if values.dtype == bool else values
    except ValueError:
        pass
    raise BadInputError(f"the model answers in numbers, but the target is '{excerpt(target, 60)}'")
