"""Reads and writes TFRecords without TensorFlow, and notices when a file has been cut short.

TensorFlow's own reader takes a file that ends inside a record's header for a whole one.
"""

import io
import struct
from collections.abc import Iterator
from typing import IO

import google_crc32c
import pyarrow

from heartbeat.errors import BadInputError, excerpt
from predictor import files
from runner.rows.lines import PeekedStream

# A record's length and that length's checksum. The record and its own checksum follow.
_HEADER = struct.Struct("<Q4s")
_CHECKSUM_BYTES = 4


def read_tfrecords(path: str) -> Iterator[bytes]:
    """The records in order. Damage is a BadInputError, raised after the records before it."""
    count = 0
    try:
        with files.as_os_errors(), files.open_to_read(path) as file:
            raw = PeekedStream(file)
            is_plain = not raw.start or _is_header(raw.start[: _HEADER.size])
            # Arrow's gzip codec also reads zlib's streams.
            stream = io.BufferedReader(
                raw if is_plain else pyarrow.CompressedInputStream(raw, "gzip")
            )
            for record in records_in(stream):
                count += 1
                yield record
    except (OSError, EOFError, MemoryError, OverflowError) as error:
        raise BadInputError(
            f"cannot read {path} as TFRecord after {count:,} records: {excerpt(error)}"
        ) from error


def records_in(stream: IO[bytes]) -> Iterator[bytes]:
    """The records of an uncompressed stream. Damage is an EOFError."""
    while header := stream.read(_HEADER.size):
        if not _is_header(header):
            raise EOFError("a record's header is damaged or cut short")
        record = stream.read(_HEADER.unpack(header)[0])
        if stream.read(_CHECKSUM_BYTES) != _checksum(record):
            raise EOFError("a record is damaged or cut short")
        yield record


def framed(record: bytes) -> bytes:
    """`record` as it is written in a file."""
    length = struct.pack("<Q", len(record))
    return length + _checksum(length) + record + _checksum(record)


def _is_header(header: bytes) -> bool:
    return header[8:] == _checksum(header[:8])


def _checksum(content: bytes) -> bytes:
    """The format's masked CRC-32C."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
