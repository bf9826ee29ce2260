"""How matrices are stored in each --dtype, and multiplied on each kind of device."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Array = Any

_ROWS_AT_ONCE = 4096
# XLA's CPU backend gives a second thread to a product with one column only from this size on.
_SHARED_ELEMENTS = 1 << 19
# A matrix up to this size can be widened within the processor's cache.
_CACHED_ELEMENTS = 1 << 21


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
    """uint16 stands for bfloat16, since a CPU would widen a whole array of that to write in it."""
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
    each was chosen by `make bench BENCH=language`. It depends on the `columns` of the program and
    on the elements of its `largest` matrix.
    """

    dtype: str
    platform: str
    columns: int
    largest: int

    @property
    def precision(self) -> Any:
        # An accelerator would otherwise round float32 to fewer bits.
        return jax.lax.Precision.HIGHEST if self.dtype == "float32" else None

    @property
    def _kernel(self) -> str:
        """All but XLA's own are a library's. DOT and REDUCE read a weight at its stored width."""
        if self.columns > 1 and self.dtype == "float32":
            return "INDIVIDUAL_DOT"
        if self.columns > 1 or (self.dtype == "int8" and self.largest > _CACHED_ELEMENTS):
            return "DOT"
        return "REDUCE" if self.dtype == "bfloat16" else "own"

    @property
    def compiler_options(self) -> dict[str, Any]:
        if self.platform != "cpu":
            return {}
        # The list cannot be empty, and no program here has a convolution.
        library = "INDIVIDUAL_CONVOLUTION" if self._kernel == "own" else self._kernel
        return {
            "xla_cpu_experimental_ynn_fusion_type": f"LIBRARY_FUSION_TYPE_{library}",
            "xla_cpu_multi_thread_eigen": self._kernel.endswith("DOT"),
            # The default order holds every layer's temporaries at once, in new pages at each step.
            "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        }

    def __call__(self, weights: Mapping[str, Array], name: str, x: Array) -> Array:
        if self.platform == "cpu":
            y = self._on_cpu(weights[name].astype(jnp.float32), x)
        else:
            both = (
                each.astype(self.dtype.replace("int8", "bfloat16")) for each in (weights[name], x)
            )
            y = jnp.dot(*both, precision=self.precision, preferred_element_type=jnp.float32)
        if (scales := weights.get(f"{name}_scale")) is not None:
            y *= scales[:, None]
        return y if (bias := weights.get(f"{name}_bias")) is None else y + bias[:, None]

    def _on_cpu(self, matrix: Array, x: Array) -> Array:
        keep = jax.lax.optimization_barrier
        if self.columns > 1:
            return matrix @ x
        if self._kernel == "DOT":
            return keep(matrix @ keep(jnp.pad(x, ((0, 0), (0, 1)))))[:, :1]
        if self._kernel == "REDUCE":
            return (matrix * x.T).sum(1, keepdims=True)
        if matrix.size < _SHARED_ELEMENTS and len(matrix) % 2 == 0:
            halves = matrix.reshape(2, -1, len(x))
            return jnp.einsum("hoi,hi->ho", halves, jnp.tile(x.T, (2, 1))).reshape(-1, 1)
        return matrix @ x
