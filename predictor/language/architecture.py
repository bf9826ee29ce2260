"""The arithmetic of a decoder-only transformer, and the names and shapes of its weights.

A family of models is a translation of its own settings and tensors into these.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

BLOCK = 64
"""The tokens in one block of the cache."""
DTYPES = ("float32", "bfloat16", "int8")
_STAGE_SIZES = range(10, 3, -1)


class Part(NamedTuple):
    """One weight. A matrix has a row for each of its outputs."""

    shape: tuple[int, ...]
    split: int | None = None
    """The axis that chips divide among them."""
    units: int = 0
    """What that axis is made of, such as heads. The number of chips must divide it."""
    is_matrix: bool = False

    def split_over(self, chips: int) -> int | None:
        return self.split if chips > 1 and self.units % chips == 0 else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """Two checkpoints of one architecture run on the same compiled programs."""

    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    memory_heads: int
    head_width: int
    context: int
    """The most tokens that it has positions for."""
    epsilon: float
    activation: str = "silu"
    is_gated: bool = True
    is_tied: bool = True
    query_scale: float = 1.0
    output_scale: float = 1.0
    frequencies: tuple[float, ...] = ()
    """Of the rotation of queries and keys, in radians for each position. Empty: none."""
    rotation_scale: float = 1.0
    unrotated_layers: tuple[int, ...] = ()
    window: int = 0
    windowed_layers: tuple[int, ...] = ()
    biases: tuple[str, ...] = ()
    """The matrices that have one."""
    norms_heads: bool = False
    has_position_table: bool = False
    distances: int = 0
    """The length of each head's table of biases by distance. Greater ones take the last."""
    extra_logit: float | None = None
    """A score that attention gives to no token at all."""
    logit_cap: float = 0.0

    @property
    def group(self) -> int:
        return self.heads // self.memory_heads

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        width, memory = self.width, self.memory_heads
        table = Part((self.vocabulary, width), 0, self.vocabulary, True)
        layer = {
            "attention_norm": Part((width,)),
            "qkv": Part((memory * (self.group + 2) * self.head_width, width), 0, memory, True),
            "out": Part((width, self.heads * self.head_width), 1, memory, True),
            "mlp_norm": Part((width,)),
            "up": Part((self.hidden * (1 + self.is_gated), width), 0, self.hidden, True),
            "down": Part((width, self.hidden), 1, self.hidden, True),
        }
        if self.norms_heads:
            layer |= dict.fromkeys(("query_norm", "key_norm"), Part((self.head_width,)))
        if self.distances:
            layer["distance_bias"] = Part((self.heads, self.distances))
        layer |= {f"{n}_bias": Part(layer[n].shape[:1]) for n in self.biases if n in layer}
        parts = {"embedding": table, "final_norm": Part((width,))}
        if not self.is_tied:
            parts["head"] = table
        if "head" in self.biases:
            parts["head_bias"] = Part((self.vocabulary,))
        if self.has_position_table:
            parts["positions"] = Part((self.context, width))
        return parts | {f"{n}/{k}": part for n in range(self.layers) for k, part in layer.items()}

    def stages(self) -> list["Architecture"]:
        """Its layers in runs of a few. Runs that are alike share their compiled programs.

        The time and memory of a program grow with its layers, and each run costs a dispatch.
        """

        def stage(start: int, end: int) -> "Architecture":
            windowed, unrotated = (
                tuple(layer - start for layer in layers if start <= layer < end)
                for layers in (self.windowed_layers, self.unrotated_layers)
            )
            return dataclasses.replace(
                self, layers=end - start, windowed_layers=windowed, unrotated_layers=unrotated
            )

        ways = (
            [stage(start, min(start + size, self.layers)) for start in range(0, self.layers, size)]
            for size in _STAGE_SIZES
        )
        return min(ways, key=lambda way: len(way) + sum(each.layers for each in set(way)))

    def fused(self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The rows of `qkv` or its bias: for each memory head its queries, its key, its value."""
        rest = queries.shape[1:]
        groups = [each.reshape(self.memory_heads, -1, *rest) for each in (queries, keys, values)]
        return np.concatenate(groups, 1).reshape(-1, *rest)

    def gated(self, gates: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The rows of a gated `up` or its bias: each unit's gate, and then its value."""
        return np.stack([gates, values], 1).reshape(-1, *gates.shape[1:])

    def weight_bytes(self, dtype: str, chips: int = 1) -> int:
        """On each chip."""
        total = 0
        for part in self.parts.values():
            size = math.prod(part.shape) // (1 if part.split_over(chips) is None else chips)
            total += size * (4 >> DTYPES.index(dtype) if part.is_matrix else 4)
            total += 4 * part.shape[0] * (part.is_matrix and dtype == "int8")
        return total

    def block_bytes(self, dtype: str, chips: int = 1) -> int:
        """Of the cache, on each chip."""
        heads = self.memory_heads // (1 if self.memory_heads % chips else chips)
        return 2 * BLOCK * self.layers * heads * self.head_width * (4 if dtype == "float32" else 2)


def random_parts(architecture: Architecture, seed: int = 0) -> Iterator[tuple[str, np.ndarray]]:
    random = np.random.default_rng(seed)
    for name, part in architecture.parts.items():
        values = random.standard_normal(part.shape, np.float32) * part.shape[-1] ** -0.5
        yield name, values + 1 if name.endswith("norm") else values
