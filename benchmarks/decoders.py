"""Gemma 3, Phi-3, Mixtral and Qwen3-MoE on a file of examples, in turns with transformers.

The weights are random and in float32, and the tokenizer is that of SmolLM2.
"""

import dataclasses
import functools
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result
from benchmarks.language import scoring
from benchmarks.peers import language as peers
from predictor.models.hugging_face import hub

# A round is short, so it takes several for the median to leave out each side's slow first one.
EXAMPLES, ROUNDS = 32, 7
SIZES = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "head_dim": 64}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 4096}
FAMILIES = {
    "Gemma 3": {"model_type": "gemma3_text", "sliding_window_pattern": 4},
    "Phi-3": {"model_type": "phi3"},
    "Mixtral, 2 of 8 experts": {"model_type": "mixtral"},
    "Qwen3-MoE, 8 of 64 experts": {"model_type": "qwen3_moe", "num_experts": 64}
    | {"moe_intermediate_size": 256},
}
WORKS = [("the loss", "loss", "loss"), ("answers", "exact_match", "answers")]


def measure() -> Iterator[Result]:
    lines = [f"{json.dumps(row)}\n" for row in itertools.islice(scoring.rows(), EXAMPLES)]
    tokenizer = hub.fetch(peers.SMOL, with_weights=False)
    with tempfile.TemporaryDirectory() as scratch:
        with peers.script("random_decoders.py", scratch, tokenizer) as save:
            folders = {title: save(SIZES | config) for title, config in FAMILIES.items()}
        for title, folder in folders.items():
            (examples := Path(f"{folder}-runs", "dev.jsonl")).parent.mkdir()
            examples.write_text("".join(lines))
            with peers.script("batched_scoring.py", folder, examples, scoring.MAX_TOKENS) as peer:
                for work, metric, question in WORKS:
                    theirs = functools.partial(peer, question)
                    result = scoring.compared(work, metric, folder, examples, theirs, ROUNDS)
                    yield dataclasses.replace(
                        result, work=f"{title}: {work} of {EXAMPLES} short examples"
                    )
