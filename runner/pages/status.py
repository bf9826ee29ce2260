"""The page that a daemon serves about itself."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import psutil
from prometheus_client import Counter, Gauge

from heartbeat.endpoints import Page, Reply
from heartbeat.errors import BadInputError, excerpt
from heartbeat.monitor import Monitor
from predictor import files
from predictor.checkpoints.scores import Score, ScoreBook
from runner.pages import conditions, latencies
from runner.pages.charts import Chart, charts_of
from runner.pages.conditions import Condition
from runner.pages.render import render
from runner.pages.report import report_page
from runner.report.compare import Comparison, compare
from runner.report.curves import Report, make_report
from runner.report.standings import first_against_best, standings

_CHARTS_AT_MOST = 12
_ROWS_AT_MOST = 8
_STEPS_LISTED = 24
_STEPS_OFFERED = 500
# An open page asks every two seconds.
_WATCHED_SECONDS = 5.0
# However many scores there are, and however many people look, reading takes a tenth of the time.
_REST_PER_SECOND_READ = 9
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
}
_FACTS_SHOWN_ELSEWHERE = (
    "job",
    "model",
    "best_metric",
    "better",
    "served_step",
    "report",
    "prompts",
    "refused_config",
)


@dataclasses.dataclass(frozen=True)
class _Scores:
    report: Report | None = None
    charts: Sequence[Chart] = ()
    trouble: str = ""
    standings: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    sliced: Sequence[Comparison] = ()


class _Compared(NamedTuple):
    """What the page says of one dataset, and the scores that it follows from."""

    scores: list[tuple[str, Score]]
    standings: Sequence[str] = ()
    sliced: Comparison | None = None


class StatusPage:
    """Renders a Monitor, and the scores under its `output_dir` fact. Thread-safe.

    Scores are read only while somebody looks, by one request at a time. The others meanwhile get
    those that were read before.
    """

    def __init__(self, monitor: Monitor, has_token: bool = False) -> None:
        self._monitor = monitor
        self._has_token = has_token
        self._began = monitor.clock()
        self.latencies = latencies.Latencies(monitor.metrics)
        self._reading = threading.Lock()
        self._comparing = threading.Lock()
        self._book: ScoreBook | None = None
        self._scores = _Scores()
        self._compared: dict[str, _Compared] = {}
        self._read_again_at = self._seen_at = -float("inf")
        self._ending: tuple[Condition, str] | None = None

    @property
    def pages(self) -> dict[str, Page]:
        return {"/": self._status, "/compare": self._compare}

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Keeps the latencies' history for as long as the block lasts."""
        stop = threading.Event()

        def loop() -> None:
            while not stop.wait(latencies.SAMPLE_SECONDS):
                self.latencies.sample()

        threading.Thread(target=loop, name="status", daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def finish(self, ending: Condition, summary: str = "") -> None:
        """Shows the job's end. If a page is open, it waits for that to come by once more."""
        clock = self._monitor.clock
        if clock() - self._seen_at < _WATCHED_SECONDS:
            self._read_again_at = -float("inf")
            self._read_scores()
            self._ending = ending, summary
            time.sleep(_WATCHED_SECONDS / 2 + 0.5)

    def _status(self, query: Mapping[str, str]) -> Reply:
        # First, so that no page is told of the end with scores from before it.
        ending = self._ending
        monitor, scores, facts = self._monitor, self._read_scores(), self._monitor.facts()
        now, recent = monitor.clock(), self.latencies.recent()
        self._seen_at = now
        requests = conditions.by_subgraph(self.latencies.requests(conditions.FAILING_SECONDS))
        faults, holds = monitor.health.faults(), monitor.health.holds()
        models, backlogs = monitor.models(), monitor.backlogs()
        condition, summary = ending or (
            conditions.condition_of(
                *(faults, holds, requests, models.values(), backlogs.values()),
                has_refused_config=bool(facts.get("refused_config")),
                has_scoring_failed=facts.get("scoring", "").startswith("failed"),
                cannot_read=bool(scores.trouble or facts.get("trouble")),
            ),
            "",
        )
        phases = {key[0]: t for key, t in latencies.tallies(monitor.metrics.phase_duration).items()}
        body = render(
            "status.html",
            ["charts.js", "status.js", "prompt.js"],
            job=facts.get("job", ""),
            model=facts.get("model", ""),
            facts={k: v for k, v in facts.items() if v and k not in _FACTS_SHOWN_ELSEWHERE},
            condition=condition,
            faults=faults,
            holds=holds,
            activities=[(a.phase, a.detail, now - a.began) for a in monitor.activities()],
            uptime=now - self._began,
            memory=psutil.Process().memory_info().rss,
            values=self._values(),
            has_token=self._has_token,
            rest_url=facts.get("rest"),
            tokens=_by_label(monitor.metrics.tokens),
            streams=_by_label(monitor.metrics.streams),
            blocks=_by_label(monitor.metrics.cache_blocks),
            backlogs=backlogs,
            models=models,
            refused_config=facts.get("refused_config"),
            steps_listed=_STEPS_LISTED,
            latencies=recent,
            batching=[
                sample.labels
                for family in monitor.metrics.batching.collect()
                for sample in family.samples
            ],
            requests=requests,
            requests_window=conditions.FAILING_SECONDS,
            served_step=facts.get("served_step"),
            has_ended=bool(ending),
            summary=summary,
            output_dir=facts.get("output_dir"),
            report_file=facts.get("report"),
            steps_offered=_STEPS_OFFERED,
            window=latencies.SAMPLES * latencies.SAMPLE_SECONDS,
            phases=sorted(phases.items(), key=lambda item: -item[1].total),
            report=scores.report,
            standings=scores.standings,
            sliced=scores.sliced,
            trouble=scores.trouble,
            charts=scores.charts[:_CHARTS_AT_MOST],
            charts_left_out=max(len(scores.charts) - _CHARTS_AT_MOST, 0),
            rows=_ROWS_AT_MOST,
            can_compare=self._can_compare(),
        )
        return _html(body)

    def _values(self) -> dict[str, float]:
        """The plain counters and gauges, by short name."""
        wanted = {
            "decoder_checkpoint_lag_steps": "lag",
            "decoder_checkpoints_waiting": "waiting",
            "decoder_checkpoints_rejected": "rejected",
            "decoder_served_step": "served_step",
            "decoder_swaps_total": "swaps",
            "decoder_heartbeat_failures_total": "failures",
            "decoder_session_rebuilds_total": "rebuilds",
            "decoder_rows_total": "rows",
        }
        values = dict.fromkeys(wanted.values(), 0.0)
        for family in self._monitor.registry.restricted_registry(wanted).collect():
            for sample in family.samples:
                values[wanted[sample.name]] += sample.value
        return values

    def _read_scores(self) -> _Scores:
        clock, facts = self._monitor.clock, self._monitor.facts()
        directory = facts.get("output_dir")
        if not directory or clock() < self._read_again_at:
            return self._scores
        if not self._reading.acquire(blocking=False):
            return self._scores
        began = clock()
        try:
            if self._book is None or self._book.output_dir != directory:
                self._book = ScoreBook(directory)
            with files.as_os_errors():
                scores = self._book.scan()
            lower = {"lower": True, "higher": False}.get(facts.get("better", ""))
            report = make_report(
                directory, scores, (), facts.get("best_metric", ""), lower, self._book
            )
            found = {dataset: self._compared_on(report, dataset) for dataset in report.entries}
            self._scores = _Scores(
                report,
                charts_of(report),
                standings={dataset: each.standings for dataset, each in found.items()},
                sliced=[each.sliced for each in found.values() if each.sliced],
            )
        except (OSError, BadInputError) as error:
            self._scores = dataclasses.replace(self._scores, trouble=excerpt(error))
        finally:
            self._read_again_at = clock() + (clock() - began) * _REST_PER_SECOND_READ
            self._reading.release()
        return self._scores

    def _compared_on(self, report: Report, dataset: str) -> _Compared:
        """It is worked out again only when the first checkpoint or the two best change."""
        if not (self._can_compare() and (curves := report.curves_of(dataset))):
            return _Compared([])
        entries = report.entries[dataset][0], *curves[0].ranked[:2]
        scores = [(str(entry), entry.score) for entry in entries]
        if dataset not in self._compared or self._compared[dataset].scores != scores:
            sliced = first_against_best(report, dataset, self._monitor.facts().get("slice_by", ""))
            self._compared[dataset] = _Compared(scores, standings(report, dataset), sliced)
        return self._compared[dataset]

    def _can_compare(self) -> bool:
        # Seconds of Python show in a server's latency, so only one that also scores does this.
        facts = self._monitor.facts()
        return facts.get("job") == "decode" or "scoring" in facts

    def _compare(self, query: Mapping[str, str]) -> Reply:
        report, dataset = self._read_scores().report, query.get("dataset", "")

        def refusal(reason: str, status: int, **headers: str) -> Reply:
            offered = report if self._can_compare() else None
            values = {"report": offered, "steps_offered": _STEPS_OFFERED, "query": query}
            return _html(render("refusal.html", [], reason=reason, **values), status, **headers)

        if not self._can_compare():
            return refusal("Only a job that scores compares. Use `decoder report --compare`.", 404)
        if report is None or dataset not in report.entries:
            return refusal(f"There are no scores for the dataset '{excerpt(dataset, 60)}'.", 404)
        if not self._comparing.acquire(blocking=False):
            return refusal(
                "Another comparison is being made. This page will try again.", 429, Refresh="3"
            )
        try:
            before = query.get("before", "").strip() or "best"
            after = query.get("after", "").strip() or "latest"
            is_sliced = any(each.dataset == dataset for each in self._scores.sliced)
            slice_by = self._monitor.facts()["slice_by"] if is_sliced else ""
            comparison = compare(report, dataset, before, after, query.get("slice_by", slice_by))
            return _html(report_page([report], comparison, is_served=True))
        except BadInputError as error:
            return refusal(str(error), 400)
        finally:
            self._comparing.release()


def _by_label(metric: Counter | Gauge) -> dict[str, float]:
    samples = (sample for family in metric.collect() for sample in family.samples)
    return {
        next(iter(each.labels.values())): each.value
        for each in samples
        if not each.name.endswith("_created")
    }


def _html(body: bytes, status: int = 200, **headers: str) -> Reply:
    return Reply(body, status, "text/html; charset=utf-8", _HEADERS | headers)
