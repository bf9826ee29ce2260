"""What both ways of generating share: records into prompts, and the loop that resumes."""

import abc
import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from heartbeat.errors import BadInputError, StoppedError
from heartbeat.monitor import Monitor
from predictor.generation import search
from predictor.generation.completion import Completion
from predictor.generation.generator import Generator
from predictor.generation.requests import Request, usual_max_tokens
from predictor.models.base import Capability
from predictor.models.language import LanguageModel, Plan
from predictor.models.layered import LayeredModel
from predictor.text.messages import (
    CHAT_COLUMNS,
    are_messages,
    chat_in,
    messages_in,
    refuse_chat_columns,
)
from predictor.text.structured import after_reasoning
from predictor.text.tokenizer import Prompt
from runner.generate.formats import Item
from runner.generate.settings import GenerateSettings
from runner.rows import examples, lines, records
from runner.rows.loop import Answered, Progress, work_through
from runner.rows.read_ahead import ReadAhead
from runner.rows.records import Record
from runner.rows.writer import Rows, is_stream
from runner.supervisor import Supervised, Supervisor

READ_AHEAD = 2048
_LARGEST_ROW = 4 << 20
_WANTED = records.Wanted(needed=("prompt", "messages"), others=("id", *CHAT_COLUMNS))

Answers = collections.abc.Generator[Answered, None, None]


@dataclasses.dataclass(frozen=True)
class GenerateContext:
    """What one run of the job works with."""

    settings: GenerateSettings
    model: LanguageModel
    prefix: str | None
    fingerprint: str | None
    verify: Callable[[], None]
    """Raises BadCheckpointError if the checkpoint has been overwritten since the job began."""
    rows: Rows
    monitor: Monitor
    stop: threading.Event
    progress: Progress


class Generation(abc.ABC):
    def __init__(self, context: GenerateContext) -> None:
        self._context = context
        self._settings = context.settings
        self._monitor = context.monitor
        self._tokenizer = context.model.tokenizer_at(context.prefix)
        is_plain = self._settings.continuation.are_plain or not context.model.can(Capability.SAMPLE)
        self._search = context.model.search if is_plain else None
        self._inputs = records.inputs_of(self._settings.inputs, self._settings.input_format, "text")
        self._piped = any(
            path == lines.STDIN or is_stream(path) for path in context.settings.inputs
        )
        self._total: int | None = None

    def run(self) -> None:
        context, settings = self._context, self._settings
        # All that decides the rows, by the names that a user is told if one of them has changed.
        job = {
            **context.model.identity,
            "dtype": None if context.model.dtype == "float32" else context.model.dtype,
            "sampling": None if self._search else settings.continuation.described,
            "checkpoint": context.fingerprint,
            "tokenising": self._tokenizer.identity,
            "input format": settings.input_format,
            "output format": dataclasses.astuple(settings.format),
        }
        model = context.model
        if isinstance(model, LayeredModel) and model.adapted_folder and model.base_fingerprint:
            job["base model"] = model.base_fingerprint()
        work_through(
            *(context.rows, job, self._records(), key_of, self._items, READ_AHEAD, self._answer),
            *(context.monitor, context.stop, self._progress),
        )

    @abc.abstractmethod
    def _answer(self, ahead: ReadAhead[Item]) -> Answers: ...

    @contextlib.contextmanager
    def _running(self, plan: Plan) -> Iterator[Supervised[Generator]]:
        """The model on its device, with the weights in place."""
        supervisor = Supervisor(
            plan.engine, self._settings.startup, self._monitor, self._context.stop
        )
        generator = Supervised(
            supervisor,
            lambda each: plan.open(each.device, each.supervision(self._monitor)),
            verify=self._context.verify,
        )
        with contextlib.closing(supervisor), contextlib.closing(generator):
            generator.keep_ready(self._context.prefix)
            self._monitor.health.set_hold("job", None)
            yield generator

    def _request(self, item: Item, generator: Generator) -> Request:
        asked, prompt, vocabulary = (
            self._settings.continuation,
            item.prompt,
            self._tokenizer.vocabulary,
        )
        if self._search and not prompt.is_chat:
            return search.request_for(prompt.ids, self._search.steps, vocabulary.eos)
        return Request(
            prompt.ids,
            asked.max_tokens or usual_max_tokens(len(prompt.ids), generator.context),
            # By the line, so that equal prompts differ and a resumed job draws the same.
            asked.sampling.nth(item.record.number - 1),
            vocabulary.ends,
            asked.stop,
            continues_text=not prompt.is_chat,
            grammar=after_reasoning(asked.grammar, prompt, self._tokenizer),
        )

    def _rows(self, item: Item, completion: Completion) -> bytes:
        return self._settings.format.rows(item, completion.beams, self._tokenizer)

    def _progress(self, done: int) -> None:
        self._context.progress(done, self._total)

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
            if self._context.stop.is_set():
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
