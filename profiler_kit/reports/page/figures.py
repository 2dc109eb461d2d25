"""The parts that only a page can draw. Every position in them is a share of the figure, from 0 to 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from profiler_kit.core.explanations import Module, RooflineRow, Timeline
from profiler_kit.core.peaks import Peak
from profiler_kit.core.result import Comparison
from profiler_kit.reports.document import Part
from profiler_kit.reports.text import duration, scaled

Tick = tuple[float, str]


class Span(NamedTuple):
    start: float
    width: float
    name: str
    text: str = ""


@dataclass(frozen=True)
class PlotRow:
    label: str
    text: str
    spans: list[Span] = field(default_factory=list)
    dots: list[float] = field(default_factory=list)
    mark: float | None = None
    verdict: str = ""


@dataclass(frozen=True)
class Plot:
    """Labelled rows over one axis: intervals, stacked bars or strips of dots."""

    style: str
    rows: list[PlotRow]
    ticks: list[Tick]
    legend: list[str] = field(default_factory=list)
    rule: float | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    points: str
    filled: bool
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    bands: list[Span]
    dots: list["Dot"] = field(default_factory=list)
    limits: list[Tick] = field(default_factory=list)


class Dot(NamedTuple):
    x: float
    y: float
    size: float
    paint: str
    text: str
    label: str = ""


@dataclass(frozen=True)
class Branch:
    module: Module
    label: str
    share: float
    forward: float
    backward: float
    children: list["Branch"]


@dataclass(frozen=True)
class Tree:
    branches: list[Branch]


class SourceLine(NamedTuple):
    number: int
    text: str
    time: str
    share: float


@dataclass(frozen=True)
class Source:
    passages: list[list[SourceLine]]


@dataclass(frozen=True)
class Flames:
    data: dict[str, Any]


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence["Piece"]
    about: str = ""


@dataclass(frozen=True)
class Tabs:
    tabs: list[Section]


@dataclass(frozen=True)
class Fold:
    """A collapsible part, shown as one line until it is opened."""

    title: str
    parts: Sequence["Piece"]
    is_open: bool = False


Piece = Fold | Part | Plot | Chart | Tree | Source | Flames | Section | Tabs


@dataclass(frozen=True)
class Page:
    subject: str
    answer: str
    parts: Sequence[Piece]
    stats: list[tuple[str, str]] = field(default_factory=list)
    whose: str = ""
    """Which config or rank the figures are of."""

    lead: Sequence[Piece] = ()
    """What belongs on the first screen with the answer."""


def axis(low: float, high: float, unit: str = "") -> list[Tick]:
    """Up to five round values."""
    span = high - low or 1.0
    power = 10 ** math.floor(math.log10(span / 4.5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 4.5)
    values = [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return [((value - low) / span, f"{round(value, 9) + 0:,g}{unit}") for value in values]


def byte_unit(largest: float) -> tuple[float, str]:
    """The unit for an axis of bytes, and its name."""
    return (1e9, "GB") if largest >= 2e9 else (1e6, "MB") if largest >= 1e6 else (1e3, "kB")


def speedups(rows: list[tuple[str, Comparison | None, str]]) -> Plot:
    """Each row is a label, its comparison (None for a baseline) and its verdict."""
    found = [each for _, each, _ in rows if each]
    centres = [1.0, *(each.speedup for each in found)]
    # One vast interval must not flatten the rest; it runs off the edge instead.
    low = min([0.98, *centres, *(max(each.low or 1, min(centres) / 2) for each in found)])
    high = max([1.02, *centres, *(min(each.high or 1, max(centres) * 2) for each in found)])
    low, high = max(0.0, low - (high - low) / 20), high + (high - low) / 20

    def at(value: float) -> float:
        return min(1.0, max(0.0, (value - low) / (high - low)))

    drawn = []
    for label, each, verdict in rows:
        spans = [Span(at(each.low), at(each.high) - at(each.low), "")] if each and each.low and each.high else []
        speedup = each.speedup if each else 1.0
        drawn.append(PlotRow(label, f"{speedup:.2f}x {verdict}", spans, mark=at(speedup), verdict=verdict))
    return Plot("intervals", drawn, axis(low, high, "x"), rule=at(1.0))


def stacks(rows: list[tuple[str, dict[str, float], str]], unit: str = " ms", limit: float | None = None) -> Plot:
    """Each row is a label, the size of each part, and the text beside it."""
    longest = max(limit or 0.0, *(sum(times.values()) for _, times, _ in rows)) or 1.0
    drawn, legend = [], list(dict.fromkeys(name for _, times, _ in rows for name in times))
    for label, times, text in rows:
        spans, start = [], 0.0
        for name, ms in times.items():
            share = f"{ms / (sum(times.values()) or 1):.0%}" if len(legend) > 1 else ""
            spans.append(Span(start, ms / longest, name, share))
            start += ms / longest
        drawn.append(PlotRow(label, text, spans))
    return Plot("stacks", drawn, axis(0, longest, unit), legend, limit and limit / longest)


def strips(rows: list[tuple[str, list[float], float, str]]) -> Plot:
    """Each row is a label, step times, their median, and the text beside them."""
    high = 1.03 * min(max(max(times) for _, times, _, _ in rows), 2.5 * max(median for _, _, median, _ in rows))
    drawn = [
        PlotRow(label, text, dots=[ms / high for ms in times[:: 1 + len(times) // 200]], mark=median / high)
        for label, times, median, text in rows
    ]
    return Plot("strips", drawn, axis(0, high, " ms"))


def chart(
    title: str,
    points: Sequence[tuple[float, float]],
    bands: Sequence[tuple[str, float, float]] = (),
    *,
    x_unit: str = "",
    level: bool = False,
    limits: Sequence[tuple[str, float]] = (),
) -> Chart:
    """`level` draws a quantity that holds until the next point, as memory does."""
    right = max([*(x for x, _ in points), *(end for *_, end in bands)]) or 1.0
    bottom, top = min(0.0, *(y for _, y in points)), max(1e-9, 1.12 * max(y for _, y in [*points, *limits]))
    if level:
        ends = [*(x for x, _ in points[1:]), right]
        steps = [corner for (x, y), end in zip(points, ends, strict=True) for corner in ((x, y), (end, y))]
        points = [(points[0][0], bottom), *steps, (right, bottom)]
    return Chart(
        title=title,
        points=" ".join(f"{1000 * x / right:.1f},{1000 * (top - y) / (top - bottom):.0f}" for x, y in points),
        filled=level,
        x_ticks=axis(0, right, x_unit),
        y_ticks=axis(bottom, top),
        bands=[Span(start / right, (end - start) / right, name) for name, start, end in bands],
        limits=[((y - bottom) / (top - bottom), name) for name, y in limits],
    )


def roofline(peak: Peak, rows: list[tuple[str, RooflineRow]]) -> Chart:
    """Both axes are logarithmic. Each row must have FLOPs."""
    points = [(math.log10(r.flops / r.bytes), math.log10(1000 * r.flops * r.calls / r.time_ms)) for _, r in rows]
    roof, slope = math.log10(peak.flops_per_s), math.log10(peak.bytes_per_s)
    xs, ys = [roof - slope, *(x for x, _ in points)], [roof, *(y for _, y in points)]
    left, right, top = math.floor(min(xs) - 0.1), math.ceil(max(xs) + 0.1), max(ys) + 0.3
    bottom = math.floor(min(*ys, left + slope))

    def at(x: float, y: float) -> tuple[float, float]:
        return (x - left) / (right - left), (y - bottom) / (top - bottom)

    corners = (at(left, left + slope), at(roof - slope, roof), at(right, roof))
    longest = max(row.time_ms for _, row in rows)
    return Chart(
        title="FLOP/s by FLOPs for each byte. The line is the limit, and a larger dot takes more time.",
        points=" ".join(f"{1000 * x:.0f},{1000 * (1 - y):.0f}" for x, y in corners),
        filled=False,
        x_ticks=[(at(power, 0)[0], f"{10**power:,g}") for power in range(left, right + 1)],
        y_ticks=[(at(0, power)[1], scaled(10**power, "")) for power in range(bottom, math.floor(top) + 1)],
        bands=[],
        dots=[
            Dot(*at(*point), math.sqrt(row.time_ms / longest), row.bound or "", f"{label}: {duration(row.time_ms)}")
            for point, (label, row) in zip(points, rows, strict=True)
        ],
    )


def trade_off(points: list[tuple[str, str, int, float, bool]]) -> Chart:
    """Each point is a config's number, its label, its bytes, its speed-up, and whether no other beats it on both."""
    right, top = 1.15 * max(size for *_, size, _, _ in points), 1.15 * max(speedup for *_, speedup, _ in points)
    unit, name = byte_unit(right)
    dots = [
        Dot(
            size / right,
            speedup / top,
            0.5,
            "compute" if unbeaten else "memory",
            f"{label}: {speedup:.2f}x, {scaled(size, 'B')}",
            number,
        )
        for number, label, size, speedup, unbeaten in points
    ]
    title = "Speed-up, by the peak of tensors (by peak memory if a config's tensors were not followed)"
    return Chart(title, "", False, axis(0, right / unit, f" {name}"), axis(0, top, "x"), [], dots)


