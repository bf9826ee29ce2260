"""The MLP's server under more callers than it can answer: its probes meanwhile, and its recovery.

It needs wrk. It fails if a probe takes over half a second, or service is slow two seconds later.
"""

import json
import resource
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks import serve
from benchmarks.harness import Result, peak_mb
from tests.predictor.graphs import checkpoint
from tests.processes import wait_for
from tests.runner.serve.servers import new_run, serving_process

CONNECTIONS = 1000
SECONDS = 8
ROUNDS = 3
SLOWEST_PROBE_MS = 500
_SETTLING_SECONDS = 2
_BODIES = {"one-row": 1, "300 kB": 560}


def _ms(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    assert work(), "it got no answer"
    return (time.perf_counter() - began) * 1000


def _probe_ms(url: str) -> float:
    """On a new connection, as a kubelet's is."""

    def probe() -> bytes:
        with urllib.request.urlopen(url + "/healthz", timeout=60) as reply:
            return reply.read()

    return _ms(probe)


def _request_ms(url: str) -> float:
    """The slowest of a few one-row requests."""
    return max(_ms(lambda: serve.ask(url)) for _ in range(5))


def _script(directory: Path, rows: int) -> Path:
    if rows == 1:
        return serve.write_script(directory)
    values = np.random.default_rng(0).standard_normal((rows, serve.WIDTHS[0])).round(4)
    script = directory / "large.lua"
    script.write_text(
        f"wrk.method, wrk.body = 'POST', '{json.dumps({'instances': values.tolist()})}'"
    )
    return script


def _slowest_probe_ms(script: Path, url: str) -> float:
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{SECONDS}", "--timeout=30", f"-s{script}"]
    probes = []
    with subprocess.Popen([*command, url + serve.PATH], stdout=subprocess.PIPE, text=True) as wrk:
        while wrk.poll() is None:
            probes.append(_probe_ms(url))
            time.sleep(0.1)
        report = wrk.communicate()[0]
    assert wrk.returncode == 0 and "Socket errors" not in report, report
    return max(probes)


def measure() -> Iterator[Result]:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for name, rows in _BODIES.items():
        with tempfile.TemporaryDirectory() as directory:
            run = new_run(Path(directory), graph=serve.mlp)
            checkpoint(run / "train" / "ckpt-00000000", serve.mlp_weights(0))
            flags = f"--ckpt_dir={run}", "--file_system_poll_wait_seconds=0.1"
            with serving_process(*flags) as server:
                url, script = server.url, _script(run, rows)
                wait_for(lambda url=url: serve.ask(url))
                idle_probes, before, probes, after = [], [], [], []
                at_rest = peak_mb(server.process.popen.pid)
                for _ in range(ROUNDS):
                    idle_probes.append(max(_probe_ms(url) for _ in range(20)))
                    before.append(_request_ms(url))
                    probes.append(_slowest_probe_ms(script, url))
                    time.sleep(_SETTLING_SECONDS)
                    after.append(_request_ms(url))
                memory = peak_mb(server.process.popen.pid), at_rest
        work, peer = f"{CONNECTIONS:,} connections with {name} bodies", "its own at rest"
        yield Result(f"{work}, the slowest probe", peer, "ms", probes, idle_probes, False, memory)
        yield Result(f"A request {_SETTLING_SECONDS} s after them", peer, "ms", after, before)
        assert max(probes) <= SLOWEST_PROBE_MS
        assert max(after) <= 10 * statistics.median(before)
