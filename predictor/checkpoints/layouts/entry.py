"""What the formats share whose checkpoint is one entry of a directory: a file, or a folder."""

import abc
import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Collection, Iterator, Sequence

from heartbeat.errors import UnfinishedCheckpointError, UnreadableCheckpointError, excerpt
from predictor import digests, files
from predictor.checkpoints.layouts import Checkpoint, Run

_READ_WHOLE_BYTES = 256 << 10
_SAMPLES = 8
_SAMPLE_BYTES = 8 << 10
# A zip archive ends with the checksum of every member.
_TAIL_BYTES = 64 << 10
_FILES_SAMPLED = 32


class EntryLayout(abc.ABC):
    title: str
    export_kind = ""
    holds_graphs = True
    # Reading a folder walks its tree.
    rechecked = 1

    @abc.abstractmethod
    def step_of(self, name: str) -> int | None: ...

    def is_one(self, path: str) -> bool:
        """Whether `path` is a checkpoint, and not a directory of them."""
        return self.is_part(os.path.basename(path)) is not None and not any(
            map(self.is_part, files.names_in(path))
        )

    def locate(self, path: str) -> Run:
        parent, name = os.path.split(path)
        return Run(parent, parent, name) if self.is_one(path) else Run(path, path)

    def is_part(self, entry: str) -> str | None:
        return None if entry.startswith(".") or self.step_of(entry) is None else entry

    def entries_of(self, directory: str, name: str) -> Sequence[str]:
        return [name]

    def read(self, directory: str, name: str, entries: Sequence[str]) -> Checkpoint:
        path, step = os.path.join(directory, name), self.step_of(name)
        if files.is_directory(path):
            stamps = [(f"{name}/{each}", *its) for each, its in files.stamps_under(path).items()]
        else:
            stamps = [(name, *files.stamp(path))]
        step = 1 if step is None else step
        return self.with_rewrites(Checkpoint(step, path, tuple(sorted(stamps))))

    def with_rewrites(self, checkpoint: Checkpoint) -> Checkpoint:
        """Notes the local files that changed and kept their times, as a store's files cannot."""
        if not files.is_local(checkpoint.prefix):
            return checkpoint
        paths = map(checkpoint.path_of, filter(self.decides, checkpoint.file_names))
        rewrites = tuple(filter(None, map(digests.hidden_rewrite, paths)))
        return dataclasses.replace(checkpoint, rewrites=rewrites) if rewrites else checkpoint

    def reread(self, checkpoint: Checkpoint) -> Checkpoint:
        directory, name = os.path.split(checkpoint.path)
        return self.read(directory, name, [name])

    def final_model(
        self, directory: str, entries: Collection[str], last_saved: Checkpoint, last_step: int
    ) -> Checkpoint | None:
        return None

    def saved_at(self, checkpoint: Checkpoint) -> int:
        return checkpoint.written_at

    def is_last(self, file_name: str) -> bool:
        return "/" not in file_name

    def is_withdrawn(self, checkpoint: Checkpoint) -> bool:
        return False

    def is_final(self, checkpoint: Checkpoint) -> bool:
        return False

    def lacks(self, checkpoint: Checkpoint) -> str | None:
        return None if checkpoint.stamps else f"{checkpoint.name} holds no files"

    def unfinished(self, checkpoint: Checkpoint) -> str | None:
        """Why it is not whole, to judge by what its files hold. File errors pass through."""
        return None

    def decides(self, file_name: str) -> bool:
        """Whether a file has any bearing on what the checkpoint computes."""
        return True

    def is_sampled(self, file_name: str) -> bool:
        """Whether a file counts for a fingerprint's first part, which stored records rely on."""
        return self.decides(file_name)

    def fingerprint(self, checkpoint: Checkpoint) -> str:
        return f"{self.hash_of_samples(checkpoint)}.{self._hash_of_content(checkpoint)}"

    def matches(self, checkpoint: Checkpoint, stored: str) -> bool:
        samples, _, content = stored.partition(".")
        if self.hash_of_samples(checkpoint) != samples:
            return False
        return not content or self._hash_of_content(checkpoint) == content

    def require_whole(self, checkpoint: Checkpoint) -> None:
        with reading(checkpoint):
            if problem := self.lacks(checkpoint) or self.unfinished(checkpoint):
                raise UnfinishedCheckpointError(problem)

    def identify(self, checkpoint: Checkpoint) -> str:
        self.require_whole(checkpoint)
        return self.fingerprint(checkpoint)

    def hash_of_samples(self, checkpoint: Checkpoint) -> str:
        """Tells most checkpoints apart cheaply. Records hold this, so it must not change."""
        stamps = [each for each in checkpoint.stamps if self.is_sampled(each[0])]
        digest = hashlib.sha256(repr([(inner(name), size) for name, size, _ in stamps]).encode())
        with reading(checkpoint):
            for name, size, _ in stamps[:: len(stamps) // _FILES_SAMPLED + 1]:
                digest.update(b"".join(files.read_pieces(checkpoint.path_of(name), _spans(size))))
        return digest.hexdigest()[:32]

    def _hash_of_content(self, checkpoint: Checkpoint) -> str:
        with reading(checkpoint):
            hashes = [
                (inner(name), digests.digest(checkpoint.path_of(name), name))
                for name in filter(self.decides, checkpoint.file_names)
            ]
        return hashlib.sha256(ascii(hashes).encode()).hexdigest()[:32]


def inner(file_name: str) -> str:
    """A file's path within its checkpoint's folder."""
    return file_name.partition("/")[2]


def without(checkpoint: Checkpoint, wanted: str) -> str:
    holds = ", ".join(filter(None, map(inner, checkpoint.file_names))) or "no files"
    return f"{checkpoint.prefix} has no {wanted}; it holds {excerpt(holds, 120)}"


@contextlib.contextmanager
def reading(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        with files.as_os_errors():
            yield
    except OSError as error:
        cause = excerpt(error)
        raise UnreadableCheckpointError(f"{checkpoint.name} is unreadable: {cause}") from error


def _spans(size: int) -> list[tuple[int, int]]:
    if size <= _READ_WHOLE_BYTES:
        return [(0, size)]
    spread = [(size * index // _SAMPLES, _SAMPLE_BYTES) for index in range(_SAMPLES)]
    return [*spread, (size - _TAIL_BYTES, _TAIL_BYTES)]
