"""What a server costs its other callers, and costs at rest. It needs wrk."""

import contextlib
import http.client
import json
import tempfile
import threading
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks import serve
from benchmarks.harness import Result, interleaved
from heartbeat.threads import in_daemon_thread
from tests.processes import Daemon, wait_for
from tests.runner.serve import exports

ROUNDS = 3
PORTS = "--rest_api_port=0", "--port=0"
IDLE_MODELS = 20


@contextlib.contextmanager
def _serving(*flags: str) -> Iterator[tuple[str, Daemon]]:
    with Daemon("serve", *flags, *PORTS) as process:
        url = process.expect(r"REST at (\S+)")[1]
        wait_for(lambda: serve.ask(url) or "config" in flags[0])
        yield url, process


@contextlib.contextmanager
def _sending(url: str, body: bytes, rows: int) -> Iterator[None]:
    """One caller sends `body` again and again."""
    done = threading.Event()

    def send() -> bytes:
        connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc, timeout=120)
        while True:
            connection.request("POST", serve.PATH, body)
            reply = connection.getresponse()
            text = reply.read()
            assert reply.status == 200, text
            if done.is_set():
                return text

    sending = in_daemon_thread("large", send)
    try:
        yield
    finally:
        done.set()
        assert len(json.loads(sending.result(120))["predictions"]) == rows


def measure_large_bodies() -> Iterator[Result]:
    rows = np.random.default_rng(0).standard_normal((36_500, serve.WIDTHS[0])).round(4)
    body = json.dumps({"instances": rows.tolist()}).encode()
    assert len(body) > 19.5e6
    with tempfile.TemporaryDirectory() as root:
        model, script = serve.export_mlp(Path(root) / "mlp"), serve.write_script(Path(root))
        with _serving(f"--saved_model={model}") as (url, _):
            for connections in (1, 8):

                def quiet(connections: int = connections) -> float:
                    return serve.put_load(script, url, connections, 8).p99_ms

                def beside() -> float:
                    with _sending(url, body, len(rows)):
                        return quiet()

                work = f"p99 of small requests beside 20 MB bodies, {connections} at once"
                yield Result(work, "Its quiet value", "ms", *interleaved(7, beside, quiet))


def measure_processes() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        model, script = serve.export_mlp(Path(root) / "mlp"), serve.write_script(Path(root))
        urls = [
            stack.enter_context(_serving(f"--saved_model={model}", f"--processes={count}"))[0]
            for count in (2, 1)
        ]
        loads = (lambda url=url: serve.put_load(script, url, 64, 2).rate for url in urls)
        work = "The MLP, REST, with `--processes=2`"
        yield Result(work, "One process", "requests/s", *interleaved(ROUNDS, *loads), True)


def measure_rest() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as root:
        bases = [exports.export(Path(root) / f"m{n}", 1).parent for n in range(IDLE_MODELS)]
        config = exports.write_config(Path(root) / "c", *(exports.entry(b.name, b) for b in bases))
        flags = f"--model_config_file={config}", "--model_config_file_poll_wait_seconds=1"
        with _serving(*flags) as (_, daemon):
            wait_for(lambda: daemon.output.count("serving step") == IDLE_MODELS)
            process, shares = psutil.Process(daemon.popen.pid), []
            time.sleep(5)
            for _ in range(3):
                shares.append(process.cpu_percent(10))
        yield Result(f"{IDLE_MODELS} idle models", "The aim", "% of a core", shares, [2])


def measure() -> Iterator[Result]:
    yield from measure_large_bodies()
    yield from measure_processes()
    yield from measure_rest()
