"""`--report_to`: sends scores to experiment trackers, beside the job.

The scores on disk are the queue, and `reported.json` says which of them each tracker has. So
nothing waits in memory, and what one start could not send the next one does. A library runs in a
child process, where it can be ended if it hangs.
"""

import dataclasses
import importlib.util
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

from heartbeat.errors import BadInputError, excerpt
from heartbeat.threads import in_daemon_thread
from predictor import files
from predictor.checkpoints.scores import Score
from runner import children
from runner.decode.results import Results

log = logging.getLogger(__name__)

NAMES = ("mlflow", "wandb")
LEDGER_FILE = "reported.json"
_FORMAT_VERSION = 1
_SENDING_SECONDS = 300.0
_FIRST_DELAY_SECONDS = 5.0
_LONGEST_DELAY_SECONDS = 600.0
_CLOSING_SECONDS = 60.0
_MOST_AT_ONCE = 1000


def require_installed(names: Sequence[str]) -> None:
    for name in names:
        if name not in NAMES:
            raise BadInputError(f"--report_to takes {' and '.join(NAMES)}, not '{excerpt(name)}'")
        if not importlib.util.find_spec(name):
            raise BadInputError(f"--report_to={name} needs the extra: pip install '.[{name}]'")


@dataclasses.dataclass
class _Ledger:
    """One dataset's `reported.json`."""

    label: str
    results: Results
    run_id: str
    sent: dict[str, list[str]]
    """By tracker, the `_identity` of each score that it has."""

    @classmethod
    def of(cls, label: str, results: Results) -> "_Ledger":
        path = os.path.join(results.directory, LEDGER_FILE)
        try:
            with files.reading(path):
                stored = json.loads(files.read_bytes(path)) if files.exists(path) else {}
            if stored.get("version", 1) > _FORMAT_VERSION:
                raise BadInputError(f"{path} has a newer format; upgrade tpu-decoder")
            return cls(label, results, stored.get("run_id", ""), dict(stored.get("sent", {})))
        except (ValueError, TypeError, AttributeError) as error:
            raise BadInputError(f"{path} is damaged; delete it to send all scores again") from error

    def unsent(self, tracker: str) -> list[Score]:
        sent = set(self.sent.get(tracker, ()))
        return [s for s in list(self.results.scores.values()) if _identity(s) not in sent]

    def write(self) -> None:
        stored = {"version": _FORMAT_VERSION, "run_id": self.run_id, "sent": self.sent}
        files.write_atomically(
            os.path.join(self.results.directory, LEDGER_FILE), json.dumps(stored)
        )


def _identity(score: Score) -> str:
    return f"{score.step} {score.fingerprint} {score.params}"


class Trackers:
    """Each tracker has a thread, so that one which is down holds no other up."""

    def __init__(self, names: Sequence[str], datasets: dict[str, Results], run_name: str) -> None:
        self._ledgers = [_Ledger.of(*each) for each in datasets.items()]
        run_id = next((each.run_id for each in self._ledgers if each.run_id), uuid.uuid4().hex)
        for ledger in self._ledgers:
            ledger.run_id = run_id
            with files.reading(ledger.results.directory):
                ledger.write()
        self._run = {"id": run_id, "name": run_name}
        self._writing = threading.Lock()
        self._closed = threading.Event()
        self._children: set[subprocess.Popen] = set()
        self._news = {name: threading.Event() for name in names}
        self._threads = [in_daemon_thread(name, lambda n=name: self._work(n)) for name in names]  # type: ignore[misc]

    def note_score(self) -> None:
        for event in self._news.values():
            event.set()

    def close(self, is_in_a_hurry: bool) -> None:
        """Makes a last, short try at what has not been sent."""
        self._closed.set()
        self.note_score()
        futures.wait(self._threads, 0 if is_in_a_hurry else _CLOSING_SECONDS)
        names, self._news = list(self._news), {}
        for child in list(self._children):
            children.end(child)
        for name in names:
            if left := sum(len(ledger.unsent(name)) for ledger in self._ledgers):
                log.warning("%s lacks %d scores, which the next start will send", name, left)

    def _work(self, name: str) -> None:
        delay = _FIRST_DELAY_SECONDS
        while news := self._news.get(name):
            news.clear()
            is_last_try = self._closed.is_set()
            due = [(ledger, score) for ledger in self._ledgers for score in ledger.unsent(name)]
            due = sorted(due, key=lambda pair: pair[1].step)[:_MOST_AT_ONCE]
            problem = self._send(name, due) if due else None
            if is_last_try and (problem or not due):
                return
            if problem and self._news:
                log.warning("%s did not take the scores (%s); they are kept for it", name, problem)
                self._closed.wait(delay)
                delay = min(2 * delay, _LONGEST_DELAY_SECONDS)
            elif due:
                delay = _FIRST_DELAY_SECONDS
            else:
                news.wait(_LONGEST_DELAY_SECONDS)

    def _send(self, name: str, due: Sequence[tuple[_Ledger, Score]]) -> str | None:
        """Returns the problem, if there is one."""
        points = [
            [score.step, {f"{ledger.label}/{tag}": value for tag, value in score.quality.items()}]
            for ledger, score in due
        ]
        try:
            if problem := self._run_child(name, self._run | {"points": points}):
                return problem
            with self._writing, files.as_os_errors():
                for ledger, score in due:
                    ledger.sent.setdefault(name, []).append(_identity(score))
                for ledger in self._ledgers:
                    ledger.write()
        except OSError as error:
            return excerpt(error)
        return None

    def _run_child(self, name: str, message: dict[str, Any]) -> str | None:
        with tempfile.TemporaryFile("w+") as given, tempfile.TemporaryFile() as said:
            json.dump(message, given)
            given.seek(0)
            # It keeps our working directory, where both libraries put their local files.
            command = [sys.executable, str(Path(__file__).with_name("send.py")), name]
            self._children.add(child := children.start(command, stdin=given, stderr=said))
            try:
                code = child.wait(_SENDING_SECONDS)
            except subprocess.TimeoutExpired:
                return f"no answer within {_SENDING_SECONDS:g} s"
            finally:
                children.end(child)
                self._children.discard(child)
            said.seek(0)
            last = said.read().decode(errors="replace").strip().rpartition("\n")[2]
            return (excerpt(last, 300) or children.ending(code)) if code else None