def tree(modules: list[Module], total_ms: float, most: int) -> Tree:
    """The `most` slowest modules, in the order in which they run. A parent is never quicker than its child."""
    kept = {module.name for module in sorted(modules, key=lambda m: -m.forward_ms - m.backward_ms)[:most]}
    inside: dict[str | None, list[Module]] = {}
    for module in modules:
        if module.name in kept:
            inside.setdefault(module.parent, []).append(module)

    def branches(parent: str | None, depth: int) -> list[Branch]:
        return [
            Branch(
                module,
                module.name.removeprefix(f"{parent}."),
                (module.forward_ms + module.backward_ms) / total_ms,
                module.forward_ms / total_ms,
                module.backward_ms / total_ms,
                branches(module.name, depth + 1) if depth < 24 else [],
            )
            for module in inside.get(parent, [])
        ]

    return Tree(branches(None, 0))


def flames(timeline: Timeline) -> Flames:
    words: dict[str, int] = {}

    def word(text: str) -> int:
        return words.setdefault(text, len(words))

    lanes = [
        {
            "name": lane.name,
            "slices": [
                [round(start * 1000, 1), round(length * 1000, 1), depth, word(name), word(kind), word(details)]
                for start, length, depth, name, kind, details in lane.slices
            ],
        }
        for lane in timeline.lanes
    ]
    return Flames({"us": timeline.ms * 1000, "lanes": lanes, "words": list(words)})
