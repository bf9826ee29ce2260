"""Models of our layers that answer by signature, as a graph does. This loads no framework."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from heartbeat.errors import BadInputError, excerpt, listed
from predictor.engines.choose import Engine
from predictor.engines.protocols import Instance
from predictor.generation.generator import Supervision
from predictor.generation.signatures import GeneratorInstance, signatures_of
from predictor.models.base import Model
from predictor.models.language import LanguageModel, Plan
from predictor.models.layered import LayeredModel
from predictor.tensors import Tensors
from predictor.tensors.signature import DEFAULT_SIGNATURE, Signature
from predictor.text.tokenizer import Tokenizer


class TextInstance(Instance, Protocol):
    """One checkpoint's weights on a device. Thread-safe, but for `restore`."""

    @property
    def tokenizer(self) -> Tokenizer:
        """That of the checkpoint which it holds."""

    def sibling(self) -> "TextInstance":
        """Another with no weights yet, which shares with this one all that it can."""

    def run(self, signature: str, feeds: Tensors, fetches: Sequence[str]) -> Tensors:
        """Takes feeds that the signature has converted, and guards its own work against a stall.

        Raises BadInputError.
        """


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SignatureModel(LayeredModel, abc.ABC):
    signatures: Mapping[str, Signature]
    """No row's answer depends on another row."""
    identity: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What decides its answers, beside the content of a checkpoint."""

    rows_at_once: ClassVar[int] = 64
    """How many a job should give to one call."""

    def signature(self, name: str | None = None) -> Signature:
        if found := self.signatures.get(name or DEFAULT_SIGNATURE):
            return found
        known = listed(sorted(self.signatures))
        raise BadInputError(f"there is no signature '{excerpt(name, 60)}'; the model has {known}")

    @abc.abstractmethod
    def open(self, device: Any, supervision: Supervision) -> TextInstance:
        """One with no weights yet, on a device of `engine()`."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _GeneratingModel(SignatureModel):
    plan: Plan

    def engine(self) -> Engine:
        return self.plan.engine

    def open(self, device: Any, supervision: Supervision) -> TextInstance:
        return GeneratorInstance(self.plan.open(device, supervision), self.signature)


def with_signatures(model: Model, batch_size: int | None = None) -> SignatureModel:
    """Any model of a Hugging Face folder, as one that answers by signature.

    `batch_size` is the most streams at once of one that generates.
    """
    if isinstance(model, SignatureModel):
        return model
    assert isinstance(model, LanguageModel)
    return _GeneratingModel(
        **{each.name: getattr(model, each.name) for each in dataclasses.fields(LayeredModel)},
        signatures=signatures_of(model.capabilities),
        identity=model.identity,
        plan=model.plan(batch_size),
    )
