"""The process in which a user's function runs for one checkpoint. See `user_function.py`.

It may be another environment's Python, so it imports the standard library alone. It is sent the
function's whereabouts and then a checkpoint, or for a metric that checkpoint's answers, and
replies to each with one JSON object. Each reply lists the user's own modules that have been
imported, with their text, and the last one also the data files that were read.
"""

from __future__ import annotations

import base64
import dataclasses
import faulthandler
import fcntl
import importlib.machinery
import importlib.util
import json
import linecache
import os
import re
import signal
import sys
import sysconfig
import time
import traceback
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection
from typing import Any

_FILES_AT_MOST = 1000
_OF_THE_SYSTEM = ("/dev", "/etc", "/proc", "/run", "/sys", "/usr/lib", "/usr/share")
# A file's time comes from a clock that lags by up to one tick.
_TICK_SECONDS = 0.02


@dataclasses.dataclass(frozen=True)
class CheckpointToScore:
    path: str
    step: int
    dataset: str


class ContractError(Exception):
    """The scorer is not there, or did not return what a scorer must."""


class UserModules:
    """Notes the user's own modules as they are imported, and runs each from the job's text of it.

    Downloaded code, generated code, a checkpoint's own code, and every installed package but the
    scorer's own are left alone.
    """

    def __init__(self, sources: dict[str, str], package: str) -> None:
        """`sources` has, by path, the text of each module that the job has seen."""
        self._package = package
        self.imported: dict[str, dict[str, str]] = {}
        self._sources = sources
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._foreign = [os.path.realpath(path) for path in (sysconfig.get_path("stdlib"), cache)]
        self._began = time.time()

    def watch(self) -> None:
        """Every import of a source file ends in this loader, also one by a computed path."""
        usual = importlib.machinery.SourceFileLoader.get_code

        def get_code(loader: Any, fullname: str) -> Any:
            path = os.path.abspath(loader.path)
            if not self._is_the_users(loader.name, path):
                return usual(loader, fullname)
            name = re.sub(r"[^\w.]", "_", loader.name)
            # Two files may be loaded under one name.
            while self.imported.get(name, {"path": path})["path"] != path:
                name += "_"
            self.imported[name] = self._described(path)
            return _compiled(self._sources[path], path)

        importlib.machinery.SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]

    def begin_call(self, checkpoint_path: str) -> None:
        self._began = time.time()
        self._foreign.append(os.path.realpath(checkpoint_path))

    def look_up(self, recorded: dict[str, str]) -> dict[str, dict[str, str]]:
        """The modules of these names as they are now, given where each was. None is run."""
        found = {}
        for name, was_at in recorded.items():
            paths = [self.imported.get(name, {}).get("path"), _source_file(name), was_at]
            for path in filter(None, paths):
                if os.path.basename(path) == os.path.basename(was_at) and os.path.isfile(path):
                    found[name] = self._described(os.path.abspath(path))
                    break
        return found

    def _described(self, path: str) -> dict[str, str]:
        if path not in self._sources:
            with open(path, "rb") as file:
                self._sources[path] = importlib.util.decode_source(file.read())
        return {"path": path, "source": self._sources[path]}

    def _is_the_users(self, name: str, path: str) -> bool:
        if path in self._sources:
            return True
        if _is_installed(path):
            return name.partition(".")[0] == self._package
        if _is_under(path, self._foreign):
            return False
        # AutoGraph and torch.compile write a module and then import it.
        return os.path.isfile(path) and not self._began <= os.path.getmtime(path) <= time.time()


class UserFiles:
    """Notes the data files that are read through Python's `open`, such as a file of examples.

    It leaves out what may change with no bearing on a score: the system's files, hidden ones such
    as caches and credentials, the run's own, and whatever the scorer writes.
    """

    def __init__(self, run_directories: list[str]) -> None:
        prefixes = [os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)]
        self._foreign = list(map(os.path.realpath, (*_OF_THE_SYSTEM, *prefixes, *run_directories)))
        self._read: dict[str, float] = {}
        self._written: set[str] = set()

    def watch(self) -> None:
        sys.addaudithook(self._note)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not isinstance(arguments[0], (str, bytes, os.PathLike)):
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if path.endswith((".py", ".pyc")) or "/." in path or _is_installed(path):
            return
        if arguments[2] & os.O_ACCMODE != os.O_RDONLY:
            if len(self._written) < _FILES_AT_MOST:
                self._written.add(path)
        elif len(self._read) < _FILES_AT_MOST and not _is_under(path, self._foreign):
            self._read[path] = time.time()

    def paths(self, checkpoint_path: str, called_at: float) -> list[str]:
        """Raises ContractError if one was read on import, and changed before the call."""
        found = []
        for path, read_at in list(self._read.items()):
            if (
                path in self._written
                or path.startswith(checkpoint_path)
                or not os.path.isfile(path)
            ):
                continue
            written_at = os.path.getmtime(path)
            if read_at < written_at < called_at - _TICK_SECONDS:
                raise ContractError(f"read {path} on import, and that file has changed since")
            if not called_at - _TICK_SECONDS <= written_at <= time.time():
                found.append(path)
        return found


