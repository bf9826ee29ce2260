"""Language models in each peer's own format, and the rates at which each runs them."""

import contextlib
import json
import math
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

import numpy as np

from heartbeat.threads import cores
from tests.runs import ROOT

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 128, 64
GGUF_TYPES = {"float32": "f32", "bfloat16": "bf16", "int8": "q8_0"}
_TOOLS = ROOT / ".cache" / "env-language" / "bin"
_LLAMA_CPP = ROOT / ".cache" / "llama.cpp"
_SECONDS = 900
_random = np.random.default_rng(0)


def new_prompt(length: int = PROMPT_TOKENS) -> list[int]:
    """No cache has seen it."""
    return _random.integers(100, 40000, length).tolist()


def rate(times: Sequence[float], streams: int) -> float:
    """Tokens a second, from the ends of steps in which every stream took part."""
    return streams * (len(times) - 1) / (times[-1] - times[0])


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=_SECONDS)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def smol_gguf(folder: str, dtype: str) -> Path:
    path = _LLAMA_CPP / f"smol-{dtype}.gguf"
    if not path.exists():
        converter = _TOOLS / "python", _LLAMA_CPP / "convert_hf_to_gguf.py"
        _run(*converter, folder, "--outtype", GGUF_TYPES[dtype], "--outfile", path)
    return path


def random_gguf(folder: str, dtype: str) -> Path:
    """Random weights in the shape of the folder's config, which are written to that folder."""
    path, script = Path(folder, f"{dtype}.gguf"), Path(__file__).with_name("random_gguf.py")
    _run(_TOOLS / "python", script, Path(folder, "config.json"), GGUF_TYPES[dtype], path)
    return path


def llama_cpp_decode(
    gguf: Path, streams: int, prompt_tokens: int = PROMPT_TOKENS, new_tokens: int = NEW_TOKENS
) -> float:
    return _llama_cpp(gguf, streams, prompt_tokens, new_tokens)["speed_tg"]


def llama_cpp_prompt(gguf: Path, tokens: int) -> float:
    return _llama_cpp(gguf, 1, tokens, 1)["speed_pp"]


def _llama_cpp(gguf: Path, streams: int, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
    """By its own benchmark, which samples nothing, with flash attention and a float16 cache."""
    context = streams * 256 * math.ceil((prompt_tokens + new_tokens) / 256)
    printed = _run(
        *(_LLAMA_CPP / "build" / "bin" / "llama-batched-bench", "-m", gguf, "-t", cores()),
        *("-c", context, "-npp", prompt_tokens, "-ntg", new_tokens, "-npl", streams),
        *("-fa", "on", "--output-format", "jsonl"),
    )
    return next(json.loads(line) for line in printed.splitlines() if line[:1] == "{")


@contextlib.contextmanager
def in_python(name: str, folder: str) -> Iterator[Callable[[int], float]]:
    if name == "ctranslate2":
        converted = ROOT / ".cache" / "smol-ctranslate2"
        if not converted.exists():
            converter = _TOOLS / "ct2-transformers-converter", "--quantization", "float32"
            _run(*converter, "--model", folder, "--output_dir", converted)
        folder = str(converted)
    with script("language_peers.py", name, folder) as peer:

        def decode(streams: int) -> float:
            return rate(peer([new_prompt() for _ in range(streams)]), streams)

        decode(1)
        yield decode


@contextlib.contextmanager
def script(name: str, *arguments: object) -> Iterator[Callable[[Any], Any]]:
    """A script of this folder, which answers each line of JSON with another.

    It runs in the peers' environment, and its last argument is the number of cores.
    """
    command = _TOOLS / "python", Path(__file__).with_name(name), *arguments, cores()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), text=True, **pipes) as peer:

        def ask(question: Any) -> Any:
            print(json.dumps(question), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        yield ask


def memory_bandwidth() -> float:
    """Bytes a second that all cores together can read: the best of some passes over 1 GiB."""
    parts = np.split(np.ones(2**28 // cores() * cores(), np.int32), cores())
    fastest = 0.0
    with futures.ThreadPoolExecutor(cores()) as pool:
        for read in (np.max, lambda part: part.view("f").reshape(-1, 1 << 14)[:, ::16].max()) * 4:
            began = time.perf_counter()
            list(pool.map(read, parts))
            fastest = max(fastest, 2**30 / (time.perf_counter() - began))
    return fastest
