"""A function of the user's, for `--scorer` or `--metrics`, and the process that runs it."""

import dataclasses
import json
import logging
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from heartbeat.errors import (
    BadInputError,
    ModelError,
    StoppedError,
    UnscorableError,
    excerpt,
)
from predictor import files
from runner import children
from runner.decode import provenance
from runner.decode.scorers import code_digests
from runner.decode.settings import DecodeSettings

log = logging.getLogger(__name__)

_CHILD = os.path.join(os.path.dirname(__file__), "child.py")
# Run by its path, it would have its own directory ahead of the user's modules.
_START = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
_LOOK_UP_SECONDS = 0.05
EXIT_SECONDS = 5.0
_STACKS_SECONDS = 0.3


class ScorerFailure(ModelError):
    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback


class Child:
    """A child process that runs `child.py`. One thread at a time may use it."""

    def __init__(self, name: str, settings: DecodeSettings, stop: threading.Event) -> None:
        self._name = name
        self._settings = settings
        self._stop = stop
        self._channel, theirs = multiprocessing.Pipe()
        lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        python = settings.scorer_python or sys.executable
        descriptors = theirs.fileno(), lifeline.fileno()
        command = [python, "-c", _START, _CHILD, *map(str, descriptors)]
        with theirs, lifeline, open(os.devnull) as nothing:
            try:
                self._process = children.start(command, pass_fds=descriptors, stdin=nothing)
            except OSError as error:
                kind = ScorerFailure if files.may_pass(error) else UnscorableError
                raise kind(f"cannot start {python} for {name}: {error.strerror}") from error

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, **fields: Any) -> dict[str, Any]:
        name, limit = self._name, self._settings.startup.stall_timeout
        give_up_at = time.monotonic() + limit
        try:
            self._channel.send_bytes(json.dumps(fields).encode())
            # A process that it started may hold the channel open.
            while not self._channel.poll(_LOOK_UP_SECONDS):
                if self._stop.is_set():
                    raise StoppedError("stopped")
                if not self.is_alive and not self._channel.poll():
                    raise EOFError
                if time.monotonic() > give_up_at:
                    self._process.send_signal(signal.SIGUSR1)
                    time.sleep(_STACKS_SECONDS)
                    raise ScorerFailure(
                        f"{name} did not return within {limit:g} s, and its stacks are above; "
                        "if it was only slow, raise --stall_timeout"
                    )
            reply = json.loads(self._channel.recv_bytes())
        except (EOFError, OSError) as error:
            children.end(self._process, EXIT_SECONDS)
            raise ScorerFailure(f"{name} {children.ending(self._process.returncode)}") from error
        if "error" in reply:
            raise ScorerFailure(f"{name} {excerpt(reply['error'])}", reply.get("traceback", ""))
        return reply

    def close(self, grace: float = 0) -> None:
        children.end(self._process, grace)
        self._channel.close()
        self._lifeline.close()


@dataclasses.dataclass
class UserFunction:
    """A function, with the text of the user's modules as the job first saw each of them."""

    spec: str
    """MODULE:FUNCTION or FILE.py:FUNCTION."""
    flag: str
    settings: DecodeSettings
    stop: threading.Event
    run_directories: Sequence[str] = ()
    """Where the trainer and the job write. What the function reads there is not recorded."""
    source: str | None = None
    has_loaded: bool = False
    _sources: dict[str, str] = dataclasses.field(default_factory=dict)
    """By path, the text of the modules that the function's own module imports."""
    _shown: str = ""

    def __post_init__(self) -> None:
        module, _, self.name = self.spec.rpartition(":")
        if not (module and self.name.isidentifier()):
            raise BadInputError(
                f"{self.flag} is MODULE:FUNCTION or FILE.py:FUNCTION, not '{self.spec}'"
            )
        self._module = files.absolute(module) if module.endswith(".py") else module
        child, reply = self.start()
        child.close()
        self.source, self.has_loaded = reply["source"], False

    def start(self, recorded: provenance.Modules | None = None) -> tuple[Child, dict[str, Any]]:
        """A process that has imported the function. Until one has, a failure ends the job.

        Its reply also has the `recorded` modules, which may be imported only during a call.
        """
        child = Child(self.spec, self.settings, self.stop)
        try:
            reply = child.ask(
                module=self._module,
                function=self.name,
                source=self.source,
                sources=dict(self._sources),
                recorded={
                    name: module["path"]
                    for name, module in (recorded or {}).items()
                    if name != module["path"]
                },
                run_directories=list(filter(files.is_local, self.run_directories)),
                search_path=list(map(os.path.abspath, self.settings.model.search_path)),
            )
        except BaseException as error:
            child.close()
            if isinstance(error, ScorerFailure):
                self.show(error)
                if not self.has_loaded:
                    raise UnscorableError(f"{self.flag} {error}") from error
            raise
        self.has_loaded = True
        self.keep(reply.get("modules", {}))
        return child, reply

    def keep(self, modules: Mapping[str, Mapping[str, str]]) -> None:
        """Later processes run this text of each module, so an edit changes no score."""
        for module in modules.values():
            self._sources.setdefault(module["path"], module["source"])

    def digests(self, modules: Mapping[str, Mapping[str, str]]) -> provenance.Modules:
        """What provenance records of the modules in a reply."""
        found = {
            name: {"path": module["path"], "digest": code_digests.of_module(module["source"])}
            for name, module in modules.items()
        }
        # A helper that imports the function's own module may use any part of that module.
        own = os.path.basename(self._module).removesuffix(".py").rpartition(".")[2]
        imports_it = re.compile(rf"^\s*(from|import)\s.*\b{re.escape(own)}\b", re.M).search
        if any(imports_it(module["source"]) for module in modules.values()):
            found[own] = {"path": self._module, "digest": code_digests.of_module(self.source or "")}
        return found

    def show(self, failure: ScorerFailure) -> None:
        if failure.traceback not in ("", self._shown):
            self._shown = failure.traceback
            log.warning("%s failed:\n%s", self.spec, failure.traceback)

    @property
    def digest(self) -> str:
        """Of the function, and of all in its module that can bear on it."""
        return code_digests.of_what_it_reaches(self.source or "", self.name)

    def imports(self, recorded: provenance.Modules) -> dict[str, str]:
        """As params, the digests of the modules that earlier scores are `recorded` to use."""
        if not recorded:
            return {}
        child, reply = self.start(recorded)
        child.close()
        found = self.digests(reply["modules"])
        return {provenance.IMPORTS + name: module["digest"] for name, module in found.items()}

    def used_in(self, reply: Mapping[str, Any]) -> provenance.Modules:
        """Keeps the modules of a call. Returns what provenance records of them and of its files."""
        self.keep(reply["modules"])
        return {**self.digests(reply["modules"]), **provenance.described_files(reply["files"])}
