"""Keeps a mean from being readable by anyone who cannot read all of its checkpoints."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from predictor import files
from predictor.checkpoints.layouts import Checkpoint, Run


class Privacy:
    """Notes the sources' permissions at once, since their trainer may delete them at any time.

    It holds them as those of an empty file and an empty folder, which it makes in `work`.
    """

    def __init__(self, work: str, run: Run, checkpoints: Iterable[Checkpoint]) -> None:
        self._file, self._folder = Path(work, ".file-mode"), Path(work, ".folder-mode")
        self._file.touch()
        self._folder.mkdir()
        paths = {each.path_of(name) for each in checkpoints for name in each.file_names}
        folders = {run.log_dir, run.train_dir, *map(os.path.dirname, paths)}
        for holder, sources in ((self._file, paths | folders), (self._folder, folders)):
            for source in sources:
                with contextlib.suppress(FileNotFoundError):
                    files.keep_private(str(holder), [source])

    def impose(self, path: str) -> None:
        """On a file or a folder of the mean. A store has permissions of its own."""
        if files.is_local(path):
            files.keep_private(path, [str(self._folder if os.path.isdir(path) else self._file)])
