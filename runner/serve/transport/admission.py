"""Keeps the event loop's passes short, so that it always answers probes and sees callers leave.

Parsing is the loop's one costly job. Once a pass has spent its share of time on parsing, further
bodies wait in a bounded queue. Beyond that bound, requests are refused unread.
"""

import asyncio
import collections
import time

from predictor.batching import OverloadedError

_SECONDS_IN_A_PASS = 0.01
_LEAST_WAITING_BYTES = 64 << 20
_FLOOD_CONNECTIONS = 256
_FLOOD_BYTES = 4 << 20
_FLOOD_SECONDS = 0.02
# Bodies that are still arriving may hold this many times the limit of one, up to a point.
_BODIES_IN_TRANSIT = 16
_BYTES_IN_TRANSIT = 2 << 30


class BodyBudget:
    """Bounds the memory of bodies that are still arriving, and detects a flood of them.

    A thousand large bodies can arrive in one pass of the loop, before any request can be refused,
    and allocating them alone takes a second. A few callers cannot cause such a flood.
    """

    def __init__(self, largest_body: int) -> None:
        self._room = max(min(_BODIES_IN_TRANSIT * largest_body, _BYTES_IN_TRANSIT), largest_body)
        self._bytes = 0
        self._began = 0.0

    def is_flooded(self, connections: int) -> bool:
        return (
            self._bytes > _FLOOD_BYTES
            and connections > _FLOOD_CONNECTIONS
            and time.monotonic() - self._began > _FLOOD_SECONDS
        )

    def takes(self, size: int) -> bool:
        """Counts a piece of a body until it `has_arrived`. False if there is no room for it."""
        if not self._bytes:
            self._began = time.monotonic()
            asyncio.get_running_loop().call_soon(self._next_pass)
        self._bytes += size
        self._room -= size
        return self._room >= 0

    def has_arrived(self, size: int) -> None:
        self._room += size

    def _next_pass(self) -> None:
        self._bytes = 0


class Admission:
    """The queue of bodies that wait to be parsed. For the event loop only."""

    def __init__(self, largest_body: int, most_waiting: int) -> None:
        self._most_bytes = max(2 * largest_body, _LEAST_WAITING_BYTES)
        self._most_waiting = most_waiting
        self._waiting: collections.deque[tuple[asyncio.Future[None], int]] = collections.deque()
        self._bytes = 0
        self._pass_began: float | None = None
        self._at_once = 1

    def require_room(self, size: int) -> None:
        if len(self._waiting) >= self._most_waiting or self._bytes + size > self._most_bytes:
            raise OverloadedError(f"{len(self._waiting)} requests are waiting to be read")

    def may_go_now(self) -> bool:
        began = self._pass_began
        if began is None or self._waiting:
            return not self._waiting and self._has_time()
        return time.monotonic() - began < _SECONDS_IN_A_PASS

    async def turn(self, size: int) -> None:
        """Waits behind the other bodies. Raises OverloadedError."""
        self.require_room(size)
        place = self._waiting.append
        while True:
            waiter = asyncio.get_running_loop().create_future()
            place((waiter, size))
            self._bytes += size
            self._has_time()
            await waiter
            if self._has_time():
                return
            # The bodies that were woken before this one used up the pass.
            self._at_once, place = max(self._at_once - 1, 1), self._waiting.appendleft

    def _has_time(self) -> bool:
        now = time.monotonic()
        if self._pass_began is None:
            self._pass_began = now
            asyncio.get_running_loop().call_soon(self._next_pass)
        return now - self._pass_began < _SECONDS_IN_A_PASS

    def _next_pass(self) -> None:
        self._pass_began = None
        if not self._waiting:
            return
        for _ in range(min(self._at_once, len(self._waiting))):
            waiter, size = self._waiting.popleft()
            self._bytes -= size
            if not waiter.done():
                waiter.set_result(None)
        self._at_once = min(self._at_once + 4, self._most_waiting)
        # Start another pass even if all of those were cancelled, so that the rest are woken.
        asyncio.get_running_loop().call_soon(self._has_time)
