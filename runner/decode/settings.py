"""What to decode, and how."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from heartbeat.errors import BadInputError
from predictor.checkpoints.rank import Ranking
from predictor.checkpoints.scores import EVAL_METRIC_PREFIX
from predictor.engines.choose import Engine, choose
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.generation.settings import LanguageSettings
from predictor.models import ModelSpec
from predictor.text.tokenizer import PromptSettings
from runner import measures
from runner.startup import StartupSettings

LOSS_ON = ("last_turn", "assistant", "all")
MEAN_DATASET = "mean"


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
    extract: str = ""
    normalize_text: str | None = None
    prompts: PromptSettings = dataclasses.field(default_factory=PromptSettings)
    """This field and those below it are for a language model."""
    language: LanguageSettings = dataclasses.field(default_factory=LanguageSettings)
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    prompt_template: str = ""
    apply_chat_template: bool | None = None
    loss_on: str | None = None
    reasoning_end: str = ""
    fewshot_examples: str = ""
    num_fewshot: int | None = None
    samples: int = 1
    temperature: float | None = None
    seed: int = 0
    json_schema: str = ""
    task: str = ""
    """One of lm-eval's, in place of `files`."""
    include_path: str = ""
    limit: int | None = None

    @property
    def for_a_language_model(self) -> list[str]:
        """The flags that were given, and that no other kind of model has a use for."""
        usual, names = ExamplesSettings(files=()), [each.name for each in dataclasses.fields(self)]
        own = names[names.index("prompt_template") : names.index("include_path")]
        given = [name for name in own if getattr(self, name) != getattr(usual, name)]
        return ["--tasks" if name == "task" else f"--{name}" for name in given]

    def with_paths(self, change: Callable[[str], str]) -> "ExamplesSettings":
        """With every path that it holds changed."""
        single = ["inference_graph", "fewshot_examples", "json_schema", "include_path"]
        single += ["task"] * self.task.endswith(".yaml")
        paths: dict = {name: change(path) for name in single if (path := getattr(self, name))}
        return dataclasses.replace(
            self,
            files=list(map(change, self.files)),
            references=list(map(change, self.references)),
            metrics=[change(each) if ".py:" in each else each for each in self.metrics],
            **paths,
        )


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
    per_dataset: Mapping[str, ExamplesSettings] = dataclasses.field(default_factory=dict)
    """What some of `datasets` have in place of `examples`."""
    output_metrics: ExamplesSettings | None = None
    """The metrics that judge the outputs of `scorer`."""
    mean_of: Sequence[str] = ()
    """Each is DATASET/METRIC, or a metric of every dataset."""
    slice_by: str = ""
    report_to: Sequence[str] = ()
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

    @property
    def mean_terms(self) -> list[tuple[str, str]]:
        """The dataset and the metric of each term of the mean."""
        names, terms = self.dataset_names, []
        for term in filter(None, map(str.strip, self.mean_of)):
            dataset, _, metric = term.partition("/")
            is_named = metric and dataset.lower() in names
            terms += [(dataset.lower(), metric)] if is_named else [(name, term) for name in names]
        return list(dict.fromkeys(terms))

    @property
    def mean_metric(self) -> str:
        """Its name tells every command which way is better."""
        costs = {Ranking.of(metric).lower_is_better for _, metric in self.mean_terms}
        if len(costs) > 1:
            raise BadInputError("--mean_of cannot mix metrics that should fall with ones to rise")
        return "mean_loss" if True in costs else "mean"

    @property
    def ranked_datasets(self) -> list[str]:
        """Those that `best_metric` ranks. Of datasets with default metrics, only the first."""
        if self.mean_of and self.best_metric == self.mean_metric:
            return [MEAN_DATASET]
        if not (self.per_dataset and self.examples):
            return self.dataset_names
        metrics = {
            name: list(map(measures.name_of, self.per_dataset.get(name, self.examples).metrics))
            for name in self.dataset_names
        }
        having = [name for name in metrics if self.best_metric in metrics[name]]
        return having or [min(metrics, key=lambda name: bool(metrics[name]))]

    @property
    def ranked_dataset(self) -> str:
        return self.ranked_datasets[0]

    def of_dataset(self, name: str) -> "DecodeSettings":
        """As the scorer of one dataset sees them."""
        own = self
        if name not in self.ranked_datasets and not self.ranks_by_loss:
            own = dataclasses.replace(own, best_metric="", keep_best=0, patience=0)
        if self.mean_of and name == MEAN_DATASET:
            return own
        if name in self.per_dataset:
            own = dataclasses.replace(own, datasets=[name], examples=self.per_dataset[name])
        else:
            shared = [each for each in self.dataset_names if each not in self.per_dataset]
            own = dataclasses.replace(own, datasets=shared)
        return dataclasses.replace(own, per_dataset={}, mean_of=())

    def check(self) -> None:
        if self.mean_of and (MEAN_DATASET in self.dataset_names or len(self.mean_terms) < 2):
            raise BadInputError("--mean_of needs two metrics or more, and no dataset named mean")
        if self.mean_of and {self.best_metric, self.mean_metric} == {"mean", "mean_loss"}:
            raise BadInputError(f"the mean of these metrics is called {self.mean_metric}")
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
