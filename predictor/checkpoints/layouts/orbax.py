"""Orbax's step directories.

It commits a step by writing commit_success.txt, or where it can by renaming a temporary folder,
whose name is never a step's. Either way it first notes the time in _CHECKPOINT_METADATA.
"""

import json
import os
import re

from predictor import files
from predictor.checkpoints.layouts import Checkpoint
from predictor.checkpoints.layouts.entry import EntryLayout, inner, without

_COMMIT_FILE = "commit_success.txt"
_METADATA_FILE = "_CHECKPOINT_METADATA"
# A `step_prefix` may be any text. The name of a temporary folder goes on after its step.
_NAME = re.compile(r"(?!.*\.orbax-checkpoint-tmp)(?:.+_)?([0-9]{1,18})")


def is_orbax(directory: str) -> bool:
    return bool({_COMMIT_FILE, _METADATA_FILE} & set(files.names_in(directory)))


class OrbaxLayout(EntryLayout):
    title = "Orbax checkpoints"

    def is_one(self, path: str) -> bool:
        return is_orbax(path)

    def step_of(self, name: str) -> int | None:
        return int(match[1]) if (match := _NAME.fullmatch(name)) else None

    def is_last(self, file_name: str) -> bool:
        return inner(file_name) in (_COMMIT_FILE, _METADATA_FILE)

    def decides(self, file_name: str) -> bool:
        return os.path.basename(file_name) != _COMMIT_FILE

    def lacks(self, checkpoint: Checkpoint) -> str | None:
        names = set(map(inner, checkpoint.file_names))
        # Each item is committed as its step is, and before it.
        by_file = not files.is_local(checkpoint.prefix) or not all(map(self.decides, names))
        wanted = _COMMIT_FILE if by_file else _METADATA_FILE
        return None if wanted in names else without(checkpoint, wanted)

    def unfinished(self, checkpoint: Checkpoint) -> str | None:
        if _COMMIT_FILE in map(inner, checkpoint.file_names):
            return None
        with files.open_to_read(f"{checkpoint.prefix}/{_METADATA_FILE}") as file:
            try:
                is_committed = json.load(file)["commit_timestamp_nsecs"]
            except (ValueError, KeyError, TypeError):
                is_committed = False
        return None if is_committed else f"step {checkpoint.name} has not been committed"


ORBAX = OrbaxLayout()
