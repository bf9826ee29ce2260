"""What the report and the pages say of a dataset's best checkpoint, without being asked."""

import contextlib
import dataclasses

from heartbeat.errors import BadInputError, excerpt
from predictor import files
from runner.report.compare import Comparison, Side, compare_sides, entry_named
from runner.report.curves import Entry, Report

# Nobody waits for these comparisons, so they must be quick.
_MOST_BYTES = 8 << 20


def standings(report: Report, dataset: str) -> list[str]:
    """Whether the best by the first metric is better than the base, and than the runner-up."""
    curves, found = report.curves_of(dataset), []
    if not curves or not (ranked := curves[0].ranked):
        return []
    rivals = [("the base", each) for each in curves[0].values if each.score.is_of_the_base][-1:]
    rivals += [(f"the runner-up, {each}", each) for each in ranked[1:2]]
    of_one_metric = dataclasses.replace(report, curves=curves[:1])
    for name, rival in rivals:
        comparison = _if_quick(of_one_metric, dataset, rival, ranked[0])
        if comparison and (first := comparison.differences[0]).uncertainty:
            verdict = first.verdict(name, str(ranked[0]))
            found.append(f"{verdict} ({excerpt(first.metric)} {first.figures})")
    return found


def first_against_best(report: Report, dataset: str, slice_by: str) -> Comparison | None:
    """By category, if the dataset has that column. The first is the base, if that has a score."""
    curves = report.curves_of(dataset)
    if not (slice_by and curves and (best := curves[0].best_entry)):
        return None
    return _if_quick(report, dataset, entry_named(report, dataset, "first"), best, slice_by)


def _if_quick(
    report: Report, dataset: str, old: Entry, new: Entry, slice_by: str = ""
) -> Comparison | None:
    with contextlib.suppress(BadInputError, OSError), files.as_os_errors():
        paths = [report.outputs(dataset, entry) for entry in (old, new)]
        if all(path and files.stamp(path)[0] <= _MOST_BYTES for path in paths):
            found = compare_sides(Side(report, dataset, old), Side(report, dataset, new), slice_by)
            return dataclasses.replace(found, changes=(), paired=None)
    return None
