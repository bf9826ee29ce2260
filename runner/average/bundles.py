"""Averages TensorFlow's checkpoints, alone or inside SavedModels."""

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from predictor.checkpoints.restore import EMA_SUFFIX, OpenCheckpoint, opened
from predictor.models.graphs.saved_models import variables_of
from runner.average.mean import Mean

_SHARD_BYTES = 64 << 20
_ATTRIBUTES = "/.ATTRIBUTES/"
_OPTIMIZER_NAME = re.compile(r"(^|/)(optimizers?|beta[12]_power(_\d+)?|\.OPTIMIZER_SLOT)(/|$)")
_STEP_COUNTERS = ("_iterations", "iterations", "iter")


def optimizer_state(names: Collection[str]) -> set[str]:
    """Which of a checkpoint's tensors an optimizer keeps, to judge by their names."""
    paths = {name: name.partition(_ATTRIBUTES)[0] for name in names}
    split = (path.rpartition("/") for name, path in paths.items() if path != name)
    roots = tuple(f"{root}/" for root, _, leaf in split if root and leaf in _STEP_COUNTERS)

    def is_a_slot(name: str) -> bool:
        parents = (name[: match.start()] for match in re.finditer("/", name))
        return not name.endswith(EMA_SUFFIX) and any(parent in paths for parent in parents)

    return {
        name
        for name, path in paths.items()
        # Keras 3's optimizers list the model's own weights, which are then often stored there.
        if "/_trainable_variables/" not in path
        and (_OPTIMIZER_NAME.search(path) or path.startswith(roots) or is_a_slot(name))
    }


def average_bundles(sources: Sequence[str], target: str, mean: Mean) -> None:
    """It writes a data file for every 64 MiB, since TensorFlow saves a file's tensors at once."""
    with contextlib.ExitStack() as stack, tf.device("/device:CPU:0"):
        checkpoints = [stack.enter_context(opened(prefix, {})) for prefix in sources]
        stored, newest = checkpoints[-1].stored, checkpoints[-1]
        of_the_optimizer = optimizer_state(stored)
        shards: list[str] = []
        held: dict[str, Any] = {}
        for number, (name, weight) in enumerate(sorted(stored.items()), 1):
            # A table's values have no fixed order.
            is_a_variable = _ATTRIBUTES not in name or name.endswith("/VARIABLE_VALUE")
            dtype = weight.dtype.name if is_a_variable else ""
            read = functools.partial(_read, checkpoints, name)
            if mean.takes(name, dtype, name in of_the_optimizer, read):
                held[name] = mean.of(name, read)
            else:
                held[name] = _restored(newest, name)
            if number == len(stored) or sum(stored[n].least_bytes for n in held) >= _SHARD_BYTES:
                shards.append(f"{target}_temp/part-{len(shards)}")
                tf.raw_ops.SaveV2(
                    prefix=shards[-1],
                    tensor_names=list(held),
                    shape_and_slices=[""] * len(held),
                    tensors=list(held.values()),
                )
                held = {}
        tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=shards, destination_prefix=target)


def _read(checkpoints: Sequence[OpenCheckpoint], name: str, index: int) -> Any:
    return _restored(checkpoints[index], name).numpy()


def _restored(checkpoint: OpenCheckpoint, name: str) -> tf.Tensor:
    dtype = checkpoint.stored[name].dtype
    return tf.raw_ops.RestoreV2(
        prefix=checkpoint.prefix, tensor_names=[name], shape_and_slices=[""], dtypes=[dtype]
    )[0]


def average_saved_models(sources: Sequence[str], target: str, mean: Mean) -> None:
    # The fingerprint is of the old weights.
    shutil.copytree(
        sources[-1], target, ignore=shutil.ignore_patterns("variables.*", "fingerprint.pb")
    )
    os.makedirs(os.path.dirname(variables_of(target)), exist_ok=True)
    average_bundles(list(map(variables_of, sources)), variables_of(target), mean)
