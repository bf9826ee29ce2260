"""A run's scores as curves, each with its live line and its best checkpoint."""

import collections
import dataclasses
import functools
import os
from collections.abc import Collection, Mapping, Sequence

from predictor import files
from predictor.checkpoints import best
from predictor.checkpoints.layouts import same_fingerprint
from predictor.checkpoints.rank import Ranking, RankingError
from predictor.checkpoints.scores import (
    DIRECTORY_PREFIX,
    EVAL_DIRECTORY_PREFIX,
    EVAL_METRIC_PREFIX,
    Score,
    ScoreBook,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """A scored checkpoint. A trainer that has resumed can leave several at one step."""

    score: Score
    is_abandoned: bool = False
    suffix: str = ""
    """`.old1`, `.old2` and so on, oldest first, if its step has been used again."""

    @property
    def step(self) -> int:
        return self.score.step

    @property
    def name(self) -> str:
        """What `--compare` knows it by."""
        return f"{self.step}{self.suffix}"

    @property
    def state(self) -> str:
        return "replaced" if self.suffix else "abandoned" if self.is_abandoned else "live"

    def __str__(self) -> str:
        return f"step {self.name}" + " (abandoned)" * self.is_abandoned


@dataclasses.dataclass(frozen=True)
class Curve:
    """One metric on one dataset."""

    dataset: str
    ranking: Ranking
    values: Mapping[Entry, float]
    """In the order of the report's entries, and never empty."""

    @property
    def metric(self) -> str:
        return self.ranking.metric

    @property
    def lower_is_better(self) -> bool:
        return self.ranking.lower_is_better

    @property
    def points(self) -> dict[int, float]:
        """The live line, by step."""
        return {entry.step: value for entry, value in self.values.items() if not entry.is_abandoned}

    @functools.cached_property
    def ranked(self) -> list[Entry]:
        """Best first, abandoned or not. A value that is not finite does not rank."""
        # Backwards, so that a step's present checkpoint wins a tie with those that it replaced.
        entries = {id(entry.score): entry for entry in reversed(list(self.values))}
        scores = self.ranking.best_of(entry.score for entry in entries.values())
        return [entries[id(score)] for score in scores]

    @property
    def best_entry(self) -> Entry | None:
        return next(iter(self.ranked), None)

    @property
    def best(self) -> int | None:
        """The step of `best_entry`."""
        return self.ranked[0].step if self.ranked else None


@dataclasses.dataclass(frozen=True)
class Report:
    """The scores under one output directory."""

    output_dir: str
    entries: Mapping[str, Sequence[Entry]]
    """By dataset, in the order of their steps and then of their saving. No dataset is empty."""
    curves: Sequence[Curve]
    directories: Mapping[str, str]
    """By dataset: the decoder's, or without one the evaler's."""
    name: str = ""
    """What tells the run from others that are shown with it."""

    @property
    def model(self) -> str:
        named = (entry.score.model for entries in self.entries.values() for entry in entries)
        return next(filter(None, named), "")

    def curves_of(self, dataset: str) -> list[Curve]:
        return [curve for curve in self.curves if curve.dataset == dataset]

    def directory(self, dataset: str) -> str:
        return self.directories[dataset]

    def outputs(self, dataset: str, entry: Entry) -> str | None:
        """The path of a checkpoint's JSON Lines outputs, if it has them."""
        name = entry.score.outputs
        return os.path.join(self.directory(dataset), os.path.basename(name)) if name else None


def make_report(
    output_dir: str,
    scores: Mapping[str, Mapping[int, Score]],
    metrics: Sequence[str] = (),
    best_metric: str = "",
    lower_is_better: bool | None = None,
    book: ScoreBook | None = None,
) -> Report:
    """Curves for `metrics`, or for all that tell of quality, with `best_metric` first.

    `lower_is_better` is for `best_metric` alone. Otherwise it is as `Ranking.of` says. The `book`
    whose scan gave `scores` says which checkpoints a resumed trainer has left behind.
    """
    curves, directories, by_dataset = [], {}, {}
    for dataset, by_step in scores.items():
        if not by_step:
            continue
        own, evalers = (
            os.path.join(output_dir, p + dataset) for p in (DIRECTORY_PREFIX, EVAL_DIRECTORY_PREFIX)
        )
        directories[dataset] = own if files.exists(own) else evalers
        kept_by = best.kept_by(own, evalers)
        replaced = list(book.replaced(dataset)) if book else []
        replaced[:0] = _only_in_best(own, [*replaced, *by_step.values()])
        abandoned = book.abandoned(dataset) if book else ()
        by_dataset[dataset] = entries = _entries(by_step, abandoned, replaced)
        tags = {tag for score in by_step.values() for tag in score.quality}
        names = metrics or _in_order(tags, kept_by.metric if kept_by else "")
        # A task without decoder metrics still has a row for each step.
        names = names or sorted({tag for score in by_step.values() for tag in score.metrics})
        for metric in dict.fromkeys([best_metric, *names]):
            if values := {e: e.score.metrics[metric] for e in entries if metric in e.score.metrics}:
                stated = lower_is_better if metric == best_metric else None
                curves.append(Curve(dataset, Ranking.of(metric, stated, kept_by), values))
    return Report(output_dir, by_dataset, curves, directories)


def _entries(
    by_step: Mapping[int, Score], abandoned: Collection[int], replaced: Sequence[Score]
) -> list[Entry]:
    entries, uses = [], collections.Counter[int]()
    for score in replaced:
        uses[score.step] += 1
        entries.append(Entry(score, True, f".old{uses[score.step]}"))
    entries += [Entry(score, step in abandoned) for step, score in by_step.items()]
    return sorted(entries, key=lambda entry: entry.step)


def _only_in_best(directory: str, known: Sequence[Score]) -> list[Score]:
    """The scores of kept checkpoints whose records were overwritten, as version 0.1.0 did."""
    try:
        found = best.read_ranking(os.path.join(directory, best.DIRECTORY))
    except RankingError:
        return []

    def is_overwritten(kept: best.Kept) -> bool:
        others = [score.fingerprint for score in known if score.step == kept.step]
        if not others or None in (kept.fingerprint, *others):
            return False
        return not any(same_fingerprint(kept.fingerprint, other) for other in others)

    if not found:
        return []
    return [
        Score(kept.step, kept.step, {found.ranking.metric: kept.value}, kept.fingerprint)
        for kept in filter(is_overwritten, found.kept)
    ]


def _in_order(tags: Collection[str], first: str) -> list[str]:
    """The decoder's, then the evaler's from its loss on, less its counts."""
    shown = (tag for tag in tags if not tag.startswith(f"{EVAL_METRIC_PREFIX}num_"))
    loss = f"{EVAL_METRIC_PREFIX}loss"
    return sorted(shown, key=lambda t: (t != first, t.startswith(EVAL_METRIC_PREFIX), t != loss, t))
