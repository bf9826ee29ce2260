"""Reports and comparisons as text, CSV and JSON. Each function yields lines."""

import csv
import dataclasses
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from heartbeat.errors import excerpt
from predictor.checkpoints.scores import DIRECTORY_PREFIX
from predictor.tensors.json_codec import jsonable
from runner.report.compare import KINDS, Comparison
from runner.report.curves import Curve, Entry, Report
from runner.report.differences import Difference
from runner.report.fields import Field, Numbers, shown
from runner.report.standings import standings

FORMAT_VERSION = 1
"""Of the JSON and of the CSV columns."""

_CHANGES_PRINTED = 10
# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def scores_text(*reports: Report) -> Iterator[str]:
    for report in reports:
        for dataset in report.entries:
            yield f"{report.name}: {dataset}" if len(reports) > 1 else dataset
            yield from _table(report, dataset)
            yield ""
    if len(reports) > 1:
        yield "the best of each run"
        for report in reports:
            for curve in (curves[0] for d in report.entries if (curves := report.curves_of(d))):
                if best := curve.best_entry:
                    value = f"{excerpt(curve.metric)} {curve.values[best]:.5g}"
                    yield f"  {report.name}: {curve.dataset} {value} at {best}"


def _table(report: Report, dataset: str) -> Iterator[str]:
    curves, entries = report.curves_of(dataset), report.entries[dataset]
    rows = [["step", *(f"{excerpt(curve.metric)}  " for curve in curves), ""]]
    rows += [
        [entry.name, *(_cell(curve, entry) for curve in curves), "abandoned" * entry.is_abandoned]
        for entry in entries
    ]
    yield from _aligned(rows)
    for curve in curves:
        if curve.best_entry:
            word = "lowest" if curve.lower_is_better else "highest"
            yield f"  * {word} {excerpt(curve.metric)}: {curve.best_entry}"
    for standing in standings(report, dataset):
        yield f"  {standing}"
    for metric, signature in (entries[-1].score.signatures or {}).items():
        yield f"  {excerpt(metric)} signature: {excerpt(signature)}"
    yield f"  {_whereabouts(report, dataset)}"


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  " + "  ".join(map(str.rjust, row, widths)).rstrip() for row in rows)


def _cell(curve: Curve, entry: Entry) -> str:
    if entry not in curve.values:
        return "-  "
    return f"{curve.values[entry]:.5g}" + (" *" if entry is curve.best_entry else "  ")


def _whereabouts(report: Report, dataset: str) -> str:
    scores = [entry.score for entry in report.entries[dataset]]
    directory = report.directory(dataset)
    if any(score.outputs for score in scores):
        return f"outputs: {directory}/outputs-STEP.jsonl"
    is_lingvos = any(score.fingerprint is None for score in scores)
    if is_lingvos and DIRECTORY_PREFIX in os.path.basename(directory):
        return f"outputs, if the task writes any: {directory}/decoder_out_STEP"
    return f"the task has no outputs; its scores are in {directory}"


def scores_csv(*reports: Report) -> Iterator[str]:
    metrics = list(dict.fromkeys(curve.metric for report in reports for curve in report.curves))
    rows = [(r, d, entry) for r in reports for d, entries in r.entries.items() for entry in entries]
    several, resumed = len(reports) > 1, any(entry.is_abandoned for _, _, entry in rows)
    yield _csv_row(
        [*["run"] * several, "dataset", "step", *metrics, "outputs", *["state"] * resumed]
    )
    for report, dataset, entry in rows:
        run, state = [report.name] * several, [entry.state] * resumed
        values = (entry.score.metrics.get(metric) for metric in metrics)
        yield _csv_row([*run, dataset, entry.step, *values, report.outputs(dataset, entry), *state])


def scores_json(*reports: Report) -> Iterator[str]:
    runs = {report.name: _scores(report) for report in reports}
    yield _json({"runs": runs} if len(reports) > 1 else runs[reports[0].name], indent=1)


def _scores(report: Report) -> dict[str, Any]:
    datasets = {
        dataset: {
            "directory": report.directory(dataset),
            "best": {
                curve.metric: {
                    "step": curve.best,
                    "value": curve.values[best],
                    "lower_is_better": curve.lower_is_better,
                    **_state(best),
                }
                for curve in report.curves_of(dataset)
                if (best := curve.best_entry)
            },
            "scores": [
                {
                    "step": entry.step,
                    "metrics": entry.score.metrics,
                    "outputs": report.outputs(dataset, entry),
                    **_state(entry),
                }
                for entry in entries
            ],
        }
        for dataset, entries in report.entries.items()
    }
    return {"model": report.model or None, "datasets": datasets}


def _state(entry: Entry, key: str = "state") -> dict[str, str]:
    return {key: entry.state} if entry.is_abandoned else {}


