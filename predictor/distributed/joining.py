"""How the hosts find each other. Host 0 listens until all are there, and no other host listens."""

import contextlib
import ipaddress
import logging
import select
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from heartbeat.errors import BadInputError, DeviceLostError, StoppedError, TransientError, excerpt
from predictor.distributed.settings import GroupSettings
from predictor.distributed.wire import Link, encode

log = logging.getLogger(__name__)

CHANNELS = "heartbeat", "compile", "load", "run"
"""Each has a connection of its own, so that none waits behind another."""

Links = dict[tuple[int, str], Link]
"""By the other host's index and the channel."""

_LOOK_UP_SECONDS = 0.2
_GREETING_SECONDS = 5.0
_GREETING_BYTES = 4096


def join(
    settings: GroupSettings, terms: Mapping[str, Any], timeout: float, stop: threading.Event
) -> Links:
    """Returns once the group is whole. `terms` are what all hosts must have in common."""
    terms = {"--num_hosts": settings.num_hosts, **terms}
    deadline = time.monotonic() + timeout

    def rounds() -> Iterator[None]:
        while time.monotonic() < deadline:
            if stop.is_set():
                raise StoppedError("stopped while waiting for the other hosts")
            yield

    links: Links = {}
    try:
        missing = (_call if settings.host_index else _gather)(settings, terms, rounds(), links)
        if missing:
            raise DeviceLostError(f"{missing} within {timeout:g} s (--recovery_timeout)")
    except BaseException:
        for link in links.values():
            link.close()
        raise
    for link in links.values():
        link.socket.settimeout(None)
        link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return links


def _gather(
    settings: GroupSettings, terms: Mapping[str, Any], rounds: Iterator[None], links: Links
) -> str | None:
    """Host 0's side. It fills `links`, or says who did not come."""
    wanted = {(index, channel) for index in range(1, settings.num_hosts) for channel in CHANNELS}
    if not (listener := _listener(settings, rounds)):
        return f"the name in --coordinator={settings.coordinator} was not found"
    with listener:
        for _ in rounds:
            if select.select([listener], [], [], _LOOK_UP_SECONDS)[0]:
                _admit(listener, terms, wanted, links)
            if links.keys() == wanted:
                for index in range(1, settings.num_hosts):
                    # The heartbeat soon reports a host that has gone since it came.
                    with contextlib.suppress(OSError):
                        links[index, CHANNELS[0]].send(encode(None))
                return None
    absent = sorted({index for index, _ in wanted - links.keys()})
    return f"host{'s' * (len(absent) > 1)} {', '.join(map(str, absent))} did not join"


def _listener(settings: GroupSettings, rounds: Iterator[None]) -> socket.socket | None:
    """A cluster may publish a host's name some time after the host has started."""
    for _ in rounds:
        try:
            family, *_, address = socket.getaddrinfo(*settings.address, type=socket.SOCK_STREAM)[0]
        except socket.gaierror:
            time.sleep(_LOOK_UP_SECONDS)
            continue
        host, port = str(address[0]), int(address[1])
        if ipaddress.ip_address(host).is_unspecified:
            raise BadInputError("--coordinator takes one address of host 0, and not all of them")
        try:
            # JAX would crash on finding its port taken.
            socket.create_server((host, port + 1), family=family).close()
            return socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            raise TransientError(
                f"host 0 cannot listen on ports {port} and {port + 1} of {host}: {error.strerror}"
            ) from error
    return None


def _admit(
    listener: socket.socket, terms: Mapping[str, Any], wanted: set[tuple[int, str]], links: Links
) -> None:
    connection, (peer, *_) = listener.accept()
    connection.settimeout(_GREETING_SECONDS)
    link = Link(connection)
    try:
        place, theirs = link.receive(_GREETING_BYTES)
        name = next((name for name in terms if theirs.get(name) != terms[name]), None)
        if not name and place not in wanted:
            raise ValueError("there is no such host")
    except (OSError, ValueError, TypeError, AttributeError) as error:
        log.warning("ignoring a connection from %s: %s", peer, excerpt(error))
        link.close()
        return
    if name:
        _refuse(
            link, f"{name} is {excerpt(theirs.get(name))} at {peer}, and {terms[name]} on host 0"
        )
        return
    # The earlier one has been restarted, unless two hosts were given one index.
    if earlier := links.get(place):
        _refuse(earlier, f"a later process, at {peer}, has joined with --host_index={place[0]}")
    links[place] = link


def _refuse(link: Link, reason: str) -> None:
    log.warning("%s", reason)
    with contextlib.suppress(OSError):
        link.send(encode(reason))
    link.close()


def _call(
    settings: GroupSettings, terms: Mapping[str, Any], rounds: Iterator[None], links: Links
) -> str | None:
    """Any other host's side. It begins again if host 0 is restarted before the group is whole."""
    trouble = ""
    for _ in rounds:
        try:
            for channel in CHANNELS:
                connection = socket.create_connection(settings.address, _GREETING_SECONDS)
                links[0, channel] = link = Link(connection, takes_records=True)
                link.send(encode(((settings.host_index, channel), terms)))
            first = links[0, CHANNELS[0]]
            if not any(select.select([first.socket], [], [], _LOOK_UP_SECONDS)[0] for _ in rounds):
                return "the other hosts did not all join"
            refusal = first.receive(_GREETING_BYTES)
        except (OSError, ValueError) as error:
            trouble = excerpt(error)
            while links:
                links.popitem()[1].close()
            time.sleep(_LOOK_UP_SECONDS)
            continue
        if refusal:
            raise BadInputError(f"host 0 refused this host: {excerpt(refusal)}")
        return None
    return f"host 0 did not answer at {settings.coordinator} ({trouble})"
