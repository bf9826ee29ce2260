"""The data files that a Lingvo param names, and a digest of their content."""

import hashlib
import os
import re
from collections.abc import Sequence

from predictor import digests, files

_QUOTED = re.compile(r"'([^']*)'")
# Lingvo writes a record type before a pattern, as in tfrecord:/data/dev-*, and joins several.
_PATH = re.compile(r"(?:(?<=^)|(?<=[,:]))(?:[a-z][a-z0-9]*://)?[^,:]*[/.][^,:]*")
# These name a service or a page, which no file system lists.
_ADDRESS = re.compile(r"(https?|grpc|tcp|ftp)://")
_OF_AN_INPUT = re.compile(r"(.*\.)?input\..*")
_WRITTEN_TO = re.compile(r"(.*[._])?(cache|dump|log|out|output|temp|tmp)_?(dir|file|filename|path)")
_BYTES_READ_AT_MOST = 4 << 30
_BLOCK_BYTES = 1 << 20
_FILES_SAMPLED = 16


def digest_of(paths: Sequence[str]) -> str | None:
    """A digest of the files' content or, if they take over 4 GiB, of their sizes and times."""
    stamps = [files.stamp(path) for path in paths]
    is_small = sum(size for size, _ in stamps) <= _BYTES_READ_AT_MOST
    parts = list(map(digests.digest, paths)) if is_small else stamps
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32] if parts else None


class DataFiles:
    """The files of one param."""

    def __init__(self, key: str, value: str, log_dir: str = "") -> None:
        """`log_dir` is where the job writes, so no directory above `log_dir` counts as data."""
        # A separator such as '.' or '/' would otherwise name a directory.
        patterns = [path for path in _patterns(value) if re.search(r"\w", path)]
        self._patterns = [] if _WRITTEN_TO.fullmatch(key) else patterns
        self._takes_directories = bool(_OF_AN_INPUT.fullmatch(key))
        self._log_dir = log_dir

    def digest(self) -> str | None:
        """A digest of the files as they are now. None if the param names no file."""
        return digest_of(self._paths())

    def _paths(self) -> list[str]:
        found = []
        for path in _matches(self._patterns):
            if not files.is_directory(path):
                found.append(path)
            elif self._takes_directories and not self._holds_the_log_dir(path):
                found += [os.path.join(path, name) for name in sorted(files.stamps_under(path))]
        return _regular(found)

    def _holds_the_log_dir(self, directory: str) -> bool:
        prefix = files.absolute(directory) + "/"
        return bool(self._log_dir) and f"{files.absolute(self._log_dir)}/".startswith(prefix)


def base_names(value: str) -> list[str]:
    """The last part of each path in a param's value."""
    return [os.path.basename(path.rstrip("/")) for path in _patterns(value)]


def sampled_digest(value: str) -> str | None:
    """The digest in version 1 of `inputs.json`: of the files' sizes and of the start of some."""
    found: list[str] = []
    for path in _matches(_patterns(value)):
        inside = sorted(files.names_in(path))
        found += [os.path.join(path, name) for name in inside] if inside else [path]
    digest, regular = hashlib.sha256(), _regular(found)
    for number, path in enumerate(regular):
        size = files.stamp(path)[0]
        digest.update(b"%d:" % size)
        if number < _FILES_SAMPLED and not files.is_directory(path):
            digest.update(files.read_pieces(path, [(0, min(size, _BLOCK_BYTES))])[0])
    return digest.hexdigest()[:32] if regular else None


def _patterns(value: str) -> list[str]:
    found = (path for text in _QUOTED.findall(value) for path in _PATH.findall(text))
    return [path for path in found if not _ADDRESS.match(path)]


def _matches(patterns: Sequence[str]) -> list[str]:
    found = []
    for pattern in patterns:
        # Lingvo's dev@10 stands for ten shards.
        pattern = re.sub(r"@[0-9*]+$", "-*", pattern)
        is_a_name = files.is_local(pattern) and files.exists(pattern)
        found += [pattern] if is_a_name else sorted(files.glob(pattern))
    return found


def _regular(paths: Sequence[str]) -> list[str]:
    """Leaves out pipes and devices, since reading one could block."""
    return [path for path in paths if not files.is_local(path) or os.path.isfile(path)]
