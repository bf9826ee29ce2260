"""REST under wrk, on a 64 -> 9 x 1024 -> 10 MLP: against LitServe and Flask, and across swaps.

It needs wrk, and the peers that `make bench-peers` installs.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil
import tensorflow.compat.v1 as tf1
from google.protobuf import text_format

from benchmarks.harness import Result, interleaved, peak_mb
from predictor import Predictor
from tests.predictor.graphs import checkpoint, inference_graph
from tests.processes import Daemon, Process, free_port, metric, wait_for
from tests.runs import ROOT

WIDTHS = (64, *[1024] * 9, 10)
PATH = "/v1/models/default:predict"
PEERS = ROOT / ".cache" / "bench-peers"
ROUNDS = 7
SWAPS = 100
ROWS = np.random.default_rng(0).standard_normal((256, 1, WIDTHS[0])).round(4)

Servers = dict[str, tuple[str, Process]]

_SCRIPT = """
local bodies, requests, turn = {%s}, {}, 0
function init()
  for i, body in ipairs(bodies) do
    requests[i] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end
function request()
  turn = turn %% #requests + 1
  return requests[turn]
end
function done(summary, latency)
  local e = summary.errors
  local failed = e.connect + e.read + e.write + e.status + e.timeout
  print(string.format("RESULT %%d %%d %%d %%d %%d", summary.requests, summary.duration,
    latency:percentile(50), latency:percentile(99), failed))
end
"""


@dataclasses.dataclass(frozen=True)
class Load:
    rate: float
    median_ms: float
    p99_ms: float


def mlp() -> tuple[dict, dict]:
    x = hidden = tf1.placeholder(tf1.float32, [None, WIDTHS[0]], name="x")
    for layer, width in enumerate(WIDTHS[1:]):
        w = tf1.get_variable(f"w{layer}", [hidden.shape[1], width], use_resource=True)
        b = tf1.get_variable(f"b{layer}", [width], use_resource=True)
        hidden = tf1.matmul(tf1.nn.relu(hidden) if layer else hidden, w) + b
    return {"logits": hidden}, {"x": x}


def mlp_weights(seed: int) -> dict[str, np.ndarray]:
    random, weights = np.random.default_rng(seed), {}
    for layer, shape in enumerate(itertools.pairwise(WIDTHS)):
        weights[f"w{layer}"] = random.standard_normal(shape, "f") * (2 / shape[0]) ** 0.5
        weights[f"b{layer}"] = random.standard_normal(shape[1], "f") / 10
    return weights


def _land(source: str, train_dir: Path, step: int) -> None:
    """Hard links, so that a trainer's own writing is no part of the measure."""
    for suffix in (".data-00000-of-00001", ".index"):
        os.link(source + suffix, train_dir / f"ckpt-{step:08d}{suffix}")


def ask(url: str) -> list | None:
    body = json.dumps({"instances": ROWS[0].tolist()}).encode()
    request = urllib.request.Request(url + PATH, body, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=60) as reply:
            return json.load(reply)["predictions"]
    except OSError:
        return None


def export_mlp(path: Path) -> Path:
    with tf1.Graph().as_default(), tf1.Session() as session:
        outputs, inputs = mlp()
        weights = mlp_weights(0)
        for variable in tf1.global_variables():
            variable.load(weights[variable.op.name], session)
        tf1.saved_model.simple_save(session, str(path), inputs, outputs)
    return path


def write_script(directory: Path, requests: Iterable[dict] = (), name: str = "load") -> Path:
    """Has wrk send each of `requests` in turn, by default one for each of ROWS."""
    script = directory / f"{name}.lua"
    bodies = map(json.dumps, requests or ({"instances": row.tolist()} for row in ROWS))
    script.write_text(_SCRIPT % ", ".join(f"'{body}'" for body in bodies))
    return script


def start_wrk(script: Path, url: str, connections: int, seconds: int) -> subprocess.Popen:
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout=30", f"-s{script}"]
    return subprocess.Popen([*command, url], stdout=subprocess.PIPE, text=True)


def finish(wrk: subprocess.Popen) -> Load:
    output = wrk.communicate(timeout=120)[0]
    count, micros, median, p99, failed = map(int, re.findall(r"RESULT (.*)", output)[0].split())
    assert count and not failed, f"{failed} requests failed:\n{output}"
    return Load(count / micros * 1e6, median / 1000, p99 / 1000)


def pause_all_but(servers: Servers, name: str) -> None:
    """LitServe polls its queues even when idle, which would slow the others."""
    for other, (_, process) in servers.items():
        os.killpg(process.popen.pid, signal.SIGCONT if other == name else signal.SIGSTOP)


