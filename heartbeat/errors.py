"""The one error vocabulary. The edges turn these into exit codes, HTTP and gRPC statuses."""

import re
from collections.abc import Sequence

# Control characters could steer a terminal, and UTF-8 cannot encode a lone surrogate.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class DecoderError(Exception):
    """A failure whose message is enough for the user: it is shown without a traceback."""


class BadInputError(DecoderError, ValueError):
    """The flags, model, file or request cannot work. Trying again will not help."""


class TransientError(BadInputError):
    """A job cannot start for a fault that passes: a full disk, a run that cannot be read."""


class CompileError(BadInputError):
    """A compiler refused the program. The message quotes it."""


class ContextError(BadInputError):
    """A prompt and its continuation are more tokens than the model can hold."""


class UnscorableError(BadInputError):
    """The scorer or its examples are at fault, so no other checkpoint would do better."""


class BadCheckpointError(DecoderError):
    """A checkpoint is absent, incomplete, damaged or unreadable. That may change."""


class UnreadableCheckpointError(BadCheckpointError):
    """Reading it failed, which says nothing against the checkpoint itself."""


class UnfinishedCheckpointError(BadCheckpointError):
    """Its writer has not finished it, or never will."""


class MissingTokenizerError(UnfinishedCheckpointError):
    """Its weights are there and its tokenizer is not. That may be saved later."""


class WrongCheckpointError(BadCheckpointError):
    """A checkpoint is whole, but its names, shapes or types are another model's."""


class OutputError(DecoderError):
    """Results cannot be written: a full disk, a read-only directory."""


class ModelError(DecoderError):
    """The model failed while it ran, and not plainly for its input."""


class OutOfMemoryError(DecoderError):
    """The weights or a run do not fit. A smaller run, or a later try, may."""


class DeadlineError(DecoderError, TimeoutError):
    """A call's time ran out."""


class DeviceError(DecoderError):
    """A call failed as it would on a lost device, but an op can do that too. A probe tells."""


class DeviceLostError(DecoderError):
    """The device or its worker failed a probe."""


class StalledError(DeviceLostError):
    """A batch took so long that the job gives the device up, and does not try again."""


class StoppedError(DecoderError):
    """The work was cut short because its owner was told to stop."""


def printable(text: str) -> str:
    """`text` with escapes for the characters that a reply, a label or a log cannot safely hold.

    Python gives a lone surrogate for each byte of a file name or a flag that is not UTF-8.
    """
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def excerpt(value: object, limit: int = 300) -> str:
    """`value` as one bounded line, for quoting input or another library's message."""
    text = printable(" ".join(str(value)[: limit * 8].split()))
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listed(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"'{excerpt(name, 60)}'" for name in names[:most]) + more
