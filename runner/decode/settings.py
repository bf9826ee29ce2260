"""What to decode, and how."""

import dataclasses
from collections.abc import Sequence

from heartbeat.errors import BadInputError
from predictor.checkpoints.scores import EVAL_METRIC_PREFIX
from predictor.engines.choose import Engine, choose
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.generation.settings import LanguageSettings
from predictor.models import ModelSpec
from predictor.text.tokenizer import PromptSettings
from runner.startup import StartupSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExamplesSettings:
    """Files to score a model on. With several datasets there is one for each, in order."""

    files: Sequence[str]
    metrics: Sequence[str] = ()
    """Only a language model has default metrics."""
    references: Sequence[str] = ()
    """With these, `files` are text, with a source on each line."""
    input_format: str | None = None
    target_field: str = "target"
    inference_graph: str = ""
    subgraph: str = ""
    fetch: str = ""
    batch_size: int = 64
    bleu_tokenizer: str = "13a"
    prompts: PromptSettings = dataclasses.field(default_factory=PromptSettings)
    """This field and those below it are for a language model."""
    language: LanguageSettings = dataclasses.field(default_factory=LanguageSettings)
    max_tokens: int | None = None
    stop: Sequence[str] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeSettings:
    """The flags of `decoder`, typed. See its --help."""

    ckpt_dir: str
    model: ModelSpec = dataclasses.field(default_factory=lambda: ModelSpec(""))
    datasets: Sequence[str] = ("dev",)
    eval_datasets: Sequence[str] = ()
    """The datasets on which to compute a Lingvo task's loss."""
    output_dir: str | None = None
    checkpoint_pattern: str = ""
    scorer: str = ""
    """MODULE:FUNCTION or FILE.py:FUNCTION."""
    scorer_python: str = ""
    examples: ExamplesSettings | None = None
    on_score: str = ""
    on_score_timeout: float = 60.0
    patience: int = 0
    latest_only: bool = False
    once: bool = False
    idle_timeout: float | None = None
    same_examples: bool = True
    rescore: bool = False
    """Whether to set aside scores of other params or another run, which are otherwise refused."""
    max_pinned: int = 16
    keep_best: int = 0
    best_metric: str = ""
    best_lower_is_better: bool | None = None
    """None: as the metric's name suggests."""
    parallel_checkpoints: int = 0
    """How many checkpoints may be decoded side by side; 0 leaves that to cores and memory."""
    engine: EngineSettings = dataclasses.field(default_factory=EngineSettings)
    session: SessionSettings = dataclasses.field(default_factory=SessionSettings)
    startup: StartupSettings = dataclasses.field(default_factory=StartupSettings)

    @property
    def dataset_names(self) -> list[str]:
        return _distinct(self.datasets)

    @property
    def eval_dataset_names(self) -> list[str]:
        return _distinct(self.eval_datasets)

    @property
    def builds_the_task(self) -> bool:
        """Whether a Lingvo task's own decode or loss is asked for."""
        return bool(self.eval_dataset_names) or not (self.scorer or self.examples)

    @property
    def ranks_by_loss(self) -> bool:
        """Whether `best_metric` is one of `eval_datasets`."""
        is_named_so = self.best_metric.startswith(EVAL_METRIC_PREFIX)
        return bool(self.eval_dataset_names) and (is_named_so or not self.dataset_names)

    @property
    def ranked_metric(self) -> str:
        """`best_metric`, as the other commands name it."""
        if not (self.best_metric and self.ranks_by_loss):
            return self.best_metric
        return EVAL_METRIC_PREFIX + self.best_metric.removeprefix(EVAL_METRIC_PREFIX)

    def check(self) -> None:
        for name in ("keep_best", "patience"):
            if getattr(self, name) and not self.best_metric:
                raise BadInputError(f"--{name} needs --best_metric")
        if self.scorer and self.examples:
            raise BadInputError("pass one of --scorer and --examples")
        if self.startup.random_weights and (self.scorer or self.examples):
            raise BadInputError("--random_weights goes with neither --scorer nor --examples")
        if self.startup.random_weights and not self.output_dir:
            raise BadInputError("--random_weights needs an --output_dir, apart from real scores")
        if not self.dataset_names and (self.scorer or self.examples or not self.eval_datasets):
            raise BadInputError("--dataset names no dataset")
        if any("/" in name for name in self.dataset_names):
            raise BadInputError("--dataset takes a name such as dev, not a path")


def engine_for(settings: DecodeSettings) -> Engine:
    # Only the plain session gives exactly Lingvo's scores.
    return choose(settings.engine, settings.session, exact=True)


def _distinct(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, (name.strip().lower() for name in names))))
