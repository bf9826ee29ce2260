"""The `Generator` of a model with an encoder and a decoder."""

from collections.abc import Callable, Hashable, Sequence

from heartbeat.errors import StoppedError
from predictor.generation.completion import Completion
from predictor.generation.requests import Request
from predictor.seq2seq.engine import Loaded, Seq2SeqEngine
from predictor.seq2seq.tokenizer import Seq2SeqTokenizer


class Seq2SeqGenerator:
    """Siblings share one engine, and so one cache and one batch. The last to close closes it."""

    def __init__(
        self,
        engine: Seq2SeqEngine,
        load: Callable[[str | None], Loaded],
        siblings: "set[Seq2SeqGenerator] | None" = None,
    ) -> None:
        self.context = engine.model.max_source_positions + engine.model.max_positions
        self._engine = engine
        self._load = load
        self._loaded: Loaded | None = None
        self._siblings = siblings or set()
        self._siblings.add(self)

    @property
    def tokenizer(self) -> Seq2SeqTokenizer:
        return self._held().tokenizer

    @property
    def is_full(self) -> bool:
        return self._engine.is_full

    @property
    def has_memory_to_spare(self) -> bool:
        return self._engine.has_memory_to_spare

    def restore(self, prefix: str | None) -> None:
        # The device may have no room for two checkpoints.
        self.unload()
        self._loaded = self._load(prefix)

    def compile(self, timeout: float) -> None:
        self._engine.compile()

    def submit(
        self,
        requests: Sequence[Request],
        on_token: Callable[[], object] = lambda: None,
        is_urgent: bool = False,
        caller: Hashable = None,
    ) -> list[Completion]:
        return self._engine.submit(self._held(), requests, on_token, is_urgent, caller)

    def unload(self) -> None:
        """Streams that are under way keep the weights until they end."""
        self._loaded = None

    def sibling(self) -> "Seq2SeqGenerator":
        return Seq2SeqGenerator(self._engine, self._load, self._siblings)

    def close(self) -> None:
        self.unload()
        self._siblings.discard(self)
        if not self._siblings:
            self._engine.close()

    def _held(self) -> Loaded:
        if not (loaded := self._loaded):
            raise StoppedError("this version of the model is unloaded")
        return loaded
