"""The one file interface: local paths, `gs://` and `s3://`, and whatever else `tf.io.gfile` knows.

The first three import no TensorFlow, so that a report starts at once, and a language model's server
stays small.
"""

import contextlib
import errno
import fcntl
import glob as local_glob
import os
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, cast

from heartbeat.errors import DecoderError, TransientError, excerpt
from predictor import buckets

_FICLONE = 0x40049409
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_CANNOT_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EXDEV, errno.EPERM, errno.EACCES, errno.EROFS)
_LASTING_IN_TENSORFLOW = (
    "NotFoundError",
    "PermissionDeniedError",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "UnimplementedError",
    "AlreadyExistsError",
)
_LASTING = (
    *_NOT_THERE,
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.EEXIST,
    errno.EISDIR,
    errno.EINVAL,
)


def _tf() -> Any:
    import tensorflow

    return tensorflow


class _LazyGfile:
    def __getattr__(self, name: str) -> Any:
        return getattr(_tf().io.gfile, name)


gfile: Any = _LazyGfile()

FILE_ERRORS: tuple[type[Exception], ...]
"""OSError and TensorFlow's OpError. Name it only once the error has been raised."""


def tf_errors(*names: str) -> tuple[type[Exception], ...]:
    """TensorFlow's errors of these names. None can have been raised before it is imported."""
    errors = getattr(sys.modules.get("tensorflow"), "errors", None)
    return tuple(getattr(errors, name) for name in names) if errors else ()


def __getattr__(name: str) -> Any:
    if name == "FILE_ERRORS":
        return OSError, *tf_errors("OpError")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def is_local(path: str) -> bool:
    return "://" not in path


in_bucket = buckets.has
one_look = buckets.one_look


def absolute(path: str | os.PathLike[str]) -> str:
    path = os.fspath(path).removeprefix("file://")
    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path.rstrip("/")


def exists(path: str) -> bool:
    """Like `is_directory`, it raises where it cannot tell: a failed read never means "absent"."""
    return _mode(path) is not None if is_local(path) or in_bucket(path) else gfile.exists(path)


def is_directory(path: str) -> bool:
    if is_local(path) or in_bucket(path):
        return stat.S_ISDIR(_mode(path) or 0)
    # `gfile.isdir` answers every failure with a no.
    try:
        return gfile.stat(path).is_directory
    except _tf().errors.NotFoundError:
        return False


def _mode(path: str) -> int | None:
    try:
        if in_bucket(path):
            return stat.S_IFREG if buckets.stamp(path) else stat.S_IFDIR
        return os.stat(path).st_mode
    except ValueError:
        return None
    except OSError as error:
        if error.errno in _NOT_THERE:
            return None
        raise


def names_in(directory: str) -> list[str]:
    """The entries of `directory`; none if it does not exist."""
    if in_bucket(directory):
        return list(buckets.listing(directory))
    if is_local(directory):
        try:
            return os.listdir(directory) if is_directory(directory) else []
        except FileNotFoundError:
            return []
    try:
        return [name.rstrip("/") for name in gfile.listdir(directory)]
    except _tf().errors.NotFoundError as error:
        # `gfile.listdir` also says this when it could not ask the store.
        if is_directory(directory):
            raise OSError(errno.EIO, "the directory could not be listed", directory) from error
        return []


def stamps_under(directory: str) -> dict[str, tuple[int, int]]:
    """The stamp of every file in a tree, by its path from `directory`."""
    if in_bucket(directory):
        return buckets.tree(directory)
    found: dict[str, tuple[int, int]] = {}
    for name, is_folder in _entries_in(directory):
        path = os.path.join(directory, name)
        if is_folder:
            found |= {f"{name}/{inner}": its for inner, its in stamps_under(path).items()}
        else:
            with contextlib.suppress(FileNotFoundError):
                found[name] = stamp(path)
    return found


def _entries_in(directory: str) -> list[tuple[str, bool]]:
    """Each entry's name, and whether it is a directory. A local listing tells that with no stat."""
    if not is_local(directory):
        return [(name, is_directory(os.path.join(directory, name))) for name in names_in(directory)]
    try:
        with os.scandir(directory) as entries:
            return [(entry.name, entry.is_dir()) for entry in entries]
    except (FileNotFoundError, NotADirectoryError):
        return []


def glob(pattern: str) -> list[str]:
    return (local_glob if is_local(pattern) else buckets if in_bucket(pattern) else gfile).glob(
        pattern
    )


