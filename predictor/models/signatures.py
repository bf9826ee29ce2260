"""Models of our layers that answer by signature, as a graph does. This loads no framework."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from heartbeat.errors import BadInputError, excerpt, listed
from predictor.engines.protocols import Instance
from predictor.models.layered import LayeredModel
from predictor.tensors import Tensors
from predictor.tensors.signature import DEFAULT_SIGNATURE, Signature
from predictor.text.tokenizer import Tokenizer


class TextInstance(Instance, Protocol):
    """One checkpoint's weights on a device. Thread-safe, but for `restore`."""

    @property
    def tokenizer(self) -> Tokenizer:
        """That of the checkpoint which it holds."""

    def run(self, signature: str, feeds: Tensors, fetches: Sequence[str]) -> Tensors:
        """Takes feeds that the signature has converted. Raises BadInputError."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SignatureModel(LayeredModel, abc.ABC):
    signatures: Mapping[str, Signature]
    """No row's answer depends on another row."""

    def signature(self, name: str | None = None) -> Signature:
        if found := self.signatures.get(name or DEFAULT_SIGNATURE):
            return found
        known = listed(sorted(self.signatures))
        raise BadInputError(f"there is no signature '{excerpt(name, 60)}'; the model has {known}")

    @abc.abstractmethod
    def open(self, device: Any) -> TextInstance:
        """One with no weights yet, on a device of `engine()`. All share their compiled programs."""
