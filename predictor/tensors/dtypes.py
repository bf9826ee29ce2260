"""Types for the `TensorSpec`s of a model that runs without TensorFlow."""

from typing import Any, NamedTuple

import numpy as np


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
