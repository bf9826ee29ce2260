"""What a request asks, in any protocol.

A request is read without knowing the model, so that any process can do it. Only then is it held
against a signature.
"""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.errors import Code
from runner.serve.settings import ServeSettings


@dataclasses.dataclass(frozen=True, slots=True)
class ModelAddress:
    name: str
    step: int | None = None
    label: str = ""


class InferenceRequest(Protocol):
    @property
    def signature_name(self) -> str:
        """Empty for the default."""

    @property
    def output_filter(self) -> Sequence[str]: ...

    @property
    def unknown_signature_code(self) -> Code:
        """The status for a signature that the model lacks."""

    @property
    def method(self) -> str:
        """predict, classify or regress."""

    def feeds(self, signature: Signature, settings: ServeSettings) -> Tensors:
        """Raises RequestError if it does not fit the signature."""

    def check(self, outputs: Tensors, signature: Signature) -> None:
        """Raises RequestError if the reply could not hold these."""


class ResponseEncoder(Protocol):
    """How a REST request wants its reply. It holds none of the request's tensors."""

    def encode(self, outputs: Tensors, model_name: str, step: int) -> tuple[bytes, bytes]:
        """The reply's header lines and its body."""
