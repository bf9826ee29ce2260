"""Models that continue prompts. Importing this loads no framework."""

import abc
import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from predictor.engines.choose import Engine
from predictor.generation.generator import Generator, Supervision
from predictor.models.base import Model, ModelOptions
from predictor.models.layered import LayeredModel
from predictor.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from predictor.generation.adapters import AdapterWeights
    from predictor.layers.causal_lm import CausalLM

_SHARING = threading.Lock()


class Search(NamedTuple):
    """How a GShard model's `DecodeIds` answers a prompt."""

    steps: int
    beams: int
    rows_interact: bool
    """Whether an answer can depend on the other prompts in its batch."""


class Plan(NamedTuple):
    """Where a language model is to run, and how it is opened there."""

    engine: Engine
    open: Callable[[Any, Supervision], Generator]
    """Takes a device of that engine."""
    window: int | None = None
    """How many prompts it is best given at once. None if they can join at any step."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LanguageModel(Model, abc.ABC):
    options: ModelOptions
    tokenizer_at: Callable[[str | None], Tokenizer]
    """That of the checkpoint at a path, or the run's."""
    search: Search | None = None
    """If it is given, a plain prompt is answered by that search."""
    identity: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What decides its answers, beside the content of a checkpoint."""
    why_no_sampling: str | None = None

    @property
    def dtype(self) -> str:
        """The value of --dtype that it runs with."""
        return "float32"

    @abc.abstractmethod
    def plan(
        self,
        batch_size: int | None,
        lengths: Mapping[int, int] | None = None,
        more_to_come: bool = False,
    ) -> Plan:
        """`lengths` counts the prompts of each length, or with `more_to_come` those seen so far."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SteppedModel(LayeredModel, LanguageModel):
    """A model that is made of our layers, and runs a step at a time on the generation engine."""

    architecture: "CausalLM"
    adapter_at: "Callable[[str], AdapterWeights | None] | None" = None
    """For a run of adapters: how a checkpoint differs from the base, if it can share that."""
    checkpoint_bytes: int = 0
    """About what each adapter takes beside the base."""

    why_pjrt = "the model runs a step at a time"

    def plan(
        self,
        batch_size: int | None,
        lengths: Mapping[int, int] | None = None,
        more_to_come: bool = False,
    ) -> Plan:
        """It runs on `pjrt`, over every chip of the host."""
        language = dataclasses.replace(self.options.language, dtype=self.dtype)

        def open_generator(device: Any, supervision: Supervision) -> Generator:
            from predictor.generation.engine import GenerationEngine
            from predictor.generation.stepped import SteppedGenerator

            shared = {} if supervision.shared is None else supervision.shared
            with _SHARING:
                siblings = shared.setdefault((self.architecture, language, batch_size), set())
                if other := next(iter(list(siblings)), None):
                    engine = other.engine
                    engine.join(supervision)
                else:
                    engine = GenerationEngine(
                        self.architecture, device.runtimes[0], language, supervision, batch_size
                    )
                readers = self.weights_at, self.tokenizer_at
                return SteppedGenerator(
                    engine, *readers, siblings, self.adapter_at, supervision.is_background
                )

        return Plan(self.engine(), open_generator)
