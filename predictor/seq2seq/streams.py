"""The blocks of the cache that a request holds, and how its beams pass them on."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from predictor.backends.base import BLOCK_SIZE
from predictor.seq2seq.answers import Seq2SeqCompletion
from predictor.seq2seq.config import Ids
from predictor.seq2seq.programs import blocks_for, padded_length
from predictor.seq2seq.search import Source, Step


@dataclasses.dataclass
class Slot:
    """The blocks of one beam, and the tokens whose keys and values are in them."""

    blocks: list[int]
    tokens: Ids = ()


class Stream:
    """A request in the engine. It takes all the blocks that it can need when it starts."""

    def __init__(self, completion: Seq2SeqCompletion, loaded: Any) -> None:
        self.completion = completion
        self.loaded = loaded
        self.rows = completion.beam_count
        self._source_blocks = blocks_for(completion.source_length) if self.rows else 0
        self._beam_blocks = blocks_for(completion.max_length - 1)
        self.size = self._source_blocks + self.rows * self._beam_blocks
        self.blocks: list[int] = []
        self.slots: list[Slot] = []
        self.wanted: Source | Step | None = None
        """None before it starts and once it has ended."""
        self.has_stepped = False
        self._search = completion.run()

    @property
    def source_table(self) -> list[int]:
        return self.blocks[: self._source_blocks]

    def start(self) -> None:
        """Once it has been given its `blocks`."""
        starts = range(self._source_blocks, self.size, self._beam_blocks or 1)
        self.slots = [Slot(self.blocks[start : start + self._beam_blocks]) for start in starts]
        self.reply(None)

    def fail(self, error: Exception) -> None:
        self.wanted = None
        self.completion.end(error)

    def reply(self, found: Any) -> None:
        """Gives the search what it wanted, and ends the completion if the search has finished."""
        try:
            self.wanted = self._search.send(found)
        except StopIteration as finished:
            self.wanted = None
            self.completion.end(finished.value)
        if isinstance(self.wanted, Source):
            # What the decoder computed for another source is of no use.
            for slot in self.slots:
                slot.tokens = ()


def assign(slots: list[Slot], step: Step) -> list[tuple[int, int]]:
    """Reorders `slots` so that each beam of `step` has its parent's past. Gives the blocks to copy.

    A parent's first child keeps the slot. Each other child takes that of a beam which has ended,
    and needs a copy only from where the two differ.
    """
    spare = [slot for index, slot in enumerate(slots) if index not in step.parents]
    taken: list[Slot] = []
    copies: list[tuple[int, int]] = []
    for index, parent in enumerate(step.parents):
        slot = source = slots[parent]
        if parent in step.parents[:index]:
            slot = spare.pop()
            same = sum(itertools.takewhile(bool, map(operator.eq, slot.tokens, source.tokens)))
            differing = slice(same // BLOCK_SIZE, blocks_for(len(source.tokens)))
            copies += zip(source.blocks[differing], slot.blocks[differing], strict=True)
        taken.append(slot)
    for slot, tokens in zip(taken, step.beams, strict=True):
        slot.tokens = tokens
    slots[:] = taken + spare
    return copies


def packs_of(sources: Sequence[Source], pack_sizes: Sequence[int]) -> list[list[int]]:
    """The indices of the sources, in groups that are each encoded as one row.

    Short sources and their targets also fill the padding of long ones.
    """
    packs: list[list[int]] = []
    rooms: list[tuple[int, ...]] = []
    sizes = [(each.inputs.size, len(each.target)) for each in sources]
    for index in sorted(range(len(sources)), key=sizes.__getitem__, reverse=True):
        size = sizes[index]
        fits = (n for n, room in enumerate(rooms) if all(map(operator.le, size, room)))
        if sources[index].inputs.ndim > 1 or (number := next(fits, None)) is None:
            number = len(packs)
            packs.append([])
            rooms.append(tuple(padded_length(n, pack_sizes[-1:]) for n in size))
        packs[number].append(index)
        rooms[number] = tuple(map(operator.sub, rooms[number], size))
    return packs
