"""Lingvo's PredictorRunnerBase, over this package's Predictor.

Programs built on it count on the import to define their flags, so this module does. Each gives way
to any other definition of its name, earlier or later. Nothing else in the package does so.
"""

import collections
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import Any

from absl import flags

from heartbeat.errors import BadInputError
from predictor import files
from predictor.api import Predictor
from predictor.checkpoints import find
from predictor.checkpoints.choose import LATEST, Rejection
from predictor.checkpoints.follow import Follower
from predictor.checkpoints.history import went_back
from predictor.checkpoints.layouts import Checkpoint
from predictor.models import ModelSpec
from predictor.models.graphs import exports

log = logging.getLogger(__name__)

FLAGS = flags.FLAGS

_FLAGS: dict[str, tuple[Any, ...]] = {
    "checkpoint": (flags.DEFINE_string, None, "One checkpoint, or a directory to follow."),
    "output_dir": (flags.DEFINE_string, None, "Where RunBatch writes."),
    "inference_graph": (flags.DEFINE_string, None, "By default the run's own, or an export."),
    "inference_subgraph_name": (flags.DEFINE_string, "", "By default the model's default."),
    "device_type": (flags.DEFINE_enum, "gpu", ["cpu", "gpu", "tpu"], "The kind of device."),
    "output_num_shards": (flags.DEFINE_integer, 1, "How many processes share the input."),
    "output_shard_id": (flags.DEFINE_integer, 0, "Which of them this one is, from 0."),
    "max_inputs": (flags.DEFINE_integer, 0, "Stop after this many inputs. 0 for all."),
    "input_id_filter": (flags.DEFINE_list, [], "Take only the inputs with these ids."),
    "tf_master": (flags.DEFINE_string, "local", "A TensorFlow worker's grpc:// address."),
    "inference_threads": (flags.DEFINE_integer, 1, "Batches to run at once."),
    "batch_size": (flags.DEFINE_integer, 64, "Inputs in one batch."),
    "prediction_step_interval": (flags.DEFINE_integer, 3000, "The least steps between outputs."),
}
for _name, (_define, *_arguments) in _FLAGS.items():
    if _name not in FLAGS:
        _define(_name, *_arguments, allow_override=True)

_LOCAL_POLL_SECONDS = 0.1
_REMOTE_POLL_SECONDS = 5.0
_BATCHES_AHEAD_PER_THREAD = 2


