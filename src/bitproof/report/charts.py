"""The geometry of the page's drawings. The template turns it into SVG."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import groupby

from bitproof.judge.results import Case, Map

WIDTH, HEIGHT = 460, 200  # of a chart's plotting area
MAX_POINTS, MAX_LINES = 500, 6
_EXPECTED = "what the format should give"
_BASELINE = "plain rounding"
_LARGEST = 1e300  # larger values count as not finite, so that the range of an axis stays finite


@dataclass
class Line:
    name: str
    path: str
    last: float | None
    gaps: list[float]  # the x position of each step whose value is not finite

    @property
    def is_reference(self) -> bool:
        return "twin" in self.name or self.name in (_EXPECTED, _BASELINE)


@dataclass
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    axis: str = "step"


def shades(where: Map) -> dict[int, str]:
    """For each share of wrong elements, in ninths, an SVG path over the cells that have it."""
    paths: dict[int, str] = defaultdict(str)
    for y, row in enumerate(where.rows):
        x = 0
        for digit, run in groupby(row):
            length = len(list(run))
            if digit != "0":
                paths[int(digit)] += f"M{x} {y}h{length}v1h-{length}z"
            x += length
    return paths


def of_cases(cases: list[Case]) -> list[tuple[Case, Chart]]:
    """The charts of all cases, starting with those of the cases that failed."""
    ordered = sorted(cases, key=lambda case: not case.failed)
    return [(case, chart) for case in ordered for chart in _charts(case.curves)]


def of_figures(cases: list[Case]) -> Chart | None:
    """A checkpoint's error by layer. That of a weight that failed could dwarf all others."""
    some = [case for case in cases if "expected" in case.figures]
    if not some:
        return None
    curves: dict[str, list[float | None]] = {
        "error: stored": [None if c.failed else 100 * c.figures.get("error", 0) for c in some],
        f"error: {_EXPECTED}": [100 * case.figures["expected"] for case in some],
    }
    title, axis = "Error by layer, in percent", "weight, from the first layer to the last"
    return replace(_charts(curves)[0], title=title, axis=axis)


def of_blocks(cases: list[Case]) -> Chart | None:
    """Each block's error beside that of plain rounding."""
    some = [case for case in cases if "baseline" in case.figures]
    if not some:
        return None
    curves: dict[str, list[float | None]] = {
        "error: the export": [None if c.failed else 100 * c.figures["block"] for c in some],
        f"error: {_BASELINE}": [100 * case.figures["baseline"] for case in some],
    }
    title = "Error of each block's output, in percent"
    return replace(_charts(curves)[0], title=title, axis="block, from the first to the last")


def _charts(curves: dict[str, list[float | None]]) -> list[Chart]:
    """Curves named `quantity: run` share a chart by quantity, and all others share one."""
    groups: dict[str, dict[str, list[float | None]]] = defaultdict(dict)
    for name, values in curves.items():
        title, _, run = name.rpartition(": ")
        if values and len(groups[title]) < MAX_LINES:
            groups[title][run] = [
                v if v is not None and abs(v) < _LARGEST else None for v in values
            ]
    return [_chart(title, group) for title, group in groups.items() if group]


def _chart(title: str, curves: dict[str, list[float | None]]) -> Chart:
    finite = [value for values in curves.values() for value in values if value is not None]
    low, high = min(finite, default=0), max(finite, default=1)
    margin = max((high - low) / 20, abs(high) * 1e-6, 1e-30)
    low, high = low - margin, high + margin
    steps = max(map(len, curves.values()))

    def x(step: float) -> float:
        return round((step - 1) / max(steps - 1, 1) * WIDTH, 1)

    def y(value: float) -> float:
        return round((high - value) / (high - low) * HEIGHT, 1)

    lines = []
    for name, values in curves.items():
        path = ""
        gaps = []
        drawing = False
        for i in _kept(values):
            if (value := values[i]) is None:
                gaps.append(x(i + 1))
            else:  # `h0` shows a lone point as a dot
                path += f"L{x(i + 1)} {y(value)}" if drawing else f"M{x(i + 1)} {y(value)}h0"
            drawing = value is not None
        lines.append(Line(name, path, values[-1], gaps))
    x_ticks = [(x(step), f"{step:.0f}") for step in _ticks(1, steps, least=1)]
    return Chart(title, lines, x_ticks, [(y(v), f"{v:.7g}") for v in _ticks(low, high)])


def _kept(values: list[float | None]) -> list[int]:
    """The steps to draw. Each stretch keeps its two extremes, so no spike or NaN is lost."""

    def height(i: int) -> float:
        return math.inf if (value := values[i]) is None else value

    stride = -(-2 * len(values) // MAX_POINTS)
    stretches = (range(len(values))[i : i + stride] for i in range(0, len(values), stride))
    return sorted({pick(steps, key=height) for steps in stretches for pick in (min, max)})


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    rough = max((high - low) / 6, least)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    return [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]
