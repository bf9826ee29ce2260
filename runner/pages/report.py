"""The report as one HTML file: curves, scores, and perhaps a comparison."""

import base64
import datetime
import gzip
import json
from collections.abc import Sequence
from typing import Any

import orjson

from heartbeat.errors import OutputError, excerpt
from predictor import files
from runner.pages.charts import charts_of
from runner.pages.render import render
from runner.report.compare import KINDS, Comparison
from runner.report.curves import Report
from runner.report.fields import Numbers, shown
from runner.report.standings import standings

_ROWS_AT_MOST = 500


def report_page(
    reports: Sequence[Report], comparison: Comparison | None = None, is_served: bool = False
) -> bytes:
    """With `is_served`, it links back to the status page and leaves the scores to that."""
    return render(
        "report.html",
        ["charts.js", "compare.js"] if comparison else ["charts.js"],
        reports=reports,
        title=" and ".join(dict.fromkeys(filter(None, (report.model for report in reports)))),
        standings=standings,
        charts=[] if is_served else charts_of(*reports),
        rows=_ROWS_AT_MOST,
        comparison=comparison,
        kinds=KINDS,
        changes=_packed(comparison) if comparison else "",
        is_served=is_served,
        written=datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
    )


def _packed(comparison: Comparison) -> str:
    """The changes for compare.js, as JSON in gzip in base64: small, and inert inside HTML.

    A change is [key, kind, amount, is_brief, fields]. A field is [name, is_numbers, before] if it
    stayed the same, with `after` as a fourth item if not.
    """
    rows = []
    for change in comparison.of_shown_kinds:
        fields = []
        for name, before, after in change.rows():
            is_numbers = isinstance(before, Numbers) or isinstance(after, Numbers)
            field: list[Any] = [name, int(is_numbers), None if before is None else shown(before)]
            if before != after:
                field.append(None if after is None else shown(after))
            fields.append(field)
        amount = comparison.amount_of(change)
        rows.append(_json([change.key, change.kind, amount, bool(change.errors), fields]))
    return base64.b64encode(gzip.compress(b"[%s]" % b",".join(rows), 1)).decode()


def _json(row: list[Any]) -> bytes:
    try:
        return orjson.dumps(row)
    except orjson.JSONEncodeError:
        # It refuses lone surrogates.
        return json.dumps(row).encode()


def write_html(path: str, reports: Sequence[Report], comparison: Comparison | None = None) -> None:
    content, path = report_page(reports, comparison), files.absolute(path)
    try:
        with files.as_os_errors():
            if files.is_local(path):
                with open(path, "wb") as file:
                    file.write(content)
            else:
                files.write_atomically(path, content)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or excerpt(error)}") from error
