"""Parses a large protocol buffer in pieces, so that other threads can run between them.

The parser holds the interpreter for a whole call, which takes seconds if a message has millions of
parts. Merging one run of whole fields after another gives the same message.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.message import DecodeError, Message

from runner.serve.requests.signatures import MOST_FEEDS, check_strings
from runner.serve.settings import Limits

_PIECE_BYTES = 256 << 10
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def parse(message_type: Any, content: bytes, limits: Limits) -> Any:
    """Raises DecodeError, or RequestError for a message with too many parts."""
    message = message_type()
    try:
        _merge(message, memoryview(content), limits)
    except (RecursionError, UnicodeDecodeError) as error:
        raise DecodeError(str(error)) from None
    return message


def _merge(message: Any, data: memoryview, limits: Limits) -> None:
    merged = parts = 0
    for tag, start, value_start, end in _fields(data):
        parts += tag & 7 == _DELIMITED
        if end - merged < _PIECE_BYTES:
            continue
        # The slack is for the fields that hold no strings or examples.
        check_strings(parts - MOST_FEEDS, limits)
        message.MergeFromString(data[merged:start])
        value, merged = data[value_start:end], end
        if len(value) < _PIECE_BYTES or not _merge_child(message, tag >> 3, value, limits):
            message.MergeFromString(data[start:end])
    message.MergeFromString(data[merged:])


def _merge_child(parent: Any, number: int, value: memoryview, limits: Limits) -> bool:
    """False if the field holds no message. Bytes and packed numbers are quick to parse whole."""
    field = parent.DESCRIPTOR.fields_by_number.get(number)
    if not (field and field.message_type):
        return False
    child = getattr(parent, field.name)
    if isinstance(child, Mapping):
        if not field.message_type.fields_by_name["value"].message_type:
            return False
        entry = {tag >> 3: value[at:end] for tag, _, at, end in _fields(value) if tag >> 3 <= 2}
        child, value = child[str(entry.get(1, b""), "utf-8")], entry.get(2, value[:0])
        child.Clear()
    elif not isinstance(child, Message):
        child = child.add()
    _merge(child, value, limits)
    return True


def _fields(data: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and where the field starts, its value starts, and both end."""
    end = 0
    while (start := end) < len(data):
        tag, value_start = _varint(data, start)
        if (kind := tag & 7) == _DELIMITED:
            size, value_start = _varint(data, value_start)
            end = value_start + size
        elif kind == _VARINT:
            end = _varint(data, value_start)[1]
        elif kind in _FIXED_SIZES:
            end = value_start + _FIXED_SIZES[kind]
        else:
            raise DecodeError("a field has an unknown wire type")
        if end > len(data):
            raise DecodeError("a field is cut short")
        yield tag, start, value_start, end


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """The number at `start`, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise DecodeError("a number is cut short or too long")