def stamp(path: str) -> tuple[int, int]:
    """A file's size, and its modification time in nanoseconds. Raises FileNotFoundError."""
    if is_local(path):
        # gfile rounds times to the second, which would hide a quick rewrite.
        local = os.stat(path)
        return local.st_size, local.st_mtime_ns
    if in_bucket(path):
        return buckets.stamp(path) or (0, 0)
    try:
        remote = gfile.stat(path)
    except _tf().errors.NotFoundError as error:
        raise FileNotFoundError(reason(error)) from error
    return remote.length, remote.mtime_nsec


class DirectoryWatch:
    """Spares a poller from listing a directory whose entries have not changed.

    A bucket's directories have no times. There it goes by `herald`, if given: a file that the
    writer replaces at about the time of each change.
    """

    # A time stamp is only trusted once it is older than any file system's resolution.
    _SETTLED_SECONDS = 2.5
    _HERALD_SECONDS = 10.0
    _TRUSTED_FOR_SECONDS = 5.0
    # So that listing a directory at rest takes the same share of the time, whatever its size.
    _TRUST_PER_ENTRY_SECONDS = 0.01

    def __init__(self, directory: str, herald: str = "") -> None:
        self._directory = directory
        self._herald = herald
        self._settled: object = None
        self._listed_at = 0.0
        self._news: tuple[object, float] = None, 0.0

    def doubt(self) -> None:
        """After a listing that failed."""
        self._settled = None

    def may_have_changed(self, entries: int) -> bool:
        """Whether it must be listed, given that it was at each earlier True, and had `entries`."""
        try:
            version, is_settled = self._version()
        except OSError:
            return True
        trust = self._TRUSTED_FOR_SECONDS + entries * self._TRUST_PER_ENTRY_SECONDS
        trust *= 12 if in_bucket(self._directory) else 1
        if version == self._settled and time.monotonic() < self._listed_at + trust:
            return False
        self._settled, self._listed_at = version if is_settled else None, time.monotonic()
        return True

    def _version(self) -> tuple[object, bool]:
        if not (self._herald and in_bucket(self._directory)):
            modified = os.stat(self._directory).st_mtime_ns
            return modified, time.time() - modified / 1e9 > self._SETTLED_SECONDS
        version = stamp(os.path.join(self._directory, self._herald))
        if version != self._news[0]:
            self._news = version, time.monotonic()
        return version, time.monotonic() - self._news[1] > self._HERALD_SECONDS


def _open(path: str, mode: str) -> IO[bytes]:
    return open(path, mode) if is_local(path) else gfile.GFile(path, mode)


def open_to_read(path: str) -> IO[bytes]:
    if not in_bucket(path):
        return _open(path, "rb")
    with local_copy(path) as local:
        return open(local, "rb")


@contextlib.contextmanager
def local_copy(path: str) -> Iterator[str]:
    """A file's own path or, if it is in a bucket, that of a temporary download."""
    if not in_bucket(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="decoder-") as directory:
        copy(path, local := os.path.join(directory, os.path.basename(path)))
        yield local


def read_bytes(path: str) -> bytes:
    if in_bucket(path):
        return buckets.read(path)
    with _open(path, "rb") as file:
        return file.read()


