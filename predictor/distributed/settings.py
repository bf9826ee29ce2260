"""Which hosts make up a group, as flags or a Cloud TPU slice say."""

import dataclasses
from collections.abc import Callable, Mapping

from heartbeat.errors import BadInputError, excerpt

MOST_HOSTS = 256
SLICE_PORT = 8482
"""The coordinator's port on a slice that describes itself."""


@dataclasses.dataclass(frozen=True)
class GroupSettings:
    coordinator: str
    """HOST:PORT of host 0. It listens there and on the next port, which is JAX's."""
    num_hosts: int
    host_index: int

    def __post_init__(self) -> None:
        host, _, port = self.coordinator.rpartition(":")
        if not (host.strip("[]") and port.isdecimal() and 0 < int(port) < 65535):
            raise BadInputError(
                f"--coordinator is HOST:PORT, with a port from 1 to 65534, "
                f"and not '{excerpt(self.coordinator, 80)}'"
            )
        if not 0 <= self.host_index < self.num_hosts:
            raise BadInputError(f"--host_index is from 0 to {self.num_hosts - 1}")

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = self.coordinator.rpartition(":")
        return host.strip("[]"), int(port)


def group_settings(
    coordinator: str,
    num_hosts: int | None,
    host_index: int | None,
    of_slice: Callable[[], GroupSettings | None],
) -> GroupSettings | None:
    """The flags, with the slice's values for those that are left out. None for a host alone."""
    if num_hosts == 1 and not host_index:
        return None
    given = {"coordinator": coordinator or None, "num_hosts": num_hosts, "host_index": host_index}
    given = {name: value for name, value in given.items() if value is not None}
    if len(given) == len(dataclasses.fields(GroupSettings)):
        return GroupSettings(**given)  # type: ignore[arg-type]
    if found := of_slice():
        return dataclasses.replace(found, **given)  # type: ignore[arg-type]
    if given:
        raise BadInputError(
            "--coordinator, --num_hosts and --host_index go together, except on a Cloud TPU slice"
        )
    return None


def slice_settings(
    environment: Mapping[str, str], metadata: Callable[[str], str]
) -> GroupSettings | None:
    """What a host of a Cloud TPU slice is told. None if the slice has no other host.

    GKE sets variables. A TPU VM has attributes, for which `metadata` gives "" if they are absent.
    """
    if hosts := environment.get("TPU_WORKER_HOSTNAMES"):
        names, index = hosts.split(","), environment.get("TPU_WORKER_ID", "")
    elif "TPU_SKIP_MDS_QUERY" in environment:
        return None
    else:
        # Each is an address, or NAME:NUMBER:ADDRESS.
        endpoints = metadata("worker-network-endpoints").split(",")
        names = [each.rpartition(":")[2] for each in endpoints]
        index = metadata("agent-worker-number") if len(names) > 1 else ""
    if len(names) == 1:
        return None
    if not index.strip().isdecimal():
        raise BadInputError(
            f"this TPU slice has {len(names)} hosts, and does not say which one this is; "
            "pass --coordinator, --num_hosts and --host_index"
        )
    return GroupSettings(f"{names[0].strip()}:{SLICE_PORT}", len(names), int(index))
