"""What both ways of generating share: records into prompts, and the loop that resumes."""

import abc
import collections
import dataclasses
import json
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

from heartbeat.errors import BadInputError, StoppedError, excerpt
from heartbeat.monitor import Monitor
from predictor.language.chat import checked_messages
from predictor.language.prompts import Prompt, Tokenizer
from runner.generate.formats import Item
from runner.generate.settings import GenerateSettings
from runner.rows import examples, lines, records
from runner.rows.loop import Answered, Progress, work_through
from runner.rows.read_ahead import ReadAhead
from runner.rows.records import Record
from runner.rows.writer import Rows, is_stream

READ_AHEAD = 2048
_LARGEST_ROW = 4 << 20
_WANTED = records.Wanted(needed=("prompt", "messages"), others=("id",))


@dataclasses.dataclass(frozen=True)
class Errand:
    """What a job was given, whatever its model."""

    settings: GenerateSettings
    prefix: str | None
    fingerprint: str | None
    rows: Rows
    monitor: Monitor
    stop: threading.Event
    progress: Progress


class Generation(abc.ABC):
    def __init__(self, errand: Errand, tokenizer: Tokenizer, identity: Mapping[str, Any]) -> None:
        """`identity` is what else decides the rows, by the names that a user is told."""
        self._errand = errand
        self._settings = errand.settings
        self._monitor = errand.monitor
        self._tokenizer = tokenizer
        self._identity = identity
        self._inputs = records.inputs_of(self._settings.inputs, self._settings.input_format, "text")
        self._piped = any(path == lines.STDIN or is_stream(path) for path in errand.settings.inputs)
        self._total: int | None = None

    def run(self) -> None:
        errand, settings = self._errand, self._settings
        job = {
            **self._identity,
            "checkpoint": errand.fingerprint,
            "tokenising": self._tokenizer.identity,
            "input format": settings.input_format,
            "output format": dataclasses.astuple(settings.format),
        }
        work_through(
            *(errand.rows, job, self._records(), key_of, self._items, READ_AHEAD, self._answer),
            *(errand.monitor, errand.stop, self._progress),
        )

    @abc.abstractmethod
    def _answer(self, ahead: ReadAhead[Item]) -> Generator[Answered, None, None]: ...

    def _progress(self, done: int) -> None:
        self._errand.progress(done, self._total)

    def _survey(self) -> collections.Counter[int] | None:
        """The prompts of each length. Files are read twice, so that a bad line costs no compile."""
        if self._piped:
            return None
        lengths = self._lengths(self._items(self._records()))
        self._total = lengths.total()
        return lengths

    def _lengths(self, items: Iterable[Item]) -> collections.Counter[int]:
        lengths: collections.Counter[int] = collections.Counter()
        for item in items:
            if self._errand.stop.is_set():
                raise StoppedError("stopped")
            lengths[len(item.prompt.ids)] += 1
        return lengths

    def _records(self) -> Iterator[Record]:
        return records.read_records(self._inputs, _WANTED)

    def _items(self, found: Iterable[Record]) -> Iterator[Item]:
        for record in found:
            try:
                yield self._item(record)
            except BadInputError as error:
                raise BadInputError(f"{record.place}: {error}") from error

    def _item(self, record: Record) -> Item:
        if record.problem:
            raise BadInputError(record.problem)
        if len(record.content) > _LARGEST_ROW:
            raise BadInputError(f"the row is too long: it has more than {_LARGEST_ROW:,} bytes")
        if record.format == "text":
            return Item(record, self._prompt(record.content.decode().strip(), is_exact=False))
        row = _fields_of(record)
        if (row.get("prompt") is None) == (row.get("messages") is None):
            raise BadInputError("a row must be an object with one of 'prompt' and 'messages'")
        if row.get("messages") is not None:
            prompt = self._tokenizer.from_messages(checked_messages(row["messages"]))
        elif isinstance(row["prompt"], str):
            prompt = self._prompt(row["prompt"], is_exact=True)
        elif isinstance(row["prompt"], list) and not self._settings.continuation.chat:
            prompt = self._tokenizer.from_ids(row["prompt"])
        else:
            raise BadInputError("'prompt' must be text or, without --chat, a list of ids")
        return Item(record, prompt, row.get("id"))

    def _prompt(self, text: str, is_exact: bool) -> Prompt:
        tokenizer = self._tokenizer
        if self._settings.continuation.chat:
            return tokenizer.from_messages([{"role": "user", "content": text}])
        return tokenizer.from_exact_text(text) if is_exact else tokenizer.from_text(text)


def _fields_of(record: Record) -> dict[str, Any]:
    row = examples.fields_of(record, (*_WANTED.needed, *_WANTED.others))
    if record.format == "cells":
        row = {name: cell for name, cell in row.items() if cell}
    try:
        # A table's cell holds them as JSON.
        if isinstance(row.get("messages"), str):
            row["messages"] = json.loads(row["messages"])
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"'messages' is not JSON: {excerpt(error)}") from error
    return row


def key_of(record: Record) -> bytes:
    return record.content.decode(errors="surrogateescape").strip().encode(errors="surrogateescape")
