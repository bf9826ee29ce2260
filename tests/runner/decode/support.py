"""Runs the decode job inside the test's process, and reads what it wrote."""

import contextlib
import functools
import json
import pickle
import threading

import numpy as np
import tensorflow.compat.v1 as tf1

from heartbeat.monitor import Monitor
from heartbeat.threads import in_daemon_thread
from predictor.checkpoints.scores import ScoreBook
from predictor.models import ModelSpec
from runner.decode.job import decode
from runner.decode.settings import DecodeSettings
from tests import runs
from tests.processes import PATIENCE, wait_for

DIGITS = "case_image.Digits"
STEPS = [1, 31, 61, 91]
UNFINISHED = "train.max_steps:1000000000000"


def settings(ckpt_dir, model="", override="", task="", output_dir=None, **rest):
    return DecodeSettings(
        ckpt_dir=str(ckpt_dir),
        model=ModelSpec(model, task=task, params_override=override),
        output_dir=output_dir and str(output_dir),
        **rest,
    )


def once(ckpt_dir, **options):
    return decode(settings(ckpt_dir, once=True, **options))


def digits_checkpoints():
    return runs.checkpoints(runs.trained(DIGITS))


@functools.cache
def _weights(step):
    reader = tf1.train.load_checkpoint(str(digits_checkpoints()[STEPS.index(step)]))
    return {name: reader.get_tensor(name) for name in sorted(reader.get_variable_to_shape_map())}


def write_checkpoint(train_dir, step, like=91, scale=1.0):
    """Saves, as `step`, the digits model's weights of step `like`, with its logits scaled."""
    weights = {
        name: value * np.float32(scale) if "/softmax/" in name else value
        for name, value in _weights(like).items()
    }
    weights["global_step"] = np.int64(step)
    prefix = train_dir / f"ckpt-{step:08d}"
    train_dir.mkdir(parents=True, exist_ok=True)
    tf1.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(weights),
        shape_and_slices=[""] * len(weights),
        tensors=[tf1.constant(value) for value in weights.values()],
    )
    return prefix


def data_file(prefix):
    (path,) = prefix.parent.glob(f"{prefix.name}.data-*")
    return path


def delete(prefix):
    for path in sorted(prefix.parent.glob(f"{prefix.name}.*")):
        path.unlink()


def qualities(output_dir, label="dev"):
    """The metrics by step, without the speed."""
    by_step = ScoreBook(str(output_dir)).scan().get(label, {})
    return {step: score.quality for step, score in by_step.items()}


def processed(directory):
    return [
        int(line.rpartition("-")[2])
        for line in (directory / "processed_ckpts.txt").read_text().splitlines()
    ]


def events(directory):
    """The step and tag of every summary, in order."""
    return [
        (event.step, value.tag)
        for path in sorted(directory.glob("events.out.*"))
        for event in tf1.train.summary_iterator(str(path))
        for value in event.summary.value
    ]


def event_steps(directory):
    return [step for step, tag in events(directory) if tag == "total_samples"]


def pickled_outputs(directory, step):
    return pickle.loads((directory / f"decoder_out_{step:09d}").read_bytes())


def output_keys(directory, step):
    lines = (directory / f"outputs-{step:08d}.jsonl").read_text().splitlines()
    return [json.loads(line)["key"] for line in lines]


class Running:
    """The job, in a thread."""

    def __init__(self, its_settings):
        self.monitor, self.stop = Monitor(), threading.Event()
        self.scored_steps = []
        self.future = in_daemon_thread(
            "job", lambda: decode(its_settings, self.monitor, self.stop, self)
        )

    def progress(self, *_):
        pass

    def scored(self, label, score):
        self.scored_steps.append(score.step)

    def wait_for(self, condition, what="the condition"):
        def holds():
            ended = self.future.done()
            value = condition()
            assert value or not ended, f"the job ended: {self.future.result()}"
            return value

        return wait_for(holds, what)

    def wait_for_steps(self, *steps):
        self.wait_for(lambda: self.scored_steps == list(steps), f"steps {steps}")

    def rejections(self):
        backlog = self.monitor.backlogs().get("dev")
        return backlog.rejected if backlog else {}

    def wait_for_rejection(self, step, words):
        self.wait_for(lambda: words in self.rejections().get(step, ""), f"a rejection: {words}")

    def metric(self, name, **labels):
        return self.monitor.registry.get_sample_value(name, labels)

    def outcome(self):
        return self.future.result(PATIENCE)


@contextlib.contextmanager
def running(ckpt_dir, **options):
    job = Running(settings(ckpt_dir, **options))
    try:
        yield job
    finally:
        job.stop.set()
        job.future.exception(PATIENCE)
