"""Writes a job's rows so that each lands exactly once, however often the job is killed.

Rows grow in a work directory beside the output, `OUTPUT.partial/`. A commit appends to the files
there, syncs them, and then replaces `progress.json`, which has their lengths and how many records
of input they cover. A restart cuts the files back to those lengths and skips those records. The
outputs get their own names only when they are whole.
"""

import contextlib
import dataclasses
import errno
import hashlib
import itertools
import json
import logging
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar

from heartbeat.errors import BadInputError, OutputError, excerpt
from predictor import cache, files
from predictor.checkpoints.layouts import same_fingerprint

log = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 1
_RESTART = "pass --restart to throw them away"


class Rows(Protocol):
    """Where rows go. A *record* is one unit of input, and its *key* is bytes that identify it."""

    done: int
    """The records that have been committed."""
    directory: str | None
    """A place for the job's own files that lasts until it finishes, if it can be resumed."""

    def require_job(self, job: Mapping[str, Any]) -> None:
        """Refuses to add to rows that were made with other settings. Call it before `commit`."""

    def pending(self, records: Iterable[T], key: Callable[[T], bytes]) -> Iterator[T]:
        """`records`, less those that were committed before, which must be the same as then."""

    def commit(self, keys: Sequence[bytes], contents: Sequence[bytes]) -> None:
        """Adds the rows for the next records: one piece of bytes for each output."""

    def finish(self) -> None: ...

    def close(self) -> None: ...


def is_stream(path: str) -> bool:
    """Whether `path` is a pipe or a device, which can be neither renamed nor resumed."""
    if path.startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")):
        return True
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


class StreamRows:
    """Rows that go straight to open streams."""

    def __init__(self, streams: Sequence[IO[bytes]], name: str) -> None:
        self.done = 0
        self.directory: str | None = None
        self._streams = streams
        self._name = name

    def require_job(self, job: Mapping[str, Any]) -> None:
        pass

    def pending(self, records: Iterable[T], key: Callable[[T], bytes]) -> Iterator[T]:
        return iter(records)

    def commit(self, keys: Sequence[bytes], contents: Sequence[bytes]) -> None:
        with _writing(self._name):
            for stream, content in zip(self._streams, contents, strict=True):
                stream.write(content)
                stream.flush()
        self.done += len(keys)

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class _Progress:
    sizes: list[int]
    job: dict[str, Any] = dataclasses.field(default_factory=dict)
    records: int = 0
    digest: str = ""
    """Of the keys of those records."""
    finished: bool = False
    format: int = FORMAT


