"""The rows that `decoder generate` writes."""

import dataclasses
import math
from collections.abc import Sequence

import orjson

from predictor.language.batches import Beam
from predictor.language.prompts import Prompt, Tokenizer
from runner.rows.lines import Line

_TSV_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})


@dataclasses.dataclass(frozen=True)
class RowFormat:
    name: str = "tsv"
    scores: bool = False
    all_beams: bool = False

    def rows(
        self, line: Line, prompt: Prompt, beams: Sequence[Beam], tokenizer: Tokenizer
    ) -> bytes:
        beams = beams if self.all_beams else beams[:1]
        if self.name == "tsv":
            return "".join(self._tsv(prompt, beam, tokenizer) for beam in beams).encode()
        found = [
            {
                "continuation": tokenizer.text_of(beam.ids, prompt),
                "ids": beam.ids,
                "score": float(f"{beam.score:.7g}") if math.isfinite(beam.score) else None,
            }
            for beam in beams
        ]
        # A file's name need not be UTF-8.
        source = line.source.encode(errors="replace").decode()
        row = {"file": source, "line": line.number, "prompt": prompt.text, **found[0]}
        return orjson.dumps(row | ({"beams": found} if self.all_beams else {})) + b"\n"

    def _tsv(self, prompt: Prompt, beam: Beam, tokenizer: Tokenizer) -> str:
        texts = (prompt.text, tokenizer.text_of(beam.ids, prompt))
        columns = [text.translate(_TSV_ESCAPES) for text in texts]
        return "\t".join(columns + [f"{beam.score:0.2f}"] * self.scores) + "\n"
