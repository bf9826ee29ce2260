"""`categories.json`: the columns by which a dataset's examples can be sorted into slices."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from heartbeat.errors import BadInputError
from predictor import files

FILE_NAME = "categories.json"
MOST_CATEGORIES = 200
_FORMAT_VERSION = 1
_LONGEST_NAME = 200

Columns = dict[str, list[tuple[Any, str]]]
"""For each column, every example's key and category, in the order of the examples."""


def name_of(value: Any) -> str | None:
    """The category that a cell stands for. None for a list, a long text and the like."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int | float | None) or len(str(value)) > _LONGEST_NAME:
        return None
    return "(none)" if value is None else str(value).strip() or "(none)"


def of_rows(rows: Sequence[Mapping[str, Any]], asked: str = "") -> dict[str, list[str]]:
    """The columns whose values repeat enough to be categories, and the one that was `asked` for."""
    found: dict[str, Any] = {}
    for column in dict.fromkeys(name for row in rows for name in row):
        names = [name_of(row.get(column)) for row in rows]
        most = len(rows) if column.lower() == asked.lower() else len(rows) // 2
        if None not in names and len(set(names)) <= min(most, MOST_CATEGORIES):
            found[column] = names
    return found


def write(directory: str, keys: Sequence[Any], columns: Mapping[str, Sequence[str]]) -> None:
    path = os.path.join(directory, FILE_NAME)
    if columns or files.exists(path):
        stored = {"version": _FORMAT_VERSION, "keys": keys, "columns": columns}
        files.write_atomically(path, json.dumps(stored))


def read(directory: str) -> Columns:
    if not files.exists(path := os.path.join(directory, FILE_NAME)):
        return {}
    try:
        stored = json.loads(files.read_bytes(path))
        if stored["version"] > _FORMAT_VERSION:
            raise BadInputError(f"{path} has a newer format; upgrade tpu-decoder")
        columns = stored["columns"].items()
        return {name: list(zip(stored["keys"], each, strict=True)) for name, each in columns}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInputError(f"{path} is damaged; the decoder writes it again at a start") from error
