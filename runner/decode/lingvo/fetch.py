"""Fetches a batch's outputs as `Session.run` would, by a call that can be compiled beforehand."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from predictor.engines.calls import Call, make_callable


class Fetch:
    """`fetches`, given the values of `fed`, in a local session.

    Making one optimises the graph and builds its kernels, without running any of them.
    """

    def __init__(
        self, session: tf.compat.v1.Session, fetches: Any, fed: Sequence[tf.Tensor], options: Any
    ) -> None:
        self._structure = fetches
        self._wanted = [tensor.name for tensor in tf.nest.flatten(fetches)]
        feeds = tuple(dict.fromkeys(tensor.name for tensor in fed))
        computed = tuple(name for name in dict.fromkeys(self._wanted) if name not in feeds)
        self._call = Call(feeds, computed, options=options.SerializeToString())
        self._run = make_callable(session, self._call)

    @staticmethod
    def can_take(fetches: Any) -> bool:
        """Only `Session.run` knows how to fetch ops, variables and sparse tensors."""
        return all(isinstance(leaf, tf.Tensor) for leaf in tf.nest.flatten(fetches))

    def __call__(self, feeds: Mapping[tf.Tensor, np.ndarray]) -> Any:
        values = {tensor.name: value for tensor, value in feeds.items()}
        results = self._run(*(values[name] for name in self._call.feeds))
        values = {name: value if value.ndim else value[()] for name, value in values.items()}
        # A result may share memory with a constant of the graph, and tasks edit their outputs.
        for name, result in zip(self._call.fetches, results, strict=True):
            values[name] = result.copy() if isinstance(result, np.ndarray) else result
        return tf.nest.pack_sequence_as(self._structure, [values[name] for name in self._wanted])
