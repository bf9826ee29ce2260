"""Finds a run's scores from whichever of its directories is given."""

import dataclasses
import difflib
import fnmatch
import itertools
import logging
import os
from collections.abc import Callable, Collection, Iterable, Sequence

from heartbeat.errors import BadInputError, excerpt
from predictor import files
from predictor.checkpoints.find import locate
from predictor.checkpoints.scores import (
    DIRECTORY_PREFIX,
    EVAL_DIRECTORY_PREFIX,
    Score,
    ScoreBook,
    score_file,
)
from runner.report.compare import Side, entry_named
from runner.report.curves import Report, make_report

log = logging.getLogger(__name__)


def read_report(
    ckpt_dir: str,
    output_dir: str = "",
    datasets: Sequence[str] = (),
    metrics: Sequence[str] = (),
    best_metric: str = "",
    lower_is_better: bool | None = None,
) -> Report:
    given = files.absolute(output_dir or ckpt_dir)
    parent, name = os.path.split(given)
    try:
        with files.as_os_errors():
            directory = given if output_dir else locate(given).log_dir
            if not files.is_directory(directory):
                raise BadInputError(f"there is no directory {directory}")
            scores = (book := ScoreBook(directory)).scan()
            if not scores and directory != given:  # Another trainer's run may be called train.
                directory, scores = given, (book := ScoreBook(given)).scan()
            if not scores and name.startswith((DIRECTORY_PREFIX, EVAL_DIRECTORY_PREFIX)):
                directory, scores = parent, (book := ScoreBook(parent)).scan()
                datasets = datasets or [name.partition("_")[2]]
            for label, by_step in scores.items():
                _warn_of_unread(book.directories(label)[0], by_step.values())
    except OSError as error:
        raise BadInputError(f"cannot read {given}: {excerpt(error)}") from error
    scores = {label: by_step for label, by_step in scores.items() if by_step}
    if not scores:
        raise BadInputError(
            f"there are no scores in {directory}; make them with `decoder --ckpt_dir DIR`, "
            "or pass the --output_dir that it was given"
        )
    if datasets:
        labels = [label for name in datasets for label in _labels(name.strip(), scores)]
        scores = {label: scores[label] for label in labels}
    known = sorted({t for by_step in scores.values() for s in by_step.values() for t in s.metrics})
    for metric in filter(None, [*metrics, best_metric]):
        if metric not in known:
            raise _unknown("metric", metric, known)
    return make_report(directory, scores, metrics, best_metric, lower_is_better, book)


def named(reports: Sequence[Report]) -> list[Report]:
    """Each with as little of its path as tells it from the others."""
    paths = [report.output_dir.split("/") for report in reports]
    distinct = len(set(map(tuple, paths)))
    depth = next(n for n in itertools.count(1) if len({tuple(p[-n:]) for p in paths}) == distinct)
    return [
        dataclasses.replace(report, name="/".join(path[-depth:]))
        for report, path in zip(reports, paths, strict=True)
    ]


def sides_named(
    reports: Sequence[Report], names: Sequence[str], read: Callable[[str], Report]
) -> tuple[list[Report], list[Side]]:
    """The runs, with any more that `names` bring, and the two checkpoints that those stand for.

    A name is STEP or RUN:STEP. Of two runs, a bare first step is the first run's and a bare
    second the second's.
    """
    if len(names) != 2:
        raise BadInputError("--compare takes two checkpoints, as in best,latest or 2000,3000")
    every, places = list(reports), []
    for place, (run, _, _) in enumerate(parts := [name.strip().rpartition(":") for name in names]):
        if not run and len(reports) > 2:
            raise BadInputError("with more than two runs, --compare takes RUN:STEP,RUN:STEP")
        known = [at for at, report in enumerate(reports) if report.name == run]
        if run and not known:
            every.append(read(run))
        places.append(known[0] if known else len(every) - 1 if run else place % len(reports))
    every = named(every)
    first, second = (every[place] for place in places)
    shared = [dataset for dataset in first.entries if dataset in second.entries]
    if not shared and len(first.entries) + len(second.entries) > 2:
        raise BadInputError(
            f"{first.name} and {second.name} share no dataset; name a decoder_<dataset>/ of each"
        )
    if shared[1:]:
        log.info("comparing on %s; --dataset picks another", shared[0])
    sides = []
    for report, (_, _, step) in zip((first, second), parts, strict=True):
        dataset = next(iter(shared or report.entries))
        sides.append(Side(report, dataset, entry_named(report, dataset, step)))
    return list({(r.output_dir, *r.entries): r for r in every}.values()), sides


def _warn_of_unread(directory: str, scores: Iterable[Score]) -> None:
    there = fnmatch.filter(files.names_in(directory), "score-*.txt")
    if unread := sorted(set(there) - {score_file(score.global_step) for score in scores}):
        log.warning("left out as incomplete or damaged, in %s: %s", directory, excerpt(unread))


def _labels(dataset: str, labels: Collection[str]) -> list[str]:
    """A multi-task run has a label for each task on the dataset."""
    wanted = dataset.lower()
    found = [label for label in labels if label.lower() == wanted]
    found = found or [label for label in labels if label.lower().startswith(f"{wanted}_")]
    if not found:
        raise _unknown("dataset", dataset, labels)
    return found


def _unknown(kind: str, name: str, known: Collection[str]) -> BadInputError:
    close = difflib.get_close_matches(name, known, n=1)
    advice = f"did you mean {close[0]}?" if close else f"use one of: {excerpt(', '.join(known))}"
    return BadInputError(f"there are no scores for the {kind} '{excerpt(name)}'; {advice}")
