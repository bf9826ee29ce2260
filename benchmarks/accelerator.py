"""The engine on this machine's best device, against the floor that its memory's speed sets.

It needs JAX, but not TensorFlow, Lingvo or a checkpoint. $BENCH_SHAPE is one of `SHAPES`. On a GPU,
transformers is measured too if $TORCH_PYTHON, or else this Python, can run it there.
"""

import contextlib
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Result
from benchmarks.peers.plain_llama import PlainLlama
from heartbeat.monitor import Monitor
from predictor.backends.base import BLOCK_SIZE
from predictor.engines.pjrt import devices
from predictor.engines.pjrt.runtime import runtimes
from predictor.generation.completion import Completion
from predictor.generation.engine import GenerationEngine
from predictor.generation.generator import Supervision
from predictor.generation.requests import Request
from predictor.generation.settings import LanguageSettings
from predictor.models import families
from predictor.text.tokenizer import PromptSettings, Tokenizer, Vocabulary
from predictor.text.tokenizer_files import TokenizerFiles

_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)
SHAPES = {
    "8B": (4096, 14336, 32, 32, 8, 128256),
    "1B": (2048, 8192, 16, 32, 8, 128256),
    "small": (512, 1024, 2, 4, 2, 2000),
}
STREAMS, PROMPT, ANSWER, ROUNDS = 32, 128, 256, 3
# The mean error of a log-probability. With a wrong window or a layer too few it is over 0.3.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1, "int8": 0.2}
_PATIENCE = 3600
_READ_BYTES, _READS = 1 << 30, 10


def config_of(shape: str, **changes: Any) -> dict[str, Any]:
    usual = {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "max_position_embeddings": 8192}
    return {
        "model_type": "llama",
        **usual,
        **dict(zip(_SIZES, SHAPES[shape], strict=True)),
    } | changes


class RandomModel:
    """The engine on every chip of this host, and the reference, with the same weights."""

    def __init__(self, config: Mapping[str, Any], dtype: str, streams: int) -> None:
        self.dtype, self.reference = dtype, PlainLlama(config)
        self.model = model = families.from_config(config)
        self.runtime = runtimes(devices.platform(), 0, 1)[0]
        self.device = f"{len(self.runtime.devices)} x {self.runtime.devices[0].device_kind}"
        limits = [_PATIENCE] * 3
        supervision = Supervision(Monitor(), *limits, lambda error: None, math.inf)
        settings = LanguageSettings(dtype, draft_tokens=0)
        self.engine = GenerationEngine(model, self.runtime, settings, supervision, streams)
        self.engine.start()
        vocabulary = Vocabulary(model.vocab_size, None, model.vocab_size)
        tokenizer = Tokenizer(PromptSettings(), vocabulary, model.max_positions, TokenizerFiles())
        weights = (
            (name, each.join(*(self.reference.tensor(*pair) for pair in each.sources.items())))
            for name, each in model.all_parameters.items()
        )
        self._weights = self.engine.load(tokenizer, weights)
        self._random = np.random.default_rng(0)

    def close(self) -> None:
        self.engine.close()

    def prompt(self, length: int) -> list[int]:
        return self._random.integers(3, self.model.vocab_size, length).tolist()

    def complete(self, requests: Sequence[Request], on_token=lambda: None) -> list[Completion]:
        completions = self.engine.submit(self._weights, requests, on_token)
        for completion in completions:
            completion.ended.result(_PATIENCE)
        return completions

    def require_agreement(self, completion: Completion) -> None:
        """Of a completion whose whole prompt was scored, for the prompt and for the answer."""
        right = self.reference.logprobs([*completion.request.prompt, *completion.ids])
        errors = np.abs(
            [each.logprob for each in completion.prompt_tokens + completion.tokens] - right
        )
        for part in np.split(errors, [len(completion.prompt_tokens)]):
            assert part.mean() < TOLERANCES[self.dtype], f"log-probabilities are {part.mean()} off"

    def rate(self, streams: int) -> float:
        """Tokens a second, once the prompts are read and while every stream still runs."""
        times: list[float] = []
        requests = [Request(self.prompt(PROMPT), ANSWER) for _ in range(streams)]
        self.complete(requests, lambda: times.append(time.perf_counter()))
        first, last = (streams * ANSWER * quarters // 4 for quarters in (1, 3))
        return (last - first) / (times[last] - times[first])

    def bandwidth(self) -> float:
        """The bytes a second at which one chip sums a large array."""
        array = jax.device_put(np.ones((_READ_BYTES // 4096, 1024), "f"), self.runtime.devices[0])
        total = jax.jit(jnp.sum)
        total(array).block_until_ready()
        began = time.perf_counter()
        jax.block_until_ready([total(array) for _ in range(_READS)])
        return _READS * _READ_BYTES / (time.perf_counter() - began)

    def step_bytes(self, streams: int) -> float:
        """What each chip must read in one step: the weights but the embedding, and the cache."""
        model, chips = self.model, len(self.runtime.devices)
        weights = model.weight_bytes(self.dtype, chips)
        embedding = model.vocab_size * model.hidden_size * jnp.dtype(self.dtype).itemsize / chips
        blocks = streams * (PROMPT + ANSWER / 2) / BLOCK_SIZE
        return weights - embedding + blocks * model.block_bytes(self.dtype, chips)

    def against_the_floor(self, shape: str, streams: int) -> Result:
        """Its gain is the share of the floor that the engine reaches."""
        rates, bandwidth = [self.rate(streams) for _ in range(ROUNDS)], self.bandwidth()
        return Result(
            f"{shape} in {self.dtype} on {self.device}, {streams} at once",
            f"the memory-bandwidth floor, at {bandwidth / 1e9:,.0f} GB/s a chip",
            *("tokens/s", rates, [streams * bandwidth / self.step_bytes(streams)], True),
        )


def transformers_rates(device: str, config: Mapping[str, Any], streams: Sequence[int]) -> list:
    """Samples for each number of streams. Empty if torch has no such device."""
    python = os.environ.get("TORCH_PYTHON") or sys.executable
    script = Path(__file__).with_name("peers") / "gpu_generate.py"
    numbers = map(str, (PROMPT, ANSWER, ROUNDS, *streams))
    command = [python, script, device, json.dumps(config), *numbers]
    return json.loads(subprocess.check_output(command, timeout=_PATIENCE) or "[]")


def measure() -> Iterator[Result]:
    platform, counts = devices.platform(), (1, STREAMS)
    shape = os.environ.get("BENCH_SHAPE") or ("small" if platform == "cpu" else "8B")
    config = config_of(shape)
    # First, since the GPU may have no room for both.
    theirs = transformers_rates(platform, config, counts) if platform == "cuda" else []
    with contextlib.closing(RandomModel(config, "bfloat16", STREAMS)) as model:
        model.require_agreement(*model.complete([Request(model.prompt(70), 16, scored_from=1)]))
        results = [model.against_the_floor(shape, count) for count in counts]
    yield from results
    for ours, rates in zip(results, theirs, strict=False):
        yield Result(ours.work, "transformers", ours.unit, ours.ours, rates, True)