class ResumableRows:
    """Rows for the files at `paths`. A second writer of the first path is refused.

    An error of `commit` or `finish` leaves what was committed intact; close and open it again.
    """

    def __init__(self, paths: Sequence[str], restart: bool = False) -> None:
        self._paths = [os.path.realpath(p) if files.is_local(p) else p for p in paths]
        self._name = paths[0]
        for path in self._paths:
            if files.is_local(path) and os.path.isdir(path):
                raise BadInputError(f"the output {path} is a directory; name a file")
        with _writing(self._name):
            self._work = _work_directory(self._paths[0])
            self._lock = _lock(self._work, self._name)
        self.directory: str | None = str(self._work)
        self._parts = [self._work / f"rows-{index}" for index in range(len(paths))]
        self._progress = _Progress([0] * len(paths))
        try:
            with _writing(self._name):
                self._recover(restart)
        except BaseException:
            self._lock.close()
            raise
        self.done = self._progress.records

    def require_job(self, job: Mapping[str, Any]) -> None:
        now, then = json.loads(json.dumps(job)), self._progress.job
        changed = sorted(name for name in now if now[name] != then.get(name))
        if "checkpoint" in changed and same_fingerprint(
            now.get("checkpoint"), then.get("checkpoint")
        ):
            changed.remove("checkpoint")
        if self.done and changed:
            raise BadInputError(
                f"{self._work} holds {self.done:,} rows of an unfinished job that differs in: "
                f"{', '.join(changed)}. Run it as it was to finish it, or {_RESTART}"
            )
        self._progress = dataclasses.replace(self._progress, job=now)

    def pending(self, records: Iterable[T], key: Callable[[T], bytes]) -> Iterator[T]:
        remaining, earlier = iter(records), self._progress
        if _chain("", map(key, itertools.islice(remaining, earlier.records))) != earlier.digest:
            raise BadInputError(
                f"{self._work} holds {earlier.records:,} rows of an unfinished job, and the input "
                f"no longer starts as it did. Give the same input to finish it, or {_RESTART}"
            )
        yield from remaining

    def commit(self, keys: Sequence[bytes], contents: Sequence[bytes]) -> None:
        before = self._progress
        with _writing(self._name):
            for part, size, content in zip(self._parts, before.sizes, contents, strict=True):
                if content:
                    with open(part, "r+b") as file:
                        file.seek(size)
                        file.write(content)
                        file.flush()
                        os.fsync(file.fileno())
            self._save(
                sizes=[n + len(c) for n, c in zip(before.sizes, contents, strict=True)],
                records=before.records + len(keys),
                digest=_chain(before.digest, keys),
            )
        self.done = self._progress.records

    def finish(self) -> None:
        with _writing(self._name):
            self._save(finished=True)
            self._publish()
            self._clear()
            self._remove()

    def close(self) -> None:
        """Lets go of the output. Work that can be resumed stays."""
        if not self._lock.closed and not self._progress.records:
            with contextlib.suppress(OSError):
                self._clear()
                self._remove()
        self._lock.close()

    def _recover(self, restart: bool) -> None:
        found = None if restart else self._load()
        if found and found.finished:
            # The last job was killed while it put its outputs in place.
            self._publish()
            found = None
        if found:
            self._progress = found
        else:
            self._clear()
        for part, size in zip(self._parts, self._progress.sizes, strict=True):
            with open(part, "ab") as file:
                if file.tell() < size:
                    raise BadInputError(f"{part} has lost some of its rows; {_RESTART}")
                file.truncate(size)

    def _load(self) -> _Progress | None:
        path = self._work / "progress.json"
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] != FORMAT or len(fields["sizes"]) != len(self._parts):
                raise BadInputError(f"another version or command made the rows; {_RESTART}")
            return _Progress(**fields)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise BadInputError(
                f"the rows in {self._work} cannot be resumed ({excerpt(error, 80)}); {_RESTART}"
            ) from error

    def _save(self, **changes: Any) -> None:
        progress = dataclasses.replace(self._progress, **changes)
        cache.store(self._work / "progress.json", json.dumps(dataclasses.asdict(progress)).encode())
        self._progress = progress

    def _publish(self) -> None:
        # The first output goes last: once it is there, all are.
        for part, path in reversed(list(zip(self._parts, self._paths, strict=True))):
            if part.exists():
                _put_in_place(part, path)

    def _clear(self) -> None:
        (self._work / "progress.json").unlink(missing_ok=True)
        for entry in self._work.iterdir():
            if entry.name != "lock":
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def _remove(self) -> None:
        (self._work / "lock").unlink()
        self._lock.close()
        # The next writer may have moved in already.
        with contextlib.suppress(OSError):
            self._work.rmdir()


def _chain(digest: str, keys: Iterable[bytes]) -> str:
    for key in keys:
        digest = hashlib.blake2b(digest.encode() + b":" + key, digest_size=16).hexdigest()
    return digest


def _work_directory(output: str) -> Path:
    if files.is_local(output):
        return Path(output + ".partial")
    # Object stores can neither append nor lock.
    return cache.cache_dir(f"rows-v{FORMAT}") / hashlib.sha256(output.encode()).hexdigest()[:32]


def _lock(work: Path, name: str) -> IO[bytes]:
    path = work / "lock"
    if work.is_dir() and not path.exists() and any(work.iterdir()):
        raise BadInputError(f"{work} is in the way: the job keeps its unfinished rows there")
    work.mkdir(parents=True, exist_ok=True)
    taken = BadInputError(f"another process is already writing {name}")
    try:
        file = files.lock(path)
    except BlockingIOError as error:
        raise taken from error
    except OSError:
        file = open(path, "ab")  # noqa: SIM115
        log.warning("%s cannot be locked, so a second writer would not be noticed", work)
    # A writer that was just finishing has removed the file that we locked.
    if not (path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())):
        file.close()
        raise taken
    return file


def _put_in_place(part: Path, path: str) -> None:
    if files.is_local(path):
        try:
            os.replace(part, path)
            return
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
    with files.replacing(path) as partial:
        files.copy(str(part), partial)
    part.unlink()


@contextlib.contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        with files.as_os_errors():
            yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {name}: {excerpt(error.strerror or error)}") from error
