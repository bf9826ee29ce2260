"""Models, without weights or a device. `open.open_model` gives the one for any checkpoint."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple


class TrainedValue(NamedTuple):
    """A param that a run was trained with at another value than its model's code gives."""

    key: str
    default: str
    trained: str
    """Like `default`, it is in the form that `Params.ToText` writes."""


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """Which model to build."""

    name: str
    search_path: Sequence[str] = ()
    """Directories to import it from, ahead of the Python path and the working directory."""
    task: str = ""
    """The task of a multi-task model."""
    params_override: str = ""
    """`key:value` settings, separated by semicolons or newlines."""
    source_hint: str = ""
    """The file that a run says the model came from. It is only ever quoted, never imported."""
    trained: tuple[TrainedValue, ...] = ()
    """Where the run differs from the model's code. `registered.as_trained` finds these."""
