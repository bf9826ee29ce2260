"""Which sources are encoded in one row."""

import numpy as np
import pytest

from predictor.seq2seq.search import Source
from predictor.seq2seq.streams import packs_of


@pytest.mark.parametrize(
    "lengths, right",
    [
        ([(60, 0), (70, 0), (58, 0), (68, 0)], [[1, 2], [3, 0]]),
        ([(10, 100), (9, 29), (8, 28)], [[0, 2], [1]]),
        ([(300, 20), (85, 20), (84, 20)], [[0, 2], [1]]),
        ([(300, 200), (20, 57), (10, 56)], [[0, 2], [1]]),
    ],
    ids=["sources", "targets", "beside a long source", "beside a long target"],
)
def test_a_pack_is_filled_but_never_outgrows_its_padding(lengths, right):
    sources = [Source(np.zeros(source, int), (0,) * target) for source, target in lengths]
    assert packs_of(sources, (32, 128)) == right
