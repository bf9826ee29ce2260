"""For each format: pickup and idle cost in a long run, against a short one, and peak memory."""

import functools
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import Result, peak_mb
from predictor.checkpoints import scores
from predictor.checkpoints.find import Finder
from predictor.checkpoints.layouts.recognise import recognise
from tests.processes import Daemon
from tests.runner.decode.scorers import support
from tests.runner.serve import servers

_SIZES = 10_000, 100
_ROUNDS = 5
_IDLE_SECONDS = 8
_SCORER = "import time\ndef score(checkpoint):\n    print('called', checkpoint.step, time.time())"


@functools.cache
def _contents() -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as directory:
        np.savez(archive := Path(directory, "a.npz"), w=1)
        prefix = servers.save(Path(directory, "train"), 1)
        found = {path.name.partition(".")[2]: path for path in prefix.parent.iterdir()}
        return {name: path.read_bytes() for name, path in {"zip": archive, **found}.items()}


def _files(layout: str, step: int) -> dict[str, bytes]:
    """The least that makes a whole checkpoint, in the order of writing."""
    known, data = _contents(), "data-00000-of-00001"
    header = json.dumps({"w": {"data_offsets": [0, 64]}}).encode()
    return {
        "TensorFlow": {f"ckpt-{step}.{data}": known[data], f"ckpt-{step}.index": known["index"]},
        "Keras": {f"epoch-{step}.keras": known["zip"]},
        "SavedModel": {
            f"{step}/variables/variables.data-00000-of-00001": b"x",
            f"{step}/saved_model.pb": b"x",
        },
        "Hugging Face": {
            f"checkpoint-{step}/model.safetensors": len(header).to_bytes(8, "little")
            + header
            + bytes(64),
            f"checkpoint-{step}/trainer_state.json": b"{}",
        },
        "Orbax": {
            f"{step}/default/d": b"x",
            f"{step}/_CHECKPOINT_METADATA": b'{"commit_timestamp_nsecs": 1}',
        },
        "A pattern": {f"model_{step}.npz": known["zip"]},
    }[layout]


def _write(run: Path, layout: str, step: int) -> None:
    for name, content in _files(layout, step).items():
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_bytes(content)


def _store_scores(directory: Path, fingerprints: dict[int, str | None]) -> None:
    directory.mkdir()
    for step, fingerprint in fingerprints.items():
        score = scores.Score(step, step, {"a": -step}, fingerprint)
        (directory / scores.record_file(step)).write_text(scores.record_text(score))
        (directory / scores.score_file(step)).write_text(f"a: {-step}")


def _idle_percent(pid: int) -> float:
    time.sleep(4)
    return psutil.Process(pid).cpu_percent(_IDLE_SECONDS)


def _decoder(layout: str, count: int) -> tuple[list[float], float]:
    """Seconds from each landing to the call of the scorer, and the idle share of a core."""
    with tempfile.TemporaryDirectory() as home:
        run, pattern = Path(home, "run"), support.PATTERN if layout == "A pattern" else ""
        for step in range(count):
            _write(run, layout, step)
        found = recognise(str(run), pattern)
        checkpoints = Finder(str(run), None, found).scan()
        _store_scores(run / "decoder_dev", {c.step: found.fingerprint(c) for c in checkpoints})
        scorer = support.scorer(Path(home), _SCORER + "\n    return {'a': 0}")
        flags = f"--ckpt_dir={run}", f"--scorer={scorer}", f"--checkpoint_pattern={pattern}"
        with Daemon(*flags, "--keep_best=1", "--best_metric=a") as daemon:
            delays = []
            for step in range(count, count + _ROUNDS + 1):
                _write(run, layout, step)
                landed = time.time()
                delays.append(float(daemon.expect(rf"called {step} (\S+)\n")[1]) - landed)
                daemon.expect(f"dev  step {step} ")
                time.sleep(1)
            return delays[1:], _idle_percent(daemon.popen.pid)


def _server(count: int) -> float:
    with tempfile.TemporaryDirectory() as home:
        run = servers.new_run(Path(home, "run"))
        for step in range(count):
            _write(run / "train", "TensorFlow", step)
        _store_scores(run / "decoder_dev", dict.fromkeys(range(count)))
        with Daemon("serve", f"--ckpt_dir={run}", "--follow=best:a", *servers.PORTS[:2]) as server:
            server.expect("label latest")
            return _idle_percent(server.popen.pid)


def _keras_peak(width: int) -> float:
    import keras

    layers = [keras.layers.Dense(width, use_bias=False) for _ in range(32)]
    with tempfile.TemporaryDirectory() as home:
        keras.Sequential([keras.Input([width]), *layers]).save(f"{home}/0.keras")
        for step in range(1, 6):
            shutil.copyfile(f"{home}/0.keras", f"{home}/{step}.keras")
        rows = support.write_rows(Path(home, "rows.jsonl"), [{"x": [0] * width, "target": 0}] * 8)
        with Daemon(f"--ckpt_dir={home}", f"--examples={rows}", "--metrics=accuracy") as daemon:
            daemon.expect("step 5 ")
            return peak_mb(daemon.popen.pid)


def measure() -> Iterator[Result]:
    names = "TensorFlow,Keras,SavedModel,Hugging Face,Orbax,A pattern"
    for layout in filter(None, os.environ.get("LAYOUTS", names).split(",")):
        (long, long_idle), (short, short_idle) = (_decoder(layout, count) for count in _SIZES)
        yield Result(f"{layout}: pickup among 10,000", "100", "s", long, short)
        yield Result(
            f"{layout}: idle among 10,000", "100", "% of a core", [long_idle], [short_idle]
        )
    yield Result("Idle server among 10,000", "100", "% of a core", *([_server(n)] for n in _SIZES))
    yield Result(
        "Peak, 537 MB of Keras weights", "8 kB", "MB", [_keras_peak(2048)], [_keras_peak(8)]
    )
