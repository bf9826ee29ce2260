"""`decoder generate` against Lingvo's `DecodeIds` in a plain session, on prompts of mixed length.

Each is a process of its own. The peer is given the narrowest width that holds the prompts. It runs
in the model's own batches, as Lingvo's decoder does, and again in batches as large as ours.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Result, interleaved, peak_mb
from tests import runs

MODEL = "case_gshard.Wide"
PROMPTS = 64
LONGEST = 48
ROUNDS = 3


def measure() -> Iterator[Result]:
    checkpoint = runs.cached("wide-weights", MODEL, lambda path: _child("weights", path)) / "ckpt-1"
    with tempfile.TemporaryDirectory() as scratch:
        prompts = Path(scratch, "prompts.txt")
        random = np.random.default_rng(0)
        lengths = random.integers(1, LONGEST, PROMPTS)
        prompts.write_text("".join(f"{_text(random.integers(2, 4000, n))}\n" for n in lengths))
        environment = {**os.environ, "XDG_CACHE_HOME": scratch}

        def ours() -> dict:
            return _child("ours", checkpoint, prompts, env=environment)

        cold = ours()
        warm, plain = interleaved(ROUNDS, ours, lambda: _child("plain", checkpoint, prompts, 0))
        large = [_child("plain", checkpoint, prompts, cold["batch_size"])]
    for other in (*warm, *plain, *large):
        assert other["rows"] == cold["rows"], "the ids differ"

    def result(work: str, peer: str, key: str, mine: list, theirs: list) -> Result:
        return Result(
            f"`generate`, {PROMPTS} prompts of mixed length on `{MODEL}`, {work}",
            peer,
            "s",
            [run[key] for run in mine],
            [run[key] for run in theirs],
            peak_mb=(max(r["peak_mb"] for r in mine), max(r["peak_mb"] for r in theirs)),
        )

    peer = "the plain TF graph"
    yield result("after start-up", peer, "decoding", warm, plain)
    yield result("after start-up", f"{peer}, in batches as large as ours", "decoding", warm, large)
    yield result("whole process", peer, "whole", warm, plain)
    yield result("whole process, empty compile cache", peer, "whole", [cold], plain)


def _text(ids) -> str:
    return " ".join(map(str, ids))


def _child(*arguments, env=None) -> dict:
    began = time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.generate", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=1800)
    assert done.returncode == 0, done.stderr[-4000:]
    return {**json.loads(done.stdout), "whole": time.perf_counter() - began}


def _weights(directory: str) -> dict:
    from tests.runner.generate.plain import save_random_weights

    save_random_weights(MODEL, f"{directory}/ckpt-1")
    return {}


def _plain(checkpoint: str, path: str, batch_size: str) -> dict:
    from tests.runner.generate.plain import PlainDecoder

    lines = Path(path).read_text().splitlines()
    prompts = [[0, *map(int, line.split())] for line in lines]
    decoder = PlainDecoder(MODEL, checkpoint, max(map(len, prompts)), int(batch_size))
    # Its first run optimises the graph, which is start-up.
    decoder.decode(prompts[:1])
    began = time.perf_counter()
    found = decoder.decode(prompts)
    seconds = time.perf_counter() - began
    rows = [f"{line}\t{_text(beams[0][0])}" for line, beams in zip(lines, found, strict=True)]
    return {"rows": rows, "decoding": seconds}


def _ours(checkpoint: str, path: str) -> dict:
    import io
    import threading

    from heartbeat.monitor import Monitor
    from predictor.models import ModelSpec
    from runner.generate.job import GenerateSettings, generate
    from runner.rows.writer import StreamRows

    output, monitor = io.BytesIO(), Monitor()
    settings = GenerateSettings(ModelSpec(MODEL), checkpoint, [path])
    generate(settings, StreamRows([output], "memory"), monitor, threading.Event())
    seconds, batches = (
        monitor.registry.get_sample_value(
            f"decoder_phase_duration_seconds_{part}", {"phase": "generate"}
        )
        for part in ("sum", "count")
    )
    rows = output.getvalue().decode().splitlines()
    return {"rows": rows, "decoding": seconds, "batch_size": round(len(rows) / batches)}


if __name__ == "__main__":
    import predictor  # noqa: F401  Makes Lingvo importable.

    report = {"weights": _weights, "plain": _plain, "ours": _ours}[sys.argv[1]](*sys.argv[2:])
    report["peak_mb"] = peak_mb()
    print(json.dumps(report), flush=True)
    os._exit(0)
