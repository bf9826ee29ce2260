"""Reads TensorFlow Serving's text protos. No TensorFlow is imported here."""

import bisect
import dataclasses
import logging
import os
import ssl
from typing import Any

from google.protobuf import text_format

from heartbeat.errors import BadInputError, excerpt
from predictor.batching import BatchSettings
from runner.rows.lines import read_lines
from runner.serve.schemas import serving_config_pb2
from runner.serve.settings import Pems

log = logging.getLogger(__name__)

_MOST_CHARACTERS = 4 << 20
_MOST_THREADS = 64
_MOST_QUEUED = 1 << 16


def text_of(path: str) -> str:
    lines, size = [], 0
    for line in read_lines([path], _MOST_CHARACTERS, keep_blank=True):
        size += len(line.text) + 1
        if size > _MOST_CHARACTERS:
            raise BadInputError(f"{path} is over {_MOST_CHARACTERS} characters")
        if line.problem and not line.text.lstrip().startswith("#"):
            raise BadInputError(f"{line.place}: {line.problem}")
        lines.append("" if line.problem else line.text)
    return "\n".join(lines)


def parsed(text: str, message: Any, path: str, is_secret: bool = False) -> Any:
    try:
        return text_format.Parse(text, message)
    except (text_format.ParseError, RecursionError) as error:
        line = error.GetLine() if isinstance(error, text_format.ParseError) else None
        cause = f"see line {line}" if is_secret else excerpt(error)
        kind = message.DESCRIPTOR.name
        raise BadInputError(f"{path} is not a {kind} in text form: {cause}") from None


def batching(path: str, others: BatchSettings) -> tuple[BatchSettings, bool]:
    """Applies a BatchingParameters file to `others`. Also returns whether it asks for padding."""
    given = parsed(text_of(path), serving_config_pb2.BatchingParameters(), path)

    def value(name: str, default: int) -> int:
        return getattr(given, name).value if given.HasField(name) else default

    sizes = tuple(given.allowed_batch_sizes)
    most = value("max_batch_size", max(sizes, default=others.max_batch_size))
    if given.enable_large_batch_splitting.value:
        most, sizes = _split_batches(most, value("max_execution_batch_size", most), sizes)
    if given.batch_timeout_micros.value:
        log.info("batch_timeout_micros is not used: a batch is what arrived during the last run")
    queued = others.max_queued_requests
    if given.HasField("max_enqueued_batches"):
        queued = min(given.max_enqueued_batches.value * most, _MOST_QUEUED)
    try:
        return dataclasses.replace(
            others,
            max_batch_size=most,
            allowed_batch_sizes=sizes,
            max_queued_requests=queued,
            threads=min(value("num_batch_threads", others.threads), _MOST_THREADS),
        ), given.pad_variable_length_inputs
    except BadInputError as error:
        raise BadInputError(f"{path}: {error}") from error


def _split_batches(
    max_batch_size: int, max_execution_size: int, sizes: tuple[int, ...]
) -> tuple[int, tuple[int, ...]]:
    """The most rows in a run, and the allowed sizes up to that, where large batches are split.

    In TensorFlow Serving the allowed sizes end at `max_batch_size`. A run takes up to
    `max_execution_batch_size` rows and is padded to the next allowed size, so the sizes after that
    one are never used.
    """
    if sizes and sizes[-1] == max_batch_size and list(sizes) == sorted(set(sizes)):
        sizes = sizes[: bisect.bisect_left(sizes, max_execution_size) + 1]
        return (sizes[-1] if max_execution_size > 0 else 0), sizes
    return max_execution_size, sizes


def metrics_path(path: str, usual: str | None) -> str | None:
    """The metrics' path according to a MonitoringConfig file, or None if it turns them off."""
    given = parsed(text_of(path), serving_config_pb2.MonitoringConfig(), path).prometheus_config
    if not given.enable:
        return None
    return "/" + given.path.removeprefix("/") if given.path else usual


def pems(path: str) -> Pems:
    given = parsed(text_of(path), serving_config_pb2.SSLConfig(), path, is_secret=True)
    if given.client_verify and not given.custom_ca:
        raise BadInputError(f"{path} has client_verify, but no custom_ca to verify by")
    authority = given.custom_ca if given.client_verify else ""
    # The PEMs are checked here, because gRPC would report only that it cannot listen.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        with open(os.memfd_create("pems"), "w") as both:
            print(given.server_cert, given.server_key, sep="\n", file=both, flush=True)
            context.load_cert_chain(f"/proc/self/fd/{both.fileno()}", password="")
        if authority:
            context.load_verify_locations(cadata=authority)
    except (OSError, TypeError) as error:
        raise BadInputError(
            f"{path} must hold PEM text, not paths, with \\n between its lines: an unencrypted "
            f"server_key, its server_cert and any custom_ca ({excerpt(error)})"
        ) from error
    return Pems(given.server_key.encode(), given.server_cert.encode(), authority.encode())
