"""The `Generator` of a model that runs a step at a time."""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from heartbeat.errors import DeviceLostError, StoppedError
from predictor.checkpoints.layouts import BASE
from predictor.generation.adapters import AdapterWeights
from predictor.generation.completion import Completion
from predictor.generation.engine import GenerationEngine
from predictor.generation.generator import UNLOADED
from predictor.generation.requests import Request
from predictor.generation.stepper import LoadedWeights
from predictor.text.tokenizer import Tokenizer


class SteppedGenerator:
    """Siblings share one engine, and so one cache and one batch. The last to close closes it."""

    def __init__(
        self,
        engine: GenerationEngine,
        weights_at: Callable[[str | None], Iterable[tuple[str, np.ndarray]]],
        tokenizer_at: Callable[[str | None], Tokenizer],
        siblings: "set[SteppedGenerator] | None" = None,
        adapter_at: Callable[[str], AdapterWeights | None] | None = None,
        is_background: bool = False,
    ) -> None:
        """`adapter_at` says how a checkpoint differs from `BASE`, if it can share its weights."""
        self._adapter_at = adapter_at
        self._is_background = is_background
        self.engine = engine
        self.context = engine.capacity.context
        self._weights_at = weights_at
        self._tokenizer_at = tokenizer_at
        self._weights: LoadedWeights | None = None
        self._siblings = set() if siblings is None else siblings
        self._siblings.add(self)

    @property
    def weights(self) -> LoadedWeights:
        if not (weights := self._weights):
            raise StoppedError("this version of the model is unloaded")
        return weights

    @property
    def tokenizer(self) -> Tokenizer:
        return self.weights.tokenizer

    @property
    def is_full(self) -> bool:
        return self.engine.is_full

    @property
    def has_memory_to_spare(self) -> bool:
        return self.engine.has_memory_to_spare

    def restore(self, prefix: str | None) -> None:
        # The device may have no room for two checkpoints.
        self.unload()
        tokenizer = self._tokenizer_at(prefix)
        if prefix and self._adapter_at and (adapter := self._adapter_at(prefix)):
            self._weights = self.engine.load_adapter(
                tokenizer, adapter, self._weights_at(BASE.path)
            )
        else:
            self._weights = self.engine.load(tokenizer, self._weights_at(prefix))

    def compile(self, timeout: float) -> None:
        self.engine.start()

    def submit(
        self,
        requests: Sequence[Request],
        on_token: Callable[[], object] = lambda: None,
        is_urgent: bool = False,
        caller: Hashable = None,
    ) -> list[Completion]:
        return self.engine.submit(
            self.weights, requests, on_token, is_urgent, caller, self._is_background
        )

    def unload(self) -> None:
        """Streams that are under way keep the weights until they end."""
        self._weights = None

    def sibling(self) -> "SteppedGenerator":
        sibling = copy.copy(self)
        sibling.unload()
        self._siblings.add(sibling)
        return sibling

    def close(self) -> None:
        self.unload()
        self._siblings.discard(self)
        if not self._siblings:
            self.engine.close(DeviceLostError(UNLOADED))
