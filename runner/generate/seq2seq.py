"""Generating with a model that has an encoder and a decoder, from texts or from recordings."""

import dataclasses
from collections.abc import Iterator

from heartbeat.errors import BadInputError
from predictor.generation.generator import Generator
from predictor.generation.requests import Request
from predictor.seq2seq.answers import NO_SAMPLING, Seq2SeqRequest, recording_of
from predictor.seq2seq.tokenizer import Seq2SeqTokenizer
from predictor.text.tokenizer import Prompt
from runner.generate.continuous import ContinuousGeneration
from runner.generate.formats import Item
from runner.generate.generation import GenerateContext
from runner.rows import audio, examples, records
from runner.rows.records import Record

_WANTED = records.Wanted(needed=audio.COLUMNS, others=("id", "language"))


class Seq2SeqGeneration(ContinuousGeneration):
    _tokenizer: Seq2SeqTokenizer

    def __init__(self, context: GenerateContext) -> None:
        super().__init__(context)
        asked = self._settings.continuation
        if not dataclasses.replace(asked, max_tokens=None, stop=()).are_plain:
            raise BadInputError(f"--chat, sampling and schemas are not offered: {NO_SAMPLING}")

    def _request(self, item: Item, generator: Generator) -> Request:
        asked = self._settings.continuation
        return Seq2SeqRequest(item.prompt.ids, asked.max_tokens, stop=asked.stop)


class Transcription(Seq2SeqGeneration):
    """A row's prompt is the name of its audio file."""

    def _most_unwritten(self) -> int:
        """Each row holds a spectrogram."""
        return self._settings.batch_size or 32

    def _records(self) -> Iterator[Record]:
        return records.read_records(self._inputs, _WANTED)

    def _item(self, record: Record) -> Item:
        if record.problem:
            raise BadInputError(record.problem)
        row = _row(record)
        name = audio.name_in(row)
        audio.require_file(audio.path_of(name, record.source))
        assert self._tokenizer.speech
        self._tokenizer.speech.opening(str(row.get("language") or ""), "")
        return Item(record, Prompt(name, ()), row.get("id"))

    def _request(self, item: Item, generator: Generator) -> Request:
        assert self._tokenizer.speech
        path, asked = (
            audio.path_of(item.prompt.text, item.record.source),
            self._settings.continuation,
        )
        recording = recording_of(
            audio.samples_in(audio.content_at(path), path),
            self._tokenizer.speech,
            language=str(_row(item.record).get("language") or ""),
        )
        return Seq2SeqRequest((), asked.max_tokens, stop=asked.stop, recording=recording)


def _row(record: Record) -> dict:
    if record.format == "text":
        return {"audio": record.content.decode().strip()}
    return examples.fields_of(record, (*_WANTED.needed, *_WANTED.others))
