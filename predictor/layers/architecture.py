"""What is known of a whole model from its config, whatever its kind."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from predictor.layers.module import Module, Parameter

ITEM_SIZES = {"float32": 4, "bfloat16": 2, "int8": 1}


@dataclasses.dataclass(frozen=True)
class Architecture(Module):
    vocab_size: int
    hidden_size: int
    max_positions: int

    kind: ClassVar[str]
    """The file of `predictor/models/hugging_face/` that makes a model of it."""
    base_prefix: ClassVar[str] = "model"
    """What a stored tensor's name may have, or lack, at its start."""
    ignored_tensors: ClassVar[str] = r".*\.inv_freq"
    """A pattern for tensors that some writers store, although they change no answer."""
    optional_tensors: ClassVar[tuple[str, ...]] = ()
    """Tensors that some writers leave out. A parameter's `join` is then called without them."""

    @property
    def tied_tensors(self) -> dict[str, str]:
        """Names that a writer may use for another tensor, and that tensor's own name."""
        return {}

    @functools.cached_property
    def all_parameters(self) -> dict[str, Parameter]:
        """With the full names of their stored tensors."""
        return {name: each.stored_under("", name) for name, each in self.parameters().items()}

    def weight_bytes(self, dtype: str, chips: int = 1) -> int:
        """What the weights take on each chip."""
        total = 0
        for each in self.all_parameters.values():
            shape = each.shape_on(chips)
            size = math.prod(shape) // (1 if each.split_axis(chips) is None else chips)
            total += size * (ITEM_SIZES[dtype] if each.is_matrix else 4)
            if each.is_matrix and dtype == "int8":
                total += 4 * shape[0]
        return total

    def random_weights(self, seed: int = 0) -> Iterator[tuple[str, np.ndarray]]:
        random = np.random.default_rng(seed)
        for name, each in self.all_parameters.items():
            values = random.standard_normal(each.shape, np.float32) * each.shape[-1] ** -0.5
            yield name, values + np.float32(each.neutral)