def _load_alone(servers: Servers, name: str, script: Path, connections: int, seconds: int) -> Load:
    pause_all_but(servers, name)
    return put_load(script, servers[name][0], connections, seconds)


def put_load(script: Path, url: str, connections: int, seconds: int) -> Load:
    load = finish(start_wrk(script, url + PATH, connections, seconds))
    # This waits behind what the server still has queued, which would slow the next contender.
    ask(url)
    return load


def _swapping(script: Path, url: str, sources: list[str], train_dir: Path, count: int) -> Load:
    """The load while `count` checkpoints land, each as soon as the last one is served."""
    wrk = start_wrk(script, url + PATH, 64, 600)
    try:
        first = int(metric(url, "decoder_served_step")) + 1
        for step in range(first, first + count):
            _land(sources[step % 2], train_dir, step)
            deadline = time.monotonic() + 120
            while _served_step(url) != step:
                assert time.monotonic() < deadline, f"step {step} was never served"
                time.sleep(0.05)
    finally:
        wrk.send_signal(signal.SIGINT)
    return finish(wrk)


def _served_step(url: str) -> int:
    with urllib.request.urlopen(url + "/v1/models/default/metadata", timeout=60) as reply:
        return int(reply.headers["X-Model-Version"])


def group_peak_mb(process: Process) -> float:
    parent = psutil.Process(process.popen.pid)
    return sum(peak_mb(each.pid) for each in (parent, *parent.children(True)))


@contextlib.contextmanager
def _peer(kind: str, graph: Path, prefix: str) -> Iterator[tuple[str, Process]]:
    port = free_port()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(PEERS)])}
    command = [sys.executable, "-m", "benchmarks.peers.mlp_servers", kind, graph, prefix, port]
    with Process(command, env=environment, start_new_session=True) as process:
        try:
            yield f"http://127.0.0.1:{port}", process
        finally:
            # LitServe has workers of its own.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.popen.pid, signal.SIGKILL)


def measure() -> Iterator[Result]:
    if not (PEERS / "installed").exists():
        raise SystemExit("benchmarks.serve needs its peers: run `make bench-peers`")
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        graph, script, train_dir = root / "mlp.pbtxt", write_script(root), root / "train"
        graph.write_text(text_format.MessageToString(inference_graph(mlp)))
        sources = [
            checkpoint(root / "sources" / f"ckpt-{seed}", mlp_weights(seed)) for seed in (0, 1)
        ]
        train_dir.mkdir()
        _land(sources[0], train_dir, 0)

        flags = f"--ckpt_dir={root}", f"--inference_graph={graph}", "--rest_api_port=0", "--port=0"
        ours = stack.enter_context(Daemon("serve", *flags, start_new_session=True))
        url = ours.expect(r"REST at (\S+)")[1]
        servers: Servers = {
            "ours": (url, ours),
            "LitServe": stack.enter_context(_peer("litserve", graph, sources[0])),
            "Flask": stack.enter_context(_peer("flask", graph, sources[0])),
        }
        model = Predictor(str(graph), checkpoint=sources[0])
        stack.callback(model.close)
        expected = model.Run("logits", x=ROWS[0].astype("f"))
        for name, (address, _) in servers.items():
            answer = wait_for(functools.partial(ask, address), name)
            np.testing.assert_allclose(answer, expected, rtol=1e-4, atol=1e-4)
            put_load(script, address, 64, 1)

        def loads(connections: int, seconds: int) -> list:
            return [
                functools.partial(_load_alone, servers, name, script, connections, seconds)
                for name in servers
            ]

        busy = interleaved(ROUNDS, *loads(64, 2))
        alone = interleaved(ROUNDS, *loads(1, 1))
        rates = [[load.rate for load in samples] for samples in busy]
        waits = [[load.median_ms for load in samples] for samples in alone]
        work = "REST, 64 connections, the MLP"
        for index, name in list(enumerate(servers))[1:]:
            memory = group_peak_mb(ours), group_peak_mb(servers[name][1])
            yield Result(work, name, "requests/s", rates[0], rates[index], True, memory)
            yield Result("REST latency, one connection", name, "ms", waits[0], waits[index])

        pause_all_but(servers, "ours")
        swapping, resting = interleaved(
            4,
            lambda: _swapping(script, url, sources, train_dir, SWAPS // 4),
            lambda: put_load(script, url, 64, 3),
        )
        assert metric(url, "decoder_swaps_total") == SWAPS
        np.testing.assert_allclose(ask(url), expected, rtol=1e-4, atol=1e-4)
        yield Result(
            f"p99 latency across {SWAPS} swaps at 64 connections, no request failed",
            "its own p99 at rest",
            "ms",
            [load.p99_ms for load in swapping],
            [load.p99_ms for load in resting],
        )
