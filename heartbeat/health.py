"""What /healthz and /readyz answer."""

import threading

from heartbeat.metrics import Metrics


class Health:
    """Thread-safe sets of reasons for being unwell or unready, each under its source's name.

    Healthy: no source reports a fault. Ready: healthy, and no source holds readiness back.
    """

    def __init__(self, metrics: Metrics | None = None) -> None:
        self._lock = threading.Lock()
        self._faults: dict[str, str] = {}
        self._holds: dict[str, str] = {}
        if metrics:
            metrics.healthy.set_function(lambda: not self.faults())
            metrics.ready.set_function(lambda: not self.holds())

    def set_fault(self, source: str, reason: str | None) -> None:
        """Records why `source` is unwell; None says that it is well."""
        self._set(self._faults, source, reason)

    def set_hold(self, source: str, reason: str | None) -> None:
        """Records why `source` cannot take work; None says that it can."""
        self._set(self._holds, source, reason)

    def faults(self) -> list[str]:
        with self._lock:
            return sorted(set(self._faults.values()))

    def holds(self) -> list[str]:
        with self._lock:
            return sorted({*self._faults.values(), *self._holds.values()})

    def _set(self, reasons: dict[str, str], source: str, reason: str | None) -> None:
        with self._lock:
            if reason is None:
                reasons.pop(source, None)
            else:
                reasons[source] = reason
