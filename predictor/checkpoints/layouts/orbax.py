"""Orbax's step directories.

It commits a step by writing commit_success.txt, or where it can by renaming a temporary folder,
whose name is never a step's. Either way it first notes the time in _CHECKPOINT_METADATA.
"""

import json
import os
import re

from predictor import files
from predictor.checkpoints.layouts import Checkpoint, Run
from predictor.checkpoints.layouts.entry import EntryLayout, inner, without

STEPS_FOLDER = "checkpoints"
"""Where MaxText and Kauldron put a run's steps."""

_FOLDERS_TRIED = 8
_COMMIT_FILE = "commit_success.txt"
_METADATA_FILE = "_CHECKPOINT_METADATA"
# A `step_prefix` may be any text. The name of a temporary folder goes on after its step.
_NAME = re.compile(r"(?!.*\.orbax-checkpoint-tmp)(?:.+_)?([0-9]{1,18})")


def is_orbax(directory: str) -> bool:
    return bool({_COMMIT_FILE, _METADATA_FILE} & set(files.names_in(directory)))


def is_items(path: str) -> bool:
    """Whether it is the folder by which MaxText's own tools name a step."""
    return os.path.basename(path) == "items" and is_orbax(os.path.dirname(path))


class OrbaxLayout(EntryLayout):
    title = "Orbax checkpoints"
    holds_graphs = False

    def locate(self, path: str) -> Run:
        """Also takes a run that has its steps in `checkpoints/`, and a step's `items/`."""
        if is_items(path):
            return super().locate(os.path.dirname(path))
        names = files.names_in(path)
        if STEPS_FOLDER in names and not self.is_one(path) and not self.has_steps(path):
            return Run(path, os.path.join(path, STEPS_FOLDER))
        return super().locate(path)

    def has_steps(self, directory: str) -> bool:
        return any(map(is_orbax, self.newest_folders(directory)))

    def newest_folders(self, directory: str) -> list[str]:
        """The few that are named most like the newest steps."""
        names = filter(self.is_part, files.names_in(directory))
        newest = sorted(names, key=lambda name: -(self.step_of(name) or 0))[:_FOLDERS_TRIED]
        return [os.path.join(directory, name) for name in newest]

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
