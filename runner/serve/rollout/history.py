"""Which version has the traffic and which were rolled back, so that a restart changes neither."""

import hashlib
import json
import logging
import os

from heartbeat.errors import excerpt
from predictor import cache, files

log = logging.getLogger(__name__)

_VERSION = 1
_KEPT = 256


class RolloutHistory:
    """The rollouts of one base path, stored elsewhere since we may not write in that path.

    Not thread-safe.
    """

    def __init__(self, base_path: str, output_dir: str) -> None:
        self.by_step: dict[int, tuple[str, str]] = {}
        """The fingerprint of each step that was rolled back, and the reason."""
        self.serving: tuple[int, str] | None = None
        """The step and the fingerprint of the version that last had the traffic."""
        self._base_path = base_path
        self._path = ""
        name = f"{hashlib.sha256(os.fsencode(base_path)).hexdigest()[:16]}.json"
        try:
            kind = "rollbacks"
            home = os.path.join(output_dir, kind) if output_dir else cache.cache_dir(kind)
            self._path = os.path.join(home, name)
            with files.as_os_errors():
                content = files.read_bytes(self._path) if files.exists(self._path) else b""
            if content:
                stored = json.loads(content)
                if stored["version"] != _VERSION:
                    raise ValueError(f"it is of version {stored['version']}")
                self.by_step = {e["step"]: (e["fingerprint"], e["reason"]) for e in stored["steps"]}
                if serving := stored.get("serving"):
                    self.serving = int(serving["step"]), str(serving["fingerprint"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning("cannot read earlier rollbacks from %s: %s", self._path, excerpt(error))

    def add(self, step: int, fingerprint: str, reason: str) -> None:
        self.by_step.pop(step, None)
        self.by_step = dict([*self.by_step.items(), (step, (fingerprint, reason))][-_KEPT:])
        self._save(f"the rollback of step {step}")

    def note_serving(self, step: int, fingerprint: str) -> None:
        if self.serving != (step, fingerprint):
            self.serving = step, fingerprint
            self._save(f"that step {step} has the traffic")

    def _save(self, news: str) -> None:
        steps = [{"step": s, "fingerprint": f, "reason": r} for s, (f, r) in self.by_step.items()]
        stored = {"version": _VERSION, "base_path": self._base_path, "steps": steps}
        if self.serving:
            stored["serving"] = {"step": self.serving[0], "fingerprint": self.serving[1]}
        try:
            files.make_directory(os.path.dirname(self._path))
            files.write_atomically(self._path, json.dumps(stored, indent=2))
        except files.FILE_ERRORS as error:
            log.warning("a restart will forget %s: %s", news, excerpt(error))
