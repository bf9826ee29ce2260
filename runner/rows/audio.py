"""Rows that name an audio file."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from heartbeat.errors import BadInputError, excerpt, listed
from predictor import files

COLUMNS = ("audio", "audio_filepath", "file_name", "path", "file")
_MOST_SECONDS = 6 * 3600
_MOST_BYTES = 4 << 30


def name_in(row: Mapping[str, Any]) -> str:
    given = next((row[name] for name in COLUMNS if row.get(name)), None)
    # An Audio column of Hugging Face's datasets is written as an object.
    name = given.get("path") if isinstance(given, dict) else given
    if not (name and isinstance(name, str)) or "\0" in name:
        raise BadInputError(f"the row must name an audio file, in one of {listed(COLUMNS)}")
    return name


def path_of(name: str, rows_file: str) -> str:
    """A name is relative to the file that has the row."""
    if files.is_local(name):
        return files.absolute(os.path.join(os.path.dirname(rows_file), name))
    return name


def require_file(path: str) -> None:
    with files.reading(path):
        if not (os.path.isfile if files.is_local(path) else files.exists)(path):
            raise BadInputError(f"there is no audio file {excerpt(path, 300)}")
        if files.stamp(path)[0] > _MOST_BYTES:
            raise BadInputError(f"{path} has over {_MOST_BYTES >> 30} GiB")


def content_at(path: str) -> bytes:
    require_file(path)
    with files.reading(path):
        return files.read_bytes(path)


def samples_in(content: bytes, path: str) -> np.ndarray:
    from predictor.audio.decoding import samples_of

    try:
        return samples_of(content, _MOST_SECONDS)
    except BadInputError as error:
        raise BadInputError(f"{path}: {error}") from error
