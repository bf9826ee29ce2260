"""The files and metrics that `--examples` and `--metrics` name, for any kind of model."""

from collections.abc import Mapping, Sequence
from typing import Any

from heartbeat.errors import BadInputError
from predictor.checkpoints.scores import BOOKKEEPING
from runner import measures
from runner.decode.scorers.example_files import ExampleFiles
from runner.decode.settings import DecodeSettings
from runner.measures import Measure


def measures_of(
    settings: DecodeSettings, usual: Sequence[str] = (), checks_best: bool = True
) -> dict[str, Measure]:
    """The metrics of `--metrics`, or else the `usual` ones. `--best_metric` must be among them."""
    asked = settings.examples
    assert asked
    named = measures.named(asked.metrics or usual, asked.bleu_tokenizer)
    ranked = (
        "" if settings.ranks_by_loss or not (checks_best or asked.metrics) else settings.best_metric
    )
    if ranked not in ("", *named, *BOOKKEEPING):
        raise BadInputError(f"--best_metric={ranked} is not one of --metrics: {', '.join(named)}")
    return named


def sources_and_measures(
    settings: DecodeSettings, dataset: str, usual: Sequence[str] = (), checks_best: bool = True
) -> tuple[ExampleFiles, dict[str, Measure]]:
    asked, names = settings.examples, settings.dataset_names
    assert asked
    named = measures_of(settings, usual, checks_best)
    paths, references = asked.files, asked.references
    if len(names) > 1:
        if len(paths) != len(names) or len(references) not in (0, len(names)):
            raise BadInputError(f"with {len(names)} datasets, name one file of examples for each")
        at = names.index(dataset)
        paths, references = paths[at : at + 1], references[at : at + 1]
    return ExampleFiles(paths, references, asked), named


def measured(
    asked: Mapping[str, Measure], outputs: Sequence[tuple[Any, Mapping[str, Any]]]
) -> tuple[dict[str, float], dict[str, str] | None]:
    """The metrics, and the signatures of those that have one."""
    rows = [row for _, row in outputs]
    values = {name: each.value(each.statistics(rows).sum(0)) for name, each in asked.items()}
    return values, {name: each.signature for name, each in asked.items() if each.signature} or None