def _is_installed(path: str) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.split(os.sep)))


def _is_under(path: str, directories: list[str]) -> bool:
    real = os.path.realpath(path)
    return any(f"{real}/".startswith(f"{directory}/") for directory in directories)


def main() -> None:
    channel, lifeline = map(int, sys.argv[1:])
    os.set_inheritable(channel, False)
    # When the job dies, the kernel closes the pipe and so kills this whole process group.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    # Either framework would otherwise take a whole GPU, which the trainer may be using.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    job = Connection(channel)

    def say(**fields: Any) -> None:
        job.send_bytes(json.dumps(fields, default=_plain).encode())

    try:
        asked = json.loads(job.recv_bytes())
        modules = UserModules(asked["sources"], asked["module"].partition(".")[0])
        modules.watch()
        data = UserFiles(asked["run_directories"])
        data.watch()
        spec = _find(asked["module"], asked["search_path"])
        if asked["source"] is None:
            say(source=spec.loader.get_source(spec.name) or "")
            return
        function = _load(spec, asked["source"], asked["function"])
        say(modules={**modules.imported, **modules.look_up(asked["recorded"])})
        call = json.loads(job.recv_bytes())
        modules.begin_call(call["path"])
        called_at = time.time()
        if "calls" in call:
            answer: dict[str, Any] = {"values": _values(function, call["calls"])}
        else:
            returned = function(CheckpointToScore(call["path"], call["step"], call["dataset"]))
            answer = _checked(returned, call["is_judged"])
        sys.stdout.flush()
        say(**answer, modules=modules.imported, files=data.paths(call["path"], called_at))
    except ContractError as error:
        say(error=str(error))
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames))
        say(error=f"raised {type(error).__name__}: {error}", traceback=trace.rstrip())


def _find(module: str, search_path: list[str]) -> Any:
    if module.endswith(".py"):
        directory, name = os.path.split(module)
        sys.path[:0] = [directory, *search_path]
        if os.path.isfile(module):
            return importlib.util.spec_from_file_location(name.removesuffix(".py"), module)
        raise ContractError(f"names no file: there is no {module}")
    sys.path[:0] = search_path
    if (spec := importlib.util.find_spec(module)) and spec.origin:
        return spec
    raise ContractError(f"names no module: {module} is not here, in --model_path or installed")


def _load(spec: Any, source: str, name: str) -> Any:
    """Runs the text that the job began with, whatever the file holds by now."""
    sys.argv = [spec.origin]
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    exec(_compiled(source, spec.origin), vars(module))
    if not callable(function := getattr(module, name, None)):
        raise ContractError(f"names no function: {spec.origin} has no '{name}'")
    return function


def _compiled(source: str, path: str) -> Any:
    """Tracebacks then quote `source`, whatever the file holds by now."""
    linecache.cache[path] = len(source), None, source.splitlines(True), path
    return compile(source, path, "exec", dont_inherit=True)


def _source_file(name: str) -> str | None:
    """The first file on the Python path that could be the module. Nothing is imported."""
    stems = (os.path.join(directory, *name.split(".")) for directory in sys.path)
    paths = (stem + ending for stem in stems for ending in ("/__init__.py", ".py"))
    return next(filter(os.path.isfile, paths), None)


def _values(function: Any, calls: list[Any]) -> list[list[float]]:
    """A metric's value for each answer to each row."""
    return [
        [_number(function(answer, row), f"example {place}") for answer in answers]
        for place, (answers, row) in enumerate(calls, 1)
    ]


def _number(value: Any, of: str) -> float:
    try:
        return float(None if isinstance(value, (str, bytes)) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise ContractError(f"returned {repr(value)[:80]} for {of}, not a number") from None


def _checked(returned: Any, is_judged: bool) -> dict[str, Any]:
    """If its outputs are judged by `--metrics`, a scorer need give no metric of its own."""
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    metrics, outputs = returned if is_pair else (returned, ())
    if not (isinstance(metrics, Mapping) and (metrics or is_judged)):
        raise ContractError(
            f"returned {repr(metrics)[:80]}, not a dict of numbers such as {{'accuracy': 0.9}}"
        )
    numbers = {}
    for name, value in metrics.items():
        if not (isinstance(name, str) and name.isprintable() and name.strip()):
            raise ContractError(f"returned a metric named {repr(name)[:80]}; use one line of text")
        numbers[name.strip()] = _number(value, f"'{name}'")
    if isinstance(outputs, (str, bytes)) or not isinstance(outputs, Iterable):
        raise ContractError(f"returned {repr(outputs)[:80]} as its outputs, not a list or a dict")
    pairs = outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs)
    return {"metrics": numbers, "outputs": list(pairs)}


def _plain(value: Any) -> Any:
    """Any framework's tensors, and bytes."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"b64": base64.b64encode(value).decode()}
    for method in ("tolist", "numpy"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise ContractError(f"returned a {type(value).__name__} in its outputs, which JSON cannot hold")


if __name__ == "__main__":
    main()
