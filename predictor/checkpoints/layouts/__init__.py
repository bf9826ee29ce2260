"""Checkpoint formats, one module each. Nothing else knows which files make a checkpoint."""

import dataclasses
import functools
import os
from collections.abc import Collection, Sequence
from typing import Protocol

Stamp = tuple[str, int, int]


@dataclasses.dataclass(frozen=True, order=True)
class Checkpoint:
    """A checkpoint as it was when seen. Two are equal only if no file changed in between."""

    step: int
    prefix: str
    stamps: tuple[Stamp, ...] = ()
    """Each file's path from the checkpoint's directory, its size and its modification time."""
    overwritten: str = ""
    """The file that holds it for now, if its trainer writes every version to one name. The prefix
    is then only a name for this version, which its pins bear."""
    borrowed: tuple[str, ...] = ()
    """Those of its files that lie in the run's root, such as a tokenizer that its folder lacks.
    They are named as if they lay in the folder, and in a pin they do."""
    is_in_root: bool = False
    """Whether all its files lie in the run's root. The prefix is then only a name for its pins."""
    rewrites: tuple[str, ...] = ()
    """The new hash of each file that has been rewritten with its size and time kept."""

    @property
    def path(self) -> str:
        """What a loader is given."""
        return os.path.dirname(self.prefix) if self.is_in_root else self.overwritten or self.prefix

    def path_of(self, file_name: str) -> str:
        if self.is_in_root or file_name in self.borrowed:
            file_name = file_name.partition("/")[2]
        return self.overwritten or os.path.join(os.path.dirname(self.prefix), file_name)

    def at(self, path: str) -> "Checkpoint":
        """The copy of it that is at `path`."""
        if path == self.path:
            return self
        return Checkpoint(self.step, path, self.stamps, rewrites=self.rewrites)

    @functools.cached_property
    def name(self) -> str:
        return os.path.basename(self.prefix)

    @property
    def file_names(self) -> list[str]:
        return [name for name, _, _ in self.stamps]

    @property
    def own_stamps(self) -> tuple[Stamp, ...]:
        """The stamps of the files that are not borrowed."""
        if not self.borrowed:
            return self.stamps
        return tuple(each for each in self.stamps if each[0] not in self.borrowed)

    @property
    def written_at(self) -> int:
        return max((modified for _, _, modified in self.own_stamps), default=0)


BASE = Checkpoint(0, "base")
"""Stands for the model that a run was fine-tuned from. Only the run's model knows its files."""


def same_fingerprint(one: str | None, other: str | None) -> bool:
    """Whether two fingerprints are of one content. Compare them with this, and not with `==`.

    A fingerprint is `SAMPLES.CONTENT`. Those in older records have only the first part, as do those
    of TensorFlow's checkpoints, and then that part decides.
    """
    if one and other and not ("." in one and "." in other):
        return one.partition(".")[0] == other.partition(".")[0]
    return one == other


@dataclasses.dataclass(frozen=True)
class Run:
    """Where a training run lies. `only` names its one checkpoint that was asked for, if any."""

    log_dir: str
    train_dir: str
    only: str | None = None


class Layout(Protocol):
    """One format."""

    title: str
    """What users are told that a run holds."""
    export_kind: str
    """What one checkpoint is called, if it is an export: a whole model with its assets, which no
    trainer cleans up. Empty for a trainer's checkpoints."""
    holds_graphs: bool
    """Whether its models are TensorFlow graphs."""
    rechecked: int
    """A rewrite in place leaves no trace in a listing, so each scan reads again this many of the
    newest checkpoints, and as many of the others in turn."""

    def locate(self, path: str) -> Run:
        """Reads an absolute path as a run, a directory of checkpoints, or one checkpoint."""

    def is_part(self, entry: str) -> str | None:
        """The name of the checkpoint that a directory's entry would be part of, if any."""

    def step_of(self, name: str) -> int | None:
        """None if a checkpoint of that name is not one of a run's series."""

    def entries_of(self, directory: str, name: str) -> Sequence[str]:
        """The directory's entries that may be part of one checkpoint."""

    def read(self, directory: str, name: str, entries: Sequence[str]) -> Checkpoint:
        """Raises FileNotFoundError if it is not there."""

    def reread(self, checkpoint: Checkpoint) -> Checkpoint:
        """What now lies in the checkpoint's place. Raises FileNotFoundError if nothing does."""

    def final_model(
        self, directory: str, entries: Collection[str], last_saved: Checkpoint, last_step: int
    ) -> Checkpoint | None:
        """A model among the `entries` of a run that are not part of its series of checkpoints."""

    def saved_at(self, checkpoint: Checkpoint) -> int:
        """When its trainer saved it, in nanoseconds."""

    def is_last(self, file_name: str) -> bool:
        """Whether it is the file that makes a checkpoint exist: written last, removed first."""

    def is_withdrawn(self, checkpoint: Checkpoint) -> bool:
        """Whether its trainer has marked it as bad, which also holds for its pins."""

    def is_final(self, checkpoint: Checkpoint) -> bool:
        """Whether it says that training ends with it."""

    def lacks(self, checkpoint: Checkpoint) -> str | None:
        """Why it cannot be used, to judge by the names of its files alone."""

    def fingerprint(self, checkpoint: Checkpoint) -> str:
        """Equal for equal content, wherever it lies. Raises UnreadableCheckpointError.

        The first call may read every byte. Later ones do so only for files that may have changed.
        """

    def matches(self, checkpoint: Checkpoint, stored: str) -> bool:
        """Whether `stored`, old or new, is its fingerprint. Raises UnreadableCheckpointError."""

    def require_whole(self, checkpoint: Checkpoint) -> None:
        """Raises BadCheckpointError unless it is whole."""

    def identify(self, checkpoint: Checkpoint) -> str:
        """Its fingerprint. Raises BadCheckpointError unless it is whole."""
