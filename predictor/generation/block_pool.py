"""The blocks of the KV cache: how many streams use each, and which prefixes they hold."""

import array
import collections
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

MATCH_UNIT = 8
"""Part of a block is reused in runs of this many tokens. Fewer would not be worth a copy."""
_UNIT_BYTES = MATCH_UNIT * array.array("i").itemsize


class Prefix(NamedTuple):
    """What one block holds: its tokens, as computed by these weights after these earlier ones."""

    weights: int
    parent: bytes
    """The digest of the block before it, or for a first block that of the request's salt."""
    content: bytes
    group: int
    """The group of layers whose keys and values these are."""

    @classmethod
    def of(cls, weights: int, parent: bytes, tokens: Sequence[int], group: int) -> "Prefix":
        return cls(weights, parent, array.array("i", tokens).tobytes(), group)

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.parent + self.content).digest()

    @property
    def start(self) -> "Prefix":
        """What it has in common with every prefix that could lend it some tokens."""
        return self._replace(content=self.content[:_UNIT_BYTES])


class BlockPool:
    """A block that no stream refers to is free. It keeps its prefix until it is allocated again.

    Free blocks are allocated in this order: those that hold no prefix, and then those that were
    released the longest ago. Not thread-safe.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.references = [0] * size
        self.kept = 0
        """The number of free blocks that hold a prefix."""
        self._free = collections.OrderedDict.fromkeys(range(size))
        self._prefixes: dict[int, Prefix] = {}
        self._blocks_by_start: dict[Prefix, dict[bytes, int]] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        """A block with one reference and no prefix. One must be free."""
        block = next(iter(self._free))
        self.acquire(block)
        self._unname(block)
        return block

    def acquire(self, block: int) -> None:
        if not self.references[block]:
            del self._free[block]
            self.kept -= block in self._prefixes
        self.references[block] += 1

    def release(self, block: int) -> None:
        self.references[block] -= 1
        if not self.references[block]:
            self._free[block] = None
            self._free.move_to_end(block, last=block in self._prefixes)
            self.kept += block in self._prefixes

    def remember(self, block: int, prefix: Prefix) -> None:
        """Notes what a block in use holds. Nobody may write to the block afterwards."""
        if block not in self._prefixes and self.find(prefix) is None:
            self._prefixes[block] = prefix
            self._blocks_by_start.setdefault(prefix.start, {})[prefix.content] = block

    def find(self, prefix: Prefix) -> int | None:
        return self._blocks_by_start.get(prefix.start, {}).get(prefix.content)

    def longest_match(self, prefix: Prefix) -> tuple[int, int]:
        """The most of the prefix's first tokens that one block holds, and that block."""
        ends = range(_UNIT_BYTES, len(prefix.content) + 1, _UNIT_BYTES)
        starts = [prefix.content[:end] for end in ends]
        matches = (
            (MATCH_UNIT * sum(map(content.startswith, starts)), block)
            for content, block in self._blocks_by_start.get(prefix.start, {}).items()
        )
        return max(matches, default=(0, -1))

    def forget(self, weights: int) -> None:
        """Drops the prefixes that were computed with these weights."""
        for block in [block for block, each in self._prefixes.items() if each.weights == weights]:
            self._unname(block)
            if not self.references[block]:
                self._free.move_to_end(block, last=False)
                self.kept -= 1

    def _unname(self, block: int) -> None:
        if prefix := self._prefixes.pop(block, None):
            siblings = self._blocks_by_start[prefix.start]
            del siblings[prefix.content]
            if not siblings:
                del self._blocks_by_start[prefix.start]
