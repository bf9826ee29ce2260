"""Scores with the user's function, in a fresh process for each checkpoint.

The next process imports the function's module while the job waits, so that a checkpoint need not.
"""

import contextlib
import dataclasses
import os
import threading
import time
from typing import Any

from heartbeat.errors import (
    UnreadableCheckpointError,
    UnscorableError,
)
from heartbeat.monitor import Monitor
from predictor import files
from predictor.models import params_text
from predictor.models.run_params import max_steps_of_run
from runner import measures
from runner.decode import provenance
from runner.decode.results import Result
from runner.decode.scorers import Scorer, ScoringRequest, ScoringTask, code_digests
from runner.decode.scorers.judge import Judge, judged_outputs
from runner.decode.scorers.user_function import EXIT_SECONDS, Child, ScorerFailure, UserFunction
from runner.supervisor import Supervisor


class _Processes:
    """A ScoringInstance that starts a new child process for each checkpoint."""

    def __init__(self, function: UserFunction) -> None:
        self._function = function
        self._child: Child | None = None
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
            child.close(EXIT_SECONDS if self.lost else 0)

    def _ready(self) -> Child:
        if self.lost or not (self._child and self._child.is_alive):
            self.close()
            self.lost = False
            self._child = self._function.start()[0]
        return self._child


class FunctionScorer(Scorer):
    engine = "scorer"

    def __init__(self, task: ScoringTask, monitor: Monitor, stop: threading.Event) -> None:
        super().__init__(task, monitor, stop)
        self.name, directories = self._settings.scorer, (task.run.log_dir, task.directory)
        self._function = function = UserFunction(
            self.name, "--scorer", self._settings, stop, directories
        )
        with files.reading(task.directory):
            recorded = provenance.stored_inputs(task.directory).modules
        self.params = params_text.written(
            {
                "scorer": "a function",
                "scorer.code": code_digests.of_function(function.source or "", function.name),
                "scorer.module": function.digest,
                **function.imports(recorded),
            }
        )
        self._judge = None
        if asked := self._settings.output_metrics:
            named = measures.named(asked.metrics, asked.bleu_tokenizer)
            self._judge = Judge(task, asked, named, stop)
            self.params += self._judge.params + provenance.option_lines(
                {
                    "metrics": ",".join(sorted(named)),
                    "bleu_tokenizer": asked.bleu_tokenizer if "bleu" in named else None,
                }
            )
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
            with self._monitor.watchdog.guard("the scorer", 2 * limit + 4 * EXIT_SECONDS):
                reply, seconds = instance.call(
                    path=copy.path,
                    step=copy.step,
                    dataset=self.task.dataset,
                    is_judged=bool(self._judge),
                )
        except ScorerFailure as failure:
            self._require_unchanged(request)
            if not all(os.path.exists(copy.path_of(name)) for name in copy.file_names):
                raise UnreadableCheckpointError(f"{copy.name} was deleted meanwhile") from failure
            self._function.show(failure)
            raise
        self._require_unchanged(request)
        metrics, outputs = reply["metrics"], reply["outputs"]
        verdict = self._judge and judged_outputs(self._judge, outputs, request)
        if verdict and (twice := metrics.keys() & verdict.values.keys()):
            raise UnscorableError(f"both {self.name} and --metrics give {min(twice)}; drop one")
        result = self._result(
            request, metrics | (verdict.values if verdict else {}), outputs, seconds
        )
        result = dataclasses.replace(result, modules=self._function.used_in(reply))
        return verdict.recorded_in(result) if verdict else result, {}
