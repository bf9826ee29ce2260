"""TensorFlow's checkpoints: NAME-STEP.index, and NAME-STEP.data-SHARD-of-SHARDS.

Lingvo's checkpointers and `tf.train.CheckpointManager` all move the index into place last.
The `checkpoint` state file is never trusted: it holds the paths of the machine that trained.
"""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Sequence

from heartbeat.errors import BadCheckpointError, UnreadableCheckpointError, UnscorableError, excerpt
from predictor import files
from predictor.checkpoints.layouts import Checkpoint, Run

OBJECT_BASED = "ckpt_V2"
"""Where in train/ Lingvo puts the checkpoints of --use_eager_v2_checkpoints."""

_FILE = re.compile(r"(?P<name>[^.].*)\.(?:index|failed|data-\d{5,}-of-(?P<shards>\d{5,}))")
_STEP = re.compile(r".*-([0-9]+)")


class BundleLayout:
    title = "TensorFlow checkpoints"
    export_kind = ""
    holds_graphs = True
    rechecked = 16

    def locate(self, path: str) -> Run:
        parent, name = os.path.split(path)
        if not files.is_directory(path):
            name = self.is_part(name) or name.removesuffix(".meta")
            if name.startswith("ckpt-") or files.exists(os.path.join(parent, name + ".index")):
                return Run(_log_dir_of(parent), parent, name)
        elif any(map(self.is_part, files.names_in(path))):
            return Run(_log_dir_of(path), path)
        is_train = name == "train" and not files.is_directory(os.path.join(path, "train"))
        log_dir, train = (parent, path) if is_train else (path, os.path.join(path, "train"))
        names = files.names_in(train)
        if OBJECT_BASED in names and not any(map(self.is_part, names)):
            train = os.path.join(train, OBJECT_BASED)
        return Run(log_dir, train)

    def step_of(self, name: str) -> int | None:
        match = _STEP.fullmatch(name)
        return int(match[1]) if match else None

    def entries_of(self, directory: str, name: str) -> Sequence[str]:
        return [entry for entry in files.names_in(directory) if self.is_part(entry) == name]

    def read(self, directory: str, name: str, entries: Sequence[str]) -> Checkpoint:
        if f"{name}.index" not in entries:
            raise FileNotFoundError(f"{name}.index")
        stamps = [(entry, *files.stamp(os.path.join(directory, entry))) for entry in entries]
        prefix = os.path.join(directory, name)
        return Checkpoint(self.step_of(name) or 0, prefix, tuple(sorted(stamps)))

    def reread(self, checkpoint: Checkpoint) -> Checkpoint:
        directory, name = os.path.split(checkpoint.prefix)
        return self.read(directory, name, self.entries_of(directory, name))

    def final_model(
        self, directory: str, entries: Collection[str], last_saved: Checkpoint, last_step: int
    ) -> Checkpoint | None:
        return None

    def saved_at(self, checkpoint: Checkpoint) -> int:
        return checkpoint.written_at

    def is_part(self, entry: str) -> str | None:
        match = _FILE.fullmatch(entry)
        return match["name"] if match else None

    def is_last(self, file_name: str) -> bool:
        return file_name.endswith(".index")

    def is_withdrawn(self, checkpoint: Checkpoint) -> bool:
        return f"{checkpoint.name}.failed" in checkpoint.file_names

    def lacks(self, checkpoint: Checkpoint) -> str | None:
        if self.is_withdrawn(checkpoint):
            return f"{checkpoint.name} failed its trainer's check; see {checkpoint.prefix}.failed"
        return missing_data(checkpoint.name, checkpoint.file_names)

    def is_final(self, checkpoint: Checkpoint) -> bool:
        return False

    def fingerprint(self, checkpoint: Checkpoint) -> str:
        return fingerprint(checkpoint.prefix)

    def matches(self, checkpoint: Checkpoint, stored: str) -> bool:
        return fingerprint(checkpoint.prefix) == stored

    def require_whole(self, checkpoint: Checkpoint) -> None:
        self.identify(checkpoint)

    def identify(self, checkpoint: Checkpoint) -> str:
        if lacking := self.lacks(checkpoint):
            raise BadCheckpointError(lacking)
        found = fingerprint(checkpoint.prefix)
        if not files.in_bucket(checkpoint.prefix):
            from predictor.checkpoints.layouts import bundle_reader

            bundle_reader.require_whole(checkpoint.name, checkpoint.prefix)
        return found


BUNDLE = BundleLayout()


def refuse_object_based(train_dir: str) -> None:
    if os.path.basename(train_dir) == OBJECT_BASED:
        raise UnscorableError(
            f"{train_dir} holds Lingvo's object-based checkpoints (--use_eager_v2_checkpoints), "
            "which a task's graph cannot restore; train without that flag, or pass --scorer"
        )


def missing_data(name: str, file_names: Iterable[str]) -> str | None:
    """Says so if the files of the checkpoint called `name` do not include all its data files."""
    matches = map(_FILE.fullmatch, file_names)
    shards = [int(match["shards"]) for match in matches if match and match["shards"]]
    if any(shards.count(total) == total for total in shards):
        return None
    has = f"only {len(shards)} of {max(shards)} data files" if shards else "no data file"
    return f"{name} is incomplete: it has {has}"


def fingerprint(prefix: str) -> str:
    """Identifies the weights wherever they lie: the index holds a checksum of every tensor."""
    try:
        return hashlib.sha256(files.read_bytes(prefix + ".index")).hexdigest()[:32]
    except files.FILE_ERRORS as error:
        cause = excerpt(files.reason(error))
        raise UnreadableCheckpointError(
            f"{os.path.basename(prefix)} is unreadable: {cause}"
        ) from error


def _log_dir_of(train_dir: str) -> str:
    parent, name = os.path.split(train_dir.removesuffix(f"/{OBJECT_BASED}"))
    return parent if name == "train" else train_dir
