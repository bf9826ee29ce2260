"""The errors that are both ours and what Lingvo's Predictor raises."""

import functools
from typing import Any

import tensorflow as tf

from heartbeat.errors import (
    BadCheckpointError,
    BadInputError,
    DeviceLostError,
    WrongCheckpointError,
)
from predictor.tensors.specs import IncompleteFeedsError


class MissingFeedError(tf.errors.InvalidArgumentError, IncompleteFeedsError):
    """A call lacks a feed that its fetches need."""


class MissingModelError(tf.errors.NotFoundError, BadInputError):
    """There is no model at a path."""


class WorkerLostError(tf.errors.UnavailableError, DeviceLostError):
    """A worker did not come back in time."""


def as_tensorflow_error(error: BadCheckpointError) -> BadCheckpointError:
    """`error`, also of the type that TensorFlow's own restore op would have raised."""
    cause = error.__cause__
    kind = tf.errors.NotFoundError
    if isinstance(cause, IndexError):
        kind = tf.errors.OutOfRangeError
    elif type(cause) is tf.errors.OpError:
        # The checkpoint reader gives no code, only a message.
        kind = tf.errors.DataLossError if "Checksum" in str(cause) else kind
    elif isinstance(cause, tf.errors.OpError):
        kind = type(cause)
    ours: type = (
        WrongCheckpointError if isinstance(error, WrongCheckpointError) else BadCheckpointError
    )
    return _both(ours, kind)(None, None, str(error))


@functools.cache
def _both(ours: type, theirs: type) -> Any:
    # The class has no importable name, so it crosses to another process as plain `ours`.
    members = {"__module__": ours.__module__, "__reduce__": lambda self: (ours, (str(self),))}
    return type(ours.__name__, (theirs, ours), members)
