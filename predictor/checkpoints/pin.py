"""Keeps checkpoints from the trainer's clean-up, in a directory of ours.

A pin is made of hard links. It costs nothing and survives a deletion, but a trainer that saves in
place writes through it, so a pin is checked before it is used. A copy is safe from that too.
"""

import contextlib
import errno
import functools
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator

from heartbeat.errors import BadCheckpointError
from predictor import digests, files
from predictor.checkpoints.find import Finder
from predictor.checkpoints.layouts import Checkpoint, Layout
from predictor.checkpoints.layouts.bundle import BUNDLE
from predictor.checkpoints.layouts.entry import reading

log = logging.getLogger(__name__)

_NOTE_FORMAT = 1

_Identities = dict[str, list[int]]
"""The inode, size and modification time of each file, by its name."""


class Pins:
    """A directory of pinned checkpoints, under their own names. It outlives the process.

    Beside each pin lies a hidden note of its files' identities. Pins that have been written through
    are removed when the directory is opened. It has one owner, and is not thread-safe. It removes
    no file that is not part of a pin.
    """

    def __init__(self, directory: str, layout: Layout = BUNDLE) -> None:
        self.directory = directory
        self._layout = layout
        found = Finder(directory, None, layout).scan()
        self._pinned = {
            each.name: each
            for each in found
            if files.is_local(directory) or any(map(layout.is_last, each.file_names))
        }
        self._identities: dict[str, _Identities] = {}
        self._check_inherited()

    def all(self) -> list[Checkpoint]:
        return sorted(self._pinned.values())

    def get(self, name: str) -> Checkpoint | None:
        return self._pinned.get(name)

    def pin(self, checkpoint: Checkpoint, copy: bool = True) -> Checkpoint | None:
        """Pins `checkpoint`, in place of any pin of that name. Returns the pin.

        Where there are no hard links it makes a copy, if `copy`. Returns None if it could not pin:
        the checkpoint has gone, or there is no room.
        """
        try:
            pin = self._place(checkpoint, copy=copy, link=True)
        except files.FILE_ERRORS:
            return None
        if files.is_local(self.directory):
            # A full disk may have room for links and none for the note.
            with contextlib.suppress(OSError):
                self._identities[pin.name] = identities = _identities_of(pin)
                with open(self._note(pin.name), "w") as note:
                    json.dump({"version": _NOTE_FORMAT, "files": identities}, note)
        return pin

    def is_written_through(self, name: str) -> bool:
        """Whether a pin's files have changed since it was made. Any thread may call this."""
        pin, before = self._pinned.get(name), self._identities.get(name)
        with contextlib.suppress(OSError):
            return bool(pin and before and _identities_of(pin) != before)
        return False

    def wait(self, name: str) -> None:
        """Returns once a pin can be read. Any thread may call this."""

    def close(self) -> None:
        """The pins stay."""

    def unpin(self, name: str) -> None:
        if pin := self._pinned.pop(name, None):
            self._remove(pin.file_names)
            self._identities.pop(name, None)
            if files.is_local(self.directory):
                with contextlib.suppress(OSError):
                    os.remove(self._note(name))

    def keep_only(self, names: Collection[str]) -> None:
        for name in [name for name in self._pinned if name not in names]:
            self.unpin(name)

    def remove_remains(self, name: str | None = None) -> None:
        """Removes what a kill left of an unfinished pin: that of `name`, or any."""
        files.remove_partials(self.directory)
        parts = {entry: self._layout.is_part(entry) for entry in files.names_in(self.directory)}
        self._remove(
            [e for e, of in parts.items() if of and of not in self._pinned and name in (None, of)]
        )

    def _place(self, checkpoint: Checkpoint, copy: bool, link: bool) -> Checkpoint:
        self.unpin(checkpoint.name)
        try:
            pin = place(checkpoint, self.directory, self._layout, copy, link)
        except files.FILE_ERRORS:
            self._remove(checkpoint.file_names)
            raise
        self._pinned[pin.name] = pin
        return pin

    def _note(self, name: str) -> str:
        return os.path.join(self.directory, f".{name}.pin")

    def _check_inherited(self) -> None:
        for pin in self.all() if files.is_local(self.directory) else ():
            self._identities[pin.name] = now = _identities_of(pin)
            if self._has_changed_since_pinned(pin, now):
                log.warning("dropping the pin of %s, which has been overwritten in place", pin.name)
                self.unpin(pin.name)

    def _has_changed_since_pinned(self, pin: Checkpoint, now: _Identities) -> bool:
        try:
            noted = json.loads(files.read_bytes(self._note(pin.name)))["files"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            # Without a note, the time of the directory is the latest at which the pin was made.
            # A file's ctime is also checked, since a writer may have set a time in the future.
            made_by = os.stat(self.directory).st_mtime_ns
            statuses = (os.stat(pin.path_of(name)) for name in now)
            return any(made_by < each.st_mtime_ns <= each.st_ctime_ns for each in statuses)
        # Another inode means that the whole directory was copied, which may have changed the times.
        return any(
            noted[name][0] == identity[0] and noted[name] != identity
            for name, identity in now.items()
            if name in noted
        )

    def _remove(self, file_names: Collection[str]) -> None:
        last = list(filter(self._layout.is_last, file_names))
        entries = list(dict.fromkeys(name.partition("/")[0] for name in (*last, *file_names)))
        is_local = files.is_local(self.directory)
        for entry in entries if is_local else dict.fromkeys([*last, *entries]):
            path = os.path.join(self.directory, entry)
            with contextlib.suppress(*files.FILE_ERRORS), digests.relinking([path]):
                if is_local and os.path.isdir(path):
                    # So that a kill leaves no half of a folder under its name.
                    with contextlib.suppress(OSError):
                        os.rename(path, hidden := files.partial_name(self.directory))
                        path = hidden
                files.remove(path)


class Copies(Pins):
    """A directory of checkpoints that share no file with the trainer's. Opening it removes none."""

    def add(self, checkpoint: Checkpoint, is_ours: bool = False) -> Checkpoint:
        """Copies a checkpoint, or links one that `is_ours` already. Raises file errors."""
        return self._place(checkpoint, copy=True, link=is_ours)

    def unshare(self, copy: Checkpoint) -> None:
        """Replaces each of its hard links by a copy. Raises file errors."""
        for path in shared_files(copy):
            _copy(path, path, files.stamp(path), self.directory)

    def _check_inherited(self) -> None:
        """No trainer writes through a copy."""


def shared_files(checkpoint: Checkpoint) -> list[str]:
    """The paths of those files of a local checkpoint that have another hard link."""
    paths = map(checkpoint.path_of, checkpoint.file_names)
    return [path for path in paths if os.stat(path).st_nlink > 1]


def _identities_of(pin: Checkpoint) -> _Identities:
    statuses = {name: os.stat(pin.path_of(name)) for name in pin.file_names}
    return {name: [s.st_ino, s.st_size, s.st_mtime_ns] for name, s in statuses.items()}


def place(
    checkpoint: Checkpoint, directory: str, layout: Layout, copy: bool = True, link: bool = True
) -> Checkpoint:
    """Links or copies a checkpoint into `directory`, where it appears whole. Raises file errors."""
    pin = checkpoint.at(os.path.join(directory, checkpoint.name))
    is_folder = any("/" in name for name in checkpoint.file_names)
    staging = files.partial_name(directory) if is_folder and files.is_local(directory) else ""
    if checkpoint.overwritten:
        # The trainer's next save is certain to write through a link.
        copy, link = True, False
    try:
        with digests.relinking(map(checkpoint.path_of, checkpoint.file_names) if link else ()):
            for name, size, time in sorted(checkpoint.stamps, key=lambda s: layout.is_last(s[0])):
                source, target = checkpoint.path_of(name), os.path.join(staging or directory, name)
                like = os.path.dirname(source) if "/" in name else None
                files.make_directory(os.path.dirname(target), like)
                if link and _link(source, target, copy):
                    continue
                if not copy:
                    raise OSError(f"cannot link {source}")
                _copy(source, target, (size, time), os.path.dirname(target))
        if staging:
            os.rename(os.path.join(staging, checkpoint.name), pin.prefix)
    finally:
        if staging:
            shutil.rmtree(staging, ignore_errors=True)
    return pin


@contextlib.contextmanager
def at_hand(checkpoint: Checkpoint, layout: Layout) -> Iterator[Checkpoint]:
    """The checkpoint or, if it is in a bucket or may be overwritten, a temporary copy."""
    if not (files.in_bucket(checkpoint.prefix) or checkpoint.overwritten):
        yield checkpoint
        return
    with tempfile.TemporaryDirectory(prefix="decoder-") as directory:
        with reading(checkpoint):
            local = place(checkpoint, directory, layout)
        yield local


def require_unchanged(
    prefix: str | None, began_with: str | None, fingerprint: Callable[[str], str | None]
) -> None:
    """Refuses weights that a restore read from a pin which the trainer has written through."""
    if prefix is None:
        return
    try:
        now = fingerprint(prefix)
    except BadCheckpointError:
        # Files that were deleted after the restore were still read whole.
        return
    if now != began_with:
        raise BadCheckpointError(
            f"{os.path.basename(prefix)} has been overwritten since the job began, so further rows "
            "would come from other weights"
        )


def _link(source: str, target: str, will_copy: bool) -> bool:
    if not (files.is_local(source) and files.is_local(target)):
        return False
    try:
        os.link(os.path.realpath(source), target)
    except FileNotFoundError:
        raise
    except OSError as error:
        if will_copy or error.errno == errno.EPERM:
            _warn_of_copies(os.path.dirname(source), error.errno)
        return False
    return True


def _copy(source: str, target: str, stamp: tuple[int, int], work_dir: str) -> None:
    """Copies the version of `source` that has `stamp`. The copy grows in `work_dir`."""
    if files.in_bucket(target):
        files.copy(source, target)
        return
    partial = files.partial_name(work_dir)
    try:
        files.copy(source, partial)
        is_of_one_version = files.stamp(source) == stamp if files.is_local(source) else True
        if not is_of_one_version or files.stamp(partial)[0] != stamp[0]:
            raise OSError(f"{source} changed while it was being copied")
        if files.is_local(target):
            # With the original's time, a restart can tell that the copy is still current.
            os.utime(partial, ns=(stamp[1], stamp[1]))
        files.move(partial, target)
    finally:
        with contextlib.suppress(*files.FILE_ERRORS):
            files.remove(partial)


@functools.lru_cache(maxsize=64)
def _warn_of_copies(directory: str, code: int | None) -> None:
    """Once for each directory."""
    advice = (
        "; where fs.protected_hardlinks is set, run as the user who owns the files, or give this "
        "user write access to them"
    )
    log.warning(
        "checkpoints in %s cannot be hard-linked (%s), so a pin is a slow copy%s",
        *(directory, os.strerror(code or errno.EIO), advice if code == errno.EPERM else ""),
    )
