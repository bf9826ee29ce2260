"""Models that continue prompts. Importing this loads no framework."""

import abc
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from heartbeat.errors import BadCheckpointError, BadInputError
from predictor.engines.choose import Engine, choose
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.generation.generator import Generator, Supervision
from predictor.models.base import Model, ModelOptions
from predictor.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from predictor.layers.causal_lm import CausalLM

NamedWeights = Iterator[tuple[str, np.ndarray]]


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
class SteppedModel(LanguageModel):
    """A model that is made of our layers, and runs a step at a time on the generation engine."""

    architecture: "CausalLM"
    read: Callable[[str], NamedWeights]
    """Gives every weight of the checkpoint at a path, or raises BadCheckpointError."""
    folder: str = ""
    """The Hugging Face checkpoint that described it."""
    saved_dtype: str = "float32"
    """The value of --dtype that is nearest to the type of its checkpoints."""

    @property
    def dtype(self) -> str:
        if given := self.options.language.dtype:
            return given
        return "float32" if self._engine().platform == "cpu" else self.saved_dtype

    def with_dtype(self, dtype: str | None) -> "SteppedModel":
        language = dataclasses.replace(self.options.language, dtype=dtype)
        return dataclasses.replace(
            self, options=dataclasses.replace(self.options, language=language)
        )

    def weights_at(self, path: str | None) -> NamedWeights:
        """Random ones for None."""
        for name, value in self.architecture.random_weights() if path is None else self.read(path):
            if not np.isfinite(value).all():
                kind = "NaN" if np.isnan(value).any() else "Inf"
                raise BadCheckpointError(f"{os.path.basename(path or '')} holds {kind} in {name}")
            yield name, value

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

            runtime = device.runtimes[0]
            shared = GenerationEngine(self.architecture, runtime, language, supervision, batch_size)
            return SteppedGenerator(shared, self.weights_at, self.tokenizer_at)

        return Plan(self._engine(), open_generator)

    def _engine(self) -> Engine:
        settings, session = self.options.engine, self.options.session
        if reason := why_not_stepped(settings, session):
            raise BadInputError(f"these flags do not go with this model: {reason}")
        engine = choose(dataclasses.replace(settings, name="pjrt"), session, partitions=0)
        return dataclasses.replace(engine, reason="the model runs a step at a time")


def why_not_stepped(settings: EngineSettings, session: SessionSettings) -> str | None:
    """Why these flags rule the generation engine out."""
    if settings.name not in ("auto", "pjrt") or settings.xla:
        flag = "--xla" if settings.xla else f"--engine={settings.name}"
        return f"it runs on the pjrt engine, and not with {flag}"
    if session.master or settings.tpu not in ("", "local"):
        return "it runs on this machine's devices, and not on a worker"
    return "it is sharded over the chips, and has no --replicas" if settings.replicas > 1 else None
