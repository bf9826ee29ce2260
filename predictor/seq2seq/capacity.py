"""How many beams run at once, and how large their cache is."""

from typing import NamedTuple

from predictor.layers.seq2seq_lm import Seq2SeqLM
from predictor.seq2seq.config import GenerationConfig
from predictor.seq2seq.programs import blocks_for

_USUAL_ROWS, _MOST_ROWS = 64, 1024
_USUAL_CACHE_BYTES = 1 << 30
_USUAL_SOURCE_BLOCKS = 2


class Capacity(NamedTuple):
    rows: int
    """The most beams in a step."""
    blocks: int

    @classmethod
    def of(
        cls,
        model: Seq2SeqLM,
        config: GenerationConfig,
        dtype: str,
        cache_mib: float | None,
        rows: int | None,
    ) -> "Capacity":
        """The usual cache holds a full batch, within a bound, and always the longest request."""
        beams, block_bytes = config.num_beams, model.block_bytes(dtype)
        rows = max(min(rows or _USUAL_ROWS, _MOST_ROWS), beams)
        source, answer = blocks_for(model.max_source_positions), blocks_for(model.max_positions)
        longest = usual = source + beams * answer
        if not model.num_mel_bins:
            usual = _USUAL_SOURCE_BLOCKS + beams * min(blocks_for(config.max_tokens), answer)
        blocks = max(min(rows // beams * usual, _USUAL_CACHE_BYTES // block_bytes), longest)
        if cache_mib:
            blocks = max(int(cache_mib * 2**20) // block_bytes, 1)
        if model.num_mel_bins:
            # Every recording takes the same room, so no larger step would ever be run.
            rows = min(rows, max(blocks // longest, 1) * beams)
        return cls(rows, blocks)

    @property
    def step_sizes(self) -> list[int]:
        """The numbers of rows that steps are compiled for."""
        return sorted({min(2**power, self.rows) for power in (0, *range(2, 11))})
