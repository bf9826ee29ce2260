"""Predictor's `devices`: a call is split by rows, run on replicas side by side, and merged."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tf1

from heartbeat.errors import BadInputError
from heartbeat.threads import side_by_side
from predictor.engines.calls import Call
from predictor.engines.instance import remember
from predictor.engines.replicated_instance import ReplicatedInstance, placed
from predictor.engines.session_instance import SessionInstance
from predictor.models.graphs.graph import ModelGraph
from predictor.tensors.specs import BadFeedError


def shares(rows: int, replicas: int) -> list[slice]:
    """Consecutive, nearly equal parts. None is empty, unless the whole is."""
    count = max(min(rows, replicas), 1)
    ends = [index * (rows // count) + min(index, rows % count) for index in range(count + 1)]
    return [slice(start, end) for start, end in itertools.pairwise(ends)]


class RowSplit:
    """The graph for each device, and the batch axis of each tensor. All instances share it."""

    def __init__(
        self, graph: ModelGraph, devices: Sequence[str], batch_axes: Mapping[str, int | None]
    ) -> None:
        if isinstance(devices, str) or not devices:
            raise BadInputError("devices is a list of device names, such as ['/gpu:0', '/gpu:1']")
        self.devices = [_device(name) for name in devices]
        self._graph = graph
        specs = [
            spec
            for subgraph in graph.subgraphs.values()
            for spec in (*subgraph.feeds.values(), *subgraph.fetches.values())
        ]
        if unknown := set(batch_axes) - {spec.key for spec in specs}:
            raise BadInputError(f"batch_axes names no feed or fetch: {', '.join(sorted(unknown))}")
        self._keys = {spec.name: spec.key for spec in specs}
        self._declared = {s.name: batch_axes[s.key] for s in specs if s.key in batch_axes}
        self._batched: dict[tuple, list[bool]] = {}
        self.graphs = [placed(graph, device) for device in self.devices]

    def split(self, call: Call, values: Sequence[np.ndarray]) -> tuple[list[list], list[int], set]:
        """Each replica's feeds and number of rows, and the names of the feeds that were split."""
        axes = {n: self._feed_axis(n, value) for n, value in zip(call.feeds, values, strict=True)}
        sizes = {
            name: value.shape[axis]
            for (name, axis), value in zip(axes.items(), values, strict=True)
            if axis is not None
        }
        if len(set(sizes.values())) > 1:
            found = ", ".join(f"'{self._key(name)}' has {size}" for name, size in sizes.items())
            raise BadFeedError(
                f"the feeds disagree on the batch size: {found}; set batch_axes to the right axis "
                "of each, or to None for one that every replica gets whole"
            )
        parts = shares(next(iter(sizes.values()), 0), len(self.graphs))
        feeds = [
            [
                value if axis is None else value[(slice(None),) * (axis % value.ndim) + (part,)]
                for axis, value in zip(axes.values(), values, strict=True)
            ]
            for part in parts
        ]
        return feeds, [part.stop - part.start for part in parts], set(sizes)

    def merge(self, call: Call, parts: Sequence[list], rows: Sequence[int], split: set) -> list:
        merged = []
        for index, depends in enumerate(self._depend_on(call, split)):
            name, values = call.fetches[index], [part[index] for part in parts]
            axis = self._declared.get(name, 0 if depends else None)
            if axis is None:
                merged.append(values[0])
                continue
            shapes = [np.shape(value) for value in values]
            fixed = self._graph.graph.get_tensor_by_name(name).shape
            try:
                if (fixed.rank is None or fixed[axis] is None) and all(
                    shape[axis] == count for shape, count in zip(shapes, rows, strict=True)
                ):
                    merged.append(np.concatenate(values, axis))
                    continue
            except (IndexError, ValueError):
                pass
            raise BadInputError(
                f"fetch '{self._key(name)}' cannot be merged along axis {axis}: replicas with "
                f"{list(rows)} rows gave shapes {shapes}; set its axis in batch_axes"
            )
        return merged

    def _feed_axis(self, name: str, value: np.ndarray) -> int | None:
        shape = self._graph.graph.get_tensor_by_name(name).shape
        free = value.ndim and (shape.rank is None or shape[0] is None)
        axis = self._declared.get(name, 0 if free else None)
        if axis is not None and not -value.ndim <= axis < value.ndim:
            raise BadFeedError(f"feed '{self._key(name)}' has no axis {axis} to split")
        return axis

    def _depend_on(self, call: Call, split: set) -> list[bool]:
        key = call, frozenset(split)
        if (known := self._batched.get(key)) is None:
            known = [
                bool(call.connections)
                or any(
                    tensor.name in split
                    for op in self._graph.ancestors([name], call.feeds)
                    for tensor in op.inputs
                )
                for name in call.fetches
            ]
            remember(self._batched, key, known)
        return known

    def _key(self, name: str) -> str:
        return self._keys.get(name, name)


def _device(name: str) -> str:
    try:
        spec = tf.DeviceSpec.from_string(name)
    except ValueError as error:
        raise BadInputError(f"'{name}' is not a device name like /gpu:0") from error
    if not spec.device_type:
        raise BadInputError(f"'{name}' is not a device name like /gpu:0")
    return spec.replace(device_index=spec.device_index or 0).to_string()


class RowSplitInstance(ReplicatedInstance):
    def __init__(self, split: RowSplit, open_one: Callable[[ModelGraph], SessionInstance]) -> None:
        super().__init__([open_one(graph) for graph in split.graphs])
        self._split = split

    def restore(self, prefix: str | None) -> None:
        self._require_devices()
        super().restore(prefix)

    def call(self, call: Call, values: Sequence[np.ndarray], run_metadata: Any = None) -> list:
        feeds, rows, split = self._split.split(call, values)
        records = [None if run_metadata is None else tf1.RunMetadata() for _ in feeds]
        work = zip(self.replicas.all, feeds, records, strict=False)
        parts = side_by_side("replica", [functools.partial(r.call, call, f, m) for r, f, m in work])
        if run_metadata is not None:
            run_metadata.Clear()
            for record in records:
                run_metadata.MergeFrom(record)
        return self._split.merge(call, parts, rows, split)

    def warm(self, call: Call, values: Sequence[np.ndarray] | None) -> None:
        # The first share, for all: a small example must still reach every replica.
        super().warm(call, None if values is None else self._split.split(call, values)[0][0])

    def _require_devices(self) -> None:
        """Soft placement would quietly pile the replicas onto one device."""
        present = [device.name for device in self.replicas.all[0].session.list_devices()]
        for name in self._split.devices:
            wanted = tf.DeviceSpec.from_string(name)
            if not any(
                (spec := tf.DeviceSpec.from_string(each)).make_merged_spec(wanted) == spec
                for each in present
            ):
                raise BadInputError(f"there is no device {name}; there are: {', '.join(present)}")
