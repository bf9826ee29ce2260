"""Scores with the user's function, in a fresh process for each checkpoint.

The next process imports the function's module while the job waits, so that a checkpoint need not.
"""

import contextlib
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
    UnreadableCheckpointError,
    UnscorableError,
    excerpt,
)
from heartbeat.monitor import Monitor
from predictor import files
from predictor.models import params_text
from predictor.models.run_params import max_steps_of_run
from runner import children
from runner.decode import provenance
from runner.decode.results import Result
from runner.decode.scorers import Scorer, ScoringRequest, ScoringTask, code_digests
from runner.decode.settings import DecodeSettings
from runner.supervisor import Supervisor

log = logging.getLogger(__name__)

_CHILD = os.path.join(os.path.dirname(__file__), "child.py")
# Run by its path, it would have its own directory ahead of the user's modules.
_START = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
_LOOK_UP_SECONDS = 0.05
_EXIT_SECONDS = 5.0
_STACKS_SECONDS = 0.3


class ScorerFailure(ModelError):
    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback


class _Child:
    """A child process that runs `child.py`. One thread at a time may use it."""

    def __init__(self, settings: DecodeSettings, stop: threading.Event) -> None:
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
                raise kind(f"cannot start {python} for --scorer: {error.strerror}") from error

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, **fields: Any) -> dict[str, Any]:
        name, limit = self._settings.scorer, self._settings.startup.stall_timeout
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
            children.end(self._process, _EXIT_SECONDS)
            raise ScorerFailure(f"{name} {children.ending(self._process.returncode)}") from error
        if "error" in reply:
            raise ScorerFailure(f"{name} {excerpt(reply['error'])}", reply.get("traceback", ""))
        return reply

    def close(self, grace: float = 0) -> None:
        children.end(self._process, grace)
        self._channel.close()
        self._lifeline.close()


@dataclasses.dataclass
class _Function:
    """The scorer, with the text of the user's modules as the job first saw each of them."""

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
        module, _, self.name = self.settings.scorer.rpartition(":")
        if not (module and self.name.isidentifier()):
            raise BadInputError(
                f"--scorer is MODULE:FUNCTION or FILE.py:FUNCTION, not '{self.settings.scorer}'"
            )
        self._module = files.absolute(module) if module.endswith(".py") else module
        child, reply = self.start()
        child.close()
        self.source, self.has_loaded = reply["source"], False

    def start(self, recorded: provenance.Modules | None = None) -> tuple[_Child, dict[str, Any]]:
        """A process that has imported the function. Until one has, a failure ends the job.

        Its reply also has the `recorded` modules, which may be imported only during a call.
        """
        child = _Child(self.settings, self.stop)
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
                    raise UnscorableError(f"--scorer {error}") from error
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
            log.warning("%s failed:\n%s", self.settings.scorer, failure.traceback)

    def params(self, recorded: provenance.Modules) -> dict[str, str]:
        """The digests of its code, and of the modules that earlier scores are `recorded` to use."""
        params = {
            "scorer": "a function",
            "scorer.code": code_digests.of_function(self.source or "", self.name),
            "scorer.module": code_digests.of_what_it_reaches(self.source or "", self.name),
        }
        if recorded:
            child, reply = self.start(recorded)
            child.close()
            for name, module in self.digests(reply["modules"]).items():
                params[provenance.IMPORTS + name] = module["digest"]
        return params


def try_importing(settings: DecodeSettings, stop: threading.Event) -> None:
    _Function(settings, stop).start()[0].close()


class _Processes:
    """A ScoringInstance that starts a new child process for each checkpoint."""

    def __init__(self, function: _Function) -> None:
        self._function = function
        self._child: _Child | None = None
        self.lost = False
        """Whether the process has been used."""

    @property
    def is_compiled(self) -> bool:
        return self._function.has_loaded

    def prepare(self) -> None:
        # The next checkpoint tries again, and reports it.
        with contextlib.suppress(ScorerFailure):
            self._ready()

    def call(self, **checkpoint: Any) -> tuple[dict[str, Any], float]:
        """The function's answer, and the seconds that it took."""
        child, began = self._ready(), time.monotonic()
        self.lost = True
        try:
            return child.ask(**checkpoint), time.monotonic() - began
        except BaseException:
            self._child = None
            child.close()
            raise

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.close(_EXIT_SECONDS if self.lost else 0)

    def _ready(self) -> _Child:
        if self.lost or not (self._child and self._child.is_alive):
            self.close()
            self.lost = False
            self._child = self._function.start()[0]
        return self._child


class FunctionScorer(Scorer):
    engine = "scorer"

    def __init__(self, task: ScoringTask, monitor: Monitor, stop: threading.Event) -> None:
        super().__init__(task, monitor, stop)
        self._function = _Function(self._settings, stop, (task.run.log_dir, task.directory))
        self.name = self._settings.scorer
        with files.reading(task.directory):
            recorded = provenance.stored_inputs(task.directory).modules
        self.params = params_text.written(self._function.params(recorded))
        self.max_steps = max_steps_of_run(task.run)

    def new_instance(self, supervisor: Supervisor) -> _Processes:
        return _Processes(self._function)

    @property
    def can_run_ahead(self) -> bool:
        """Only with --parallel_checkpoints, since two calls may not fit on one device."""
        return self._settings.parallel_checkpoints > 1

    def measure(self, instance: _Processes, request: ScoringRequest) -> tuple[Result, Any]:
        copy, limit = request.copy, self._settings.startup.stall_limit
        try:
            # An import and a call, each within its own deadline.
            with self._monitor.watchdog.guard("the scorer", 2 * limit + 4 * _EXIT_SECONDS):
                reply, seconds = instance.call(
                    path=copy.path, step=copy.step, dataset=self.task.dataset
                )
        except ScorerFailure as failure:
            self._require_unchanged(request)
            if not all(os.path.exists(copy.path_of(name)) for name in copy.file_names):
                raise UnreadableCheckpointError(f"{copy.name} was deleted meanwhile") from failure
            self._function.show(failure)
            raise
        self._require_unchanged(request)
        self._function.keep(reply["modules"])
        result = self._result(request, reply["metrics"], reply["outputs"], seconds)
        modules, data = reply["modules"], provenance.described_files(reply["files"])
        return dataclasses.replace(result, modules={**self._function.digests(modules), **data}), {}
