"""REST under wrk, with the model and the event loop in turns and side by side.

Both ways are forced, whatever the number of cores, so this shows where turns stop paying.
"""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf1

from benchmarks import serve
from benchmarks.harness import Result, interleaved
from tests.predictor.graphs import checkpoint
from tests.processes import wait_for
from tests.runner.serve.servers import new_run, serving_process

ROUNDS = 5
WIDTH = serve.WIDTHS[0]


def _one_small_weight(copies: int, products: int) -> tuple[dict, dict]:
    x = tf1.placeholder(tf1.float32, [None, WIDTH], name="x")
    w = tf1.get_variable("w", [WIDTH, WIDTH], use_resource=True)
    hidden = tf1.reshape(tf1.tile(x, [1, copies]), [-1, WIDTH])
    for _ in range(products):
        hidden = tf1.nn.relu(tf1.matmul(hidden, w))
    means = tf1.reduce_mean(tf1.reshape(hidden, [-1, copies, WIDTH]), 1)
    return {"logits": means[:, :10]}, {"x": x}


def measure() -> Iterator[Result]:
    small = {"w": np.random.default_rng(0).standard_normal((WIDTH, WIDTH), "f") / 6}
    models = {
        "The MLP": (serve.mlp, serve.mlp_weights(0)),
        "One small layer": (functools.partial(_one_small_weight, 1, 1), small),
        "Much arithmetic on 16 kB of weights": (
            functools.partial(_one_small_weight, 256, 8),
            small,
        ),
    }
    for name, (build, weights) in models.items():
        with contextlib.ExitStack() as stack:
            run = new_run(Path(stack.enter_context(tempfile.TemporaryDirectory())), graph=build)
            checkpoint(run / "train" / "ckpt-00000000", weights)
            script = serve.write_script(run)
            # The tests' servers look for checkpoints more often than a user's.
            flags = f"--ckpt_dir={run}", "--file_system_poll_wait_seconds=0.1"
            urls = [
                stack.enter_context(serving_process(*flags, way)).url
                for way in ("--take_turns", "--notake_turns")
            ]
            np.testing.assert_array_equal(
                *(wait_for(functools.partial(serve.ask, u)) for u in urls)
            )
            for url in urls:
                serve.put_load(script, url, 64, 1)
            for connections in (8, 64):
                loads = (functools.partial(serve.put_load, script, u, connections, 1) for u in urls)
                ours, theirs = (
                    [load.rate for load in each] for each in interleaved(ROUNDS, *loads)
                )
                work = f"{name}, {connections} connections"
                yield Result(work, "Side by side", "requests/s", ours, theirs, True)
