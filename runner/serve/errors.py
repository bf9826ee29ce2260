"""The server's errors, and the gRPC and HTTP status that each one is reported as."""

import enum
import logging
from typing import Any, cast

from heartbeat.errors import (
    BadInputError,
    DeadlineError,
    DecoderError,
    DeviceError,
    DeviceLostError,
    OutOfMemoryError,
    StoppedError,
    excerpt,
)
from predictor import files
from predictor.batching.function import ExpiredInQueueError, OverloadedError

log = logging.getLogger(__name__)

_LONGEST_MESSAGE = 1000


class Code(enum.IntEnum):
    """The numbering that gRPC, TensorFlow and TensorFlow Serving share."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16

    @property
    def http(self) -> int:
        return _HTTP.get(self, 500)


_HTTP = {
    Code.OK: 200,
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.OUT_OF_RANGE: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.ALREADY_EXISTS: 409,
    Code.ABORTED: 409,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.CANCELLED: 499,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}


class RequestError(DecoderError):
    """Refuses a request with the given status."""

    def __init__(self, message: str, code: Code = Code.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


class TooLargeError(RequestError):
    """A body over the limit. HTTP reports it as 413, for which gRPC has no code."""

    @classmethod
    def beyond(cls, limit: int) -> "TooLargeError":
        return cls(f"the body is over {limit} bytes (--max_request_bytes)")


class ParameterError(RequestError):
    """A refusal that names the field at fault, as OpenAI's errors do."""

    def __init__(self, name: str, message: str, code: Code = Code.INVALID_ARGUMENT) -> None:
        super().__init__(message, code)
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, str(self), self.code)


class ReportedError(RequestError):
    """A streamed reply failed midway, and the error has already been sent in the stream."""


_CODES = (
    (ExpiredInQueueError, Code.RESOURCE_EXHAUSTED),
    (DeadlineError, Code.DEADLINE_EXCEEDED),
    (OutOfMemoryError, Code.RESOURCE_EXHAUSTED),
    (OverloadedError | DeviceError | DeviceLostError | StoppedError, Code.UNAVAILABLE),
    (BadInputError, Code.INVALID_ARGUMENT),
)


def code_of(error: BaseException) -> Code:
    if isinstance(error, RequestError):
        return error.code
    if isinstance(error, files.tf_errors("OpError")):
        return Code(cast(Any, error).error_code)
    return next((code for kind, code in _CODES if isinstance(error, kind)), Code.INTERNAL)


def status_of(error: BaseException | None) -> Code:
    """The status of a call that ended with `error`. A cancelled task raises no Exception."""
    if error is None:
        return Code.OK
    return code_of(error) if isinstance(error, Exception) else Code.CANCELLED


def message_of(error: BaseException) -> str:
    """The message for the caller. The details of a bug go to the log instead."""
    if not isinstance(error, (DecoderError, *files.tf_errors("OpError"))):
        log.error("a request failed unexpectedly", exc_info=error)
        return f"internal error ({type(error).__name__}); see the server's log"
    text = excerpt(files.reason(error), _LONGEST_MESSAGE)
    return text.encode(errors="replace")[:_LONGEST_MESSAGE].decode(errors="ignore")


def picklable(error: Exception) -> DecoderError:
    """The same error, in a form that a process without the model's libraries can unpickle."""
    if type(error) in (RequestError, ParameterError, TooLargeError, OverloadedError):
        return cast(DecoderError, error)
    return RequestError(message_of(error), code_of(error))
