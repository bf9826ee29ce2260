"""Adapters on every linear layer of SmolLM2: their speed, their memory, and their first answer."""

import functools
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path

import numpy as np
import psutil
import safetensors.numpy

from benchmarks.harness import Result, interleaved
from benchmarks.language.rates import RATE
from benchmarks.peers.language import new_prompt
from predictor.checkpoints.layouts.tensors import model_tensors
from predictor.generation.generator import Generator
from predictor.generation.requests import Request
from predictor.models.hugging_face import hub
from tests.language.adapters import restored
from tests.language.support import running
from tests.processes import PATIENCE
from tests.runner.serve.servers import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, AT_ONCE, LOADED = 8, 8, 50
PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 32, 48, 3
CACHE_MIB = 64


def stage(base: str, run: Path, step: int) -> Path:
    """A random adapter, under a hidden name."""
    random, tensors = np.random.default_rng(step), {}
    for name, weight in model_tensors(base).items():
        if name.endswith("_proj.weight"):
            module, (outputs, inputs) = name.removesuffix(".weight"), weight.shape
            for factor, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                values = 0.01 * random.standard_normal(shape, np.float32)
                tensors[f"base_model.model.{module}.lora_{factor}.weight"] = values
    (folder := run / f".checkpoint-{step}").mkdir()
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "base_model_name_or_path": base, "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "trainer_state.json").write_text("{}")
    return folder


def land(staged: Path) -> Path:
    return staged.rename(staged.with_name(staged.name.removeprefix(".")))


def throughput(generators: Sequence[Generator]) -> float:
    """Of one request to each, with the time that their prompts take."""
    began = time.perf_counter()
    asked = [
        each.submit([Request(new_prompt(PROMPT_TOKENS), NEW_TOKENS)])[0] for each in generators
    ]
    futures.wait([each.ended for each in asked], PATIENCE)
    return sum(len(each.tokens) for each in asked) / (time.perf_counter() - began)


def measure() -> Iterator[Result]:
    base = hub.fetch(MODEL)
    with tempfile.TemporaryDirectory() as directory:
        run = Path(directory)
        folders = [land(stage(base, run, step)) for step in range(1, AT_ONCE + 1)]
        settings = {"streams": AT_ONCE, "cache_mib": CACHE_MIB, "draft_tokens": 0}
        with running(base, **settings) as plain, running(folders[0], **settings) as adapted:
            adapters = [restored(adapted, folder) for folder in folders]
            contenders = adapters, [plain] * AT_ONCE
            found = interleaved(ROUNDS, *(functools.partial(throughput, c) for c in contenders))
            work = f"SmolLM2, {AT_ONCE} streams, each with an adapter of rank {RANK}"
            yield Result(work, "the base alone", RATE, *found, True)

            before = psutil.Process().memory_info().rss
            adapters += [restored(adapted, folders[n % AT_ONCE]) for n in range(LOADED)]
            growth = psutil.Process().memory_info().rss - before
            size = LOADED * (folders[0] / "adapter_model.safetensors").stat().st_size
            work = f"SmolLM2, the memory of {LOADED} adapters"
            yield Result(work, "their files", "MB", [growth / 1e6], [size / 1e6])
            # The engine is still open, so the server has its compiled programs.
            times = list(landings(base, run))
            yield Result(
                "SmolLM2, from an adapter's landing to its answer", "the goal", "s", times, [1]
            )


def landings(base: str, run: Path) -> Iterator[float]:
    flags = f"--ckpt_dir={run}", f"--batch_size={AT_ONCE}", f"--cache_mib={CACHE_MIB}"
    with serving(*flags) as server:

        def seconds_until_it_answers(step: int) -> float:
            began, asked = time.perf_counter(), {"model": f"default@{step}", "max_tokens": 1}
            while server.post(asked | {"prompt": "Hello"}, "/v1/completions")[0] != 200:
                assert time.perf_counter() - began < PATIENCE
                time.sleep(0.02)
            return time.perf_counter() - began

        # The oldest is loaded last.
        seconds_until_it_answers(1)
        for step in range(AT_ONCE + 1, AT_ONCE + 1 + ROUNDS):
            land(stage(base, run, step))
            yield seconds_until_it_answers(step)
