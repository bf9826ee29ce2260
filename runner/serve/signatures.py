"""What a model takes and gives, and the checks that both protocols make of a request."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from heartbeat.errors import BadInputError, excerpt
from predictor.batching.merge import lingvo_pad_values
from runner.serve.errors import RequestError

DEFAULT_SIGNATURE = "serving_default"
# NumPy 1 holds no more, and a tensor of this rank is a mistake anyway.
HIGHEST_RANK = 30


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    dtype: tf.DType
    shape: tuple[int | None, ...] | None
    """None for any rank, or in a place for any size."""
    tensor_name: str = ""
    optional: bool = False

    @functools.cached_property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(self.dtype.as_numpy_dtype)

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype.name} of any shape"
        return f"{self.dtype.name}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    name: str
    """The subgraph or SavedModel signature, whatever it was asked for as."""
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    rows_are_independent: bool = False
    """True if the model itself says so."""
    own_pad_values: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def required(self) -> frozenset[str]:
        return frozenset(name for name, spec in self.inputs.items() if not spec.optional)

    @functools.cached_property
    def only_input(self) -> str | None:
        """The feed that a tensor without a name is meant for."""
        names = self.required or self.inputs
        return next(iter(names)) if len(names) == 1 else None

    @functools.cached_property
    def _all_outputs(self) -> tuple[str, ...]:
        return tuple(sorted(self.outputs))

    def check_names(self, given: Collection[str]) -> None:
        missing = sorted(self.required.difference(given))
        surplus = sorted(name for name in given if name not in self.inputs)
        if missing or surplus:
            problems = [
                f"{label} {listed(names)}"
                for label, names in (("missing feed", missing), ("unknown feed", surplus))
                if names
            ]
            raise RequestError(f"{'; '.join(problems)}; {self.describe_inputs()}")

    def describe_inputs(self) -> str:
        feeds = ", ".join(f"'{name}' {spec}" for name, spec in sorted(self.inputs.items()))
        return f"signature '{self.name}' takes {feeds or 'no feeds'}"

    def pad_values(self, declared: Mapping[str, str]) -> dict[str, Any]:
        """What each feed may be padded with: as `declared` in text, or by Lingvo's convention."""
        values: dict[str, Any] = {**lingvo_pad_values(list(self.inputs)), **self.own_pad_values}
        for name in declared.keys() & self.inputs.keys():
            kind = self.inputs[name].numpy_dtype.kind
            try:
                read: Any = str.encode if kind == "O" else int if kind in "biu" else float
                values[name] = read(declared[name])
            except ValueError:
                raise BadInputError(
                    f"--pad_values: '{excerpt(declared[name], 40)}' is no value for feed '{name}', "
                    f"which is {self.inputs[name]}"
                ) from None
        return values

    def fetches(self, output_filter: Sequence[str]) -> tuple[str, ...]:
        if not output_filter:
            return self._all_outputs
        if unknown := [name for name in output_filter if name not in self.outputs]:
            raise RequestError(
                f"unknown output {listed(unknown)}; "
                f"signature '{self.name}' gives {listed(sorted(self.outputs), 50)}"
            )
        if len(set(output_filter)) != len(output_filter):
            raise RequestError("output_filter names an output twice")
        return tuple(sorted(output_filter))


def with_default_alias(signatures: Iterable[Signature]) -> dict[str, Signature]:
    """The signatures by name. Lingvo's `default` also answers to TensorFlow Serving's default."""
    by_name = {signature.name: signature for signature in signatures}
    if "default" in by_name:
        by_name.setdefault(DEFAULT_SIGNATURE, by_name["default"])
    return by_name


def listed(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"'{excerpt(name, 60)}'" for name in names[:most]) + more


def check_shape(name: str, spec: TensorSpec, shape: Sequence[int]) -> None:
    if len(shape) > HIGHEST_RANK:
        raise RequestError(f"feed '{name}' has more than {HIGHEST_RANK} dimensions")
    if spec.shape is None:
        return
    if len(shape) == len(spec.shape):
        for want, have in zip(spec.shape, shape, strict=True):
            if want is not None and want != have:
                break
        else:
            return
    raise RequestError(f"feed '{name}' has shape {list(shape)}, but must be {spec}")


def spend(name: str, shape: Sequence[int], left: int, limit: int) -> int:
    """What remains of the `limit` on elements after a tensor of `shape`."""
    # An empty dimension counts as one, since the model may allocate for the others.
    left -= math.prod([size or 1 for size in shape])
    if left < 0:
        raise RequestError(
            f"feed '{name}' of shape {list(shape)} takes the request over {limit} elements "
            "(--max_tensor_elements)"
        )
    return left
