"""What /healthz and /readyz answer."""

import itertools
import threading
from collections.abc import Callable, Sequence

from heartbeat.metrics import Metrics


class Health:
    """Thread-safe sets of reasons for being unwell or unready, each under its source's name.

    Healthy: no source reports a fault. Ready: healthy, and no source holds readiness back.
    """

    def __init__(
        self, metrics: Metrics | None = None, on_change: Callable[[], None] = lambda: None
    ) -> None:
        self._lock = threading.Lock()
        self._on_change = on_change
        self._faults: dict[str, Sequence[str]] = {}
        self._holds: dict[str, Sequence[str]] = {}
        if metrics:
            metrics.healthy.set_function(lambda: not self.faults())
            metrics.ready.set_function(lambda: not self.holds())

    def set_fault(self, source: str, reason: str | None) -> None:
        """Records why `source` is unwell; None says that it is well."""
        self._set(self._faults, source, [] if reason is None else [reason])

    def set_hold(self, source: str, reason: str | None) -> None:
        """Records why `source` cannot take work; None says that it can."""
        self.set_holds(source, [] if reason is None else [reason])

    def set_holds(self, source: str, reasons: list[str]) -> None:
        self._set(self._holds, source, reasons)

    def faults(self) -> list[str]:
        with self._lock:
            return sorted(set(itertools.chain(*self._faults.values())))

    def holds(self) -> list[str]:
        with self._lock:
            return sorted(set(itertools.chain(*self._faults.values(), *self._holds.values())))

    def _set(self, known: dict[str, Sequence[str]], source: str, reasons: list[str]) -> None:
        with self._lock:
            before = known.pop(source, [])
            if reasons:
                known[source] = reasons
        if reasons != before:
            self._on_change()