def read_pieces(path: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
    """The bytes at each offset and length."""
    if in_bucket(path):
        return [buckets.read(path, start, start + size) if size else b"" for start, size in spans]
    with as_os_errors(), open_to_read(path) as file:
        return [(file.seek(start), file.read(size))[1] for start, size in spans]


def make_directory(path: str, like: str | None = None) -> None:
    """With its parents. A bucket needs none. A new one is at least as private as `like`."""
    if is_local(path):
        is_new = bool(like) and not is_directory(path)
        os.makedirs(path, exist_ok=True)
        if like and is_new:
            keep_private(path, [like])
    elif not in_bucket(path):
        gfile.makedirs(path)


def keep_private(path: str, sources: Iterable[str]) -> None:
    """Takes from a local path each right of the group or of others that a local source denies."""
    status = os.stat(path)
    mode = stat.S_IMODE(status.st_mode)
    for source in map(os.stat, filter(is_local, sources)):
        of_others = source.st_mode & 0o007
        # To the source, the members of another group are among the others.
        of_the_group = source.st_mode & 0o070 if source.st_gid == status.st_gid else of_others << 3
        mode &= ~0o077 | of_the_group | of_others
    if mode != stat.S_IMODE(status.st_mode):
        try:
            os.chmod(path, mode)
        except OSError as error:
            # Some mounts give all their files one mode.
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise


def remove(path: str) -> None:
    """Removes a file or a tree, if it exists."""
    if in_bucket(path):
        buckets.remove(path)
    elif is_local(path):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            (shutil.rmtree if stat.S_ISDIR(os.lstat(path).st_mode) else os.remove)(path)
    else:
        with contextlib.suppress(_tf().errors.NotFoundError):
            (gfile.rmtree if gfile.isdir(path) else gfile.remove)(path)


def on_one_store(one: str, other: str) -> bool:
    return one.rpartition("://")[0] == other.rpartition("://")[0]


def copy(source: str, target: str) -> None:
    """Copies one file, over any that is there. The copy of a private file is private too."""
    if is_local(source) and is_local(target):
        os.close(os.open(target, os.O_WRONLY | os.O_CREAT, os.stat(source).st_mode & 0o066 | 0o600))
        keep_private(target, [source])
        if not _reflink(source, target):
            shutil.copyfile(source, target)
    elif not (in_bucket(source) or in_bucket(target)):
        gfile.copy(source, target, overwrite=True)
    elif is_local(source) or is_local(target) or on_one_store(source, target):
        buckets.copy(source, target)
    else:
        with tempfile.TemporaryDirectory(prefix="decoder-") as directory:
            copy(source, between := os.path.join(directory, "file"))
            copy(between, target)


def _reflink(source: str, target: str) -> bool:
    """Makes a copy that shares its blocks until either file is written. False if refused."""
    with open(source, "rb") as original, open(target, "r+b") as clone:
        try:
            fcntl.ioctl(clone, _FICLONE, original.fileno())
        except OSError:
            return False
        clone.truncate(os.fstat(original.fileno()).st_size)
    return True


def move(source: str, target: str) -> None:
    """Puts a finished file in place: at once and durably, where the file system can."""
    if in_bucket(source) or in_bucket(target):
        copy(source, target)
        remove(source)
        return
    if is_local(source):
        descriptor = os.open(source, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    try:
        if is_local(source) and is_local(target):
            os.replace(source, target)
        else:
            gfile.rename(source, target, overwrite=True)
    except Exception as error:
        is_refused = isinstance(error, tf_errors("UnimplementedError", "PermissionDeniedError"))
        if not (is_refused or getattr(error, "errno", None) in _CANNOT_RENAME):
            raise
        # Some mounted object stores cannot rename. They show a file only once it is closed.
        copy(source, target)
        remove(source)


def partial_name(directory: str) -> str:
    """A new hidden path, of the kind that `remove_partials` clears."""
    return os.path.join(directory, f".{uuid.uuid4().hex}.partial")


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields a hidden path to write to, which becomes `path` if the block succeeds.

    For a bucket it is a local one, since an upload appears whole.
    """
    partial = partial_name(tempfile.gettempdir() if in_bucket(path) else os.path.dirname(path))
    try:
        yield partial
        move(partial, path)
    except BaseException:
        with contextlib.suppress(OSError, *tf_errors("OpError")):
            remove(partial)
        raise


def write_atomically(path: str, content: bytes | str) -> None:
    with replacing(path) as partial, _open(partial, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """Turns TensorFlow's file errors into OSError, for callers that may never import it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, tf_errors("OpError")) and not isinstance(error, DecoderError):
            kind = FileNotFoundError if isinstance(error, tf_errors("NotFoundError")) else OSError
            raise kind(reason(error)) from error
        raise


def lock(path: str | os.PathLike[str]) -> IO[bytes]:
    """Holds a local file until it is closed or the process dies.

    Raises BlockingIOError if another has it, and any other OSError where there are no locks.
    """
    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(open(path, "ab"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        on_error.pop_all()
    return file


def remove_partials(directory: str) -> None:
    """Clears what a killed writer left. Only the directory's one writer may call this."""
    for name in names_in(directory):
        if name.startswith(".") and name.endswith(".partial"):
            remove(os.path.join(directory, name))


def may_pass(error: BaseException) -> bool:
    """Whether a file error is one that ends by itself or by housekeeping, as a full disk does."""
    if isinstance(error, OSError):
        return (
            may_pass(error.__cause__)
            if error.errno is None and error.__cause__
            else error.errno not in _LASTING
        )
    return not isinstance(error, tf_errors(*_LASTING_IN_TENSORFLOW))


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """A run that cannot be read now may be readable later."""
    try:
        with as_os_errors():
            yield
    except DecoderError:
        raise
    except OSError as error:
        raise TransientError(f"cannot read {path}: {excerpt(error)}") from error


def reason(error: BaseException) -> str:
    """The message of a file or TensorFlow error, without the Python stack of its op."""
    if isinstance(error, OSError) or not isinstance(error, tf_errors("OpError")):
        return str(error)
    # TensorFlow puts the cause between "Node: ..." and the bracketed list of nodes.
    message = cast(Any, error).message.partition("\nOriginal stack trace")[0]
    _, marker, cause = message.rpartition("\nNode: '")
    return (cause.partition("\n")[2] if marker else message).partition("\n\t [[")[0].strip()
