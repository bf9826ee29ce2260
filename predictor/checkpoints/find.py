"""Finds checkpoints by listing a directory."""

import collections
import itertools
import os
from collections.abc import Collection

from heartbeat.errors import BadCheckpointError
from predictor import files
from predictor.checkpoints.layouts import Checkpoint, Layout, Run
from predictor.checkpoints.layouts.bundle import BUNDLE

# Among this many of the highest steps, a scan looks for the checkpoint that was saved last.
_COMPARED = 256


def locate(path: str | os.PathLike[str], layout: Layout = BUNDLE) -> Run:
    """Reads `path` as a log directory, a directory of checkpoints, or one checkpoint."""
    return layout.locate(files.absolute(path))


def fingerprint_at(path: str, layout: Layout) -> str:
    """The fingerprint of the one checkpoint that a loader would read at `path`."""
    run = layout.locate(path)
    # A path that names no checkpoint is the root of a run, whose final model is listed last.
    if not (found := Finder(run.train_dir, run.only, layout).scan()):
        raise BadCheckpointError(f"{path} has been deleted")
    return layout.fingerprint(found[-1])


class Finder:
    """Lists one directory again and again, at a cost that hardly grows with its size.

    Not thread-safe. With `only`, it finds just the checkpoint of that name.
    """

    def __init__(self, directory: str, only: str | None = None, layout: Layout = BUNDLE) -> None:
        self._layout = layout
        self._directory = directory
        self._only = only
        self._listed: set[str] = set()
        self._entries: dict[str, set[str]] = {}
        self._found: dict[str, Checkpoint] = {}
        self._stale: set[str] = set()
        self._other_entries: set[str] = set()
        self._series: list[Checkpoint] = []
        self._last: tuple[Checkpoint, int] | None = None
        """The checkpoint of the series that was saved last, and the highest step."""
        self._final: Checkpoint | None = None
        self._sorted: list[Checkpoint] = []
        self._turns: collections.deque[str] = collections.deque()
        self._watch = files.DirectoryWatch(directory)

    def scan(self, recheck: Collection[Checkpoint] = ()) -> list[Checkpoint]:
        """Every checkpoint, whole or not, oldest first. Those in `recheck` are read afresh.

        The very same list comes back for as long as nothing changes. Do not modify it.
        """
        try:
            with files.one_look():
                return self._scan(recheck)
        except BaseException:
            self._watch.doubt()
            raise

    def _scan(self, recheck: Collection[Checkpoint]) -> list[Checkpoint]:
        # What a failed read leaves of this is read by the next scan.
        stale = self._stale
        if self._watch.may_have_changed(len(self._listed)):
            self._list()
        most = self._layout.rechecked
        if not self._turns:
            self._turns.extend(self._entries)
        stale.update(self._turns.popleft() for _ in range(min(most, len(self._turns))))
        stale.update(os.path.basename(each.path) for each in (*self._series[-most:], *recheck))

        read = {name: self._read(name) for name in stale}
        changed = {name: each for name, each in read.items() if each != self._found.get(name)}
        if any(_borrows_anew(self._found.get(name), each) for name, each in changed.items()):
            changed |= {name: self._read(name) for name in self._entries.keys() - read.keys()}
        stale.clear()
        if changed:
            self._found = {name: each for name, each in (self._found | changed).items() if each}
            self._series = sorted(self._found.values(), key=lambda c: (c.step, c.prefix))
            self._sorted, self._final, self._last = self._series, None, None
        if (final := self._final_model()) != self._final:
            self._sorted, self._final = [*self._series, final] if final else self._series, final
        return self._sorted

    def _final_model(self) -> Checkpoint | None:
        """The model that the trainer saved beside its series of checkpoints, if there is one."""
        layout = self._layout
        if not (self._other_entries and self._series):
            return None
        if not self._last:
            usable = (each for each in reversed(self._series) if not layout.lacks(each))
            last_saved = max(itertools.islice(usable, _COMPARED), key=layout.saved_at, default=None)
            self._last = last_saved or self._series[-1], self._series[-1].step
        return layout.final_model(self._directory, self._other_entries, *self._last)

    def _list(self) -> None:
        """Marks as stale the checkpoints whose set of entries has changed."""
        layout, only = self._layout, self._only
        listed = layout.entries_of(self._directory, only) if only else None
        now = set(files.names_in(self._directory) if listed is None else listed)
        for entry in now ^ self._listed:
            name = only or layout.is_part(entry)
            if name and (only or layout.step_of(name) is not None):
                self._stale.add(name)
                self._entries[name] = self._entries.get(name, set()) ^ {entry}
                if not self._entries[name]:
                    del self._entries[name]
            else:
                self._other_entries ^= {entry}
        self._listed = now

    def _read(self, name: str) -> Checkpoint | None:
        try:
            return self._layout.read(self._directory, name, list(self._entries[name]))
        except (KeyError, FileNotFoundError):
            return None


def _borrows_anew(before: Checkpoint | None, now: Checkpoint | None) -> bool:
    """Whether only files of the run's root have changed, which other checkpoints may share."""
    return bool(before and now and now.borrowed and before.own_stamps == now.own_stamps)
