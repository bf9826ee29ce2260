"""How fast an engine in this process reads prompts and decodes."""

import time
from collections.abc import Sequence
from concurrent import futures

from benchmarks.peers import language as peers
from benchmarks.peers.language import NEW_TOKENS, PROMPT_TOKENS, new_prompt
from predictor.generation.completion import Completion
from predictor.generation.requests import Request
from tests.language.support import Running

RATE = "tokens/s"
_SECONDS = 1800


def streams_in_words(streams: int) -> str:
    return f"{streams} stream{'s' * (streams > 1)}"


def decode_rate(
    engine: Running, streams: int, prompt_tokens: int = PROMPT_TOKENS, new_tokens: int = NEW_TOKENS
) -> float:
    """From the step in which the last stream has read its prompt, until the first one ends."""
    times: list[float] = []
    others: list[Completion] = []

    def note_step() -> None:
        if len(others) == streams - 1 and all(each.tokens for each in others):
            times.append(time.perf_counter())

    first, *rest = (Request(new_prompt(prompt_tokens), new_tokens) for _ in range(streams))
    (leader,) = engine.submit([first], note_step)
    others += engine.submit(rest)
    futures.wait([each.ended for each in (leader, *others)], _SECONDS)
    return peers.rate(times, streams)


def first_token_seconds(engine: Running, prompt: Sequence[int]) -> float:
    began = time.perf_counter()
    engine.submit([Request(prompt, 1)])[0].ended.result(_SECONDS)
    return time.perf_counter() - began


def prompt_rate(engine: Running, tokens: int) -> float:
    return tokens / first_token_seconds(engine, new_prompt(tokens))
