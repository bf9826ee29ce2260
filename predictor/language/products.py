"""How matrices are stored in each --dtype, and multiplied on each kind of device."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from predictor.engines.pjrt.runtime import cpu_features
from predictor.language import tiles
from predictor.language.settings import MOST_DRAFTED

Array = Any

_ROWS_AT_ONCE = 4096
_LONG_ROW = 2048


def quantised(name: str, matrix: np.ndarray) -> dict[str, np.ndarray]:
    """Each row has a scale that takes its largest value to 127."""
    values, scales = np.empty(matrix.shape, np.int8), np.empty(len(matrix), np.float32)
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        rows = matrix[some].astype(np.float32)
        scales[some] = np.maximum(np.abs(rows).max(1), 1e-30) / 127
        values[some] = np.rint(rows / scales[some, None])
    return {name: values, f"{name}_scale": scales}


def narrowed(x: Array, dtype: Any) -> Array:
    """uint16 stands for bfloat16, since a CPU would widen a whole array of that to index it."""
    return x.astype(jnp.bfloat16).view(dtype) if dtype == jnp.uint16 else x.astype(dtype)


def widened(x: Array) -> Array:
    if x.dtype == jnp.uint16:
        return (x.astype(jnp.uint32) << 16).view(jnp.float32)
    return x.astype(jnp.float32)


def rows_of(weights: Mapping[str, Array], name: str, indices: Array) -> Array:
    rows, scales = weights[name][indices].astype(jnp.float32), weights.get(f"{name}_scale")
    return rows if scales is None else rows * scales[indices, None]


@dataclasses.dataclass(frozen=True)
class Product:
    """Multiplies columns by a named matrix, and adds its bias. Sums are made in float32.

    An accelerator gets plain products. On a CPU the form decides which of XLA's kernels runs, and
    each was chosen by `make bench BENCH=language`. A few columns get `tiles`, and more get a
    library's product.
    """

    dtype: str
    platform: str
    columns: int
    is_step: bool = False
    """Whether the program attends with one token in each row."""

    @property
    def precision(self) -> Any:
        # An accelerator would otherwise round float32 to fewer bits.
        return jax.lax.Precision.HIGHEST if self.dtype == "float32" else None

    @property
    def has_matrix_unit(self) -> bool:
        """An accelerator's, or Intel's AMX. With narrow weights it takes bfloat16 columns too."""
        is_narrow = self.dtype != "float32"
        return self.platform != "cpu" or (is_narrow and "amx_bf16" in cpu_features().split())

    def is_tiled(self, width: int) -> bool:
        """The library is at its best on long float32 rows, and where it need widen no weights."""
        if self.dtype == "float32":
            most = 16 if width < _LONG_ROW else 4
        elif self.has_matrix_unit:
            # Drafts are checked in tiles, so that they round as a lone stream's steps do.
            most = 16 if self.dtype == "int8" else MOST_DRAFTED + 1
        else:
            most = 32
        return self.platform == "cpu" and self.columns <= most

    @property
    def compiler_options(self) -> dict[str, Any]:
        if self.platform != "cpu":
            return {}
        # With DOT the library widens a matrix a tile at a time, and so leaves AMX unused.
        library = "INDIVIDUAL_DOT" if self.dtype == "float32" or self.has_matrix_unit else "DOT"
        # The first would undo `once`, and the second would write out the terms of each long sum.
        passes = ["cse_barrier_expander"]
        passes += ["tree_reduction_rewriter"] * (self.columns == 1 or self.is_step)
        return tiles.COMPILER_OPTIONS | {
            "xla_cpu_experimental_ynn_fusion_type": f"LIBRARY_FUSION_TYPE_{library}",
            "xla_disable_hlo_passes": ",".join(passes),
            # The default order holds every layer's temporaries at once, in new pages at each step.
            "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        }

    def once(self, x: Array) -> Array:
        """Keeps the work on `x` out of a CPU's products, which would repeat it for every row."""
        return jax.lax.optimization_barrier(x) if self.platform == "cpu" else x

    def __call__(self, weights: Mapping[str, Array], name: str, x: Array) -> Array:
        if is_tiled := self.is_tiled(len(x)):
            y = tiles.product(widened(weights[name]), x)
        elif self.has_matrix_unit:
            dtype = self.dtype.replace("int8", "bfloat16")
            both = weights[name].astype(dtype), self.once(x.astype(dtype))
            y = jnp.dot(*both, precision=self.precision, preferred_element_type=jnp.float32)
        else:
            y = widened(weights[name]) @ self.once(x)
        if (scales := weights.get(f"{name}_scale")) is not None:
            y *= scales[:, None] if is_tiled else self.once(scales[:, None])
        y = self.once(y)
        return y if (bias := weights.get(f"{name}_bias")) is None else y + bias[:, None]
