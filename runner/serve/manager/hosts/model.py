"""A graph as it is served."""

import dataclasses
from collections.abc import Callable, Mapping

from predictor.checkpoints.restore import Weight
from predictor.engines.device import Device
from predictor.engines.instance import SignatureInstance
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature


@dataclasses.dataclass(frozen=True, eq=False)
class ServedGraph:
    """Signatures and a computation, with no weights and no device."""

    signatures: Mapping[str, Signature]
    weights: Mapping[str, Weight]
    open: Callable[[Device], SignatureInstance]
    checkpoint: str | None = None
    """The weights that came with it, as a SavedModel's do."""
    refuses: Callable[[str, Tensors], bool] = lambda signature, feeds: False
    """Whether it would refuse these feeds with any weights: its contract differs from theirs."""
