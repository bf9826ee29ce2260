"""A program small enough to compile in no time, and ways to open engines."""

import contextlib
import dataclasses
import functools
import threading

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tf1

from heartbeat.monitor import Monitor
from predictor.engines.choose import choose
from predictor.engines.connect import connect
from predictor.engines.device import Weights
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.engines.variables import initial_value
from predictor.xla.pure import computation_of
from runner.supervisor import Supervised, Supervisor
from tests.processes import PATIENCE

ENGINES = {
    "session": EngineSettings("session"),
    "session with xla": EngineSettings("session", xla=True),
    "tpu_on_cpu": EngineSettings("tpu_on_cpu"),
    "tpu_on_cpu without infeed": EngineSettings("tpu_on_cpu", infeed=False),
    "pjrt": EngineSettings("pjrt", compile_cache=False),
}
REPLICATED = {
    f"{name}, replicated": dataclasses.replace(ENGINES[name], replicas=4)
    for name in ("session", "tpu_on_cpu", "pjrt")
}
PAIR = (((2,), np.dtype(np.float32)),)


@dataclasses.dataclass(frozen=True)
class Toy:
    computation: object
    random_value: object = None
    first_shapes: tuple = (PAIR,)

    def open(self, device):
        return ToyInstance(
            self, device.executor(Weights(self.computation.slots, self.random_value))
        )


class ToyInstance:
    def __init__(self, toy, executor):
        self._toy, self._executor = toy, executor
        self.restore, self.close = executor.restore, executor.close

    def compile(self, timeout):
        for shapes in self._toy.first_shapes:
            self._executor.prepare(self._toy.computation, shapes, timeout)

    def run(self, feeds):
        return self._executor.run(self._toy.computation, feeds)

    def stream(self, batches):
        return self._executor.stream([(self._toy.computation, feeds) for feeds in batches])


def scaling(dtype=tf.float32):
    """Multiplies a vector by the weight `scale`, which starts as 7."""
    with tf.Graph().as_default() as graph:
        feed = tf1.placeholder(tf.float32, [None])
        scale = tf.Variable(tf.constant(7, dtype), name="scale")
        computation = computation_of([feed], [feed * tf.cast(scale, tf.float32)])
    return Toy(computation, functools.partial(initial_value, graph))


def save(prefix, **tensors):
    names = list(tensors)
    with tf.Graph().as_default(), tf1.Session() as session:
        values = [tf.constant(value) for value in tensors.values()]
        slices = [""] * len(names)
        session.run(
            tf.raw_ops.SaveV2(
                prefix=str(prefix), tensor_names=names, shape_and_slices=slices, tensors=values
            )
        )
    return str(prefix)


def engine_of(settings, master="", timeout=120):
    return choose(settings, SessionSettings(master, timeout))


@contextlib.contextmanager
def filled(instance, prefix):
    with contextlib.closing(instance):
        instance.compile(600)
        instance.restore(prefix and str(prefix))
        yield instance


@contextlib.contextmanager
def started(toy, settings, prefix):
    with (
        contextlib.closing(connect(engine_of(settings))) as device,
        filled(toy.open(device), prefix) as instance,
    ):
        yield instance


@contextlib.contextmanager
def generating(shapes, prefix):
    """Gives a function from lists of ids to their beams, by a GShard model's whole search."""
    from predictor.generation.requests import Request
    from predictor.models.gshard.generator import DecodeIdsGenerator
    from predictor.text.tokenizer import PromptSettings
    from tests.language.support import supervision

    def beams_of(prompts):
        completions = generator.submit(list(map(Request, prompts)))
        return [each.ended.result(PATIENCE) and each.beams for each in completions]

    tokenizer = shapes.task.tokenizer(PromptSettings())
    with (
        contextlib.closing(connect(shapes.engine)) as device,
        filled(DecodeIdsGenerator(shapes, tokenizer, device, supervision()), prefix) as generator,
    ):
        yield beams_of


@contextlib.contextmanager
def supervised(engine, open_instance, startup, monitor=None):
    supervisor = Supervisor(engine, startup, monitor or Monitor(), threading.Event())
    instance = Supervised(supervisor, lambda connection: open_instance(connection.device))
    with contextlib.closing(supervisor), contextlib.closing(instance):
        yield instance


def vector(*values):
    return [np.array(values, np.float32)]
