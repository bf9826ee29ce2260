"""Checks that this process has room for a model before the model is loaded.

Running out cannot be caught afterwards. The kernel kills a process that uses up its memory, and XLA
aborts one that uses up its memory mappings.
"""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from heartbeat.errors import OutOfMemoryError

# These are left for requests and their threads.
_SPARE_BYTES = 128 << 20
_SPARE_MAPPINGS = 2048
# A compiled program takes mappings for each of its kernels, and a session for each of its threads.
_MAPPINGS_OF_A_LOAD = 1024
_LONGEST_WAIT_SECONDS = 600.0
# A control group's limit, its usage, and the prefix of its totals in memory.stat, in v2 and in v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)

_reservations: dict[int, int] = {}
"""The bytes that each loading thread has reserved."""
_released = threading.Condition()


def free_memory(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The bytes that this process can still take, within the limits of its control groups."""
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    groups = [cgroups, cgroups / "memory"]
    with contextlib.suppress(OSError):
        own = Path(membership.read_text().partition("0::/")[2].partition("\n")[0])
        groups += [cgroups / each for each in (own, *own.parents)]
    for group in groups:
        for limit, usage, prefix in _CGROUP_FILES:
            # A group without a limit has no such files, or the word "max" in them.
            with contextlib.suppress(OSError, ValueError):
                left = int((group / limit).read_text()) - int((group / usage).read_text())
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                # The kernel drops cached files before it kills a process.
                cached = (stat.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                free = min(free, left + sum(map(int, cached)))
    return max(free, 0)


def mapping_limit() -> int:
    return int(Path("/proc/sys/vm/max_map_count").read_text())


def mappings_in_use() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")


@contextlib.contextmanager
def reserving(size: int, what: str) -> Iterator[None]:
    """Holds `size` bytes and some mappings for a block that loads `what`.

    Raises OutOfMemoryError if there is no room. Loads that run side by side must not count on the
    same room. How much the others have taken so far is not known, so a load that might not fit
    beside them waits for them to end. A block inside another is covered by the outer one.
    """
    if (thread := threading.get_ident()) in _reservations:
        yield
        return
    with _released:
        _released.wait_for(lambda: not (_reservations and _shortage(size)), _LONGEST_WAIT_SECONDS)
        if shortage := _shortage(size):
            raise OutOfMemoryError(f"there is no room for {what}: {shortage}")
        _reservations[thread] = size
    try:
        yield
    finally:
        with _released:
            del _reservations[thread]
            _released.notify_all()


def _shortage(size: int) -> str | None:
    """The text leaves out what is free just now, so that a repeated refusal is logged once."""
    if sum(_reservations.values()) + size + _SPARE_BYTES > free_memory():
        return f"less than {(size + _SPARE_BYTES) / 2**20:,.0f} MiB of memory is free"
    wanted = (len(_reservations) + 1) * _MAPPINGS_OF_A_LOAD + _SPARE_MAPPINGS
    if mappings_in_use() + wanted > (limit := mapping_limit()):
        return (
            f"this process has nearly all of the {limit:,} memory mappings that Linux allows; "
            "load fewer models, or raise vm.max_map_count with sysctl"
        )
    return None
