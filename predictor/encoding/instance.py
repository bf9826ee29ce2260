"""An encoder with one checkpoint's weights on a device."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from heartbeat.errors import BadInputError, StoppedError
from predictor.encoding.inputs import Input, InputMaker
from predictor.encoding.packing import pack
from predictor.encoding.pooling import Pooling, Step
from predictor.encoding.programs import EncoderPrograms, EncoderWeights
from predictor.engines.pjrt.runtime import translated
from predictor.generation.generator import Supervision
from predictor.tensors import Tensors
from predictor.tensors.specs import IncompleteFeedsError
from predictor.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """What a checkpoint does before its encoder, and after."""

    inputs: InputMaker
    pooling: Pooling
    steps: Sequence[Step]
    """They make the embedding from the pooled states, or the scores from the logits."""


class EncoderInstance:
    """A TextInstance."""

    def __init__(
        self,
        programs: EncoderPrograms,
        supervision: Supervision,
        weights_at: Callable[[str | None], Iterator[tuple[str, np.ndarray]]],
        pipeline_at: Callable[[str | None], Pipeline],
    ) -> None:
        self._model = programs.model
        self._programs = programs
        self._supervision = supervision
        self._weights_at = weights_at
        self._pipeline_at = pipeline_at
        self._loaded: tuple[Pipeline, EncoderWeights] | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        return self._held()[0].inputs.tokenizer

    def restore(self, prefix: str | None) -> None:
        # The device may have no room for two checkpoints.
        self._loaded = None
        pipeline, placed = (
            self._pipeline_at(prefix),
            self._programs.runner.put(self._weights_at(prefix)),
        )
        self._loaded = pipeline, EncoderWeights.of(self._model, placed)

    def compile(self, timeout: float) -> None:
        self._programs.compile()

    def close(self) -> None:
        self._loaded = None

    def sibling(self) -> "EncoderInstance":
        return EncoderInstance(
            self._programs, self._supervision, self._weights_at, self._pipeline_at
        )

    def run(self, signature: str, feeds: Tensors, fetches: Sequence[str]) -> Tensors:
        pipeline, weights = self._held()
        inputs = _inputs(pipeline.inputs, feeds)
        # A caller may send any number of texts at once.
        limit = self._supervision.stall_limit * (1 + len(inputs) // 1024)
        with self._supervision.guard("a run of the encoder", limit):
            result = found = self._vectors(inputs, weights, pipeline.pooling)
        for step in pipeline.steps:
            result = step(result)
        outputs = {"tokens": np.array([len(each.ids) for each in inputs], np.int32)}
        if head := self._model.head:
            names = np.array([label.encode() for label in head.labels], object)
            outputs |= {"logits": found, "label": names[found.argmax(1)]}
            outputs |= {"scores": result, "score": result.max(1)}
        else:
            outputs["embedding"] = result
        return {name: outputs[name] for name in fetches}

    def _held(self) -> tuple[Pipeline, EncoderWeights]:
        if not (loaded := self._loaded):
            raise StoppedError("this version of the model is unloaded")
        return loaded

    def _vectors(
        self, inputs: Sequence[Input], weights: EncoderWeights, pooling: Pooling
    ) -> np.ndarray:
        """Each input's logits, or its pooled hidden states."""
        model, programs = self._model, self._programs
        width = len(model.head.labels) if model.head else model.hidden_size * len(pooling.modes)
        vectors = np.empty((len(inputs), width), np.float32)
        batches = pack([len(each.ids) for each in inputs], programs.shapes, model.hidden_size)
        started = (programs.start(weights, batch, inputs) for batch in batches)
        # The next batch is started before this one is awaited, so that the device never idles.
        for (output, columns), _ in itertools.pairwise(itertools.chain(started, [(None, {})])):
            with translated():
                values = np.asarray(output)
            self._held()
            for index, own in columns.items():
                part = values[:, own]
                vectors[index] = (
                    part[:, 0] if model.head else pooling(part, inputs[index].prompt_length)
                )
        return vectors


def _inputs(maker: InputMaker, feeds: Tensors) -> list[Input]:
    name, rank = ("ids", 2) if "ids" in feeds else ("text", 1)
    if name not in feeds:
        raise IncompleteFeedsError("the feed 'text' is missing")
    if feeds[name].ndim != rank or any(each.shape != feeds[name].shape for each in feeds.values()):
        raise BadInputError("each feed must have one value for each row")
    if name == "ids":
        return maker.of_ids(feeds[name])
    absent = [b""] * len(feeds[name])
    try:
        names = "text", "text_pair", "prompt_name"
        columns = [[each.decode() for each in feeds.get(key, absent)] for key in names]
    except UnicodeError as error:
        raise BadInputError("a text is not valid UTF-8") from error
    return maker.of_texts(*columns)
