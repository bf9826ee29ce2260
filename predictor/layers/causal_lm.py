"""What the generation engine needs of a decoder-only model, whatever its family."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from predictor.backends.base import BLOCK_SIZE, Array, AttentionConfig
from predictor.layers.attention import Attention
from predictor.layers.module import Module, Parameter

_ITEM_SIZES = {"float32": 4, "bfloat16": 2, "int8": 1}


@dataclasses.dataclass(frozen=True)
class CausalLM(Module):
    """The forward pass is `embed`, then each of `layers` on the hidden states, then `logits`.

    The engine compiles those parts apart. Layers may differ in their settings, but all have
    weights of the same names and shapes, and one `Attention` with the same heads.
    """

    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[Any, ...]

    base_prefix: ClassVar[str] = "model"
    """What comes before the name of every stored tensor but those of `lm_head`."""
    layers_name: ClassVar[str] = "layers"
    ignored_tensors: ClassVar[str] = r".*\.inv_freq"
    """A pattern for tensors that some writers store, although they follow from the config."""

    def embed(self, tokens: Array, positions: Array) -> Array:
        raise NotImplementedError

    def logits(self, x: Array) -> Array:
        """[token of the vocabulary, token of the batch], and then any rows that pad a split."""
        raise NotImplementedError

    @property
    def tied_tensors(self) -> dict[str, str]:
        """Names that a writer may use for another tensor, and that tensor's own name."""
        return {}

    @functools.cached_property
    def all_parameters(self) -> dict[str, Parameter]:
        """With the full names of their stored tensors. A layer's are called `NUMBER/name`."""
        found = {
            name: each.stored_under(
                "" if name.startswith("lm_head.") else f"{self.base_prefix}.", name
            )
            for name, each in self.parameters().items()
        }
        for number, layer in enumerate(self.layers):
            prefix = f"{self.base_prefix}.{self.layers_name}.{number}."
            for name, each in layer.parameters().items():
                found[f"{number}/{name}"] = each.stored_under(prefix, name)
        return found

    @property
    def attention(self) -> AttentionConfig:
        """The first layer's, which gives the size of the cache."""
        return self.attentions[0]

    @functools.cached_property
    def attentions(self) -> list[AttentionConfig]:
        """Each layer's."""
        modules = (each for layer in self.layers for each in layer.modules())
        return [each.config for each in modules if isinstance(each, Attention)]

    @property
    def layer_matrices(self) -> list[tuple[int, ...]]:
        return [each.shape for each in self.layers[0].parameters().values() if each.is_matrix]

    def weight_bytes(self, dtype: str, chips: int = 1) -> int:
        """What the weights take on each chip."""
        total = 0
        for each in self.all_parameters.values():
            shape = each.shape_on(chips)
            size = math.prod(shape) // (1 if each.split_axis(chips) is None else chips)
            total += size * (_ITEM_SIZES[dtype] if each.is_matrix else 4)
            if each.is_matrix and dtype == "int8":
                total += 4 * shape[0]
        return total

    def block_bytes(self, dtype: str, chips: int = 1) -> int:
        """What one block of the cache takes on each chip."""
        heads, head_dim = self.attention.on_each_of(chips).num_kv_heads, self.attention.head_dim
        return 2 * BLOCK_SIZE * len(self.layers) * heads * head_dim * max(_ITEM_SIZES[dtype], 2)

    def random_weights(self, seed: int = 0) -> Iterator[tuple[str, np.ndarray]]:
        random = np.random.default_rng(seed)
        for name, each in self.all_parameters.items():
            values = random.standard_normal(each.shape, np.float32) * each.shape[-1] ** -0.5
            yield name, values + np.float32(each.neutral)
