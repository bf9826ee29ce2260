"""The shapes to compile, and the packing of prompts into them. Pure functions."""

from collections.abc import Mapping, Sequence

import numpy as np

from predictor.generation.requests import Beam

_NARROWEST = 16
_MOST_WIDTHS = 4
# Compiling one more width costs about what this many batches save by it.
_BATCHES_FOR_A_WIDTH = 32


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def ladder(limit: int, beams: int) -> list[int]:
    """Widths that double up to `limit`. The search needs multiples of its number of beams."""
    widths = {limit, *(_NARROWEST << n for n in range(limit.bit_length()))}
    return sorted({_round_up(width, beams) for width in widths if width <= limit})


def widths_for(lengths: Mapping[int, int], limit: int, beams: int, batch_size: int) -> list[int]:
    """The widths that are worth compiling, given how many prompts there are of each length."""
    longest = max(lengths, default=1)
    # Rounding lets the next run find the program in the cache.
    widest = _round_up(min(_round_up(longest, _NARROWEST), limit), beams)
    widths: list[int] = []
    for width in ladder(widest, beams)[:-1]:
        narrower = widths[-1] if widths else 0
        prompts = sum(count for length, count in lengths.items() if narrower < length <= width)
        if prompts >= _BATCHES_FOR_A_WIDTH * batch_size:
            widths.append(width)
    return [*widths[1 - _MOST_WIDTHS :], widest]


def batch_size_for(prompts: int, least: int, most: int) -> int:
    """`least`, doubled for as long as there are prompts to fill it, up to `most`."""
    size = least
    while size * 2 <= min(most, prompts):
        size *= 2
    return size


def group(lengths: Sequence[int], batch_size: int, by_length: bool) -> list[Sequence[int]]:
    """The indices of the prompts in each batch."""
    order = list(range(len(lengths)))
    if by_length:
        # Longest first, so that the batch with empty rows is the cheapest.
        order.sort(key=lambda index: -lengths[index])
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


def pack(prompts: Sequence[Sequence[int]], batch_size: int, widths: Sequence[int]) -> list:
    """The ids, right-aligned in the narrowest width that holds them, and the lengths."""
    longest = max(map(len, prompts))
    width = min(width for width in widths if width >= longest)
    ids = np.zeros((batch_size, width), np.int32)
    lengths = np.ones(batch_size, np.int32)
    for row, prompt in enumerate(prompts):
        ids[row, width - len(prompt) :] = prompt
        lengths[row] = len(prompt)
    return [ids, lengths]


def unpack(prompts: Sequence[Sequence[int]], outputs: Sequence[np.ndarray]) -> list[list[Beam]]:
    """Each prompt's beams, best first. The model's own start with the prompt."""
    ids, lengths, scores = outputs
    return [
        [
            Beam(beam[len(prompt) : length].tolist(), float(score))
            for beam, length, score in zip(ids[row], lengths[row], scores[row], strict=True)
        ]
        for row, prompt in enumerate(prompts)
    ]
