"""Types for the `TensorSpec`s of a model that runs without TensorFlow."""

from typing import Any, NamedTuple

import numpy as np

from predictor.tensors.specs import TensorSpec


class DType(NamedTuple):
    """It has those attributes of a tf.DType that specs and protocols read."""

    name: str
    as_numpy_dtype: Any
    as_datatype_enum: int
    is_numpy_compatible: bool = True
    is_complex: bool = False


FLOAT32 = DType("float32", np.float32, 1)
INT32 = DType("int32", np.int32, 3)
STRING = DType("string", np.object_, 7)


def specs_of(
    dtype: DType, *names: str, row: tuple[int | None, ...] = (), **traits: bool
) -> dict[str, TensorSpec]:
    """Of tensors with any number of rows, each of the shape `row`."""
    return {name: TensorSpec(name, name, dtype, (None, *row), **traits) for name in names}
