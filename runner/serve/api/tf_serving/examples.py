"""Classify and Regress, as REST and gRPC share them: tf.Examples in, and a result for each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from heartbeat.errors import listed
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.errors import Code, RequestError
from runner.serve.requests.signatures import deduct_feed, describe_feeds
from runner.serve.settings import Limits, ServeSettings

_OUTPUTS = {"classify": {"classes", "scores"}, "regress": {"outputs"}}


class ExamplesRequest(NamedTuple):
    method: str
    signature_name: str
    examples: np.ndarray
    """The serialized examples, each with the shared context before it."""
    output_filter: Sequence[str] = ()
    unknown_signature_code: Code = Code.INVALID_ARGUMENT

    def feeds(self, signature: Signature, settings: ServeSettings) -> Tensors:
        spec = signature.feeds.get("inputs")
        if not (spec and spec.dtype.name == "string" and signature.required <= {"inputs"}):
            raise RequestError(
                f"{self.method} needs a signature with one feed, 'inputs', of serialized "
                f"tf.Examples; {describe_feeds(signature)}"
            )
        if not signature.fetches.keys() <= (wanted := _OUTPUTS[self.method]):
            raise RequestError(
                f"{self.method} needs a signature with no outputs but {listed(sorted(wanted))}; "
                f"signature '{signature.name}' gives {listed(signature.all_fetches)}"
            )
        limit = settings.wire.limits.tensor_elements
        deduct_feed(spec, self.examples.shape, limit, limit)
        return {"inputs": self.examples}

    def check(self, outputs: Tensors, signature: Signature) -> None:
        count = len(self.examples)
        for name, value in outputs.items():
            dtype, kind = (object, "string") if name == "classes" else (np.float32, "float32")
            if self.method == "regress":
                fits, shape = value.shape in ((count,), (count, 1)), f"[{count}] or [{count}, 1]"
            else:
                fits, shape = value.ndim == 2 and len(value) == count, f"[{count}, classes]"
            if not fits or value.dtype != dtype:
                raise RequestError(
                    f"{self.method} needs output '{name}' to be {kind} of shape {shape}, but it is "
                    f"{signature.fetches[name].dtype.name} of shape {list(value.shape)}"
                )
        if len({value.shape for value in outputs.values()}) > 1:
            raise RequestError("the outputs 'classes' and 'scores' differ in shape")


def with_context(examples: Sequence[bytes], context: bytes, limits: Limits) -> np.ndarray:
    if not examples:
        raise RequestError("the request has no examples")
    if len(context) * len(examples) > limits.request_bytes:
        raise RequestError(
            f"with a copy for each example, the context is over {limits.request_bytes} bytes "
            "(--max_request_bytes)"
        )
    return np.array([context + example for example in examples], object)


def classes_of(outputs: Tensors) -> Iterator[Iterator[tuple[bytes, np.float32]]]:
    """Each example's labels and scores. An absent label is empty, and an absent score 0."""
    shape = next(iter(outputs.values())).shape
    labels = outputs.get("classes", np.full(shape, b"", object))
    scores = outputs.get("scores", np.zeros(shape, np.float32))
    return (zip(*row, strict=True) for row in zip(labels, scores, strict=True))
