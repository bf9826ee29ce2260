"""Reads a checkpoint, checked: all of the right weights, or an error that says what is wrong."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from heartbeat.errors import BadCheckpointError, WrongCheckpointError
from predictor.checkpoints.layouts import Checkpoint, bundle_reader
from predictor.checkpoints.layouts.bundle import BUNDLE, fingerprint
from predictor.checkpoints.layouts.bundle_reader import Weight
from predictor.checkpoints.layouts.entry import reading
from predictor.checkpoints.pin import at_hand
from predictor.errors import lost_errors, memory_errors

EMA_SUFFIX = "/ExponentialMovingAverage"
_NAMED_AT_MOST = 3
# A restore op holds all of its tensors at once, beside the weights that they replace.
_BYTES_PER_RESTORE_OP = 32 << 20


def is_cast(wanted: tf.DType, stored: tf.DType) -> bool:
    """Models are trained in float32 and run in bfloat16, so that one conversion is made."""
    return (wanted, stored) == (tf.bfloat16, tf.float32)


def mismatch(wanted: Mapping[str, Weight], stored: Mapping[str, Weight], casts: bool) -> str | None:
    """How `stored` fails to supply `wanted`, or None if it does not."""
    problems = []
    for name, want in sorted(wanted.items()):
        have = stored.get(name)
        if have is None:
            problems.append(f"{name} is missing")
        elif not want.shape.is_compatible_with(have.shape):
            problems.append(f"{name} has shape {have.shape} where the model has {want.shape}")
        elif want.dtype != have.dtype and not (casts and is_cast(want.dtype, have.dtype)):
            problems.append(f"{name} is {have.dtype.name} where the model has {want.dtype.name}")
    if len(problems) > _NAMED_AT_MOST:
        problems[_NAMED_AT_MOST:] = [f"and {len(problems) - _NAMED_AT_MOST} more"]
    return "; ".join(problems) or None


@dataclasses.dataclass
class OpenCheckpoint:
    prefix: str
    """A spelling of the path that TensorFlow can read."""
    reader: Any
    """Usable only inside the block of `opened`."""
    stored: Mapping[str, Weight]
    fingerprint: str


@contextlib.contextmanager
def opened(
    prefix: str, wanted: Mapping[str, Weight], casts: bool = False
) -> Iterator[OpenCheckpoint]:
    """Checks a checkpoint against `wanted`, for the block to read it by reader or restore op.

    Raises WrongCheckpointError for another model's. Raises BadCheckpointError if reading fails or
    the checkpoint changes meanwhile; what the block has loaded must then not be used. Errors that
    may be the device's or the memory's pass through. With `casts`, the block converts types as
    `is_cast` allows.
    """
    name = os.path.basename(prefix)
    before = fingerprint(prefix)
    with _plain_path(prefix) as plain:
        reader, stored, on_disk = bundle_reader.read_index(name, plain)
        checkpoint = OpenCheckpoint(plain, reader, stored, before)
        try:
            if problem := mismatch(wanted, checkpoint.stored, casts):
                raise WrongCheckpointError(f"{name} is not a checkpoint of this model: {problem}")
            bundle_reader.require_room(name, stored, on_disk)
            yield checkpoint
        except (*lost_errors(), *memory_errors()):
            raise
        except (tf.errors.OpError, IndexError) as error:
            # The reader reports a short data file as an IndexError.
            raise bundle_reader.read_error(name, error) from error
        finally:
            # An error's traceback would otherwise keep the files open.
            checkpoint.reader = reader = None
    if fingerprint(prefix) != before:
        raise BadCheckpointError(f"{name} changed while it was being read")


@contextlib.contextmanager
def _plain_path(prefix: str) -> Iterator[str]:
    if prefix.startswith("s3://"):  # TensorFlow can read gs:// alone.
        directory, name = os.path.split(prefix)
        with reading(Checkpoint(0, prefix)):
            remote = BUNDLE.read(directory, name, BUNDLE.entries_of(directory, name))
        with at_hand(remote, BUNDLE) as local:
            yield local.prefix
    else:
        with bundle_reader.plain_path(prefix) as plain:
            yield plain


class Restorer:
    """Restore ops for graph variables, keyed by their names in a checkpoint.

    Build it in the variables' graph. By default it covers all of that graph's global variables.
    """

    def __init__(self, variables: Mapping[str, tf.Variable] | None = None) -> None:
        if variables is None:
            variables = {v.op.name: v for v in tf.compat.v1.global_variables()}
        self.wanted = {name: Weight(v.shape, v.dtype.base_dtype) for name, v in variables.items()}
        self.prefix = tf.compat.v1.placeholder(tf.string, [], name="restore_prefix")
        self._variables = variables
        halves = [name for name, weight in self.wanted.items() if weight.dtype == tf.bfloat16]
        self.op = self._assign(self.wanted)
        """Restores a checkpoint for which `needs_casts` is false."""
        self._but_halves = (
            self._assign({n: w for n, w in self.wanted.items() if n not in halves})
            if halves
            else self.op
        )
        self._halves = {
            (name, stored): self._assign({name: Weight(self.wanted[name].shape, stored)})
            for name in halves
            for stored in (tf.bfloat16, tf.float32)
        }

    def needs_casts(self, checkpoint: OpenCheckpoint) -> bool:
        return any(checkpoint.stored[name].dtype != tf.bfloat16 for name, _ in self._halves)

    def run(self, session: tf.compat.v1.Session, checkpoint: OpenCheckpoint) -> None:
        ops = [self.op]
        if self.needs_casts(checkpoint):
            stored = checkpoint.stored
            ops = [self._but_halves]
            ops += [op for (name, dtype), op in self._halves.items() if stored[name].dtype == dtype]
        session.run(ops, {self.prefix: checkpoint.prefix})

    def restore(self, session: tf.compat.v1.Session, prefix: str) -> OpenCheckpoint:
        """After an error the session holds mixed weights, until a restore succeeds."""
        with opened(prefix, self.wanted, casts=True) as checkpoint:
            self.run(session, checkpoint)
        return checkpoint

    def _assign(self, stored: Mapping[str, Weight]) -> tf.Operation:
        assignments = []
        for names in _groups(stored):
            with tf.device("/device:CPU:0"):
                values = tf.raw_ops.RestoreV2(
                    prefix=self.prefix,
                    tensor_names=names,
                    shape_and_slices=[""] * len(names),
                    dtypes=[stored[name].dtype for name in names],
                )
            for name, value in zip(names, values, strict=True):
                cast = tf.cast(value, self.wanted[name].dtype)
                assignments.append(self._variables[name].assign(cast, read_value=False))
        return tf.group(*assignments, name="restore_weights")


def _groups(weights: Mapping[str, Weight]) -> Iterator[Sequence[str]]:
    names: list[str] = []
    size = 0
    for name, weight in sorted(weights.items()):
        names.append(name)
        size += (weight.shape.num_elements() or 0) * weight.dtype.size
        if size >= _BYTES_PER_RESTORE_OP:
            yield names
            names, size = [], 0
    if names:
        yield names
