"""A GShard language model, with text or ids in and both out, on any engine."""

import functools
import threading
import time
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from heartbeat.errors import BadInputError, DeadlineError
from predictor.engines.device import Device
from predictor.language.batches import Beam
from predictor.language.generator import Generator, LanguageInstance
from predictor.language.prompts import Prompt, Tokenizer
from predictor.models.gshard import GShardModel
from predictor.tensors import Tensors
from predictor.tensors.signature import DEFAULT_SIGNATURE, Signature
from predictor.tensors.specs import TensorSpec
from runner.serve.models import Model

NO_TOKEN = -1
"""Fills the rows of `ids` to one length, in requests and in replies."""
_MOST_PROMPTS = 16384


def language_model(generator: Generator, tokenizer: Tokenizer) -> Model:
    model = generator.model
    return Model(
        signatures_of(model, tokenizer),
        generator.weights.wanted,
        functools.partial(_ServedLanguage, generator, tokenizer),
        most_rows=1 if model.rows_interact else generator.batch_size,
    )


def signatures_of(model: GShardModel, tokenizer: Tokenizer) -> dict[str, Signature]:
    outputs = {
        "ids": TensorSpec("ids", "", tf.int32, (None, model.beams, model.steps)),
        "lengths": TensorSpec("lengths", "", tf.int32, (None, model.beams)),
        "scores": TensorSpec("scores", "", tf.float32, (None, model.beams)),
        "text": TensorSpec("text", "", tf.string, (None, model.beams)),
    }
    independent = not model.rows_interact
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


class _ServedLanguage(LanguageInstance):
    def __init__(self, generator: Generator, tokenizer: Tokenizer, device: Device) -> None:
        super().__init__(generator, device)
        self._model = generator.model
        self._tokenizer = tokenizer
        self._stall_timeout = device.engine.session.timeout
        self._turns = threading.Semaphore(device.replicas)

    def build_call(self, signature: str, fetches: Sequence[str], timeout: float | None) -> None:
        """`compile` has done that."""

    def run(
        self, signature: str, feeds: Tensors, fetches: Sequence[str], timeout: float | None
    ) -> Tensors:
        deadline = time.monotonic() + (timeout or self._stall_timeout)
        prompts = prompts_of(signature, feeds, self._tokenizer)
        found: list[list[Beam]] = []
        size = self.generator.batch_size
        for start in range(0, len(prompts), size):
            found += self._generate(prompts[start : start + size], deadline)
        outputs = outputs_of(prompts, found, self._model.beams, self._model.steps, self._tokenizer)
        return {name: outputs[name] for name in fetches}

    def _generate(self, prompts: Sequence[Prompt], deadline: float) -> list[list[Beam]]:
        left = deadline - time.monotonic()
        if left <= 0 or not self._turns.acquire(timeout=left):
            raise DeadlineError("the deadline passed before every prompt had its turn")
        try:
            return self.generate(prompts)
        finally:
            self._turns.release()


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
    beams: int,
    steps: int,
    tokenizer: Tokenizer,
) -> Tensors:
    shape = len(found), beams
    ids = np.full((*shape, steps), NO_TOKEN, np.int32)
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
