"""Packs texts of any lengths into batches of a few shapes, with several texts in a row.

A product costs the same for padding as for text, and attention costs each token the length of its
row. So each batch takes the shape in which the texts that are left waste the least.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_SMALL_LENGTHS = 32, 128
"""Of the batches of one row, which are for a lone request and for what is left at the end."""
_TOKENS_FOR_EACH_TEXT = 8
# Reading the weights once takes about as long as their products with this many tokens.
_COST_OF_A_BATCH = 32


class Shape(NamedTuple):
    rows: int
    length: int

    @property
    def texts_in_a_row(self) -> int:
        """The most. A classifier's last layer has an output for each, and for no other token."""
        return max(self.length // _TOKENS_FOR_EACH_TEXT, 1)


class Packed(NamedTuple):
    shape: Shape
    rows: list[list[int]]
    """The indices of the texts in each row, in their order there."""


def shapes_for(longest: int, tokens: int) -> list[Shape]:
    """Those to compile, for texts of up to `longest` tokens and batches of about `tokens`."""
    lengths = {min(each, longest) for each in (64, 128, 256, 384, *(512 << n for n in range(22)))}
    small = {Shape(1, min(length, longest)) for length in _SMALL_LENGTHS}
    return sorted(small | {Shape(max(round(tokens / each), 1), each) for each in lengths})


def pack(lengths: Sequence[int], shapes: Sequence[Shape], hidden_size: int) -> Iterator[Packed]:
    """Each text is in one batch. The longest go first, and shorter ones fill the gaps."""

    def cost(shape: Shape) -> float:
        return shape.rows * shape.length * (1 + shape.length / (3 * hidden_size)) + _COST_OF_A_BATCH

    left = sorted((length, index) for index, length in enumerate(lengths))
    while left:
        ways = [_filled(shape, left) for shape in shapes if shape.length >= left[-1][0]]
        packed, _, left = max(ways, key=lambda way: way[1] / cost(way[0].shape))
        yield packed


def _filled(
    shape: Shape, texts: list[tuple[int, int]]
) -> tuple[Packed, int, list[tuple[int, int]]]:
    """A batch, the tokens in it, and the texts that are left. `texts` are sorted by length."""
    left, rows, tokens = texts.copy(), [], 0
    for _ in range(shape.rows):
        row: list[int] = []
        room = shape.length
        while len(row) < shape.texts_in_a_row and (fit := bisect.bisect(left, (room + 1, -1))):
            length, index = left.pop(fit - 1)
            row.append(index)
            room -= length
        rows.append(row)
        tokens += shape.length - room
    return Packed(shape, rows), tokens, left
