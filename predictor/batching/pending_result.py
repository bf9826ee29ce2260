"""A cheap future, with no lock, for one waiter that never blocks on it."""

from collections.abc import Callable
from concurrent.futures import InvalidStateError

from predictor.tensors import Tensors

_CANCELLED, _TAKEN = "cancelled", "taken"


class PendingResult:
    """It has the methods of `concurrent.futures.Future` that a scheduler uses. Thread-safe.

    Appending to a list is atomic, so of two threads that race, the first entry wins.
    """

    __slots__ = ("_claims", "_on_done", "_outcomes")

    def __init__(self, on_done: Callable[["PendingResult"], object]) -> None:
        self._on_done = on_done
        self._claims: list[str] = []
        self._outcomes: list[Tensors | BaseException] = []

    def cancel(self) -> bool:
        self._claims.append(_CANCELLED)
        return self._claims[0] is _CANCELLED

    def cancelled(self) -> bool:
        return bool(self._claims) and self._claims[0] is _CANCELLED

    def done(self) -> bool:
        return bool(self._outcomes) or self.cancelled()

    def set_running_or_notify_cancel(self) -> bool:
        self._claims.append(_TAKEN)
        return self._claims[0] is _TAKEN and not self._outcomes

    def set_result(self, outcome: Tensors | BaseException) -> None:
        self._claims.append(_TAKEN)
        self._outcomes.append(outcome)
        if self._claims[0] is not _TAKEN or self._outcomes[0] is not outcome:
            raise InvalidStateError
        self._on_done(self)

    set_exception = set_result

    def result(self) -> Tensors:
        """Call this only once the result is done, and was not cancelled."""
        if isinstance(outcome := self._outcomes[0], BaseException):
            raise outcome
        return outcome
