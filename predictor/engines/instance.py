"""An instance is a model with one checkpoint's weights on a device."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from heartbeat.errors import BadInputError, excerpt
from predictor import sessions
from predictor.engines.calls import Call
from predictor.engines.protocols import Instance
from predictor.lingvo_errors import MissingFeedError
from predictor.models.graphs.graph import ModelGraph
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from predictor.tensors.specs import TensorSpec

MAX_CALLS = 64
"""How many distinct calls are kept ready."""


class Plan:
    """Turns wanted tensors into a Call, which repeats none, and its results back again."""

    def __init__(
        self, feeds: Iterable[TensorSpec], fetches: Sequence[TensorSpec | None], **rest: Any
    ) -> None:
        by_name = {spec.name: spec for spec in feeds}
        self.feeds = [by_name[name] for name in sorted(by_name)]
        wanted = {spec.name: spec for spec in fetches if spec and spec.name not in by_name}
        tensors = tuple(name for name, spec in wanted.items() if spec.dtype is not None)
        ops = (name for name, spec in wanted.items() if spec.dtype is None)
        targets = (*rest.pop("targets", ()), *ops)
        self.call = Call(tuple(sorted(by_name)), tensors, targets, **rest)
        self._names = tuple(spec.name if spec else None for spec in fetches)
        self.in_order = self._names == tensors
        """Whether the call's results need no arranging."""

    def arrange(self, values: Sequence[np.ndarray], results: list) -> list:
        """One result for each wanted fetch: None for an op, or where none was wanted."""
        found: dict[str | None, Any] = dict(zip(self.call.fetches, results, strict=True))
        for name, value in zip(self.call.feeds, values, strict=True):
            if name in self._names:
                found[name] = value.copy()
        return [found.get(name) for name in self._names]

    def explain(self, graph: ModelGraph, subgraph: Signature, error: Exception) -> None:
        """Raises MissingFeedError if that is what TensorFlow's `error` is about."""
        unfed = {op.outputs[0].name for op in self.call.ops(graph) if op.type == "Placeholder"}
        missing = [spec for spec in subgraph.feeds.values() if spec.name in unfed]
        if any(spec.name.partition(":")[0] in str(error) for spec in missing):
            needs = ", ".join(f"'{spec.key}' ({spec})" for spec in missing)
            message = f"subgraph {subgraph.name} needs a value for feed {needs}"
            raise MissingFeedError(None, None, message) from None


class SignatureInstance(Instance, Protocol):
    """One that answers calls by signature. It may be given other weights while it is idle."""

    def build_call(self, signature: str, fetches: Sequence[str], timeout: float | None) -> None:
        """Readies a call with the required feeds, as far as can be done without a request."""

    def run(
        self, signature: str, feeds: Tensors, fetches: Sequence[str], timeout: float | None
    ) -> Tensors:
        """Thread-safe. `timeout` should take few distinct values, since it may be compiled in."""


class GraphInstance(abc.ABC):
    """A SignatureInstance of a graph. All methods but `restore` may be called from any thread."""

    def __init__(self, graph: ModelGraph, report_oom: bool = False) -> None:
        self.graph = graph
        self.checkpoint: str | None = None
        self._report_oom = report_oom
        self._plans: dict[tuple, Plan] = {}

    def compile(self, timeout: float) -> None:  # noqa: B027
        """Each call is built when it is first wanted."""

    @abc.abstractmethod
    def restore(self, prefix: str | None) -> None:
        """Loads a checkpoint, or runs the graph's initialisers for None. No call may be running.

        After an error the weights may be mixed, until a restore succeeds.
        """

    @abc.abstractmethod
    def call(self, call: Call, values: Sequence[np.ndarray], run_metadata: Any = None) -> list:
        """Runs `call` on converted feeds. The results share no memory with the model."""

    @abc.abstractmethod
    def close(self) -> None:
        """Cancels running calls and frees the weights. It returns even if the device is frozen."""

    def warm(self, call: Call, values: Sequence[np.ndarray] | None) -> None:
        """Makes the next `call` quick. `values` are feeds on which it has worked before."""
        if values is not None:
            self.call(call, values)

    def build_call(self, signature: str, fetches: Sequence[str], timeout: float | None) -> None:
        subgraph = self.graph.subgraph(signature)
        self.warm(
            self._plan(
                subgraph, sorted({*subgraph.required, *subgraph.defaults}), fetches, timeout
            ).call,
            None,
        )

    def run(
        self,
        signature: str | None,
        feeds: Mapping[str, Any],
        fetches: Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> Tensors:
        """Runs a signature once, by its keys. All fetches are the default."""
        subgraph = self.graph.subgraph(signature)
        feeds = {**subgraph.default_feeds, **feeds} if subgraph.defaults else feeds
        arrays = subgraph.convert(feeds)
        keys = subgraph.all_fetches if fetches is None else fetches
        plan = self._plan(subgraph, arrays, keys, timeout)
        values = [arrays[spec.key] for spec in plan.feeds]
        try:
            results = self.call(plan.call, values)
        except tf.errors.InvalidArgumentError as error:
            plan.explain(self.graph, subgraph, error)
            raise
        return as_tensors(keys, plan.arrange(values, results))

    def _plan(
        self,
        subgraph: Signature,
        feeds: Iterable[str],
        fetches: Sequence[str],
        timeout: float | None,
    ) -> Plan:
        key = (subgraph.name, tuple(fetches), timeout, *feeds)
        if (plan := self._plans.get(key)) is None:
            if unknown := [name for name in fetches if name not in subgraph.fetches]:
                raise BadInputError(
                    f"subgraph {subgraph.name} has no fetch '{excerpt(unknown[0], 80)}'; "
                    f"it has: {', '.join(subgraph.fetches)}"
                )
            plan = Plan(
                [subgraph.feeds[name] for name in feeds],
                [subgraph.fetches[name] for name in fetches],
                options=sessions.run_options(timeout, self._report_oom).SerializeToString(),
            )
            remember(self._plans, key, plan)
        return plan


def as_tensors(keys: Sequence[str], results: Sequence[Any]) -> Tensors:
    """A session gives a scalar as a number or as bytes."""
    return {
        key: np.asarray(value, object if isinstance(value, bytes) else None)
        for key, value in zip(keys, results, strict=True)
    }


def remember(cache: dict, key: Any, value: Any) -> None:
    """Adds to a bounded cache, oldest out first. Reading it needs no lock, and nor does this."""
    cache[key] = value
    for oldest in list(cache)[:-MAX_CALLS]:
        cache.pop(oldest, None)
