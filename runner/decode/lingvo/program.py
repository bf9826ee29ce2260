"""What the decode job needs of a model's decode on some engine."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from predictor.engines.device import Device
from predictor.engines.instance import Instance

Examples = dict[str, np.ndarray]
"""One batch of input, by the flattened keys of the task's input batch."""


@dataclasses.dataclass(frozen=True)
class Batch:
    """One batch, decoded."""

    outputs: Any
    """What `PostProcessDecodeOut` takes, with the CPU pass-through keys."""
    summaries: list[bytes] = dataclasses.field(default_factory=list)
    """The graph's non-scalar summaries, for the first batch only."""


class DecodeInstance(Instance, Protocol):
    def global_step(self) -> int:
        """The step stored with the restored weights."""

    def reset_input(self) -> None:
        """Rewinds a resettable input."""

    def read_input(self) -> Iterator[Examples]:
        """The input's batches from where it stands, until it ends."""

    def decode(self, examples: Iterator[Examples] | None) -> Generator[Batch, None, None]:
        """Decodes `examples`, or the input itself for None, in order, until they end.

        The caller may close the generator early. For None, read no batch before it is asked for
        if that can be helped: an endless input goes on from there for the next checkpoint.
        """


@dataclasses.dataclass(frozen=True)
class DecodeProgram:
    """A task's decode, built once. Each instance that it opens holds one checkpoint at a time."""

    task: Any
    graph: tf.Graph
    cluster: Any
    open: Callable[[Device], DecodeInstance]
    shuffles: bool
    """Whether the input's order changes from one pass to the next."""
    samples: int
    """How many examples score a checkpoint. 0 means one pass over the input."""
    side_by_side: bool = False
    """Whether two instances at once give the results of one, and are likely to be faster."""
    inputs: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    """The tensors that a batch of examples feeds."""

    @property
    def draws_differ(self) -> bool:
        """Whether two checkpoints, left to read the input, might be scored on other examples."""
        return bool(self.samples) or self.shuffles

    @property
    def model(self) -> Any:
        layer = self.task
        while layer.parent is not None:
            layer = layer.parent
        return layer

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """The setting in which Lingvo calls a task's Python methods."""
        with self.graph.as_default(), self.cluster:
            yield
