"""How a language model is run a step at a time. Importing this loads no JAX."""

import dataclasses
import math

from heartbeat.errors import BadInputError
from predictor.language.architecture import BLOCK, DTYPES, Architecture

_USUAL_CACHE_TOKENS = 16384
_USUAL_CACHE_BYTES = 4 << 30
_USUAL_STREAMS = 32
_CHUNKS = (8, 32, 64, 128)
_ACCELERATOR_CHUNKS = (8, 128, 512)
MOST_DRAFTED = _CHUNKS[0] - 1


@dataclasses.dataclass(frozen=True)
class Capacity:
    """What the programs are compiled for, and the scheduler keeps within."""

    blocks: int
    context: int
    """The most tokens in a prompt and its continuation."""
    rows: tuple[int, ...]
    """The sizes of a step, rising. The last is the most streams at once."""
    chunks: tuple[int, ...]
    """The sizes of a piece of a prompt, rising."""

    @property
    def table_width(self) -> int:
        return math.ceil(self.context / BLOCK)


@dataclasses.dataclass(frozen=True)
class LanguageSettings:
    dtype: str = "float32"
    cache_mib: float | None = None
    """On each chip. None: room for 16,384 tokens, within 4 GiB."""
    draft_tokens: int = MOST_DRAFTED

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise BadInputError(f"--dtype is one of {', '.join(DTYPES)}")
        if not 0 <= self.draft_tokens <= MOST_DRAFTED:
            raise BadInputError(f"--draft_tokens is from 0 to {MOST_DRAFTED}")

    def require_unused(self, reason: str) -> None:
        """For a model that does not run a step at a time, which would ignore these settings."""
        for field in dataclasses.fields(self):
            if getattr(self, field.name) != field.default:
                raise BadInputError(f"--{field.name} is for the language engine, and {reason}")

    def capacity(
        self, architecture: Architecture, platform: str, chips: int, streams: int | None = None
    ) -> Capacity:
        block_bytes = architecture.block_bytes(self.dtype, chips)
        usual = min(_USUAL_CACHE_TOKENS // BLOCK * block_bytes, _USUAL_CACHE_BYTES)
        blocks = int(usual if self.cache_mib is None else self.cache_mib * 2**20) // block_bytes
        if blocks < 1:
            raise BadInputError(
                f"--cache_mib is too small: {BLOCK} tokens take {block_bytes / 2**20:.3g} MiB"
            )
        most = streams or _USUAL_STREAMS
        # Two rows cost as much as four.
        rows = {1, most, *(4 << n for n in range(most.bit_length()) if 4 << n < most)}
        return Capacity(
            blocks,
            min(architecture.context, blocks * BLOCK),
            tuple(sorted(rows)),
            _CHUNKS if platform == "cpu" else _ACCELERATOR_CHUNKS,
        )
