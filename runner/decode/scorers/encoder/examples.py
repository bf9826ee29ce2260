"""What the two kinds of encoder share in reading a file of examples."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from heartbeat.errors import BadInputError, excerpt, listed
from predictor.tensors import Tensors
from runner.decode.scorers.example_files import FileRow

Output = dict[str, Any]

PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("query", "document"),
    ("query", "passage"),
    ("question", "passage"),
)
TARGETS = "label", "labels", "score"
"""The fields that hold the target in a row that has no `target`."""


class Examples(Protocol):
    """A file's rows, read for one kind of encoder. Making it raises BadInputError."""

    feeds: dict[str, np.ndarray]
    fetches: Sequence[str]
    usual_metrics: Sequence[str]
    takes: set[str]
    """The values of `Measure.takes` that its outputs are good for."""

    def outputs(self, found: Tensors, wants_labels: bool) -> list[Output]:
        """One for each row, from what the model gave for `feeds`."""


@contextlib.contextmanager
def at(row: FileRow) -> Iterator[None]:
    try:
        yield
    except BadInputError as error:
        raise BadInputError(f"{row.place}: {error}") from error


def each_of(rows: Sequence[FileRow], read: Callable[[FileRow], Any]) -> list[Any]:
    def checked(row: FileRow) -> Any:
        with at(row):
            return read(row)

    return list(map(checked, rows))


def texts_of(row: FileRow, forms: Sequence[Sequence[str]]) -> list[str]:
    """Those of the first form whose fields the row has."""
    for names in forms:
        texts: list[Any] = [row.columns.get(name) for name in names]
        if None not in texts:
            if not all(isinstance(text, str) for text in texts):
                raise BadInputError(f"{listed(names)} must be text")
            return texts
    known = "; ".join(" and ".join(names) for names in forms)
    raise BadInputError(f"the row has no text; its fields must be one of these: {known}")


def target_of(row: FileRow, field: str) -> Any:
    """None if it has none. Only the default `field` may be stood in for."""
    values = (row.columns.get(name) for name in (field, *(TARGETS if field == "target" else ())))
    value = next((each for each in values if each not in (None, "")), None)
    if row.is_cells and isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def number_of(value: Any) -> float:
    if isinstance(value, list) and len(value) == 1:
        return number_of(value[0])
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    raise BadInputError(f"the target must be a number, and is '{excerpt(value, 60)}'")


def as_feed(texts: Sequence[str]) -> np.ndarray:
    try:
        return np.array([text.encode() for text in texts], object)
    except UnicodeError as error:
        raise BadInputError(f"a text is not valid Unicode: {excerpt(error)}") from error
