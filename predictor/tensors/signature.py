"""The named feeds and fetches of one way to call a model."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from heartbeat.errors import excerpt
from predictor.tensors.specs import BadFeedError, TensorSpec

DEFAULT_SIGNATURE = "serving_default"


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """Lingvo calls it a subgraph."""

    name: str
    feeds: Mapping[str, TensorSpec]
    fetches: Mapping[str, TensorSpec]
    rows_are_independent: bool = False
    """True if the model itself says so."""
    pad_values: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What the model itself says that feeds may be padded with."""
    has_effects: bool = False
    """Whether a call may change state, so that none but those asked for may be made. A server
    works this out for the signatures that it offers."""
    method: str = "tensorflow/serving/predict"
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """A TensorProto for each feed that the signature itself has a value for."""

    @functools.cached_property
    def required(self) -> frozenset[str]:
        return frozenset(
            key for key, spec in self.feeds.items() if not (spec.optional or key in self.defaults)
        )

    @functools.cached_property
    def only_feed(self) -> str | None:
        """The feed that a tensor without a name is meant for."""
        keys = self.required or self.feeds
        return next(iter(keys)) if len(keys) == 1 else None

    @functools.cached_property
    def all_fetches(self) -> tuple[str, ...]:
        return tuple(sorted(self.fetches))

    @functools.cached_property
    def default_feeds(self) -> dict[str, np.ndarray]:
        import tensorflow as tf

        return {key: tf.make_ndarray(proto) for key, proto in self.defaults.items()}

    def misfit(self, feeds: Mapping[str, np.ndarray]) -> str | None:
        """How some feed differs from the shape that is declared for it."""
        for key, value in feeds.items():
            if not self.feeds[key].fits(value.shape):
                return f"feed '{key}' has shape {list(value.shape)}, but must be {self.feeds[key]}"
        return None

    def convert(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Each of `feeds` as an array that its tensor accepts. Raises BadFeedError."""
        for key in feeds:
            if key not in self.feeds:
                raise BadFeedError(
                    f"subgraph {self.name} has no feed '{excerpt(key, 80)}'; "
                    f"it has: {', '.join(self.feeds) or 'none'}"
                )
        return {key: self.feeds[key].convert(value) for key, value in feeds.items()}
