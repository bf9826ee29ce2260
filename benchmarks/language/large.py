"""Random weights in the shape of Llama 3.2 1B, in turns with llama.cpp at the same width."""

import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks.harness import Result, interleaved
from benchmarks.language.rates import RATE, decode_rate, prompt_rate, streams_in_words
from benchmarks.peers import language as peers
from predictor.layers.causal_lm import CausalLM
from tests.language.support import model_at, running

CONFIG = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
PROMPT_TOKENS, NEW_TOKENS = 16, 16
ROUNDS_BY_STREAMS = {1: 11, 16: 5}
ROUNDS_BY_PROMPT = {1500: 2, 8000: 1}


def random_weights(model: CausalLM) -> Iterator[tuple[str, np.ndarray]]:
    """Every layer gets the same values, which are quick to make. Each has its own copy of them."""

    @functools.cache
    def of(shape: tuple[int, ...], neutral: float) -> np.ndarray:
        values = np.random.default_rng(0).standard_normal(shape, np.float32)
        return (values * shape[-1] ** -0.5 + neutral).astype(ml_dtypes.bfloat16)

    return ((name, of(each.shape, each.neutral)) for name, each in model.all_parameters.items())


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        for dtype in ("bfloat16", "int8"):
            yield from of_one_width(folder, dtype)


def of_one_width(folder: str, dtype: str) -> Iterator[Result]:
    gguf, weights = peers.random_gguf(folder, dtype), random_weights(model_at(folder).architecture)
    with running(folder, None, cache_mib=None, given=weights, dtype=dtype, draft_tokens=0) as ours:
        for streams, rounds in ROUNDS_BY_STREAMS.items():
            sizes = streams, PROMPT_TOKENS, NEW_TOKENS
            found = interleaved(
                rounds,
                functools.partial(decode_rate, ours, *sizes),
                functools.partial(peers.llama_cpp_decode, gguf, *sizes),
            )
            work = f"1B, decode, {dtype}, {streams_in_words(streams)}"
            yield Result(work, "llama.cpp", RATE, *found, True)
        for tokens, rounds in ROUNDS_BY_PROMPT.items():
            found = interleaved(
                rounds,
                functools.partial(prompt_rate, ours, tokens),
                functools.partial(peers.llama_cpp_prompt, gguf, tokens),
            )
            yield Result(f"1B, a prompt of {tokens:,}, {dtype}", "llama.cpp", RATE, *found, True)
