"""Memory in huge pages, for what a CPU reads from end to end at every step."""

import contextlib
import ctypes
import mmap
from collections.abc import Sequence

import numpy as np

# XLA's CPU client uses an array in place only if it starts at a multiple of this.
_ALIGNMENT = 64
_MADV_COLLAPSE = 25


def gather_into_huge_pages(address: int, size: int) -> None:
    """Advice on memory that is XLA's own. A kernel before 6.1 refuses it, and nothing changes."""
    skipped = -address % mmap.PAGESIZE
    length = max(size - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(
        ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), _MADV_COLLAPSE
    )


class Arena:
    """Its memory goes back to the system with the last array in it."""

    def __init__(self, size: int, arrays: int) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        try:
            self._memory = mmap.mmap(-1, size + arrays * _ALIGNMENT, flags)
        except OSError as error:
            raise MemoryError(f"there is no room for {size:,} bytes of weights") from error
        # A kernel without huge pages refuses the advice.
        with contextlib.suppress(OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._used = 0

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        array = np.ndarray(shape, dtype, self._memory, self._used)
        self._used += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        return array
