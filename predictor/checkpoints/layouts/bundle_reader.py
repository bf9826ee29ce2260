"""Opens a TensorFlow checkpoint's index with TensorFlow, which finding a checkpoint never needs."""

import contextlib
import dataclasses
import math
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from heartbeat.errors import BadCheckpointError, UnreadableCheckpointError, excerpt
from predictor import files

# TensorFlow reads a checkpoint's path as a pattern.
_PATTERN_CHARACTERS = re.compile(r"[\[\]\\*?]")


@dataclasses.dataclass(frozen=True)
class Weight:
    """What a model wants of one tensor in a checkpoint."""

    shape: tf.TensorShape
    dtype: tf.DType

    @property
    def least_bytes(self) -> int:
        is_plain = self.dtype not in (tf.string, tf.variant, tf.resource)
        return (self.shape.num_elements() or 0) * self.dtype.size if is_plain else 0


@contextlib.contextmanager
def plain_path(prefix: str) -> Iterator[str]:
    """A spelling of `prefix` that TensorFlow does not take for a pattern."""
    if not (files.is_local(prefix) and _PATTERN_CHARACTERS.search(prefix)):
        yield prefix
        return
    directory, name = os.path.split(os.path.abspath(prefix))
    with tempfile.TemporaryDirectory(prefix="decoder-") as links:
        for entry in os.listdir(directory):
            if entry.startswith(name + "."):
                link = os.path.join(links, "ckpt" + entry.removeprefix(name))
                os.symlink(os.path.join(directory, entry), link)
        yield os.path.join(links, "ckpt")


def read_index(name: str, plain: str) -> tuple[Any, dict[str, Weight], float]:
    """A reader, the stored tensors, and the data files' size. Raises BadCheckpointError."""
    try:
        on_disk = _data_bytes(plain)
        reader = tf.compat.v1.train.NewCheckpointReader(plain)
        dtypes, shapes = reader.get_variable_to_dtype_map(), reader.get_variable_to_shape_map()
    except (OSError, tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
        raise read_error(name, error) from error
    return reader, {k: Weight(tf.TensorShape(shapes[k]), dtypes[k]) for k in shapes}, on_disk


def require_room(name: str, stored: Mapping[str, Weight], on_disk: float) -> None:
    """Raises BadCheckpointError if the data files are too short for the stored tensors.

    A restore might not notice, since the cut may lie in the optimizer's state.
    """
    if 0 < on_disk < (needed := sum(weight.least_bytes for weight in stored.values())):
        # This is how TensorFlow's reader reports a short file, and Predictor goes by the cause.
        cause = IndexError(f"{on_disk} of {needed} bytes")
        raise read_error(name, cause) from cause


def require_whole(name: str, prefix: str) -> None:
    """Raises BadCheckpointError unless the index can be read and the data files fit it."""
    with plain_path(prefix) as plain:
        require_room(name, *read_index(name, plain)[1:])


def read_error(name: str, error: Exception) -> BadCheckpointError:
    """What a failure of TensorFlow's reader says about the checkpoint."""
    if isinstance(error, tf.errors.OutOfRangeError | IndexError):
        state = "cut short"
    elif isinstance(error, tf.errors.DataLossError):
        state = "damaged"
    else:
        return UnreadableCheckpointError(f"{name} is unreadable: {excerpt(files.reason(error))}")
    return BadCheckpointError(f"{name} is {state}: {excerpt(files.reason(error))}")


def _data_bytes(prefix: str) -> float:
    """The size of all data files together. Infinite where a file has no size to go by."""
    single = f"{prefix}.data-00000-of-00001"
    paths = [single] if files.exists(single) else files.glob(f"{prefix}.data-*-of-*")
    if files.is_local(prefix) and not all(map(os.path.isfile, paths)):
        return math.inf
    return sum(files.stamp(path)[0] for path in paths)
