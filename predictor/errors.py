"""What an exception means. Importing this loads no TensorFlow."""

import contextlib
import enum
import logging
from collections.abc import Iterator

from heartbeat.errors import (
    BadCheckpointError,
    BadInputError,
    DeadlineError,
    DecoderError,
    DeviceError,
    DeviceLostError,
    ModelError,
    OutOfMemoryError,
    UnreadableCheckpointError,
    excerpt,
)
from predictor import files
from predictor.files import tf_errors

log = logging.getLogger(__name__)

_LOST = ("AbortedError", "UnavailableError")
_INPUT = ("InvalidArgumentError", "OutOfRangeError")
_ALLOCATIONS = "Current usage from device"


class Phase(enum.Enum):
    """The values begin a message about a subject."""

    COMPILE = "{} cannot be compiled"
    RESTORE = "{} cannot be loaded"
    WARM_UP = "{} failed a warm-up"
    RUN = "{} failed"


def lost_errors() -> tuple[type[Exception], ...]:
    """What a call raises when its worker has died or restarted, and some ops raise themselves."""
    return tf_errors(*_LOST)


def device_errors() -> tuple[type[Exception], ...]:
    return DeviceError, *tf_errors(*_LOST, "InternalError")


def memory_errors() -> tuple[type[Exception], ...]:
    return OutOfMemoryError, MemoryError, *tf_errors("ResourceExhaustedError")


def classify(error: BaseException, phase: Phase, subject: str = "the model") -> BaseException:
    """`error` in our vocabulary, by its type and by the phase that raised it.

    It never says that a device is lost: only a failed probe does. A bug is returned as it is.
    """
    kind = _kind_of(error, phase)
    if kind is None or isinstance(error, kind):
        return error
    cause = excerpt(files.reason(error), 600) or type(error).__name__
    head = phase.value.format(subject)
    if kind is OutOfMemoryError:
        log_allocations(error)
        head += ", out of memory"
    elif phase is Phase.RUN and isinstance(error, tf_errors("OpError")):
        head += f" with {type(error).__name__}"
    ours = kind(f"{head}: {cause}")
    ours.__cause__ = error
    return ours


@contextlib.contextmanager
def classified(phase: Phase, subject: str = "the model") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (ours := classify(error, phase, subject)) is error:
            raise
        raise ours from error


def _kind_of(error: BaseException, phase: Phase) -> type[DecoderError] | None:
    if isinstance(error, DeviceLostError):
        return None
    if isinstance(error, memory_errors()):
        return OutOfMemoryError
    is_of_the_run = isinstance(
        error, (DeviceError, ModelError, DeadlineError, *tf_errors("OpError"))
    )
    if phase is Phase.WARM_UP and isinstance(error, BadInputError):
        return BadCheckpointError
    if not is_of_the_run:
        return None
    if phase in (Phase.RESTORE, Phase.WARM_UP):
        return UnreadableCheckpointError if phase is Phase.RESTORE else BadCheckpointError
    if isinstance(error, (DeadlineError, *tf_errors("DeadlineExceededError"))):
        return DeadlineError
    if isinstance(error, device_errors()):
        return DeviceError
    if phase is Phase.COMPILE or isinstance(error, tf_errors(*_INPUT)):
        return BadInputError
    return ModelError


def may_be_of_the_device(error: BaseException | None) -> bool:
    """Whether to probe before blaming anything else. A dying worker fails calls in many ways."""
    return isinstance(error, (DeviceError, BadCheckpointError, *tf_errors("OpError")))


def log_allocations(error: BaseException) -> None:
    """Logs the live tensors that TensorFlow lists when asked to report on running out of memory."""
    _, found, report = str(error).partition(_ALLOCATIONS)
    if found:
        log.warning("%s%s", found, report.partition("Original stack trace")[0].rstrip())