class PredictorRunnerBase:
    """Runs a subclass's `RunBatch` over its `InputGenerator`, for one checkpoint or a run's.

    The arguments, methods and protected attributes are those of Lingvo's class.
    """

    def __init__(
        self,
        checkpoint: str,
        output_dir: str | None = None,
        inference_graph: Any = None,
        inference_subgraph_name: str = "",
        device_type: str = "cpu",
        output_num_shards: int = 1,
        output_shard_id: int = 0,
        max_inputs: int = 0,
        input_id_filter: Iterable[Any] | None = None,
        tf_master: str = "local",
        inference_threads: int = 1,
        batch_size: int = 64,
        prediction_step_interval: int = 3000,
    ) -> None:
        if not checkpoint:
            raise BadInputError("checkpoint is needed: one checkpoint, or a directory of them")
        if not 0 <= output_shard_id < output_num_shards:
            raise BadInputError(
                f"output_shard_id {output_shard_id} is not one of {output_num_shards} shards, "
                "which count from 0"
            )
        if batch_size < 1 or inference_threads < 1:
            raise BadInputError("batch_size and inference_threads must be 1 or more")
        if device_type == "tpu" and "xla_device" in FLAGS and FLAGS["xla_device"].value != "tpu":
            raise BadInputError("device_type=tpu needs --xla_device=tpu")
        self._checkpoint = os.fspath(checkpoint)
        self._output_dir = output_dir and os.fspath(output_dir)
        self._output_num_shards = output_num_shards
        self._output_shard_id = output_shard_id
        self._max_inputs = max_inputs
        self._input_id_filter = [str(each) for each in input_id_filter or ()]
        self._batch_size = batch_size
        self._prediction_step_interval = prediction_step_interval

        # The trainer may not have made its directory yet. Following one takes an output_dir.
        may_arrive = self._output_dir and not find.locate(self._checkpoint).only
        if may_arrive or files.is_directory(self._checkpoint):
            first = _wait_for(Follower(self._checkpoint), lambda whole, _: whole).prefix
        elif files.exists(self._checkpoint + ".index"):
            first = self._checkpoint
        else:
            raise BadInputError(f"there is no checkpoint {self._checkpoint}")
        self._inference_graph = inference_graph or exports.graph_of_run(
            find.locate(first), ModelSpec(""), device_type
        )
        master = "" if tf_master == "local" else tf_master
        self._predictor = Predictor(
            self._inference_graph, inference_subgraph_name, first, device_type, master
        )
        self._threadpool = futures.ThreadPoolExecutor(inference_threads)
        self._locks = [threading.Lock() for _ in range(inference_threads)]

    @classmethod
    def FromFlags(cls, **kwargs: Any) -> Any:
        """An instance whose arguments are the flags' values, and `kwargs`."""
        return cls(**{name: getattr(FLAGS, name) for name in _FLAGS} | kwargs)

    def InputGenerator(self) -> Iterable[Any]:
        """Yields the inputs. With several shards, each must see them in the same order."""
        raise NotImplementedError(f"{type(self).__name__} must define InputGenerator")

    def RunBatch(self, output_dir: Any, batch: Sequence[tuple[int, Any]]) -> None:
        """Handles pairs of an input's id, counted from 0, and that input."""
        raise NotImplementedError(f"{type(self).__name__} must define RunBatch")

    def Run(self) -> None:
        """Goes through the inputs for one checkpoint, or follows a directory without end."""
        if self._output_dir:
            files.make_directory(self._output_dir)
        if files.is_directory(self._checkpoint):
            self._PredictContinuously()
        else:
            self._PredictOneCheckpoint(self._checkpoint, self._output_dir)

    def _ShouldProcessInputId(self, input_id: int) -> bool:
        return (
            not 0 < self._max_inputs <= input_id
            and (not self._input_id_filter or str(input_id) in self._input_id_filter)
            and input_id % self._output_num_shards == self._output_shard_id
        )

    def _OutputFilename(self, output_dir: str, name: str) -> str:
        shard = f"{self._output_shard_id:05d}-of-{self._output_num_shards:05d}"
        return f"{os.path.join(output_dir, name)}-{shard}"

    def _PredictOneCheckpoint(self, checkpoint: str, output_dir: Any) -> None:
        self._predictor.Load(checkpoint)

        def run(number: int, batch: list[tuple[int, Any]]) -> None:
            # A TPU graph sends successive calls to successive cores.
            with self._locks[number % len(self._locks)]:
                self.RunBatch(output_dir, batch)

        limit = self._max_inputs if self._max_inputs > 0 else None
        inputs = enumerate(itertools.islice(self.InputGenerator(), limit))
        wanted = (pair for pair in inputs if self._ShouldProcessInputId(pair[0]))
        batches = iter(lambda: list(itertools.islice(wanted, self._batch_size)), [])
        running: collections.deque[futures.Future] = collections.deque()
        try:
            for number, batch in enumerate(batches):
                if len(running) >= _BATCHES_AHEAD_PER_THREAD * len(self._locks):
                    running.popleft().result()
                running.append(self._threadpool.submit(run, number, batch))
            while running:
                running.popleft().result()
        finally:
            for future in running:
                future.cancel()

    def _PredictContinuously(self) -> None:
        if not self._output_dir:
            raise BadInputError("following a directory of checkpoints needs an output_dir")
        follower = Follower(self._checkpoint, on_reject=_warn)

        def load(checkpoint: Checkpoint, fingerprint: str) -> Checkpoint:
            self._predictor.Load(checkpoint.prefix)
            return checkpoint

        last: Checkpoint | None = None

        def is_due(checkpoint: Checkpoint) -> bool:
            if last is None or went_back(follower.layout, last, checkpoint):
                return True
            is_ahead = checkpoint.step >= last.step + max(self._prediction_step_interval, 1)
            return is_ahead and checkpoint not in follower.abandoned

        while True:
            last = _wait_for(follower, load, is_due)
            output_dir = os.path.join(self._output_dir, f"step_{last.step:08d}")
            files.make_directory(output_dir)
            self._PredictOneCheckpoint(last.prefix, output_dir)


def _wait_for(
    follower: Follower,
    use: Callable[[Checkpoint, str], Checkpoint],
    is_due: Callable[[Checkpoint], bool] = lambda checkpoint: True,
) -> Checkpoint:
    """Looks again and again for the newest whole checkpoint that is due."""
    for looks in itertools.count():
        follower.scan()
        due = itertools.takewhile(lambda c: is_due(c.checkpoint), follower.candidates(LATEST))
        if checkpoint := follower.take(due, use):
            return checkpoint
        follower.forget_passed_over()
        if not (looks or follower.live):
            log.info("waiting for a checkpoint; %s", follower.describe_contents())
        time.sleep(
            _LOCAL_POLL_SECONDS if files.is_local(follower.run.train_dir) else _REMOTE_POLL_SECONDS
        )
    raise AssertionError("unreachable")


def _warn(rejection: Rejection, error: Exception) -> None:
    log.warning("%s; waiting for it to change, or for the next one", error)
