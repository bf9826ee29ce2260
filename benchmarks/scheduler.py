"""The host's work for one step of many long streams. No model runs."""

import statistics
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Result
from predictor.backends.base import BLOCK_SIZE
from predictor.generation.capacity import Capacity
from predictor.generation.scheduler import Scheduler, Stream

AIM_MS = 1.0
STEPS, ROUNDS = 2 * BLOCK_SIZE, 5


def measure() -> Iterator[Result]:
    for streams, length in ((32, 256), (256, 2048), (256, 8192)):
        samples = [milliseconds_for_a_step(streams, length) for _ in range(ROUNDS)]
        work = f"Planning a step of {streams} streams of {length:,} tokens"
        yield Result(work, "The aim", "ms", samples, [AIM_MS])


def milliseconds_for_a_step(streams: int, length: int) -> float:
    """The mean over steps that include those in which every stream fills a block."""
    context = length + 4 * STEPS + streams * length // 4096
    blocks = streams * (context // BLOCK_SIZE + 2)
    scheduler = Scheduler(Capacity(blocks, context, streams, (1, streams, 8192)))
    for caller, prompt in enumerate(
        np.random.default_rng(0).integers(0, 50_000, (streams, length))
    ):
        scheduler.add(Stream(prompt.tolist(), 0, caller))

    def step() -> float:
        began = time.perf_counter()
        for rows in scheduler.plan().batches:
            for stream, start, tokens in rows:
                end = start + len(tokens)
                scheduler.advance(stream, end, [7] if end == len(stream.tokens) else [])
        return time.perf_counter() - began

    while len(scheduler.running) < streams or any(
        each.computed < length for each in scheduler.running
    ):
        step()
    seconds = statistics.fmean(step() for _ in range(STEPS))
    assert len(scheduler.running) == streams
    return 1000 * seconds
