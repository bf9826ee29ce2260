"""The one interface through which every job generates. Importing this loads no framework."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

from heartbeat.monitor import Monitor
from predictor.engines.protocols import Instance
from predictor.errors import device_errors
from predictor.generation.completion import Completion
from predictor.generation.requests import Request
from predictor.text.tokenizer import Tokenizer

UNLOADED = "the model was unloaded before it could answer"


class Generator(Instance, Protocol):
    """A language model on a device, with one checkpoint's weights. Thread-safe, but for `restore`.

    It works in threads of its own. Closing it fails the completions that have not ended.
    """

    @property
    def tokenizer(self) -> Tokenizer:
        """That of the checkpoint which it holds."""

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its continuation."""

    @property
    def is_full(self) -> bool:
        """Whether `submit` would refuse one more request."""

    @property
    def has_memory_to_spare(self) -> bool:
        """Whether a sibling may load its weights before they are needed."""

    def submit(
        self,
        requests: Sequence[Request],
        on_token: Callable[[], object] = ...,
        is_urgent: bool = False,
        caller: Hashable = None,
    ) -> list[Completion]:
        """Takes all of the requests or none. Raises BadInputError and OverloadedError.

        Urgent requests go before all that wait, however many those are. The device is shared evenly
        among callers, and one caller's requests start in order. Unless `caller` says otherwise,
        each call of this method is a caller of its own.
        """

    def unload(self) -> None:
        """Frees the weights, if that can be done without losing the compiled programs."""

    def sibling(self) -> "Generator":
        """Another with no weights yet, which shares with this one all that it can."""


@dataclasses.dataclass(frozen=True)
class Supervision:
    """How a job watches and bounds the work that a generator does in its own threads."""

    monitor: Monitor
    stall_limit: float
    compile_timeout: float
    compile_limit: float
    confirm: Callable[[BaseException], None]
    """Raises DeviceLostError if an error came of losing the device."""
    most_waiting: float
    shared: dict[Hashable, Any] | None = None
    """Where the jobs on a device keep the engines that they share, if they do."""
    is_background: bool = False
    """Whether this job's work gives way to that of the others."""

    @contextlib.contextmanager
    def guard(self, what: str, limit: float | None = None) -> Iterator[None]:
        try:
            with self.monitor.watchdog.guard(what, limit or self.stall_limit):
                yield
        except device_errors() as error:
            self.confirm(error)
            raise
