"""Shares an engine between a server's requests and the scoring that goes on behind them.

Each has a scheduler of its own, over one pool of blocks, and a step is all one's or the other's.
They seldom use the same weights, so a step of both would cost as much as two.
"""

from collections.abc import Sequence

from predictor.generation.block_pool import BlockPool
from predictor.generation.capacity import Capacity
from predictor.generation.scheduler import Scheduler, Step, Stream

# The background gets one step in this many while requests decode, and in any case one in the last.
_TURN_WHILE_DECODING = 16
_TURN_AT_THE_LATEST = 64
# A request that arrives waits for the step under way, so steps are short while requests are about.
_SHORT_STEP_TOKENS = 32
_SHORT_STEPS_AFTER_A_REQUEST = 64


class PriorityScheduler:
    """It is used as a `Scheduler` is, and acts as one while no stream `is_background`."""

    def __init__(self, capacity: Capacity, adapter_slots: int = 0) -> None:
        self._front = Scheduler(capacity, adapter_slots)
        self._back = Scheduler(capacity, adapter_slots)
        self._back.pool = self._front.pool
        self._steps_waited = 0
        self._short_steps_left = 0

    @property
    def pool(self) -> BlockPool:
        return self._front.pool

    @property
    def running(self) -> list[Stream]:
        return [*self._front.running, *self._back.running]

    @property
    def has_streams(self) -> bool:
        return self._front.has_streams or self._back.has_streams

    def add(self, stream: Stream, first: bool = False) -> None:
        self._of(stream).add(stream, first)

    def remove(self, stream: Stream) -> None:
        self._of(stream).remove(stream)

    def advance(self, stream: Stream, computed: int, new_tokens: Sequence[int] = ()) -> None:
        self._of(stream).advance(stream, computed, new_tokens)

    def clear_cache(self) -> None:
        self._back.clear_cache()
        self._front.clear_cache()
        self._back.pool = self._front.pool

    def plan(self) -> Step:
        front, back = self._front, self._back
        if not back.has_streams:
            return front.plan()
        if front.has_streams:
            self._short_steps_left = _SHORT_STEPS_AFTER_A_REQUEST
            self._steps_waited += 1
            if self._steps_waited < (
                _TURN_AT_THE_LATEST if front.is_reading else _TURN_WHILE_DECODING
            ):
                put_back = back.make_room(front.blocks_wanted)
                step = front.plan()
                return step._replace(put_back=put_back + step.put_back)
        self._steps_waited = 0
        if not self._short_steps_left:
            return back.plan()
        self._short_steps_left -= 1
        return back.plan(_SHORT_STEP_TOKENS)

    def _of(self, stream: Stream) -> Scheduler:
        return self._back if stream.is_background else self._front
