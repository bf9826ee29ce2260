"""Lays score curves out as charts: one for each metric, with a line for each run and dataset."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from runner.pages.render import entry_label, number
from runner.report.curves import Curve, Entry, Report

_COLOURS = 6
_DOTS_AT_MOST = 48
_COLUMNS = 240
# Beyond this, the span of an axis overflows.
_LARGEST = 1e150
# A line to a point this far off the plot is already upright, and browsers drop much larger numbers.
_FARTHEST = 1e5
# A value is left off the scale if the smaller ones would otherwise get less of the height.
_LEAST_SHARE_OF_HEIGHT = 0.1


@dataclasses.dataclass(frozen=True)
class Frame:
    """A chart's size, and the edges of its plot, in about a pixel's units."""

    width: int = 560
    height: int = 240
    left: int = 52
    top: int = 14
    bottom: int = 214

    @property
    def right(self) -> int:
        return self.width - 16


_HALF_A_ROW, _WHOLE_ROW = Frame(), Frame(width=1160)


@dataclasses.dataclass(frozen=True)
class Point:
    x: float
    y: float
    entry: Entry
    text: str
    true_y: float
    """Where the line goes. Off the scale, `y` is the edge of the plot instead."""

    @property
    def is_off_scale(self) -> bool:
        return self.y != self.true_y

    @property
    def step(self) -> int:
        return self.entry.step


@dataclasses.dataclass(frozen=True)
class Series:
    curve: Curve
    label: str
    colour: int
    points: Sequence[Point]
    best: Point | None
    undrawn: int
    """How many values are NaN or infinite."""

    @property
    def path(self) -> str:
        """Through the live line alone."""
        return " ".join(f"{p.x},{p.true_y}" for p in self.points if not p.entry.is_abandoned)

    @property
    def off_scale(self) -> list[Point]:
        return [point for point in self.points if point.is_off_scale]

    @property
    def dots(self) -> Sequence[Point]:
        """An abandoned checkpoint always has one, since no line shows it."""
        are_few = len(self.points) <= _DOTS_AT_MOST
        return [point for point in self.points if are_few or point.entry.is_abandoned]


@dataclasses.dataclass(frozen=True)
class Chart:
    metric: str
    lower_is_better: bool
    frame: Frame
    lines: Sequence[Series]
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    narrow: "Chart | None"
    """What a small screen gets in place of a wide chart."""

    @property
    def is_wide(self) -> bool:
        return self.frame is _WHOLE_ROW

    @property
    def hover(self) -> list[tuple[float, float, str]]:
        """Each point's place, and what to say when the pointer is near it."""
        return [
            (p.x, p.y, f"{line.label} · step {entry_label(p.entry)} · {p.text}")
            for line in self.lines
            for p in line.points
        ]


def charts_of(*reports: Report) -> list[Chart]:
    colours: dict[str, int] = {}
    by_metric: dict[str, dict[str, Curve]] = {}
    for report in reports:
        for curve in report.curves:
            label = f"{report.name} · {curve.dataset}" if reports[1:] else curve.dataset
            colours.setdefault(label, len(colours) % _COLOURS)
            by_metric.setdefault(curve.metric, {})[label] = curve
    # Charts go two to a row. Of an odd number, the first has a row to itself.
    frames = itertools.chain([_WHOLE_ROW] * (len(by_metric) % 2), itertools.repeat(_HALF_A_ROW))
    return [_chart(curves, colours, next(frames)) for curves in by_metric.values()]


def _chart(labelled: Mapping[str, Curve], colours: Mapping[str, int], frame: Frame) -> Chart:
    curves = list(labelled.values())
    drawn = [{e: v for e, v in c.values.items() if abs(v) < _LARGEST} for c in curves]
    steps = [entry.step for curve in curves for entry in curve.values]
    values = [
        value
        for curve, points in zip(curves, drawn, strict=True)
        for value in _on_scale(points, curve.best_entry)
    ] or [0.0]
    x_ticks = _ticks(min(steps), max(steps), 6, least=1)
    y_ticks = _ticks(min(values), max(values), 5)
    x_ticks = [t for t in x_ticks if 0 <= t <= max(steps)] or [max(steps)]
    x_of = _scale(min(x_ticks[0], *steps), max(steps), frame.left, frame.right)
    y_of = _scale(y_ticks[0], y_ticks[-1], frame.bottom, frame.top)

    def place(entry: Entry, value: float) -> Point:
        true_y = min(max(y_of(value), -_FARTHEST), _FARTHEST)
        y = min(max(true_y, float(frame.top)), float(frame.bottom))
        return Point(x_of(entry.step), y, entry, number(value), true_y)

    lines = []
    for (label, curve), points in zip(labelled.items(), drawn, strict=True):
        placed = {
            entry: place(entry, points[entry]) for entry in _thinned(points, curve.best_entry)
        }
        best = placed.get(curve.best_entry) if curve.best_entry else None
        undrawn = len(curve.values) - len(points)
        lines.append(Series(curve, label, colours[label], list(placed.values()), best, undrawn))
    return Chart(
        curves[0].metric,
        curves[0].lower_is_better,
        frame,
        lines,
        [(x_of(tick), _step_label(tick)) for tick in x_ticks],
        [(y_of(tick), f"{tick:.6g}") for tick in y_ticks],
        _chart(labelled, colours, _HALF_A_ROW) if frame is _WHOLE_ROW else None,
    )


def _on_scale(points: Mapping[Entry, float], best: Entry | None) -> list[float]:
    """The values that the axis must hold: the best, and all but a few that dwarf the others.

    The loss of untrained weights would otherwise press the rest of its curve into a flat line.
    """
    values = sorted(points.values(), key=abs)
    lows, highs = (list(itertools.accumulate(values, pick)) for pick in (min, max))
    spans = [high - low for low, high in zip(lows, highs, strict=True)]
    for kept in range(len(values) // 2 + 1, len(values)):
        is_far_larger = abs(values[kept]) > 2 * abs(values[kept - 1])
        if is_far_larger and 0 < spans[kept - 1] < spans[kept] * _LEAST_SHARE_OF_HEIGHT:
            return values[:kept] + ([points[best]] if best and best in points else [])
    return values


def _thinned(points: Mapping[Entry, float], best: Entry | None) -> list[Entry]:
    """The checkpoints to draw. Each column keeps its extremes, so that no dip is hidden."""
    if len(points) <= 2 * _COLUMNS:
        return list(points)
    kept = {best}
    column_of = _scale(next(iter(points)).step, max(entry.step for entry in points), 0, _COLUMNS)
    for is_abandoned in (False, True):
        line = [entry for entry in points if entry.is_abandoned == is_abandoned]
        kept.update(line[:1], line[-1:])
        for _, column in itertools.groupby(line, lambda entry: int(column_of(entry.step))):
            entries = list(column)
            kept.update(pick(entries, key=points.__getitem__) for pick in (min, max))
    return [entry for entry in points if entry in kept]


def _ticks(low: float, high: float, about: int, least: float = 0) -> list[float]:
    """Round numbers that enclose `low` and `high`."""
    if high - low <= max(abs(high) * 1e-5, 1e-300):
        margin = abs(high) / 10 if abs(high) > 1e-290 else 1
        low, high = low - margin, high + margin
    rough = max((high - low) / about, least)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    if high == low:
        return lambda _: (start + end) / 2
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)


def _step_label(step: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if step >= size and step % (size / 100) == 0:
            return f"{step / size:g}{suffix}"
    return f"{step:,.0f}"