def comparison_text(comparison: Comparison) -> Iterator[str]:
    yield f"{comparison.dataset}, {' to '.join(comparison.sides)}: {comparison.summary}"
    for each in comparison.differences:
        yield f"  {excerpt(each.metric)}: {each.before:.5g} to {each.after:.5g} ({each.figures})"
        if each.uncertainty:
            yield f"    {each.verdict(*comparison.sides)}"
    if note := comparison.untested:
        yield note
    if comparison.slices:
        yield from _slices_text(comparison)
    yield comparison.method
    only_minor = list(comparison.shown) == ["minor"]
    notable = [
        change for change in comparison.of_shown_kinds if only_minor or change.kind != "minor"
    ]
    for change in notable[:_CHANGES_PRINTED]:
        amount = comparison.amount_of(change)
        yield ""
        yield f"{KINDS[change.kind]}{amount and f' ({amount})'}: {excerpt(change.key)}"
        for name, before, after in change.rows():
            if isinstance(before, Numbers) or isinstance(after, Numbers):
                continue
            if change.errors and name not in comparison.main_fields:
                continue
            sides = [(" ", before)] if before == after else [("-", before), ("+", after)]
            for sign, field in sides:
                if field is not None:
                    yield f"  {sign} {excerpt(name):<8} {excerpt(shown(field))}"
    if len(notable) > _CHANGES_PRINTED:
        yield ""
        yield f"... and {len(notable) - _CHANGES_PRINTED} more: see --html or --format"


def _slices_text(comparison: Comparison) -> Iterator[str]:
    def cell(each: Difference) -> str:
        is_real = each.uncertainty and each.uncertainty.is_real
        word = "" if not is_real else " better" if each.is_a_gain else " worse"
        return f"{each.before:.4g} to {each.after:.4g}{word:<7}"

    metrics = [f"{excerpt(each.metric)}{'':<7}" for each in comparison.slices[0].differences]
    rows = [
        [excerpt(each.category), str(each.examples), *map(cell, each.differences)]
        for each in comparison.slices
    ]
    yield from ["", *_aligned([[excerpt(comparison.slice_by), "examples", *metrics], *rows]), ""]


def _slices_csv(comparison: Comparison) -> Iterator[str]:
    yield _csv_row(["category", "examples", "metric", "before", "after", "low", "high", "p"])
    for part in comparison.slices:
        for each in part.differences:
            test = dataclasses.astuple(each.uncertainty) if each.uncertainty else [""] * 3
            figures = each.metric, each.before, each.after, *test
            yield _csv_row([part.category, part.examples, *figures])


def comparison_csv(comparison: Comparison) -> Iterator[str]:
    if comparison.slices:
        yield from _slices_csv(comparison)
        return
    runs = comparison.runs
    origin: dict[str, Any] = {}
    if runs:
        origin = {"before_run": runs[0], "before_step": comparison.before}
        origin |= {"after_run": runs[1], "after_step": comparison.after}
    yield _csv_row(["key", "kind", "field", "before", "after", *origin])
    for change in comparison.of_shown_kinds:
        for name, *sides in change.rows():
            if sides[0] != sides[1] or name == comparison.reference:
                values = (_plain(side) for side in sides)
                cells = (json.dumps(v) if isinstance(v, list) else v for v in values)
                yield _csv_row([change.key, change.kind, name, *cells, *origin.values()])


def comparison_json(comparison: Comparison) -> Iterator[str]:
    changes = [
        {
            "key": change.key,
            "kind": change.kind,
            "edits": change.errors,
            "values": change.values,
            "before": {name: _plain(field) for name, field in change.before.items()},
            "after": {name: _plain(field) for name, field in change.after.items()},
        }
        for change in comparison.of_shown_kinds
    ]
    names = ("dataset", "before", "after", "runs", "examples", "answer", "reference", "counts")
    fields = {name: getattr(comparison, name) for name in names}
    for side, entry in zip(("before", "after"), comparison.entries or (), strict=False):
        fields |= _state(entry, f"{side}_state")
    fields |= {"metric": comparison.metric, "scores": _scores_of(comparison.differences)}
    if comparison.slices:
        fields["slices"] = {
            each.category: {"examples": each.examples, "scores": _scores_of(each.differences)}
            for each in comparison.slices
        }
    yield _json({**fields, "changes": changes})


def _scores_of(differences: Iterable[Difference]) -> dict[str, Any]:
    return {
        each.metric: {
            "before": each.before,
            "after": each.after,
            "lower_is_better": each.lower_is_better,
            "interval": each.uncertainty and [each.uncertainty.low, each.uncertainty.high],
            "p": each.uncertainty and each.uncertainty.p,
        }
        for each in differences
    }


def _plain(field: Field | None) -> Any:
    if isinstance(field, Numbers):
        values = [float(value) for value in field.values]
        return values[0] if len(values) == 1 else values
    return list(field) if isinstance(field, tuple) else field


def _json(content: dict[str, Any], indent: int | None = None) -> str:
    return json.dumps(jsonable({"version": FORMAT_VERSION, **content}), indent=indent)


def _csv_row(cells: Iterable[Any]) -> str:
    guarded: Sequence[Any] = [
        f"'{cell}"
        if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
        else cell
        for cell in cells
    ]
    line = io.StringIO()
    csv.writer(line).writerow(guarded)
    return line.getvalue().removesuffix("\r\n")
