"""A newer SavedModel in a Predictor: its own graph, assets and weights, under the old names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from heartbeat.errors import WrongCheckpointError
from predictor.engines.calls import Call
from predictor.engines.instance import GraphInstance
from predictor.models.graphs.graph import ModelGraph


def tensor_names(old: ModelGraph, new: ModelGraph) -> dict[str, str]:
    """The new name of each feed and fetch. Raises WrongCheckpointError if callers would notice."""
    names = {}
    refusal = f"{new.directory} is not a version of this model"
    for name, before in old.subgraphs.items():
        if (after := new.subgraphs.get(name)) is None:
            raise WrongCheckpointError(f"{refusal}: it has no signature '{name}'")
        if added := sorted(after.required - before.feeds.keys()):
            raise WrongCheckpointError(f"{refusal}: '{name}' needs another feed, '{added[0]}'")
        for was, now in ((before.feeds, after.feeds), (before.fetches, after.fetches)):
            for key, spec in was.items():
                found = now.get(key)
                if not (
                    found
                    and found.dtype == spec.dtype
                    and tf.TensorShape(spec.shape).is_compatible_with(found.shape)
                ):
                    raise WrongCheckpointError(
                        f"{refusal}: '{key}' was {spec}, and is {found or 'gone'}"
                    )
                names[spec.name] = found.name
    return names


class RenamedInstance(GraphInstance):
    def __init__(self, inner: GraphInstance, names: Mapping[str, str]) -> None:
        super().__init__(inner.graph)
        self.inner = inner
        self._names = names

    def restore(self, prefix: str | None) -> None:
        self.inner.restore(prefix)
        self.checkpoint = prefix

    def call(self, call: Call, values: Sequence[np.ndarray], run_metadata: Any = None) -> list:
        return self.inner.call(self._renamed(call), values, run_metadata)

    def warm(self, call: Call, values: Sequence[np.ndarray] | None) -> None:
        self.inner.warm(self._renamed(call), values)

    def close(self) -> None:
        self.inner.close()

    def _renamed(self, call: Call) -> Call:
        def renamed(names: Sequence[str]) -> Any:
            return tuple(self._names.get(name, name) for name in names)

        connections = tuple(map(renamed, call.connections))
        return call._replace(
            feeds=renamed(call.feeds), fetches=renamed(call.fetches), connections=connections
        )
