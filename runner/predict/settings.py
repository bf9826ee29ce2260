"""What to predict, with which model."""

import dataclasses
from collections.abc import Sequence

from predictor.checkpoints.choose import Policy
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.generation.settings import LanguageSettings
from predictor.models import ModelSpec
from predictor.text.tokenizer import PromptSettings
from runner.rows.batches import Batching
from runner.rows.records import Input
from runner.startup import StartupSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictSettings:
    """The flags of `decoder predict`, typed. See its --help."""

    inputs: Sequence[Input]
    ckpt_dir: str = ""
    checkpoint_pattern: str = ""
    inference_graph: str = ""
    saved_model: str = ""
    model: ModelSpec = dataclasses.field(default_factory=lambda: ModelSpec(""))
    subgraph: str = ""
    batching: Batching = dataclasses.field(default_factory=Batching)
    has_batch_size: bool = True
    """Without one, a Hugging Face model takes as many rows at once as suit it."""
    copy_fields: Sequence[str] = ("id",)
    prompts: PromptSettings = dataclasses.field(default_factory=PromptSettings)
    language: LanguageSettings = dataclasses.field(default_factory=LanguageSettings)
    policy: Policy = dataclasses.field(default_factory=Policy)
    engine: EngineSettings = dataclasses.field(default_factory=EngineSettings)
    session: SessionSettings = dataclasses.field(default_factory=SessionSettings)
    startup: StartupSettings = dataclasses.field(default_factory=StartupSettings)
