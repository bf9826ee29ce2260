"""What every model says of itself, and what a job may say of the model that it wants."""

import dataclasses
import enum

from heartbeat.errors import BadInputError
from predictor.checkpoints.choose import Policy
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.generation.settings import LanguageSettings
from predictor.models import ModelSpec
from predictor.text.tokenizer import PromptSettings


class Capability(enum.Flag):
    PREDICT = enum.auto()
    """It has signatures, which take and give tensors."""
    GENERATE = enum.auto()
    """It continues prompts."""
    SAMPLE = enum.auto()
    """It does so a token at a time, and so can sample, stream and stop at a text."""
    SCORE = enum.auto()
    """It gives the likelihood of a text."""
    DECODE = enum.auto()
    """It is a Lingvo task, with datasets and metrics of its own."""
    EMBED = enum.auto()
    """It gives a vector for a text."""
    CLASSIFY = enum.auto()
    """It gives a score for each of its labels to a text, or to a pair of texts."""
    RANK = enum.auto()
    """It has only one label, whose score says how well a document goes with a query."""
    TRANSCRIBE = enum.auto()
    """It gives the text of a recording."""
    TRANSLATE = enum.auto()
    """It reads a text whole, and answers with another by greedy or beam search."""


class WrongKindOfModelError(BadInputError):
    """The model can do none of the things that a job wants of it."""


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """What the user said of the model, beside where its checkpoints are."""

    spec: ModelSpec = ModelSpec("")  # noqa: RUF009
    inference_graph: str = ""
    """A file with the graph of a Lingvo run, to use in place of the run's own."""
    device_type: str = "cpu"
    """What a Lingvo model's graph is exported for."""
    policy: Policy = dataclasses.field(default_factory=Policy)
    output_dir: str = ""
    """Where the best checkpoints are kept, if that is not in the run."""
    prompts: PromptSettings = dataclasses.field(default_factory=PromptSettings)
    language: LanguageSettings = dataclasses.field(default_factory=LanguageSettings)
    engine: EngineSettings = dataclasses.field(default_factory=EngineSettings)
    session: SessionSettings = dataclasses.field(default_factory=SessionSettings)

    @property
    def base_model(self) -> str:
        """As the user gave it, or empty. `hub.base_folder` makes a folder of it."""
        return self.language.base_model


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """What a run's checkpoints are the weights of. It holds no weights and no device."""

    name: str
    capabilities: Capability

    def can(self, capability: Capability) -> bool:
        return capability in self.capabilities


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TaskModel(Model):
    """A registered Lingvo model, with the params that its run was trained with."""

    spec: ModelSpec
    capabilities: Capability = Capability.DECODE
