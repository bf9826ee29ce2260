"""Answers under a JSON schema beside free ones, from SmolLM2-135M in float32 with no guesses."""

import time
from collections.abc import Iterator

from benchmarks.harness import Result, interleaved
from benchmarks.peers.language import SMOL
from predictor.generation.requests import Request
from predictor.models.hugging_face import hub
from predictor.text.grammar import json_grammar
from tests.language.support import Running, running

TOKENS, ROUNDS = 64, 5


def records(**fields: dict) -> dict:
    """So many that every answer is cut off, and has as many tokens as a free one."""
    closed = {"required": list(fields), "additionalProperties": False}
    record = {"type": "object", "properties": fields, **closed}
    return {"type": "array", "items": record, "minItems": TOKENS}


LOOSE = records(name={"type": "string"}, story={"type": "string"})
RIGID = records(
    is_a_returning_customer={"type": "boolean"},
    preferred_delivery_method={"enum": ["collection in person", "standard post"]},
    number_of_items_ordered={"type": "integer", "minimum": 1, "maximum": 9},
)


def compared(engine: Running, work: str, schema: dict, streams: int) -> Result:
    prompts = [engine.tokenizer.encode(f"Customer {n}, in JSON:\n") for n in range(streams)]

    def rate(grammar: str | None) -> float:
        began = time.perf_counter()
        found = engine.complete(*(Request(each, TOKENS, grammar=grammar) for each in prompts))
        return sum(len(each.tokens) for each in found) / (time.perf_counter() - began)

    grammar = json_grammar(schema)
    # The first grammar of a checkpoint also indexes its vocabulary.
    engine.complete(Request(prompts[0], 1, grammar=grammar))
    samples = interleaved(ROUNDS, lambda: rate(grammar), lambda: rate(None))
    return Result(f"{work}, {streams} at once", "free text", "tokens/s", *samples, True)


def measure() -> Iterator[Result]:
    with running(hub.fetch(SMOL), streams=32, cache_mib=256, draft_tokens=0) as engine:
        yield compared(engine, "A schema of free strings", LOOSE, 16)
        yield compared(engine, "A rigid schema", RIGID, 16)
        yield compared(engine, "A rigid schema", RIGID, 1)
