"""The versions that were rolled back, kept on disk so that a restart does not serve them."""

import hashlib
import json
import logging
import os

from heartbeat.errors import excerpt
from predictor import cache, files

log = logging.getLogger(__name__)

_VERSION = 1
_KEPT = 256


class Rollbacks:
    """Of one base path. Its own directory is not ours to write in. Not thread-safe."""

    def __init__(self, base_path: str, output_dir: str) -> None:
        self.by_step: dict[int, tuple[str, str]] = {}
        """Each one's fingerprint, and the reason."""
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
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning("cannot read earlier rollbacks from %s: %s", self._path, excerpt(error))

    def add(self, step: int, fingerprint: str, reason: str) -> None:
        self.by_step.pop(step, None)
        self.by_step = dict([*self.by_step.items(), (step, (fingerprint, reason))][-_KEPT:])
        steps = [{"step": s, "fingerprint": f, "reason": r} for s, (f, r) in self.by_step.items()]
        stored = {"version": _VERSION, "base_path": self._base_path, "steps": steps}
        try:
            files.make_directory(os.path.dirname(self._path))
            files.write_atomically(self._path, json.dumps(stored, indent=2))
        except files.FILE_ERRORS as error:
            log.warning("a restart will forget the rollback of step %d: %s", step, excerpt(error))
