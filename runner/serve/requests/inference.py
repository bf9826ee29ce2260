"""An inference request and its response, independent of the protocol.

A request is parsed without knowing the model, so that any process can parse it. It is checked
against a signature only afterwards.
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
        """Empty for the default signature."""

    @property
    def output_filter(self) -> Sequence[str]: ...

    @property
    def unknown_signature_code(self) -> Code:
        """The status to report if the model has no such signature."""

    @property
    def method(self) -> str:
        """predict, classify or regress."""

    def feeds(self, signature: Signature, settings: ServeSettings) -> Tensors:
        """The tensors to feed. Raises RequestError if they do not fit the signature."""

    def check(self, outputs: Tensors, signature: Signature) -> None:
        """Raises RequestError if this protocol's response cannot carry the outputs."""


class ResponseEncoder(Protocol):
    """Encodes a REST response in the form that was asked for. It holds no input tensors."""

    def encode(self, outputs: Tensors, model_name: str, step: int) -> tuple[bytes, bytes]:
        """The reply's header lines and its body."""
