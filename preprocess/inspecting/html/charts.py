"""Charts as inline SVG and plain HTML. Hovering over a mark shows its value."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from dprep.preprocess.inspecting.html.markup import Html, short, tag

Formatter = Callable[[float], str]
Colours = Mapping[str, str]
"""The CSS class of each series that has a colour of its own."""

OTHERS = "all others"

_COLOURS = 8
_WIDTHS = {False: 520, True: 1100}
_LEFT, _RIGHT, _TOP, _BASE, _HEIGHT = 46, 18, 10, 180, 222
_BARS_SHOWN = 40
_FEW = 5


class Bar(NamedTuple):
    label: str
    size: float
    value: str
    colour: str = "c0"


def colours_of(sizes: Mapping[str, float]) -> Colours:
    largest = sorted(sizes, key=lambda name: -sizes[name])[:_COLOURS]
    return {name: f"c{at}" for at, name in enumerate(largest)}


def percent(share: float) -> str:
    return f"{share * 100:.3g}%"


def bars(rows: Sequence[Bar], mark: float | None = None) -> Html:
    """Horizontal bars, with a line at the size `mark`. If there are too many, the longest stay."""
    most = max([mark or 0, *(row.size for row in rows)]) or 1
    longest = sorted(rows, key=lambda row: -row.size)[:_BARS_SHOWN]
    kept = longest if len(rows) > _BARS_SHOWN else rows
    line = tag("b", None, style=f"left:{mark / most:.1%}") if mark else None
    drawn = (
        (
            tag("span", "label", row.label, title=row.label),
            tag("span", "track", tag("i", row.colour, style=f"width:{row.size / most:.1%}"), line),
            tag("span", "value", row.value),
        )
        for row in kept
    )
    more = tag("p", "note", f"and {len(rows) - len(kept):,} smaller") if kept != rows else None
    return tag("div", None, tag("div", "bars few" if len(rows) <= _FEW else "bars", drawn), more)


class _Axes:
    """The axes, and where values fall between them."""

    def __init__(self, top: float, wide: bool, ticks: Iterable[tuple[float, str]]) -> None:
        self.width, self._top, self._ticks = _WIDTHS[wide], top, list(ticks)

    @classmethod
    def up_to(cls, highest: float, wide: bool, format: Formatter, least: float = 0) -> "_Axes":
        step = max(least, _round_step(highest, 4))
        count = max(1, math.ceil(highest / step - 1e-9))
        return cls(count * step, wide, ((n * step, format(n * step)) for n in range(count + 1)))

    def x(self, share: float) -> float:
        return float(_LEFT + share * (self.width - _LEFT - _RIGHT))

    def y(self, value: float) -> float:
        return _BASE - value / self._top * (_BASE - _TOP)

    def box(self, left: float, right: float, low: float, high: float, fill: str, hint: str) -> Html:
        x, height = self.x(left), max(self.y(low) - self.y(high), 1.0)
        size = {"width": self.x(right) - x, "height": height}
        return tag("rect", fill, tag("title", None, hint), x=x, y=self.y(low) - height, **size)

    def draw(self, marks: Iterable[Html], labels: Iterable[tuple[float, str]], axis: str) -> Html:
        grid = (
            (
                tag("line", "grid", x1=self.x(0), x2=self.x(1), y1=self.y(at), y2=self.y(at)),
                tag("text", "end", label, x=_LEFT - 8, y=self.y(at) + 4),
            )
            for at, label in self._ticks
        )
        below = (tag("text", None, label, x=self.x(at), y=_BASE + 17) for at, label in labels)
        title = tag("text", None, axis, x=self.x(0.5), y=_HEIGHT - 5)
        box = f"0 0 {self.width} {_HEIGHT}"
        return tag("svg", None, grid, marks, below, title, viewBox=box, role="img", aria_label=axis)


def histogram(
    edges: Sequence[str],
    series: Mapping[str, Sequence[float]],
    axis: str,
    colours: Colours | None = None,
    format: Formatter = short,
) -> Html:
    """A column between each two edges, in which the series are stacked."""
    layers, count = _layers(series, colours), len(edges) - 1
    highest = max((layers[-1].highs if layers else ()), default=0)
    axes, marks = _Axes.up_to(highest, False, format, least=format is short), []
    for name, colour, lows, highs in layers:
        for at, (low, high) in enumerate(zip(lows, highs, strict=True)):
            if high > low:
                hint = f"{name}, {edges[at]} to {edges[at + 1]}: {format(high - low)}"
                left, right = (at + 0.06) / count, (at + 0.94) / count
                marks.append(axes.box(left, right, low, high, colour, hint))
    labels = [(at / max(1, count), edge) for at, edge in enumerate(edges)][:: -(-len(edges) // 13)]
    return tag("div", None, axes.draw(marks, labels, axis), _legend(layers))


def log_columns(values: Mapping[str, int], axis: str) -> Html:
    """A numbered column for each value, on a logarithmic scale."""
    top, count = max(1, math.ceil(math.log10(max(1, *values.values())))), len(values)
    axes = _Axes(top, True, ((power, short(10**power)) for power in range(top + 1)))
    marks = []
    for at, (name, value) in enumerate(values.items()):
        height, hint = math.log10(max(1, value)), f"{name}: {value:,}"
        marks.append(axes.box((at + 0.12) / count, (at + 0.88) / count, 0, height, "c0", hint))
        place = {"x": axes.x((at + 0.5) / count), "y": max(axes.y(height) - 4, 8.0)}
        marks.append(tag("text", "small", short(value), **place))
    return axes.draw(marks, (((at + 0.5) / count, str(at)) for at in range(count)), axis)


def timeline(
    edges: Sequence[float],
    series: Mapping[str, Sequence[float]],
    axis: str,
    colours: Colours | None = None,
    *,
    breaks: Iterable[float] = (),
    wide: bool = True,
    top: float | None = None,
    format: Formatter = percent,
) -> Html:
    """A stacked step chart, with one value between two edges. `breaks` get a dashed line."""
    layers, first, span = _layers(series, colours), edges[0], (edges[-1] - edges[0]) or 1
    axes = _Axes.up_to(top or max(layers[-1].highs, default=0), wide, format)
    xs = [axes.x((edge - first) / span) for edge in edges]

    def outline(heights: Sequence[float]) -> list[str]:
        pieces = zip(pairwise(xs), map(axes.y, heights), strict=True)
        return [f"{x:.1f},{y:.1f}" for ends, y in pieces for x in ends]

    marks = [
        tag("polygon", colour, points=" ".join(outline(highs) + outline(lows)[::-1]))
        for _, colour, lows, highs in layers
    ]
    for at, (start, end) in enumerate(pairwise(edges)):
        shares = (f"{each.name}: {format(each.highs[at] - each.lows[at])}" for each in layers)
        hint = "\n".join([f"{axis} {start + 1:,.0f} to {end:,.0f}", *shares])
        place = {"x": xs[at], "width": xs[at + 1] - xs[at], "y": _TOP, "height": _BASE - _TOP}
        marks.append(tag("rect", "hover", tag("title", None, hint), **place))
    for x in (axes.x((at - first) / span) for at in breaks):
        marks.append(tag("line", "break", x1=x, x2=x, y1=_TOP, y2=_BASE))
    step = max(1, int(_round_step(span, 10 if wide else 5)))
    ticks = range(math.ceil(first / step) * step, int(edges[-1]) + 1, step)
    labels = ((max(0, at - 0.5 - first) / span, f"{at:,}") for at in ticks if at != first or not at)
    return tag("div", None, axes.draw(marks, labels, axis), _legend(layers))


class _Layer(NamedTuple):
    name: str
    colour: str
    lows: Sequence[float]
    highs: Sequence[float]


def _layers(series: Mapping[str, Sequence[float]], colours: Colours | None) -> list[_Layer]:
    colours = colours or dict.fromkeys(series, "c0")
    rows = [(name, colour, series[name]) for name, colour in colours.items() if name in series]
    if others := [values for name, values in series.items() if name not in colours]:
        rows.append((OTHERS, "other", list(map(sum, zip(*others, strict=True)))))
    columns = zip(*(values for _, _, values in rows), strict=True)
    levels = list(zip(*(accumulate(column, initial=0.0) for column in columns), strict=True))
    levels = levels or [()] * (len(rows) + 1)
    return [_Layer(*row[:2], *ends) for row, ends in zip(rows, pairwise(levels), strict=True)]


def _legend(layers: Sequence[_Layer]) -> Html | None:
    entries = (tag("span", None, tag("i", each.colour), each.name) for each in layers)
    return tag("div", "legend", entries) if len(layers) > 1 else None


def _round_step(span: float, count: int) -> float:
    """1, 2, 2.5 or 5 times a power of ten, of which about `count` make the span."""
    rough = (span or 1) / count
    power = 10.0 ** math.floor(math.log10(rough))
    return next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= rough)
