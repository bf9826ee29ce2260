"""The rows that `decoder generate` writes."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from predictor.generation.requests import Beam
from predictor.tensors.json_codec import jsonable
from predictor.text.tokenizer import Prompt, Tokenizer
from runner.rows.records import Record

_TSV_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})


class Item(NamedTuple):
    record: Record
    prompt: Prompt
    id: Any = None
    """The row's own, to be copied."""


@dataclasses.dataclass(frozen=True)
class RowFormat:
    name: str = "tsv"
    scores: bool = False
    all_beams: bool = False

    def rows(self, item: Item, beams: Sequence[Beam], tokenizer: Tokenizer) -> bytes:
        beams = beams if self.all_beams else beams[:1]
        texts = [
            tokenizer.text_of(beam.ids, item.prompt)
            if beam.text is None or item.prompt.shows_ids
            else beam.text
            for beam in beams
        ]
        if self.name == "tsv":
            pairs = zip(texts, beams, strict=True)
            return "".join(self._tsv(item.prompt, text, beam) for text, beam in pairs).encode()
        found = [
            {
                "continuation": text,
                "ids": beam.ids,
                "score": float(f"{beam.score:.7g}") if math.isfinite(beam.score) else None,
                **({"finish_reason": beam.finish_reason} if beam.finish_reason else {}),
            }
            for text, beam in zip(texts, beams, strict=True)
        ]
        # A file's name need not be UTF-8.
        source = item.record.source.encode(errors="replace").decode()
        own = {} if item.id is None else {"id": orjson.Fragment(json.dumps(jsonable(item.id)))}
        row = {"file": source, "line": item.record.number, **own, "prompt": item.prompt.text}
        return orjson.dumps(row | found[0] | ({"beams": found} if self.all_beams else {})) + b"\n"

    def _tsv(self, prompt: Prompt, continuation: str, beam: Beam) -> str:
        columns = [text.translate(_TSV_ESCAPES) for text in (prompt.text, continuation)]
        return "\t".join(columns + [f"{beam.score:0.2f}"] * self.scores) + "\n"
