"""The MLP and DistilBERT at 64 calls at once, against NVIDIA's Triton and against no server.

Both servers get the very same KServe requests of one row: JSON from wrk, and gRPC from h2load.
It needs those two, and `make bench-peers pretrained`.
"""

import contextlib
import functools
import os
import re
import signal
import struct
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import numpy as np
import psutil

from benchmarks import serve
from benchmarks.harness import Result, interleaved
from predictor import Predictor
from tests.predictor import distilbert
from tests.processes import Daemon, Process, free_port, wait_for
from tests.runs import ROOT

sys.path.append(str(ROOT / ".cache" / "clients"))
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

PEER = ROOT / ".cache" / "env-triton"
DELAYS = ("0", "2000", "10000")
INFER = "/inference.GRPCInferenceService/ModelInfer"


@contextlib.contextmanager
def _triton(model: Path) -> Iterator[tuple[str, str, Process]]:
    ports = free_port(), free_port()
    environment = {
        **os.environ,
        "PATH": f"{PEER}/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    command = [PEER / "bin/python", "-m", "benchmarks.peers.triton_server", model, *ports, *DELAYS]
    with Process(command, env=environment, start_new_session=True) as process:
        try:
            yield f"http://127.0.0.1:{ports[0]}", f"127.0.0.1:{ports[1]}", process
        finally:
            _signal_all(process, signal.SIGKILL)


def _signal_all(process: Process, number: int) -> None:
    """Triton's own processes are in other groups."""
    parent = psutil.Process(process.popen.pid)
    for each in (*parent.children(True), parent):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.send_signal(number)


def _message(name: str, row: dict[str, np.ndarray]) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=name)
    for key, value in row.items():
        request.inputs.add(name=key, datatype=np_to_triton_dtype(value.dtype), shape=value.shape)
        request.raw_input_contents.append(value.tobytes())
    return request.SerializeToString()


def _json(row: dict[str, np.ndarray]) -> dict:
    return {
        "inputs": [
            {
                "name": key,
                "datatype": np_to_triton_dtype(value.dtype),
                "shape": value.shape,
                "data": value.astype(float).round(4).ravel().tolist()
                if value.dtype.kind == "f"
                else value.ravel().tolist(),
            }
            for key, value in row.items()
        ]
    }


def _ask(address: str, name: str, row: dict[str, np.ndarray]) -> bytes | None:
    """It also waits behind what is still queued, which would slow the next contender."""
    with grpc.insecure_channel(address) as channel, contextlib.suppress(grpc.RpcError):
        return channel.unary_unary(INFER)(_message(name, row), timeout=120)
    return None


def _h2load(address: str, message: bytes, reply: bytes, seconds: int) -> float:
    with tempfile.NamedTemporaryFile() as body:
        body.write(struct.pack(">BI", 0, len(message)) + message)
        body.flush()
        headers = "-H", "content-type: application/grpc", "-H", "te: trailers"
        command = ["h2load", "-c4", "-m16", f"-D{seconds}", "-d", body.name, *headers]
        output = subprocess.check_output(
            [*command, f"http://{address}{INFER}"], text=True, timeout=120
        )
    done, data = (int(re.findall(p, output)[0]) for p in (r"(\d+) succeeded", r"\((\d+)\) data"))
    # A refusal has the status 200 too, but no message.
    assert done and data >= done * len(reply), output
    return done / seconds


def _batched_rate(model: Predictor, batch: dict[str, np.ndarray], seconds: float) -> float:
    count, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        model.Run("logits", **batch)
        count += 64
    return count / (time.perf_counter() - began)


def _compare(
    title: str, model: Path, batch: dict[str, np.ndarray], seconds: int, rounds: int
) -> Iterator[Result]:
    rows = [{key: value[index : index + 1] for key, value in batch.items()} for index in range(64)]
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours = stack.enter_context(
            Daemon("serve", f"--saved_model={model}", "--rest_api_port=0", "--port=0")
        )
        url, address = (ours.expect(rf"{name} at (\S+)")[1] for name in ("REST", "gRPC"))
        its_url, its_address, triton = stack.enter_context(_triton(model))
        bare = stack.enter_context(Predictor(model, device_type="cpu"))
        servers = {"default": (url, address), **dict.fromkeys(DELAYS, (its_url, its_address))}
        replies = {}
        for name, (_, at) in servers.items():
            replies[name] = wait_for(functools.partial(_ask, at, name, rows[0]), name, 60)
            (raw,) = service_pb2.ModelInferResponse.FromString(replies[name]).raw_output_contents
            expected = bare.Run("logits", **rows[0])
            np.testing.assert_allclose(np.frombuffer(raw, "f"), expected[0], 1e-4, 1e-4)
        infers = serve.write_script(root, [_json(row) for row in rows], "infer")
        instances = [{each["name"]: each["data"] for each in _json(row)["inputs"]} for row in rows]
        if len(batch) == 1:
            instances = [next(iter(each.values())) for each in instances]
        predicts = serve.write_script(root, [{"instances": [each]} for each in instances])

        def alone(name: str, load: Callable[[], float]) -> float:
            _signal_all(triton, signal.SIGCONT if name in DELAYS else signal.SIGSTOP)
            rate = load()
            assert _ask(servers[name][1], name, rows[0])
            return rate

        def rest(name: str, script: Path = infers, path: str = "", connections: int = 64) -> float:
            target = servers[name][0] + (path or f"/v2/models/{name}/infer")
            return alone(
                name,
                lambda: serve.finish(serve.start_wrk(script, target, connections, seconds)).rate,
            )

        def rpc(name: str) -> float:
            arguments = servers[name][1], _message(name, rows[0]), replies[name], seconds
            return alone(name, lambda: _h2load(*arguments))

        for warm_up in (rest, rpc):
            warm_up("default")
        best = [max(DELAYS, key=lambda d, load=load: max(load(d), load(d))) for load in (rest, rpc)]
        samples = interleaved(
            rounds,
            lambda: rest("default"),
            lambda: rest(best[0]),
            lambda: rpc("default"),
            lambda: rpc(best[1]),
            lambda: rest("default", predicts, serve.PATH),
            lambda: rest("default", predicts, serve.PATH, 128),
            lambda: alone("default", lambda: _batched_rate(bare, batch, seconds)),
        )
        memory = serve.group_peak_mb(ours), serve.group_peak_mb(triton)
        for index, protocol in enumerate(("REST", "gRPC")):
            peer = f"Triton, waiting {int(best[index]) // 1000} ms"
            pair = samples[2 * index : 2 * index + 2]
            yield Result(f"{title}, {protocol}", peer, "requests/s", *pair, True, memory)
        peer = "No server: batches of 64 in process"
        for connections, rates in zip((64, 128), samples[4:6], strict=True):
            work = f"{title}, `:predict`, {connections} connections"
            yield Result(work, peer, "rows/s", rates, samples[6], True)


def measure_mlp() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as root:
        model = serve.export_mlp(Path(root) / "mlp")
        yield from _compare("The MLP", model, {"x": serve.ROWS[:64, 0].astype("f")}, 2, 11)


def measure_distilbert() -> Iterator[Result]:
    model = distilbert.exported() / "saved_model"
    reference = np.load(model.parent / "reference.npz")
    order = np.arange(64) % len(reference["logits"])
    batch = {key: reference[key][order] for key in ("input_ids", "attention_mask")}
    yield from _compare("DistilBERT", model, batch, 10, 3)


def measure() -> Iterator[Result]:
    yield from measure_mlp()
    yield from measure_distilbert()
