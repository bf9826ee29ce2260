"""The flags that say which examples and tasks are scored, and their file for each dataset."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from absl.flags import FlagValues

from heartbeat.errors import BadInputError, excerpt, listed
from predictor import files
from predictor.generation.settings import SEQ2SEQ_FIELDS
from predictor.text.tokenizer import PromptSettings
from runner import measures
from runner.cli import language_options, prompt_options
from runner.cli.options import Definer
from runner.decode.settings import LOSS_ON, ExamplesSettings
from runner.rows import records

_FILE_FORMAT = 1
# All datasets run on one engine, so these cannot differ among them.
_OF_THE_MODEL: tuple[str, ...] = (
    "batch_size",
    "tokenizer",
    "dtype",
    "cache_mib",
    "draft_tokens",
    "base_model",
)
_OF_THE_MODEL += (*SEQ2SEQ_FIELDS, "prefix_max_len", "truncate")
_OF_TASKS = ("task", "include_path", "limit")
_ALSO_OF_TASKS = ("num_fewshot", "apply_chat_template", "max_tokens", "seed")
_ALSO_OF_A_SCORER = ("metrics", "extract", "normalize_text", "bleu_tokenizer")
_NESTED = ("files", "prompts", "language")
_OF_A_DATASET = tuple(
    field.name
    for field in dataclasses.fields(ExamplesSettings)
    if field.name not in (*_NESTED, *_OF_THE_MODEL)
)
_REPEATED = ("examples", "references", "metrics", "stop")


def define_example_flags(flags: FlagValues) -> None:
    define = Definer(flags)
    define.texts("examples", "", "Files with a row for each example: the inputs, and a target.")
    define.texts("metrics", "", f"Some of {measures.CHOICES}.")
    define.texts("references", "", "Text files of targets, for the lines of --examples.")
    define.choice("input_format", None, list(records.FORMATS), "By default each file's name tells.")
    define.text("target_field", "target", "The field or column that holds an example's target.")
    define.text("inference_graph", "", "For --examples. By default the run's own, or an export.")
    define.text("subgraph", "", "The subgraph or signature that answers --examples.")
    define.text("fetch", "", "The output that is the answer, if the model has several.")
    define.count("batch_size", 64, "The most examples in one run.", least=1, most=1 << 16)
    define.choice("bleu_tokenizer", "13a", list(measures.BLEU_TOKENIZERS), "As sacrebleu names it.")
    define.text("prompt_template", "", "Makes each prompt from columns, as in 'Solve {problem}: '.")
    define.switch(
        "apply_chat_template",
        None,
        "Give a plain prompt as the user's turn. By default only an instruction or a question is.",
    )
    define.choice("loss_on", None, list(LOSS_ON), "The tokens of the loss. By default as trained.")
    define.text("extract", "", "A regular expression. Its last match, or group, is the answer.")
    define.choice(
        "normalize_text",
        None,
        ["basic", "english"],
        "Normalise answers and targets by Whisper's rules for any language, or for English.",
    )
    define.text("reasoning_end", "", "The text that ends reasoning. By default the template's.")
    define.text("fewshot_examples", "", "A file of solved examples, to put before each prompt.")
    define.count("num_fewshot", None, "How many solved examples. By default the file's or task's.")
    define.count("samples", 1, "The answers to draw for each example.", least=1, most=1000)
    define.number("temperature", None, "Of the draws. By default 1 with --samples, or else 0.")
    define.count("seed", 0, "Decides the draws, which are the same for every checkpoint.")
    define.texts("tasks", "", "lm-eval's tasks, by name or YAML file. Each is a dataset.")
    define.text("include_path", "", "A folder of further tasks for lm-eval.")
    define.count("limit", None, "Score only the first examples of each of --tasks.", least=1)
    define.text("datasets_file", "", "A YAML file that gives each dataset its examples and flags.")
    prompt_options.define_tokenizer_flag(flags)
    prompt_options.define_length_flag(flags)
    prompt_options.define_truncate_flag(flags)
    language_options.define_ending_flags(flags)
    language_options.define_language_flags(flags)


def example_settings(flags: FlagValues) -> dict[str, Any]:
    """The fields of DecodeSettings that these flags and --dataset decide."""
    common = _settings_of(flags)
    given = [n for n in (*_OF_A_DATASET, *_OF_THE_MODEL) if n != "task" and flags[n].present]
    if not (flags.examples or flags.tasks or flags.datasets_file):
        is_judged = flags.scorer and flags.metrics
        if stray := [n for n in given if not (is_judged and n in _ALSO_OF_A_SCORER)]:
            raise BadInputError(f"--{stray[0]} needs --examples")
        return {"datasets": flags.dataset, "output_metrics": common if is_judged else None}

    own = _read(flags, common) if flags.datasets_file else {}
    for task in flags.tasks:
        name = os.path.basename(task).removesuffix(".yaml").lower()
        _add(own, name, _task(dataclasses.replace(common, task=task)))
    if not any(each.task for each in own.values()) and (stray := sorted({*given} & {*_OF_TASKS})):
        raise BadInputError(f"--{stray[0]} is for --tasks")
    if flags.examples:
        if twice := [name for name in flags.dataset if name.lower() in own]:
            raise BadInputError(f"two datasets are named {twice[0]}; pass another --dataset")
        if flags.tasks and not common.fewshot_examples:
            common = dataclasses.replace(common, num_fewshot=None)
        return {"datasets": [*flags.dataset, *own], "examples": common, "per_dataset": own}
    of_tasks = (*_OF_TASKS, *_ALSO_OF_TASKS, *_OF_THE_MODEL)
    if not flags.datasets_file and (stray := [name for name in given if name not in of_tasks]):
        raise BadInputError(f"--{stray[0]} needs --examples; lm-eval's tasks bring their own")
    return {"datasets": list(own), "examples": next(iter(own.values())), "per_dataset": own}


def _settings_of(flags: FlagValues) -> ExamplesSettings:
    plain = {name: getattr(flags, name) for name in _OF_A_DATASET if name not in ("task", "stop")}
    return ExamplesSettings(
        files=flags.examples,
        batch_size=flags.batch_size,
        prompts=PromptSettings(
            prefix_max_len=flags.prefix_max_len, truncate=flags.truncate, tokenizer=flags.tokenizer
        ),
        language=language_options.language_settings(flags),
        stop=language_options.stops(flags),
        **plain,
    )


def _task(settings: ExamplesSettings) -> ExamplesSettings:
    """Without the settings that are for files of examples."""
    kept = ("batch_size", "prompts", "language", *_OF_TASKS, *_ALSO_OF_TASKS)
    return ExamplesSettings(files=(), **{name: getattr(settings, name) for name in kept})


def _add(datasets: dict[str, ExamplesSettings], name: str, settings: ExamplesSettings) -> None:
    if name in datasets:
        raise BadInputError(f"two datasets are named {name}")
    datasets[name] = settings


def _read(flags: FlagValues, common: ExamplesSettings) -> dict[str, ExamplesSettings]:
    """The datasets of --datasets_file. The flags are their defaults."""
    import yaml

    path = flags.datasets_file
    with files.reading(path):
        content = files.read_bytes(path)
    datasets: dict[str, ExamplesSettings] = {}
    try:
        # Every value stays text, for its flag to parse.
        stored = yaml.load(content, yaml.BaseLoader)
        if not (isinstance(stored, dict) and isinstance(stored.get("datasets"), dict)):
            raise BadInputError("it must have 'datasets', with each dataset's flags by its name")
        if stored.get("version", str(_FILE_FORMAT)) != str(_FILE_FORMAT):
            raise BadInputError("it has a newer format; upgrade tpu-decoder")
        if others := sorted(stored.keys() - {"datasets", "version"}):
            raise BadInputError(f"{listed(others)} must be in a dataset, or be passed as a flag")
        if not stored["datasets"]:
            raise BadInputError("it has no dataset")
        for name, entry in stored["datasets"].items():
            settings = _dataset(name, entry, flags, common, os.path.dirname(path))
            _add(datasets, name.strip().lower(), settings)
    except (BadInputError, yaml.YAMLError, RecursionError) as error:
        raise BadInputError(f"in {path}, {excerpt(error, 600)}") from error
    return datasets


def _dataset(
    name: str, entry: Any, flags: FlagValues, common: ExamplesSettings, folder: str
) -> ExamplesSettings:
    if not (isinstance(entry, Mapping) and ("examples" in entry) != ("task" in entry)):
        raise BadInputError(f"the dataset {name} must have one of 'examples' and 'task'")
    of_files = [key for key in _OF_A_DATASET if key not in _OF_TASKS]
    keys = [*_OF_TASKS, *_ALSO_OF_TASKS] if "task" in entry else ["examples", *of_files]
    values = {}
    for key, value in entry.items():
        if key not in keys:
            raise BadInputError(f"the dataset {name} cannot have '{key}'; use {', '.join(keys)}")
        try:
            values[key] = _parsed(key, value, flags)
        except ValueError as error:
            raise BadInputError(f"'{key}' of the dataset {name} is wrong: {error}") from error
    own = dataclasses.replace(common, files=values.pop("examples", ()), **values)
    # A path in the file is relative to the file, and one in a flag to the working directory.
    moved = own.with_paths(lambda path: path if "://" in path else os.path.join(folder, path))
    own = dataclasses.replace(own, **{key: getattr(moved, key) for key in ("files", *values)})
    return _task(own) if own.task else own


def _parsed(key: str, value: Any, flags: FlagValues) -> Any:
    items = value if isinstance(value, list) and key in _REPEATED else [value]
    if not all(isinstance(item, str) and item for item in items):
        raise ValueError("it must be a text or a number; put quotes round one with { or [")
    if key == "task":
        return value
    if key == "stop" or isinstance(value, list):
        return items
    return flags[key].parser.parse(value)
