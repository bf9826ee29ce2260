"""Imports and calls the user's model code, whichever framework it is written for."""

import contextlib
import os
import sys
from collections.abc import Iterator

from heartbeat.errors import BadInputError, DecoderError, excerpt
from predictor import files
from predictor.errors import lost_errors
from predictor.models import ModelSpec


@contextlib.contextmanager
def model_code(doing: str) -> Iterator[None]:
    """Reports a failure of the user's model code as bad input, with the line that raised it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (DecoderError, *lost_errors())):
            raise
        trace = error.__traceback__
        while trace and trace.tb_next:
            trace = trace.tb_next
        place = f" ({trace.tb_frame.f_code.co_filename}:{trace.tb_lineno})" if trace else ""
        cause = f"{type(error).__name__}: {excerpt(files.reason(error), 600)}"
        raise BadInputError(f"{doing} failed with {cause}{place}") from error


def extend_import_path(spec: ModelSpec) -> None:
    for directory in map(os.path.abspath, reversed(spec.search_path)):
        if not os.path.isdir(directory):
            raise BadInputError(f"--model_path {directory} is not a directory")
        if directory not in sys.path:
            sys.path.insert(0, directory)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
