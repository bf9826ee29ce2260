"""The hash of a file's whole content. The file is read again only when it may have changed.

A local file may have changed when its inode, size, modification time or ctime differ. No writer can
set the ctime, so this also notices a rewrite that puts the old modification time back. The hashes
of large files are kept in the user's cache too, so that a restart does not read a run again.
A "stamp" is a file's size and modification time. Any thread may call these functions.
"""

import collections
import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from predictor import cache, files

T = TypeVar("T")

_CACHE = "digests-v1"
_KEPT_IN_MEMORY = 1 << 15
_KEPT_ON_DISK = 1 << 13
# A smaller file is hashed about as quickly as its hash would be stored.
_LARGE_BYTES = 8 << 20
_BLOCK_BYTES = 16 << 20
# Two writes within one tick of a file system's clock leave the same times.
_TICK_NS, _COARSE_TICK_NS = 20 * 10**6, 2 * 10**9


class _Signature(NamedTuple):
    """What changes whenever a file's content does."""

    file: str
    """The device and inode, which a file's hard links share."""
    stamp: tuple[int, int]
    ctime: int = 0


class _Hashed(NamedTuple):
    signature: _Signature
    digest: str
    first: str
    """The hash that the file first had with this size and modification time."""
    is_trusted: bool
    """False if the file was so new that another write could have left the signature as it was."""


class _Watched(NamedTuple):
    """What `hidden_rewrite` last saw at a path. It outlasts a replacement of the file."""

    signature: _Signature
    first: str | None
    """The hash that the path first had with this stamp, if that was ever asked for."""


class _Recent(Generic[T]):
    """A bounded table, which drops the entries that were used longest ago."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: collections.OrderedDict[str, T] = collections.OrderedDict()

    def get(self, key: str) -> T | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: str, value: T) -> None:
        with self._lock:
            self._entries[key] = value
            self._entries.move_to_end(key)
            while len(self._entries) > _KEPT_IN_MEMORY:
                self._entries.popitem(last=False)

    def items(self) -> list[tuple[str, T]]:
        with self._lock:
            return list(self._entries.items())


_by_file: _Recent[_Hashed] = _Recent()
_by_path: _Recent[_Watched] = _Recent()


def digest(path: str, name: str = "") -> str:
    """The SHA-256 of a file. File errors pass through.

    `name` is one that a remote file shares with its downloads. A download that has the size and the
    time of the remote file then lends its hash, so that the file is not fetched twice.
    """
    is_local = files.is_local(path)
    signature = _signature(path) if is_local else _remote(name or path, files.stamp(path))
    if found := _recall(signature):
        return found
    tick = _TICK_NS if signature.ctime % 10**9 else _COARSE_TICK_NS
    is_trusted = abs(time.time_ns() - signature.ctime) > tick
    size, modified = signature.stamp
    whole = hashlib.sha256()
    for block in _blocks(path, size):
        whole.update(block)
    found = whole.hexdigest()
    if is_local or files.stamp(path) == signature.stamp:
        _remember(signature, found, is_trusted)
    # A download keeps the remote file's time, which is earlier than its own ctime.
    if is_local and name and size >= _LARGE_BYTES and modified < signature.ctime:
        _remember(_remote(name, signature.stamp), found)
    return found


def hidden_rewrite(path: str) -> str | None:
    """A local file's new hash, if it has changed since it was hashed and has kept its stamp.

    This costs one stat, unless a file that was hashed has a new inode or ctime.
    """
    with contextlib.suppress(OSError):
        now = _signature(path)
        before = _by_path.get(path)
        if not before or before.signature.stamp != now.stamp:
            before = _Watched(now, None)
        first = before.first or _first(before.signature) or _first(now)
        _by_path.put(path, _Watched(now, first))
        if first and (current := digest(path)) != first:
            return current
    return None


@contextlib.contextmanager
def relinking(paths: Iterable[str]) -> Iterator[None]:
    """For a block that only makes or removes hard links to these files, or to those under them.

    That changes their ctime. Without this, the next look at each file would hash it again.
    """
    sources = [each for path in paths if files.is_local(path) for each in _files_at(path)]
    known: dict[str, _Hashed] = {}
    for path in sources:
        with contextlib.suppress(OSError):
            signature = _signature(path)
            if _recall(signature) and (hashed := _by_file.get(signature.file)):
                known[signature.file] = hashed
    yield
    if not known:
        return
    links = [path for path, watched in _by_path.items() if watched.signature.file in known]
    for path in (*sources, *links):
        with contextlib.suppress(OSError):
            now = _signature(path)
            if (hashed := known.pop(now.file, None)) and hashed.signature.stamp == now.stamp:
                _remember(now, hashed.digest)


def _blocks(path: str, size: int) -> Iterator[bytes]:
    if files.is_local(path):
        with open(path, "rb") as file:
            while block := file.read(min(size + 1, _BLOCK_BYTES)):
                yield block
    else:
        for start in range(0, size, _BLOCK_BYTES):
            yield from files.read_pieces(path, [(start, min(_BLOCK_BYTES, size - start))])


def _files_at(path: str) -> list[str]:
    return [os.path.join(d, name) for d, _, names in os.walk(path) for name in names] or [path]


def _signature(path: str) -> _Signature:
    status = os.stat(path)
    stamp = status.st_size, status.st_mtime_ns
    return _Signature(f"{status.st_dev}:{status.st_ino}", stamp, status.st_ctime_ns)


def _remote(name: str, stamp: tuple[int, int]) -> _Signature:
    """A store gives an object a new time with every write, so a name and a stamp identify it."""
    return _Signature(f"{name!a} {stamp}", stamp)


def _first(signature: _Signature) -> str | None:
    hashed = _by_file.get(signature.file)
    return hashed.first if hashed and hashed.signature.stamp == signature.stamp else None


def _recall(signature: _Signature) -> str | None:
    """The hash of the file with this signature, if memory or the user's cache has it."""
    hashed = _by_file.get(signature.file)
    if hashed and hashed.signature == signature and hashed.is_trusted:
        return hashed.digest
    if signature.stamp[0] >= _LARGE_BYTES:
        with contextlib.suppress(OSError, ValueError):
            entry = cache.cache_dir(_CACHE) / _entry_name(signature)
            stored_signature, found = entry.read_text().splitlines()
            if stored_signature == repr(tuple(signature)):
                first = _first(signature) or found
                _by_file.put(signature.file, _Hashed(signature, found, first, True))
                return found
    return None


def _remember(signature: _Signature, found: str, is_trusted: bool = True) -> None:
    _by_file.put(signature.file, _Hashed(signature, found, _first(signature) or found, is_trusted))
    if not is_trusted or signature.stamp[0] < _LARGE_BYTES:
        return
    with contextlib.suppress(OSError):
        directory = cache.cache_dir(_CACHE)
        cache.store(directory / _entry_name(signature), f"{tuple(signature)!r}\n{found}\n".encode())
        if len(entries := list(directory.iterdir())) > _KEPT_ON_DISK:
            for entry in sorted(entries, key=os.path.getmtime)[: -(_KEPT_ON_DISK * 3 // 4)]:
                entry.unlink()


def _entry_name(signature: _Signature) -> str:
    return hashlib.sha256(signature.file.encode()).hexdigest()[:32]
