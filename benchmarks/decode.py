"""`decoder --ckpt_dir` beside Lingvo's decoder, each as the process that a user would start.

All times are read from the score files, and every score and output is checked to be the same.
"""

import contextlib
import dataclasses
import functools
import os
import pickle
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.harness import Result, interleaved, peak_mb
from runner.demo import training
from tests import runs
from tests.processes import Process, wait_for

PEER = "Lingvo's decoder"
ROUNDS = 3
IDLE_SECONDS = 60
_UNFINISHED = "train.max_steps:1000000"


@dataclasses.dataclass(frozen=True)
class Sample:
    to_first_score: float
    per_further_checkpoint: float
    peak_mb: float
    results: list


def save(source: Path, log_dir: Path, step: int) -> Path:
    """Saves the weights at `source` as `step`, and returns the index, which lands last."""
    reader = tf.train.load_checkpoint(str(source))
    weights = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    weights["global_step"] = np.int64(step)
    prefix = log_dir / "train" / f"ckpt-{step:08d}"
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(weights),
        shape_and_slices=[""] * len(weights),
        tensors=[tf.constant(value) for value in weights.values()],
    )
    return prefix.with_suffix(".index")


def announce(log_dir: Path) -> None:
    """Lists the checkpoints in the state file, where Lingvo's decoder looks for them."""
    prefixes = list(map(str, runs.checkpoints(log_dir)))
    tf.compat.v1.train.update_checkpoint_state(str(log_dir / "train"), prefixes[-1], prefixes)


@contextlib.contextmanager
def backlog(trained: Path, count: int) -> Iterator[Path]:
    sources = runs.checkpoints(trained)[1:]
    with tempfile.TemporaryDirectory() as name:
        log_dir = Path(name)
        (log_dir / "train").mkdir()
        for step in range(1, count + 1):
            save(sources[step % len(sources)], log_dir, step)
        announce(log_dir)
        yield log_dir


def ours(model: str, log_dir: Path, flags: Sequence[str] = (), override: str = "") -> Process:
    override = f"--model_params_override={_UNFINISHED};{override}"
    variables = [flag for flag in flags if not flag.startswith("-")]
    flags = [f"--model={model}", f"--ckpt_dir={log_dir}", override, *set(flags) - set(variables)]
    return Process(["env", *variables, *runs.DECODER, *flags])


def stock(model: str, log_dir: Path) -> Process:
    override = f"--model_params_override={_UNFINISHED};task.eval.decode_all_checkpoints:True"
    flags = "--run_locally=cpu", "--job=decoder_dev", f"--model={model}", f"--logdir={log_dir}"
    return Process([*runs.DECODER, "lingvo", *flags, override])


def scored_at(log_dir: Path, step: int, process: Process) -> float:
    directory = log_dir / "decoder_dev"
    score, listed = directory / f"score-{step:08d}.txt", directory / "processed_ckpts.txt"

    def is_done() -> bool:
        assert process.popen.poll() is None, process.output[-3000:]
        time.sleep(0.2)
        return score.exists() and listed.exists() and f"ckpt-{step:08d}" in listed.read_text()

    wait_for(is_done, timeout=900)
    return score.stat().st_mtime


def results(log_dir: Path) -> list:
    directory = log_dir / "decoder_dev"
    lines = [line for p in sorted(directory.glob("score-*")) for line in p.read_text().split("\n")]
    outputs = [pickle.loads(path.read_bytes()) for path in sorted(directory.glob("decoder_out_*"))]
    return [[line for line in lines if not line.startswith("examples/sec")], outputs]


def sample(start: Callable[[], Process], log_dir: Path, count: int) -> Sample:
    shutil.rmtree(log_dir / "decoder_dev", ignore_errors=True)
    os.sync()
    began = time.time()
    with start() as process:
        last, first = (scored_at(log_dir, step, process) for step in (count, 1))
        each = (last - first) / (count - 1)
        return Sample(first - began, each, peak_mb(process.popen.pid), results(log_dir))


def race(model: str, trained: Path, count: int, *our_flags: Sequence[str]) -> list[list[Sample]]:
    """The stock decoder's samples, then ours with each set of flags and variables."""
    with backlog(trained, count) as log_dir:
        starts = [functools.partial(stock, model, log_dir)]
        starts += [functools.partial(ours, model, log_dir, flags) for flags in our_flags]
        samples = interleaved(
            ROUNDS, *(functools.partial(sample, start, log_dir, count) for start in starts)
        )
    assert all(one.results == samples[0][0].results for its in samples for one in its)
    return samples


def row(work: str, field: str, unit: str, our: list[Sample], their: list[Sample]) -> Result:
    values = [[getattr(one, field) for one in side] for side in (our, their)]
    peaks = [statistics.median(one.peak_mb for one in side) for side in (our, their)]
    return Result(work, PEER, unit, *values, peak_mb=(peaks[0], peaks[1]))


def pickup() -> Result:
    """Both wait at once, since waiting takes no time from the other."""
    model = "case_image.Digits"
    trained = runs.trained(model)
    delays: list[list[float]] = [[], []]
    with contextlib.ExitStack() as stack:
        log_dirs = [stack.enter_context(backlog(trained, 1)) for _ in delays]
        started = ours(model, log_dirs[0]), stock(model, log_dirs[1])
        sides = list(zip(log_dirs, map(stack.enter_context, started), delays, strict=True))
        for log_dir, process, _ in sides:
            scored_at(log_dir, 1, process)
        for step in range(2, 2 + ROUNDS):
            time.sleep(IDLE_SECONDS)
            for log_dir, process, its_delays in sides:
                landed = save(runs.checkpoints(trained)[-1], log_dir, step).stat().st_mtime
                announce(log_dir)
                its_delays.append(scored_at(log_dir, step, process) - landed)
        assert results(log_dirs[0]) == results(log_dirs[1])
    return Result("A new checkpoint after a minute idle, from landing to score", PEER, "s", *delays)


def trained_demo() -> Path:
    return runs.cached("demo", "case_common", lambda path: runs.train(training.MODEL, path))


def measure() -> Iterator[Result]:
    each = "per_further_checkpoint", "s each"
    model, one_at_a_time = "case_mt.Transformer", ["--parallel_checkpoints=1"]
    theirs, default, single = race(model, runs.trained(model), 24, [], one_at_a_time)
    yield row(f"Backlog of 24 `{model}` checkpoints", *each, default, theirs)
    yield row("The same, one at a time", *each, single, theirs)
    yield row("Start to the first of those scores", "to_first_score", "s", default, theirs)
    yield row("Peak memory, one at a time", "peak_mb", "MB", single, theirs)

    model = "case_wide.Transformer"
    one_thread = "TF_NUM_INTRAOP_THREADS=1"
    theirs, default, split = race(model, runs.trained(model), 8, [], [one_thread])
    yield row("Backlog of 8 at width 256", *each, default, theirs)
    yield row(f"The same, with `{one_thread}`", *each, split, theirs)

    theirs, default = race(training.MODEL, trained_demo(), 24, [])
    yield row("Backlog of 24 of the demo's model", *each, default, theirs)
    yield pickup()
