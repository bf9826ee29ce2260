"""The settings by which TRL's SFTTrainer chose the tokens of its loss.

They are in the run's training_args.bin, which is a pickle. It is never loaded: only its list of
instructions is read, for the plain values that follow a few names.
"""

import dataclasses
import io
import os
import pickletools
import zipfile
from collections.abc import Iterator
from typing import Any

from heartbeat.errors import BadInputError, excerpt
from predictor import files

_FILE = "training_args.bin"
_MOST_BYTES = 16 << 20
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_OTHER = object()


@dataclasses.dataclass(frozen=True)
class TrainerSettings:
    """The defaults are for a model that TRL did not train."""

    is_trl: bool = False
    """TRL counts every token of a row of `messages`, and not only those of the last message."""
    assistant_only_loss: bool = False
    completion_only_loss: bool = True
    max_length: int | None = None
    keeps_end: bool = False
    """Whether a row that is longer than `max_length` loses its start."""

    def described(self) -> str:
        if not self.is_trl:
            return "no settings"
        return (
            f"assistant_only_loss={self.assistant_only_loss}, "
            f"completion_only_loss={self.completion_only_loss}, "
            f"max_length={self.max_length}{' from the end' * self.keeps_end}"
        )

    def kept(self) -> slice:
        if not self.max_length:
            return slice(None)
        return slice(-self.max_length, None) if self.keeps_end else slice(self.max_length)


def trainer_settings(folder: str) -> TrainerSettings:
    if not files.exists(path := os.path.join(folder, _FILE)):
        return TrainerSettings()
    with files.reading(path):
        content = files.read_bytes(path)
    # TRL needs a PyTorch that saves zip files.
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return TrainerSettings()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            (name,) = (each for each in archive.namelist() if each.endswith("/data.pkl"))
            with archive.open(name) as file:
                values = list(_values(file.read(_MOST_BYTES)))
    except (ValueError, zipfile.BadZipFile) as error:
        raise BadInputError(f"{path} is damaged: {excerpt(error)}") from error

    def setting(name: str) -> Any:
        return values[values.index(name) + 1] if name in values else None

    if "dataset_text_field" not in values:
        return TrainerSettings()
    lengths = (setting(name) for name in ("max_length", "max_seq_length"))
    return TrainerSettings(
        is_trl=True,
        assistant_only_loss=setting("assistant_only_loss") is True,
        completion_only_loss=setting("completion_only_loss") is not False,
        max_length=next((length for length in lengths if type(length) is int), None),
        keeps_end=setting("truncation_mode") == "keep_end",
    )


def _values(pickled: bytes) -> Iterator[Any]:
    """What each instruction puts on the stack. An attribute's value directly follows its name."""
    memo: dict[Any, Any] = {}
    value: Any = _OTHER
    for operation, argument, _ in pickletools.genops(pickled):
        if operation.name.endswith("PUT"):
            memo[argument] = value
            continue
        if operation.name.endswith("GET"):
            value = memo.get(argument, _OTHER)
        else:
            value = _CONSTANTS.get(operation.name, _OTHER) if argument is None else argument
        yield value
