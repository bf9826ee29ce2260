"""The methods with which every Predictor lists its subgraphs, feeds and fetches."""

import abc
from collections.abc import KeysView, Mapping
from typing import Any

from heartbeat.errors import excerpt
from predictor import lingvo_ops
from predictor.tensors.signature import Signature
from predictor.tensors.specs import TensorSpec

_SEVERAL = (list, tuple, KeysView)


class Subgraphs(abc.ABC):
    _default: Signature

    @abc.abstractmethod
    def _subgraph(self, name: str | None) -> Signature: ...

    @property
    def fetch_keys(self) -> list[str]:
        return list(self._default.fetches)

    @property
    def feed_keys(self) -> list[str]:
        return list(self._default.feeds)

    @property
    def fetch_shapes(self) -> Any:
        return _shapes(self._default.fetches)

    @property
    def feed_shapes(self) -> Any:
        return _shapes(self._default.feeds)

    def subgraph_fetch_keys(self, subgraph_name: str) -> list[str]:
        return list(self._subgraph(subgraph_name).fetches)

    def subgraph_feed_keys(self, subgraph_name: str) -> list[str]:
        return list(self._subgraph(subgraph_name).feeds)

    def subgraph_fetch_shapes(self, subgraph_name: str) -> Any:
        return _shapes(self._subgraph(subgraph_name).fetches)

    def subgraph_feed_shapes(self, subgraph_name: str) -> Any:
        return _shapes(self._subgraph(subgraph_name).feeds)

    def fetch_specs(self, subgraph_name: str | None = None) -> dict[str, TensorSpec]:
        """The tensor name, dtype and shape of each fetch."""
        return dict(self._subgraph(subgraph_name).fetches)

    def feed_specs(self, subgraph_name: str | None = None) -> dict[str, TensorSpec]:
        """The tensor name, dtype and shape of each feed."""
        return dict(self._subgraph(subgraph_name).feeds)


def hashable(fetch_keys: Any) -> Any:
    """One key as it is, or several as a tuple."""
    if isinstance(fetch_keys, _SEVERAL):
        return tuple(fetch_keys)
    return fetch_keys if isinstance(fetch_keys, str) else repr(fetch_keys)


def lookup(key: str, specs: Mapping[str, TensorSpec], kind: str) -> TensorSpec:
    if key not in specs:
        raise KeyError(
            f"{excerpt(key, 80)} is not in the list of available {kind}. "
            f"Available keys: {list(specs)}."
        )
    return specs[key]


def _shapes(specs: Mapping[str, TensorSpec]) -> Any:
    """A NestedMap, as Lingvo's Predictor gives, or a plain dict where Lingvo is not installed."""
    shapes = {key: None if spec.shape is None else list(spec.shape) for key, spec in specs.items()}
    if not lingvo_ops.is_installed():
        return shapes
    from lingvo.core import py_utils

    nested = py_utils.NestedMap()
    # NestedMap's own methods would refuse a key like "input:0" or "items".
    dict.update(nested, shapes)
    return nested
