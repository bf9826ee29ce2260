"""The settings by which TRL's SFTTrainer chose the tokens of its loss.

They are in the run's training_args.bin, which is a pickle. It is never loaded: only its list of
instructions is read, for the plain values that follow a few names.
"""

import dataclasses
import io
import os
import pickletools
import zipfile
from collections.abc import Iterator, Sequence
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
    batch_size: int | None = None
    """The rows in each batch of its evaluation, over all devices."""
    loss_on: str | None = None
    """The value of --loss_on, which goes before the trainer's own choice of tokens."""

    def counts_prompt(self, is_whole: bool, is_chat: bool) -> bool:
        """`is_whole` is for a row that the file gives in one piece."""
        if self.loss_on:
            return self.loss_on == "all" or (self.loss_on == "assistant" and is_chat)
        return self.is_trl if is_whole else not self.completion_only_loss

    @property
    def counts_only_the_assistant(self) -> bool:
        return self.loss_on == "assistant" if self.loss_on else self.assistant_only_loss

    def described(self) -> str:
        if not self.is_trl:
            return "no settings"
        return (
            f"assistant_only_loss={self.assistant_only_loss}, "
            f"completion_only_loss={self.completion_only_loss}, "
            f"max_length={self.max_length}{' from the end' * self.keeps_end}, "
            f"batches of {self.batch_size or 'all the'} rows"
        )

    def kept(self) -> slice:
        if not self.max_length:
            return slice(None)
        return slice(-self.max_length, None) if self.keeps_end else slice(self.max_length)

    def weights(self, tokens: Sequence[int]) -> list[float]:
        """Each row's weight in `eval_loss`, from the number of its tokens that count.

        The trainer takes the mean over the tokens of each batch, and then weighs batches by their
        rows. A row with no token that counts is in no batch.
        """
        kept = [index for index, count in enumerate(tokens) if count]
        weights, size = [0.0] * len(tokens), self.batch_size or len(tokens)
        for start in range(0, len(kept), size):
            batch = kept[start : start + size]
            total = sum(tokens[index] for index in batch)
            for index in batch:
                weights[index] = tokens[index] * len(batch) / total
        return weights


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

    def count(name: str) -> int | None:
        return value if type(value := setting(name)) is int and value > 0 else None

    if "dataset_text_field" not in values:
        return TrainerSettings()
    # Packed rows share a place in a batch, so their batches cannot be told.
    is_packed = setting("packing" if setting("eval_packing") is None else "eval_packing") is True
    devices = (count("num_processes") or 1) * (count("_n_gpu") or 1)
    batch_size = count("per_device_eval_batch_size")
    return TrainerSettings(
        is_trl=True,
        assistant_only_loss=setting("assistant_only_loss") is True,
        completion_only_loss=setting("completion_only_loss") is not False,
        max_length=count("max_length") or count("max_seq_length"),
        keeps_end=setting("truncation_mode") == "keep_end",
        batch_size=batch_size * devices if batch_size and not is_packed else None,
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
