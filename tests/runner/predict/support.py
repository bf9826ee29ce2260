"""Small models, their inputs, and the predict job run inside the test's process."""

import contextlib
import dataclasses
import json
import threading

import numpy as np
import psutil
import tensorflow.compat.v1 as tf1

from heartbeat.beat import HeartbeatSettings
from heartbeat.monitor import Monitor
from predictor import files
from predictor.engines.settings import SessionSettings
from runner.cli.beam_options import QUIET_WORKERS
from runner.predict import job
from runner.predict.settings import PredictSettings
from runner.rows import records
from runner.rows.batches import Batching
from runner.rows.writer import ResumableRows
from runner.startup import StartupSettings
from tests.predictor import graphs
from tests.processes import PATIENCE


def subgraphs():
    """Each tries one trait of a model. With the weight at w, `default` is w times x's sum."""
    w = tf1.get_variable("w", [], use_resource=True)
    x = tf1.placeholder(tf1.float32, [None, None], name="x")
    text = tf1.placeholder(tf1.string, [None], name="text")
    whole = tf1.placeholder(tf1.int32, [2, 2], name="whole")
    scale = tf1.placeholder_with_default(1.0, [], name="scale")
    index = tf1.placeholder(tf1.int32, [None], name="index")
    total = w * tf1.reduce_sum(x, 1)
    words = tf1.sparse.to_dense(tf1.string_split(text), "")
    return {
        "default": ({"y": total, "rows": tf1.ones_like(total) * 0 + w}, {"x": x}),
        "text": ({"length": tf1.strings.length(text), "same": tf1.identity(text)}, {"text": text}),
        "words": ({"words": words}, {"text": text}),
        "centred": ({"y": total - tf1.reduce_mean(total)}, {"x": x}),
        "mean": ({"y": total, "mean": tf1.reduce_mean(total)}, {"x": x}),
        "beams": ({"y": tf1.repeat(total, 2)}, {"x": x}),
        "size": ({"size": tf1.fill(tf1.shape(total), tf1.size(total))}, {"x": x}),
        "endless": (
            {"y": tf1.while_loop(lambda n: n > 0, lambda n: n * 1, [index[0]])},
            {"index": index},
        ),
        "whole": ({"y": tf1.transpose(whole)}, {"whole": whole}),
        "lookup": (
            {"y": tf1.gather([10.0, 20.0], index) * scale + total},
            {"index": index, "scale": scale, "x": x},
        ),
    }


def make_run(log_dir, steps=(2,)):
    """A run with an exported graph, whose weight at each step is that step."""
    (log_dir / "inference_graphs").mkdir(parents=True)
    proto = graphs.inference_graph(subgraphs)
    (log_dir / "inference_graphs" / "inference.pb").write_bytes(proto.SerializeToString())
    for step in steps:
        add_checkpoint(log_dir, step)
    return log_dir


def add_checkpoint(log_dir, step):
    return graphs.checkpoint(log_dir / "train" / f"ckpt-{step:08d}", {"w": np.float32(step)})


def write_rows(path, rows):
    with open(path, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def mixed_rows(count):
    """Rows of three lengths, of which every 97th is bad."""
    for n in range(count):
        yield {"id": n, "x": "bad" if n % 97 == 50 else [n / 7] * (n % 3 + 1)}


@dataclasses.dataclass
class Files:
    prefix: object

    @property
    def paths(self):
        return [f"{self.prefix}.jsonl", f"{self.prefix}.errors.jsonl"]

    @property
    def contents(self):
        return list(map(files.read_bytes, self.paths))

    @property
    def rows(self):
        return [json.loads(line) for line in self.contents[0].splitlines()]

    @property
    def errors(self):
        return [json.loads(line) for line in self.contents[1].splitlines()]

    def outputs(self, key):
        return [row["outputs"][key] for row in self.rows]


def predict(
    run, inputs, prefix, format=None, progress=None, stop=None, answerer=None, **options
) -> Files:
    batching = {f.name: options.pop(f.name) for f in _BATCHING if f.name in options}
    stall, master = options.pop("stall_timeout", 3600), options.pop("tf_master", "")
    options["session"] = SessionSettings(master, stall)
    options["startup"] = StartupSettings(
        HeartbeatSettings(0.5, 5),
        stall_timeout=stall,
        recovery_timeout=options.pop("recovery_timeout", 600),
    )
    paths = [str(path) for path in (inputs if isinstance(inputs, list) else [inputs])]
    settings = PredictSettings(
        inputs=records.inputs_of(paths, format),
        ckpt_dir=str(run),
        batching=Batching(**batching),
        **options,
    )
    written = Files(prefix)
    rows = ResumableRows(written.paths)
    try:
        job.predict(
            settings,
            rows,
            Monitor(),
            stop or threading.Event(),
            progress or (lambda done: None),
            answerer or job.answer_here,
        )
    finally:
        rows.close()
    return written


_BATCHING = dataclasses.fields(Batching)


class Interrupted(Exception):
    pass


def interrupt(done):
    raise Interrupted


def on_beam(run, inputs, prefix, arguments, **options):
    from runner.beam.cluster import Cluster
    from runner.beam.predict import OnBeam

    answerer = OnBeam(Cluster(arguments, PATIENCE, QUIET_WORKERS), f"{prefix}.jsonl")
    return predict(run, inputs, prefix, answerer=answerer, **options)


def beam_workers(parent):
    """The worker processes of Beam's local runner below `parent`, without their shells."""
    for child in parent.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "apache_beam.runners.worker.sdk_worker_main" in child.cmdline():
                yield child
