"""How many checkpoints to decode side by side."""

from pathlib import Path

import psutil

from heartbeat.resources import free_memory
from heartbeat.threads import cores

_AT_MOST = 4


def affordable(core_count: int, free_bytes: int, bytes_each: int) -> int:
    """One for each core, so long as the extra ones take at most half of the free memory."""
    return max(1, min(core_count, _AT_MOST, 1 + free_bytes // 2 // max(bytes_each, 1)))


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def affordable_here(resident_before_decoding: int) -> int:
    """Call this after the first decode, whose peak shows how much memory one takes."""
    # `getrusage` would count the peak of the process that started this one.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    # The first decode will grow to its peak again, and swap is too slow to count on.
    free = min(free_memory() - (peak - resident_bytes()), psutil.virtual_memory().available)
    return affordable(cores(), free, peak - resident_before_decoding)
