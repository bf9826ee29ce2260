"""An encoder's programs for each shape of batch: `embed`, one layer, and a classifier's last."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from predictor.backends.base import Array, Backend
from predictor.encoding.inputs import Input
from predictor.encoding.packing import Packed, Shape, shapes_for
from predictor.engines.pjrt.runtime import translated
from predictor.generation.module_runner import ModuleRunner
from predictor.layers.architecture import Architecture
from predictor.layers.encoder import Encoder
from predictor.layers.module import ModuleList, weights_under

# Programs that talk between chips must reach all of them in the same order.
_DISPATCHING = threading.Lock()


class EncoderWeights(NamedTuple):
    """As each program takes them."""

    embeddings: Mapping[str, Array]
    layers: Sequence[Mapping[str, Array]]
    last: Mapping[str, Array]
    """A classifier's last layer, which is then not among `layers`, with its head."""

    @classmethod
    def of(cls, model: Encoder, weights: Mapping[str, Array]) -> "EncoderWeights":
        layers = [weights_under(weights, f"layers.{n}") for n in range(len(model.layers.items))]
        parts = enumerate([layers.pop(), weights_under(weights, "head")] if model.head else [])
        last = {f"{number}.{name}": each for number, part in parts for name, each in part.items()}
        return cls(weights_under(weights, "embeddings"), layers, last)


def batch_shapes(model: Architecture, backend: Backend) -> list[Shape]:
    return shapes_for(model.max_positions, 4 * backend.prompt_sizes[-1])


def _embed(embeddings: Any, feed: Array) -> tuple[Array, Array]:
    """It hands on which text each token is of, so that this is uploaded only once."""
    return embeddings(*feed[:3].reshape(3, -1)), feed[3]


def _layer(layer: Any, x: Array, texts: Array) -> Array:
    return layer(x, texts)


def _classify(parts: ModuleList, x: Array, texts: Array, firsts: Array) -> Array:
    layer, head = parts
    return head(layer(x, texts, firsts))


class EncoderPrograms:
    """Thread-safe, once `compile` has returned."""

    def __init__(self, model: Encoder, runner: ModuleRunner) -> None:
        self.shapes = batch_shapes(model, runner.placement.backend)
        self.runner = runner
        self.model = model
        self._compiled: dict[Shape, list[Callable[..., Any]]] = {}

    def compile(self) -> None:
        model, program = self.model, self.runner.program
        weights, layer = self.runner.placement.end_specs(), model.layers.items[0]
        specs, of_layer = EncoderWeights.of(model, weights), weights_under(weights, "layers.0")
        for shape in set(self.shapes) - self._compiled.keys():
            feed = jax.ShapeDtypeStruct((4, *shape), np.int32)
            x = jax.ShapeDtypeStruct((model.hidden_size, shape.rows * shape.length), np.float32)
            texts = jax.ShapeDtypeStruct(shape, np.int32)
            found = [
                program(_embed, model.embeddings, specs.embeddings, feed),
                program(_layer, layer, of_layer, x, texts, donated=(0,)),
            ]
            if model.head:
                firsts = jax.ShapeDtypeStruct((shape.rows, shape.texts_in_a_row), np.int32)
                parts = ModuleList((layer, model.head))
                found.append(program(_classify, parts, specs.last, x, texts, firsts))
            self._compiled[shape] = found

    def start(
        self, weights: EncoderWeights, batch: Packed, inputs: Sequence[Input]
    ) -> tuple[Array, dict[int, slice]]:
        """The hidden states or the logits, and the columns in them of each input, by its index.

        It returns before the device is done.
        """
        shape, columns = batch.shape, {}
        feed, firsts = (
            np.zeros((4, *shape), np.int32),
            np.zeros((shape.rows, shape.texts_in_a_row), np.int32),
        )
        tokens, types, positions, texts = feed
        for row, indices in enumerate(batch.rows):
            end = 0
            for nth, index in enumerate(indices):
                ids, second_from, _ = inputs[index]
                firsts[row, nth], start, end = end, end, end + len(ids)
                tokens[row, start:end], texts[row, start:end] = ids, nth + 1
                positions[row, start:end] = self.model.positions(ids)
                types[row, start + (second_from or len(ids)) : end] = 1
                first, count = row * shape.length + start, len(ids)
                if self.model.head:
                    first, count = row * shape.texts_in_a_row + nth, 1
                columns[index] = slice(first, first + count)
        embed, layer, *last = self._compiled[shape]
        with _DISPATCHING, translated():
            x, placed = embed(weights.embeddings, feed)
            for own in weights.layers:
                x = layer(own, x, placed)
            return last[0](weights.last, x, placed, firsts) if last else x, columns
