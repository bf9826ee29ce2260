"""The checks that every protocol makes of a request: against its signature, and the limits."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from heartbeat.errors import BadInputError, excerpt, listed
from predictor.batching.merge import lingvo_pad_values
from predictor.tensors import Tensors
from predictor.tensors.signature import DEFAULT_SIGNATURE, Signature
from predictor.tensors.specs import TensorSpec
from runner.serve.errors import Code, RequestError
from runner.serve.settings import Limits

# NumPy 1 holds no more, and a tensor of this rank is a mistake anyway.
HIGHEST_RANK = 30
MOST_FEEDS = 10_000
_ELEMENTS_OF_A_STRING = 32


def check_names(signature: Signature, given: Collection[str]) -> None:
    missing = sorted(signature.required.difference(given))
    surplus = sorted(name for name in given if name not in signature.feeds)
    if missing or surplus:
        problems = [
            f"{label} {listed(names)}"
            for label, names in (("missing feed", missing), ("unknown feed", surplus))
            if names
        ]
        raise RequestError(f"{'; '.join(problems)}; {describe_feeds(signature)}")


def describe_feeds(signature: Signature) -> str:
    feeds = ", ".join(f"'{name}' ({spec})" for name, spec in sorted(signature.feeds.items()))
    return f"signature '{signature.name}' takes {feeds or 'no feeds'}"


def pad_values(
    signature: Signature, declared: Mapping[str, str], pads_all: bool = False
) -> dict[str, Any]:
    """The value that pads each feed: as `declared` in text, or by Lingvo's convention.

    With `pads_all`, any other feed is padded with zeros or empty strings.
    """
    values: dict[str, Any] = dict.fromkeys(signature.feeds if pads_all else (), 0)
    values |= {**lingvo_pad_values(list(signature.feeds)), **signature.pad_values}
    for name in declared.keys() & signature.feeds.keys():
        kind = signature.feeds[name].numpy_dtype.kind
        try:
            read: Any = str.encode if kind == "O" else int if kind in "biu" else float
            values[name] = read(declared[name])
        except ValueError:
            raise BadInputError(
                f"--pad_values: '{excerpt(declared[name], 40)}' is no value for feed '{name}', "
                f"which is {signature.feeds[name]}"
            ) from None
    return values


def signature_named(
    signatures: Mapping[str, Signature], name: str, unknown_signature_code: Code
) -> Signature:
    if signature := signatures.get(name or DEFAULT_SIGNATURE):
        return signature
    raise RequestError(
        f"unknown signature '{excerpt(name or DEFAULT_SIGNATURE, 60)}'; "
        f"set signature_name to one of: {listed(sorted(signatures), 20)}",
        unknown_signature_code,
    )


def check_method(signature: Signature, method: str) -> None:
    """As in TensorFlow Serving, a signature of any method answers predict."""
    wanted = ("predict", "classify", "regress") if method == "predict" else (method,)
    if signature.method not in [f"tensorflow/serving/{each}" for each in wanted]:
        raise RequestError(
            f"signature '{signature.name}' has the method '{excerpt(signature.method, 60)}', "
            f"not {method} (--enable_signature_method_name_check)"
        )


def fetches_of(signature: Signature, output_filter: Sequence[str]) -> tuple[str, ...]:
    if not output_filter:
        return signature.all_fetches
    if unknown := [name for name in output_filter if name not in signature.fetches]:
        raise RequestError(
            f"unknown output {listed(unknown)}; "
            f"signature '{signature.name}' gives {listed(signature.all_fetches, 50)}"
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


def nan_output(outputs: Tensors) -> str | None:
    # NaN alone differs from itself, in every float type.
    return next((k for k, v in outputs.items() if v.dtype != object and np.any(v != v)), None)


def check_rank(name: str, shape: Sequence[int]) -> None:
    if len(shape) > HIGHEST_RANK:
        raise RequestError(f"feed '{name}' has more than {HIGHEST_RANK} dimensions")


def check_count(count: int, what: str) -> None:
    """Bounds a request's list of names or settings, before any entry is read."""
    if count > MOST_FEEDS:
        raise RequestError(f"the request names more than {MOST_FEEDS} {what}")


def check_strings(count: int, limits: Limits) -> None:
    """Strings have a lower limit than numbers, since each is a Python object.

    TensorFlow and pickle convert an array of them in one call, during which no other thread runs.
    """
    most = max(limits.tensor_elements, Limits.tensor_elements) // _ELEMENTS_OF_A_STRING
    if count > most:
        raise RequestError(
            f"the request holds more than {most} strings or examples; "
            f"each counts as {_ELEMENTS_OF_A_STRING} towards --max_tensor_elements"
        )


def deduct_elements(name: str, shape: Sequence[int], left: int, limit: int, least: int = 0) -> int:
    """Deducts a feed of `shape` from the elements `left` of `limit`, and returns the rest."""
    # An empty dimension counts as one, since the model may allocate for the others.
    left -= max(math.prod(filter(None, shape)), least)
    if left < 0:
        rows = f", since its rows count for {least}" if least > math.prod(shape) else ""
        raise RequestError(
            f"feed '{name}' of shape {list(shape)} takes the request over {limit} elements "
            f"(--max_tensor_elements){rows}"
        )
    return left


def deduct_feed(spec: TensorSpec, shape: tuple[int, ...], left: int, limit: int) -> int:
    """Like `deduct_elements`, but a row costs its declared size, which the model may allocate."""
    cost = _cost(spec.shape, shape)
    return left - cost if cost <= left else deduct_elements(spec.key, shape, left, limit, cost)


@functools.lru_cache(maxsize=1024)
def _cost(declared: tuple[int | None, ...] | None, shape: tuple[int, ...]) -> int:
    rows = shape[0] * math.prod(filter(None, declared[1:])) if declared and len(shape) > 1 else 0
    return max(math.prod(filter(None, shape)), rows)
