"""A real server on loopback, in this process or in its own, and a small model for it."""

import contextlib
import functools
import http.client
import json
import os
import threading
import urllib.parse

import grpc
import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tf1
from absl.flags import FlagValues
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from heartbeat.endpoints import Endpoints
from heartbeat.monitor import Monitor
from heartbeat.threads import in_daemon_thread
from runner.cli import serve as command
from runner.pages.status import StatusPage
from runner.serve.server import Server
from tests.predictor.graphs import checkpoint, inference_graph
from tests.processes import PATIENCE, Daemon, get, metric, wait_for

PORTS = "--rest_api_port=0", "--port=0", "--file_system_poll_wait_seconds=0.02"
MODEL = "/v1/models/default"


def build():
    """`default` is y = x w + b, so with weights of `step` it answers ones with 3 * step."""
    x = tf1.placeholder(tf.float32, [None, 2], name="x")
    w = tf1.get_variable("w", [2, 2], use_resource=True)
    b = tf1.get_variable("b", [2], use_resource=True)
    y = tf.matmul(x, w) + b

    ids = tf1.placeholder(tf.int32, [None, None], name="ids")
    paddings = tf1.placeholder(tf.float32, [None, None], name="paddings")
    kept = (tf.cast(ids, tf.float32) + 1) * (1 - paddings)

    text = tf1.placeholder(tf.string, [None], name="text")
    count = tf1.placeholder(tf.int64, [None], name="count")
    index = tf1.placeholder(tf.int32, [None], name="index")
    rounds = tf1.placeholder(tf.int64, [], name="rounds")
    spun = tf.while_loop(lambda i: i < rounds, lambda i: i + 1, [tf.constant(0, tf.int64)])
    scale = tf1.placeholder_with_default(2.0, [], name="scale")
    return {
        "default": ({"y": y}, {"x": x}),
        "root": ({"y": tf.sqrt(y)}, {"x": x}),
        "both": ({"y": y * scale, "total": tf.reduce_sum(y)}, {"x": x, "scale": scale}),
        "centred": ({"y": x - tf.reduce_mean(x, 0)}, {"x": x}),
        "sequence": (
            {"sum": tf.reduce_sum(kept, 1), "running": tf.cumsum(kept, 1)},
            {"ids": ids, "paddings": paddings},
        ),
        "echo": (
            {"text": tf.identity(text), "text_bytes": tf.identity(text), "next": count + 1},
            {"text": text, "count": count},
        ),
        "lookup": ({"value": tf.gather([10, 11, 12], index)}, {"index": index}),
        "spin": ({"rounds": tf.nest.flatten(spun)[0]}, {"rounds": rounds}),
    }


def on_task(task):
    """`build`, with the weights and the arithmetic on one task of a cluster."""

    def placed():
        with tf.device(f"/job:worker/task:{task}"):
            return build()

    return placed


@functools.cache
def _graph_bytes():
    return inference_graph(build).SerializeToString()


def new_run(log_dir, *steps, graph=None):
    """A log directory with an inference graph and checkpoints."""
    (log_dir / "inference_graphs").mkdir(parents=True)
    (log_dir / "train").mkdir()
    content = inference_graph(graph).SerializeToString() if graph else _graph_bytes()
    (log_dir / "inference_graphs" / "inference.pb").write_bytes(content)
    for step in steps:
        save(log_dir / "train", step)
    return log_dir


def save(directory, step, value=None):
    """Writes a checkpoint whose weights are all `value`, by default its step. Index last."""
    value = step if value is None else value
    staging = directory.parent / ".staging"
    weights = {"w": np.full((2, 2), value, "f"), "b": np.full(2, value, "f")}
    checkpoint(staging / f"ckpt-{step:08d}", weights)
    directory.mkdir(exist_ok=True)
    for path in sorted(staging.iterdir()):
        os.replace(path, directory / path.name)
    return directory / f"ckpt-{step:08d}"


def delete(directory, step):
    for path in sorted(directory.glob(f"ckpt-{step:08d}.*"), reverse=True):
        path.unlink()


