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
from tests.predictor.graphs import checkpoint, inference_graph
from tests.processes import Daemon, wait_for

ROUNDS = 9
WIDTH = serve.WIDTHS[0]


def _one_small_weight(copies: int, products: int) -> tuple[dict, dict]:
    x = tf1.placeholder(tf1.float32, [None, WIDTH], name="x")
    w = tf1.get_variable("w", [WIDTH, WIDTH], use_resource=True)
    hidden = tf1.reshape(tf1.tile(x, [1, copies]), [-1, WIDTH])
    for _ in range(products):
        hidden = tf1.nn.relu(tf1.matmul(hidden, w))
    return {"logits": tf1.reduce_mean(tf1.reshape(hidden, [-1, copies, WIDTH]), 1)[:, :10]}, {
        "x": x
    }


@contextlib.contextmanager
def _server(run: Path, in_turns: bool) -> Iterator[str]:
    flags = (
        f"--ckpt_dir={run}",
        f"--inference_graph={run}/graph.pb",
        "--rest_api_port=0",
        "--port=0",
    )
    with Daemon("serve", f"--take_turns={in_turns}", *flags) as process:
        yield process.expect(r"REST at (\S+)")[1]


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
            run = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (run / "graph.pb").write_bytes(inference_graph(build).SerializeToString())
            checkpoint(run / "train" / "ckpt-00000000", weights)
            script = serve.write_script(run)
            urls = [stack.enter_context(_server(run, in_turns)) for in_turns in (True, False)]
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
