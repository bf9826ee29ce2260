"""The signatures of a GShard language model, with text or ids in and both out."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from heartbeat.errors import BadInputError
from predictor.language.prompts import Prompt, Tokenizer
from predictor.language.requests import Beam
from predictor.models.language import Search
from predictor.tensors import Tensors
from predictor.tensors.signature import DEFAULT_SIGNATURE, Signature
from predictor.tensors.specs import TensorSpec

NO_TOKEN = -1
"""Fills the rows of `ids` to one length, in requests and in replies."""
_MOST_PROMPTS = 16384


def signatures_of(search: Search, tokenizer: Tokenizer) -> dict[str, Signature]:
    outputs = {
        "ids": TensorSpec("ids", "", tf.int32, (None, search.beams, search.steps)),
        "lengths": TensorSpec("lengths", "", tf.int32, (None, search.beams)),
        "scores": TensorSpec("scores", "", tf.float32, (None, search.beams)),
        "text": TensorSpec("text", "", tf.string, (None, search.beams)),
    }
    independent = not search.rows_interact
    text = Signature(
        "text", {"text": TensorSpec("text", "", tf.string, (None,))}, outputs, independent
    )
    ids = Signature(
        "ids",
        {"ids": TensorSpec("ids", "", tf.int32, (None, None))},
        outputs,
        independent,
        {"ids": NO_TOKEN},
    )
    default = text if tokenizer.prefers_text else ids
    return {"text": text, "ids": ids, "default": default, DEFAULT_SIGNATURE: default}


def prompts_of(signature: str, feeds: Tensors, tokenizer: Tokenizer) -> list[Prompt]:
    if feeds[signature].ndim != (2 if signature == "ids" else 1):
        raise BadInputError("each row must be one prompt")
    if len(feeds[signature]) > _MOST_PROMPTS:
        raise BadInputError(f"a request may hold {_MOST_PROMPTS:,} prompts at most")

    def prompt(index: int, row: np.ndarray | bytes) -> Prompt:
        try:
            if isinstance(row, bytes):
                return tokenizer.from_text(row.decode())
            return tokenizer.from_ids(row[row != NO_TOKEN].tolist())
        except (BadInputError, UnicodeError) as error:
            raise BadInputError(f"feed '{signature}', row {index}: {error}") from error

    return [prompt(*row) for row in enumerate(feeds[signature])]


def outputs_of(
    prompts: Sequence[Prompt],
    found: Sequence[Sequence[Beam]],
    search: Search,
    tokenizer: Tokenizer,
) -> Tensors:
    shape = len(found), search.beams
    ids = np.full((*shape, search.steps), NO_TOKEN, np.int32)
    lengths = np.zeros(shape, np.int32)
    scores = np.full(shape, -np.inf, np.float32)
    text = np.full(shape, b"", object)
    for row, (prompt, its_beams) in enumerate(zip(prompts, found, strict=True)):
        for column, beam in enumerate(its_beams):
            ids[row, column, : len(beam.ids)] = beam.ids
            lengths[row, column] = len(beam.ids)
            scores[row, column] = beam.score
            text[row, column] = tokenizer.text_of(beam.ids, prompt).encode()
    return {"ids": ids, "lengths": lengths, "scores": scores, "text": text}
