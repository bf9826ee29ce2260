"""A process's place among its hosts: its connections, the heartbeat, and how the group ends.

A group is never repaired, since a collective cannot be cancelled. When one host is lost, every
other is told, and ends its process. Importing this loads no JAX.

Host 0 has a thread that pings, and one for each other host that reads its answers. Each of those
hosts has one thread that answers. Only these have a deadline. Every other wait for a host ends
when they give the group up.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from heartbeat.beat import HeartbeatSettings
from heartbeat.errors import DeviceLostError, excerpt
from heartbeat.threads import in_daemon_thread
from predictor.distributed import joining
from predictor.distributed.settings import GroupSettings
from predictor.distributed.wire import encode

log = logging.getLogger(__name__)

_HEARTBEAT = "heartbeat"
# A cluster signals all its hosts at about the same time.
_SIGNAL_SECONDS = 1.0
_PARTING_SECONDS = 10.0


class Group:
    """Thread-safe, but a channel is for one thread at a time."""

    def __init__(
        self,
        settings: GroupSettings,
        heartbeat: HeartbeatSettings,
        stop: threading.Event,
        on_loss: Callable[[str], None],
    ) -> None:
        """`on_loss` is called once, with the cause, and must see to it that the process ends."""
        self.settings = settings
        self.is_leader = settings.host_index == 0
        self.peers = list(range(1, settings.num_hosts)) if self.is_leader else [0]
        self.limit = heartbeat.interval + heartbeat.timeout
        """The seconds for which a host may be silent."""
        self.failure: str | None = None
        self._was_left = False
        """Whether host 0 stopped its job because another host was told to stop."""
        self.exit_code: int | None = None
        """Host 0's, once its job has ended."""
        self.ended = threading.Event()
        """Set once the group is lost, or its job has ended."""
        self.check: Callable[[], None] = lambda: None
        """Is called before this host answers a ping, and raises if its devices have failed."""
        self.runtime: Any = None
        """Host 0's `GroupRuntime`, once the chips are open."""
        self._interval = heartbeat.interval
        self._stop = stop
        self._on_loss = on_loss
        self._links: joining.Links = {}
        self._changed = threading.Condition()
        self._pings = 0
        self._answered = dict.fromkeys(self.peers, 0)
        self._gone: set[int] = set()

    def join(self, terms: Mapping[str, Any], timeout: float) -> None:
        """Waits for all the hosts, and starts the heartbeat."""
        self._links = joining.join(self.settings, terms, timeout, self._stop)
        for index in self.peers:
            self._links[index, _HEARTBEAT].socket.settimeout(self.limit)
            self.watched(_HEARTBEAT, self._listen, index)
        self.watched("ping", self._keep_pinging if self.is_leader else self._pass_on_a_stop)

    @property
    def addresses(self) -> tuple[str, str]:
        """This host's, and host 0's, on the network that joins them."""
        connection = self._links[self.peers[0], _HEARTBEAT].socket
        own = connection.getsockname()[0]
        return own, own if self.is_leader else connection.getpeername()[0]

    def watched(self, name: str, work: Callable[..., None], *arguments: Any) -> None:
        """Starts a thread, any error of which loses the group."""

        def run() -> None:
            try:
                work(*arguments)
            except Exception as error:
                log.debug("%s failed", name, exc_info=True)
                # A collective also fails when another host has gone, of which host 0 will tell.
                self.ended.wait(_SIGNAL_SECONDS)
                self.lose(f"host {self.settings.host_index} failed: {excerpt(error, 600)}")

        in_daemon_thread(name, run)

    def send(self, channel: str, message: Any, to: Sequence[int] | None = None) -> None:
        """To every peer, unless `to` names some. Raises DeviceLostError."""
        frame = encode(message)
        for index in self.peers if to is None else to:
            with self._talking_to(index):
                self._links[index, channel].send(frame)

    def receive(self, channel: str, index: int = 0) -> Any:
        with self._talking_to(index):
            return self._links[index, channel].receive()

    def probe(self, timeout: float) -> None:
        """For host 0. It returns once every other host has answered a new ping."""
        with self._changed:
            self._pings = number = self._pings + 1
        self.send(_HEARTBEAT, ["ping", number])
        with self._changed:
            self._changed.wait_for(
                lambda: self.failure or min(self._answered.values()) >= number, timeout
            )
            silent = [index for index, last in self._answered.items() if last < number]
        if self.failure or silent:
            raise self.lose(self.failure or f"host {silent[0]} gave no answer within {timeout:g} s")

    def lose(self, cause: str) -> DeviceLostError:
        """Gives the group up, unless it has ended. It returns an error to raise."""
        with self._changed:
            if self.ended.is_set():
                return DeviceLostError(self.failure or "the job has ended")
            self.failure = cause
            self.ended.set()
            self._changed.notify_all()
        self._tell_all(["lost", cause])
        self._on_loss(cause)
        return DeviceLostError(cause)

    def end(self, exit_code: int, code_of_a_loss: int) -> int:
        """Is told how this host's command has ended, and returns the code to exit with.

        Host 0 lets the others leave first, since JAX aborts a process whose host 0 has gone.
        """
        with self._changed:
            self.ended.set()
        if self.failure or (self._was_left and not exit_code):
            exit_code = code_of_a_loss
        if self.is_leader and self._links and not self.failure:
            self._tell_all(["end", exit_code])
            with self._changed:
                self._changed.wait_for(lambda: self._gone.issuperset(self.peers), _PARTING_SECONDS)
        return exit_code

    @contextlib.contextmanager
    def _talking_to(self, index: int) -> Iterator[None]:
        if self.failure:
            raise DeviceLostError(self.failure)
        try:
            yield
        except TimeoutError as error:
            raise self.lose(f"host {index} has been silent for {self.limit:g} s") from error
        except (OSError, ValueError) as error:
            raise self.lose(f"host {index} has gone: {excerpt(error)}") from error

    def _tell_all(self, message: Any) -> None:
        frame = encode(message)
        for index in self.peers:
            with contextlib.suppress(OSError, KeyError):
                self._links[index, _HEARTBEAT].send(frame)

    def _listen(self, index: int) -> None:
        try:
            while True:
                self._act_on(index, *self.receive(_HEARTBEAT, index))
        finally:
            with self._changed:
                self._gone.add(index)
                self._changed.notify_all()

    def _act_on(self, index: int, kind: str, value: Any) -> None:
        if kind == "ping":
            self.check()
            self.send(_HEARTBEAT, ["pong", value])
        elif kind == "pong":
            with self._changed:
                self._answered[index] = max(value, self._answered[index])
                self._changed.notify_all()
        elif kind == "lost":
            self.lose(excerpt(value, 1000))
        elif kind == "end":
            with self._changed:
                self.exit_code = value
                self.ended.set()
        elif kind == "stop" and not self._stop.wait(_SIGNAL_SECONDS):
            log.warning("host %d was told to stop, so all the hosts stop", index)
            self._was_left = True
            self._stop.set()

    def _keep_pinging(self) -> None:
        while not self.ended.wait(self._interval):
            self.send(_HEARTBEAT, ["ping", 0])

    def _pass_on_a_stop(self) -> None:
        """A host that is told to stop goes on working, so that host 0 can finish its requests."""
        self._stop.wait()
        self.send(_HEARTBEAT, ["stop", None])
