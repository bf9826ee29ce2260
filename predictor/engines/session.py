"""The `session` engine: TensorFlow sessions, here or on a worker, with or without XLA."""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tf1

from heartbeat.errors import BadInputError
from predictor import files, sessions
from predictor.engines.choose import Engine
from predictor.engines.device import Arrays, Executor, Step, Weights, require_room
from predictor.engines.replicas import replicated
from predictor.engines.variables import Variables
from predictor.xla.lower import Shapes, refused, shapes_of
from predictor.xla.pure import Computation
from predictor.xla.split import require_compilable


class SessionDevice:
    """A replica on each of this machine's GPUs, or on as many virtual CPUs as are asked for."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        master, asked = engine.session.master, engine.settings.replicas
        device = engine.settings.device
        gpus = 0 if master or device == "cpu" else len(tf.config.list_physical_devices("GPU"))
        if device == "gpu" and not gpus:
            raise BadInputError("--device=gpu, but TensorFlow sees none; `decoder doctor` says why")
        if asked > 1 and master:
            raise BadInputError("a session on a worker has one replica; leave --replicas out")
        if asked > gpus > 0:
            raise BadInputError(f"{asked} replicas need as many GPUs, and there are {gpus}")
        self.replicas = asked or max(gpus, 1)
        kind = "GPU" if gpus else "CPU"
        self.places = [f"/device:{kind}:{index}" for index in range(self.replicas)]
        """Where each replica goes, if there are several."""
        self._probe = sessions.DeviceProbe(master, engine.session.timeout)

    def config(self, base: tf1.ConfigProto) -> tf1.ConfigProto:
        """`base`, with a device for each replica."""
        config = tf1.ConfigProto()
        config.CopyFrom(base)
        if self.engine.settings.device == "cpu":
            config.device_count["GPU"] = 0
        if self.replicas > 1:
            config.allow_soft_placement = True
            config.device_count[tf.DeviceSpec.from_string(self.places[0]).device_type] = (
                self.replicas
            )
        return config

    def probe(self, timeout: float) -> None:
        self._probe(timeout)

    def executor(self, weights: Weights, loops: bool = True) -> Executor:
        return replicated(
            lambda each, index: SessionExecutor(self, each, index), weights, self.replicas
        )

    def close(self) -> None:
        self._probe.close()


@dataclasses.dataclass(frozen=True)
class _Built:
    feeds: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor]


class SessionExecutor:
    def __init__(self, device: SessionDevice, weights: Weights, replica: int) -> None:
        self._settings = device.engine.session
        self._xla = device.engine.settings.xla
        self._place = device.places[replica] if device.replicas > 1 else ""
        self._built: dict[tuple[str, Shapes], _Built] = {}
        self._building = threading.Lock()
        with tf.Graph().as_default() as self._graph, tf.device(self._place):
            self._variables = Variables(weights)
        config = device.config(tf1.ConfigProto(allow_soft_placement=True))
        self._session = sessions.open_session(self._graph, self._settings, config)

    def restore(self, prefix: str | None) -> None:
        self._variables.restore(self._session, prefix)

    def prepare(self, computation: Computation, shapes: Shapes, timeout: float) -> None:
        if (computation.digest, shapes) in self._built:
            return
        count = len(computation.slots)

        def call(*arguments: tf.Tensor) -> list[tf.Tensor]:
            return computation(arguments[:count], arguments[count:])

        with self._building, self._graph.as_default(), tf.device(self._place):
            if (computation.digest, shapes) in self._built:
                return
            require_room(len(self._built))
            feeds = [tf1.placeholder(dtype, shape) for shape, dtype in shapes]
            if self._xla:
                require_compilable(computation)
                call = tf.function(call, jit_compile=True, autograph=False)
                self._rehearse(call, computation, feeds, timeout)
            outputs = call(*self._variables.read(computation.slots), *feeds)
            self._built[computation.digest, shapes] = _Built(feeds, outputs)

    def run(self, computation: Computation, feeds: Arrays) -> list[np.ndarray]:
        shapes = shapes_of(feeds)
        self.prepare(computation, shapes, self._settings.timeout)
        built = self._built[computation.digest, shapes]
        options = sessions.run_options(self._settings.timeout, self._settings.report_oom)
        values = dict(zip(built.feeds, feeds, strict=True))
        return [np.asarray(output) for output in self._session.run(built.outputs, values, options)]

    def stream(self, steps: Sequence[Step]) -> Iterator[list[np.ndarray]]:
        return (self.run(*step) for step in steps)

    def close(self) -> None:
        sessions.close_session(self._session)

    def _rehearse(
        self, call: Callable, computation: Computation, feeds: Sequence[tf.Tensor], timeout: float
    ) -> None:
        """A session compiles on its first run. Zeros stand in, so that it need not wait for the
        restore."""
        zero = tf1.placeholder(tf.float32, [])
        weights = [
            tf.fill(slot.weight.shape, tf.cast(zero, slot.weight.dtype))
            for slot in computation.slots.values()
        ]
        values = {feed: np.zeros(feed.shape, feed.dtype.as_numpy_dtype) for feed in feeds}
        try:
            self._session.run(
                call(*weights, *feeds), {zero: 0, **values}, sessions.run_options(timeout)
            )
        except (ValueError, tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            raise refused("XLA", files.reason(error)) from error