class Client:
    def __init__(self, url, address):
        self.url, self.address = url, address

    def connect(self):
        return http.client.HTTPConnection(urllib.parse.urlsplit(self.url).netloc, timeout=PATIENCE)

    def post(self, body, path=MODEL + ":predict", headers=None, connection=None):
        """The status, the parsed body, and the step that answered."""
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.ExitStack() as stack:
            connection = connection or stack.enter_context(contextlib.closing(self.connect()))
            connection.request("POST", path, content, headers or {})
            reply = connection.getresponse()
            step = reply.getheader("X-Model-Version")
            return reply.status, json.loads(reply.read()), step and int(step)

    def ask(self, where="", connection=None):
        """The step that answers, and the weight that it answers with."""
        body = {"instances": [[1, 1]]}
        status, reply, step = self.post(body, f"{MODEL}{where}:predict", connection=connection)
        assert status == 200, reply
        return step, reply["predictions"][0][0] / 3

    def get(self, path):
        status, text = get(self.url + path)
        return status, json.loads(text)

    def states(self):
        return {int(v["version"]): v for v in self.get(MODEL)[1]["model_version_status"]}

    def rejection(self, step):
        def reason():
            return self.states().get(step, {}).get("status", {}).get("error_message")

        return wait_for(reason, f"the rejection of step {step}")

    def is_ready(self):
        return get(self.url + "/readyz")[0] == 200

    def metric(self, name, **labels):
        return metric(self.url, f"decoder_{name}", **labels)

    def await_step(self, step):
        wait_for(lambda: self.is_ready() and self.metric("served_step") == step, f"step {step}")

    @functools.cached_property
    def channel(self):
        return grpc.insecure_channel(self.address)

    @property
    def stub(self):
        return prediction_service_pb2_grpc.PredictionServiceStub(self.channel)


def request(signature="", name="default", **feeds):
    message = predict_pb2.PredictRequest()
    message.model_spec.name, message.model_spec.signature_name = name, signature
    for key, value in feeds.items():
        message.inputs[key].CopyFrom(tf.make_tensor_proto(value))
    return message


def parse_flags(*arguments):
    flags = FlagValues()
    flags.set_gnu_getopt(True)
    command.define_flags(flags)
    flags(["decoder", *PORTS, *map(str, arguments)])
    return flags


@contextlib.contextmanager
def serving(*arguments, ready=True):
    """`decoder serve ARGUMENTS` in this process. What ends the server is raised here."""
    monitor, stop = Monitor(), threading.Event()
    settings = command.serve_settings(parse_flags(*arguments))
    endpoints = Endpoints(monitor, settings.wire.token, StatusPage(monitor).pages)
    server = Server(settings, monitor, stop, endpoints)
    client = Client(server.rest_url, server.grpc_address)
    client.monitor, client.stop = monitor, stop
    client.calls = lambda: server._service.calls
    client.lose_the_device = lambda: [
        each.connect().close("it was unplugged") for each in server.supervisors._by_engine.values()
    ]
    client.ended = in_daemon_thread("server", server.run)
    try:
        if ready:
            wait_for(lambda: client.ended.done() or not monitor.health.holds(), "readiness")
            if client.ended.done():
                client.ended.result()
        yield client
    finally:
        if "channel" in vars(client):
            client.channel.close()
        stop.set()
        client.ended.result(PATIENCE)


@contextlib.contextmanager
def serving_process(*arguments, **popen_options):
    with Daemon("serve", *PORTS, *arguments, **popen_options) as process:
        client = Client(process.expect(r"REST at (\S+)")[1], process.expect(r"gRPC at (\S+)")[1])
        client.process = process
        process.expect("serving step")
        yield client


class Traffic:
    """Callers that ask without pause. Leaving its block fails on any error or mixed weights."""

    def __init__(self, client, callers=4, weight_of=lambda step: step, pause=0.0):
        self.steps, self.count = set(), 0
        self._done = threading.Event()

        def call():
            with contextlib.closing(client.connect()) as connection:
                while not self._done.wait(pause):
                    step, weight = client.ask(connection=connection)
                    assert weight == weight_of(step)
                    self.steps.add(step)
                    self.count += 1

        self._callers = [in_daemon_thread("caller", call) for _ in range(callers)]

    def await_step(self, step):
        wait_for(lambda: step in self.steps or any(c.done() for c in self._callers), f"step {step}")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._done.set()
        for caller in self._callers:
            caller.result(PATIENCE)


class Gate:
    """An op that records its calls, and holds them while the gate is shut."""

    def __init__(self):
        self.calls, self.open = [], threading.Event()
        self.open.set()

    def _pass(self, value):
        self.calls.append(value.tolist())
        assert self.open.wait(PATIENCE)
        return value

    def build(self):
        subgraphs = build()
        fetches = subgraphs["default"][0]
        # TensorFlow keeps the function only as long as this graph.
        self._graph = tf1.get_default_graph()
        fetches["y"] = tf1.py_func(self._pass, [fetches["y"]], tf.float32, stateful=False)
        return subgraphs
