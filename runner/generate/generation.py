"""What both ways of generating share: records into prompts, and the loop that resumes."""

import abc
import collections
import dataclasses
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

from heartbeat.errors import BadInputError, StoppedError
from heartbeat.monitor import Monitor
from predictor.language.prompts import Prompt, Tokenizer
from predictor.text.messages import (
    CHAT_COLUMNS,
    are_messages,
    chat_in,
    messages_in,
    refuse_chat_columns,
)
from runner.generate.formats import Item
from runner.generate.settings import GenerateSettings
from runner.rows import examples, lines, records
from runner.rows.loop import Answered, Progress, work_through
from runner.rows.read_ahead import ReadAhead
from runner.rows.records import Record
from runner.rows.writer import Rows, is_stream

READ_AHEAD = 2048
_LARGEST_ROW = 4 << 20
_WANTED = records.Wanted(needed=("prompt", "messages"), others=("id", *CHAT_COLUMNS))


@dataclasses.dataclass(frozen=True)
class Errand:
    """What a job was given, whatever its model."""

    settings: GenerateSettings
    prefix: str | None
    fingerprint: str | None
    verify: Callable[[], None]
    """Raises BadCheckpointError if the checkpoint has been overwritten since the job began."""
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
            text = record.content.decode().strip()
            is_chat = self._settings.continuation.chat
            return Item(
                record,
                self._prompt({"prompt": text}) if is_chat else self._tokenizer.from_text(text),
            )
        row = examples.fields_of(record, (*_WANTED.needed, *_WANTED.others))
        if record.format == "cells":
            row = {name: cell for name, cell in row.items() if cell}
        return Item(record, self._prompt(row), row.get("id"))

    def _prompt(self, row: Mapping[str, Any]) -> Prompt:
        tokenizer, given, is_chat = (
            self._tokenizer,
            row.get("prompt"),
            self._settings.continuation.chat,
        )
        if (given is None) == (row.get("messages") is None):
            raise BadInputError("a row must be an object with one of 'prompt' and 'messages'")
        if given is None or are_messages(given):
            column = "messages" if given is None else "prompt"
            return tokenizer.from_chat(chat_in(row, messages_in(row, column)))
        if is_chat and isinstance(given, str):
            return tokenizer.from_chat(chat_in(row, [{"role": "user", "content": given}]))
        if is_chat or not isinstance(given, str | list):
            raise BadInputError("'prompt' must be text or, without --chat, a list of ids")
        refuse_chat_columns(row)
        return (
            tokenizer.from_exact_text(given)
            if isinstance(given, str)
            else tokenizer.from_ids(given)
        )


def key_of(record: Record) -> bytes:
    return record.content.decode(errors="surrogateescape").strip().encode(errors="surrogateescape")
