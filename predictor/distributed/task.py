"""Work that succeeds on all the hosts or on none."""

import contextlib
from collections.abc import Callable
from typing import Any

from heartbeat import errors
from heartbeat.errors import DecoderError, excerpt
from predictor.distributed.membership import Group

_ERRORS = {
    name: each
    for name, each in vars(errors).items()
    if isinstance(each, type) and issubclass(each, DecoderError)
}


class Task:
    """Each host makes the same calls of `combine`, on one channel.

    An error on one host takes the place of its next call, and is then raised on every host. So the
    block of a `with` must end with such a call.
    """

    def __init__(self, group: Group, channel: str) -> None:
        self._group = group
        self._channel = channel
        self._has_failed = False

    def __enter__(self) -> "Task":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if error and not self._has_failed:
            with contextlib.suppress(DecoderError):
                self._exchange(self._described(error), None, list)

    def combine(self, value: Any, reduce: Callable[[list[Any]], Any] = list) -> Any:
        """What `reduce` makes, on host 0, of every host's value in the order of their indices."""
        return self._exchange(None, value, reduce)

    def _exchange(self, failure: Any, value: Any, reduce: Callable[[list[Any]], Any]) -> Any:
        group, channel = self._group, self._channel
        self._has_failed = True
        if group.is_leader:
            found = [[failure, value], *(group.receive(channel, index) for index in group.peers)]
            failure = next((each for each, _ in found if each), None)
            value = None if failure else reduce([each for _, each in found])
            group.send(channel, [failure, value])
        else:
            group.send(channel, [failure, value])
            failure, value = group.receive(channel)
        if failure:
            raise _ERRORS.get(failure[0], errors.ModelError)(excerpt(failure[1], 2000))
        self._has_failed = False
        return value

    def _described(self, error: BaseException) -> list[str]:
        kind = errors.OutOfMemoryError if isinstance(error, MemoryError) else type(error)
        name = next((each.__name__ for each in kind.__mro__ if each.__name__ in _ERRORS), "")
        return [name, f"on host {self._group.settings.host_index}, {excerpt(error, 1500)}"]
