"""What to continue, and how. Importing this loads no framework."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from predictor.checkpoints.choose import Policy
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.generation.requests import Sampling
from predictor.generation.settings import LanguageSettings
from predictor.models import ModelSpec
from predictor.text.tokenizer import PromptSettings
from runner.generate.formats import RowFormat
from runner.startup import StartupSettings


@dataclasses.dataclass(frozen=True)
class ContinuationSettings:
    """Left as they are, a Lingvo model answers as its `DecodeIds` does."""

    chat: bool = False
    """Whether a plain prompt is a user's message."""
    max_tokens: int | None = None
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    grammar: str | None = None

    @property
    def described(self) -> dict[str, Any]:
        """For the record of an unfinished job, with `grammar` and `min_p` only if they are set."""
        found = dataclasses.asdict(self)
        for fields, name in ((found, "grammar"), (found["sampling"], "min_p")):
            if not fields[name]:
                del fields[name]
        return found

    @property
    def are_plain(self) -> bool:
        return self == ContinuationSettings()


@dataclasses.dataclass(frozen=True)
class GenerateSettings:
    model: ModelSpec
    ckpt_dir: str
    inputs: Sequence[str]
    prompts: PromptSettings = dataclasses.field(default_factory=PromptSettings)
    format: RowFormat = dataclasses.field(default_factory=RowFormat)
    batch_size: int | None = None
    engine: EngineSettings = dataclasses.field(default_factory=EngineSettings)
    session: SessionSettings = dataclasses.field(default_factory=SessionSettings)
    startup: StartupSettings = dataclasses.field(default_factory=StartupSettings)
    policy: Policy = dataclasses.field(default_factory=Policy)
    language: LanguageSettings = dataclasses.field(default_factory=LanguageSettings)
    continuation: ContinuationSettings = dataclasses.field(default_factory=ContinuationSettings)
    input_format: str | None = None
    """None: as each file's name says, or else text."""
