"""The sizes that a model's programs are compiled for, and that the scheduler keeps within."""

import bisect
import dataclasses
import functools
import math

from heartbeat.errors import BadInputError
from predictor.backends.base import BLOCK_SIZE, Backend
from predictor.engines.pjrt.devices import DeviceMemory
from predictor.layers.causal_lm import CausalLM

_USUAL_CACHE_TOKENS = 16384
_USUAL_CACHE_BYTES = 4 << 30
_USUAL_STREAMS = 32
_MOST_DEFAULT_STREAMS = 256
_TOKENS_OF_A_USUAL_STREAM = 1024
# Each step uploads every stream's table of blocks, and the Pallas kernel keeps the tables in a
# chip's small scalar memory.
_MOST_TABLE_ENTRIES = 1 << 17
_WORKING_SHARE = 0.1
# A step of up to this many tokens waits for memory, so more tokens in it cost little.
_LARGEST_DRAFTING_SIZE = 16
# Logits are made for at least this many tokens at once when a prompt is scored.
_SCORED_AT_ONCE = 32


@dataclasses.dataclass(frozen=True)
class Capacity:
    blocks: int
    context: int
    """The most tokens in a prompt and its continuation."""
    streams: int
    """The most that run at once."""
    batch_sizes: tuple[int, ...]
    """In tokens, and rising. A batch is padded to the smallest that holds it."""
    windows: tuple[int | None, ...] = (None,)
    """For each group of layers, the most tokens that it attends to, or None for all."""

    @classmethod
    def of(
        cls,
        model: CausalLM,
        backend: Backend,
        chips: int,
        cache_mib: float | None = None,
        streams: int | None = None,
        memory: DeviceMemory | None = None,
    ) -> "Capacity":
        """With an accelerator's `memory`, the sizes that are not given grow to suit it."""
        block_bytes, windows = model.block_bytes(backend.dtype, chips), model.layer_groups.windows
        least = len(windows) * block_bytes
        usual = min(_USUAL_CACHE_TOKENS // BLOCK_SIZE * least, _USUAL_CACHE_BYTES)
        if memory:
            # In coarse steps, so that the next start finds its compiled programs on disk.
            room = cache_room(memory, model.weight_bytes(backend.dtype, chips))
            usual *= max(room // usual, 1)
        blocks = int(usual if cache_mib is None else cache_mib * 2**20) // block_bytes
        if blocks < len(windows):
            raise BadInputError(
                f"--cache_mib is too small: {BLOCK_SIZE} tokens take {least / 2**20:.3g} MiB"
            )
        context = min(model.max_positions, blocks * BLOCK_SIZE)
        streams = streams or (
            _streams_for(blocks // len(windows), context) if memory else _USUAL_STREAMS
        )
        # Two tokens cost as much as four.
        steps = [1, streams, *(4 << n for n in range(streams.bit_length()) if 4 << n < streams)]
        # However many streams take a step, as many tokens again are left for prompts.
        largest = max(backend.prompt_sizes[-1], 2 * streams)
        # An expert sees only a few of a batch's tokens, so it takes a larger one to keep it busy.
        for_experts = [2 * largest, 4 * largest] if model.num_experts else []
        sizes = tuple(sorted({*steps, *backend.prompt_sizes, largest, *for_experts}))
        whole = cls(blocks, context, streams, sizes, windows)
        longest = bisect.bisect(range(1, context + 1), blocks, key=whole.blocks_for)
        return dataclasses.replace(whole, context=longest)

    @property
    def tokens(self) -> int:
        """How many the cache holds for every layer, as it does for streams within their windows."""
        return self.blocks // len(self.windows) * BLOCK_SIZE

    def first_block_seen(self, group: int, position: int) -> int:
        """The first of a stream's blocks that a token at `position` attends to."""
        window = self.windows[group]
        return max(position - window + 1, 0) // BLOCK_SIZE if window else 0

    @property
    def table_width(self) -> int:
        """The blocks that a whole context spans."""
        return math.ceil(self.context / BLOCK_SIZE)

    @functools.cached_property
    def most_held(self) -> tuple[int, ...]:
        """For each group, the most blocks that one stream has at a time.

        A windowed group among others has room for its window and for one batch, wherever in a block
        those begin. A model's only group takes room for a whole prompt at once.
        """
        return tuple(
            min(math.ceil((window - 1 + self.batch_sizes[-1]) / BLOCK_SIZE) + 1, self.table_width)
            if window and len(self.windows) > 1
            else self.table_width
            for window in self.windows
        )

    def blocks_for(self, tokens: int) -> int:
        """The most blocks that a stream of that length has at a time, in all its groups."""
        return sum(min(math.ceil(tokens / BLOCK_SIZE), most) for most in self.most_held)

    @property
    def logit_sizes(self) -> tuple[int, ...]:
        """The numbers of tokens that logits are made for at once."""
        most = fit(min(max(self.streams, _SCORED_AT_ONCE), self.batch_sizes[-1]), self.batch_sizes)
        return self.batch_sizes[: self.batch_sizes.index(most) + 1]

    @property
    def drafting_size(self) -> int:
        """The most tokens in a step that checks drafts."""
        return max((size for size in self.batch_sizes if size <= _LARGEST_DRAFTING_SIZE), default=0)


def cache_room(memory: DeviceMemory, weight_bytes: int) -> int:
    """The bytes that a cache may take, beside the programs' work and the two checkpoints of a swap.

    Half of what is spare stays free for other models, and three quarters if a trainer may want it.
    """
    spare = int(memory.limit * (1 - _WORKING_SHARE)) - memory.in_use - 2 * weight_bytes
    return max(spare, 0) // (4 if memory.is_shared else 2)


def can_spare(memory: DeviceMemory, size: int) -> bool:
    """Whether `size` more bytes fit beside the programs' work, twice if a trainer may want room."""
    spare = memory.limit * (1 - _WORKING_SHARE) - memory.in_use
    return size * (2 if memory.is_shared else 1) <= spare


def _streams_for(blocks: int, context: int) -> int:
    """A power of two, since each size of step is compiled."""
    most = min(
        blocks * BLOCK_SIZE // _TOKENS_OF_A_USUAL_STREAM,
        _MOST_TABLE_ENTRIES // math.ceil(context / BLOCK_SIZE),
        _MOST_DEFAULT_STREAMS,
    )
    return 1 << (max(most, _USUAL_STREAMS).bit_length() - 1)


def fit(size: int, sizes: tuple[int, ...]) -> int:
    return next(each for each in sizes if each >= size)
