"""The pages' charts, which Pygal draws as SVG. Each mark has its values and a link."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple
from xml.etree.ElementTree import Comment, Element, tostring

import pygal
from markupsafe import Markup
from pygal.etree import etree
from pygal.style import Style

from rollbook.analysis.estimates import Estimate
from rollbook.text import interval, number, one_line, percent, shorten

# Each has its own value too, for a notebook, where a chart is an image without our stylesheet.
BLUE, RED, GREY = "var(--blue, #0068a3)", "var(--red, #a84800)", "var(--quiet, #59616a)"
_COLOURS = (BLUE, RED, "var(--green, #1a7344)", "var(--purple, #7b3fa0)", "var(--amber, #7a5200)")
_VERDICTS = {"better": BLUE, "worse": RED}
_LARGEST = 1e100
_WIDE_RANGE, _FEWEST_PLACES = 1000, 5
_UNUSED = {"defs", "desc", "background", "text-overlay", "tooltip-overlay", Comment}
_XLINK = "{http://www.w3.org/1999/xlink}href"

etree.to_etree()  # or Pygal would use lxml wherever that is installed


class Chart(NamedTuple):
    title: str
    svg: Markup
    caption: str = ""
    legend: Sequence[tuple[str, str]] = ()
    """Each series' name and colour."""


class Mark(NamedTuple):
    """A point of a curve or a scatter plot, or a row of intervals, which has no `x`."""

    name: str
    estimate: Estimate
    link: str | None = None
    x: float = 0
    verdict: str = ""


class Bar(NamedTuple):
    name: str
    low: float
    high: float
    episodes: int
    succeeded: int
    link: str


class _Drawing:
    """A Pygal chart, without its scripts and stylesheet. Each series has a style of its own."""

    def __init__(self, kind: Any = pygal.XY, height: int = 190, **options: Any) -> None:
        fonts = dict.fromkeys(["label_font_size", "major_label_font_size", "title_font_size"], 11)
        self._styles: list[str] = []
        self.chart = kind(
            width=380,
            height=height,
            margin=6,
            margin_right=14,
            spacing=6,
            show_legend=False,
            truncate_label=-1,
            min_scale=3,
            max_scale=6,
            style=Style(**fonts),
            js=[],
            css=[],
            **{"value_formatter": _tick, "x_value_formatter": _tick} | options,
        )

    def add(self, values: Sequence[Any], style: str, **options: Any) -> None:
        if values:
            self.chart.add("", values, **options)
            self._styles.append(style)

    def line(self, points: Sequence[tuple[float, float]], colour: str, style: str = "") -> None:
        self.add(points, f"fill: none; stroke: {colour}; {style}", show_dots=False)

    def dots(self, marks: Sequence[tuple[Any, str, str | None]], colour: str, size: float) -> None:
        values = [_linked(*mark) for mark in marks]
        self.add(values, f"fill: {colour}", stroke=False, dots_size=size)

    def svg(self) -> Markup:
        root = self.chart.render_tree()
        self._restyle(root)
        root.attrib = {
            "xmlns": "http://www.w3.org/2000/svg",
            "viewBox": root.get("viewBox"),
            "style": f"fill: {GREY}; font: 11px system-ui, sans-serif; text-anchor: middle",
        }
        root.remove(root.find("title"))
        return Markup(tostring(root, encoding="unicode"))

    def _restyle(self, node: Element) -> None:
        classes = node.attrib.pop("class", "").split()
        if "series" in classes:
            node.set("style", self._styles[int(classes[1].removeprefix("serie-"))])
        elif classes[:2] == ["axis", "y"]:
            node.set("style", "text-anchor: end")
        elif node.tag == "path" and {"guide", "axis"} & set(classes):
            node.set("style", f"stroke: {GREY}; opacity: {0.5 if 'axis' in classes else 0.15}")
        for name, value in list(node.items()):
            if name in ("cx", "cy", "x", "y"):
                node.set(name, f"{float(value):.1f}")
            elif str(name) == _XLINK:
                node.set("href", node.attrib.pop(name))
        for child in list(node):
            is_tick_title = "guides" in classes and child.tag == "title"
            kinds = {child.tag, *child.get("class", "").split()}
            if is_tick_title or kinds & _UNUSED:
                node.remove(child)
            elif node.tag == "a" and child.tag == "title":  # which the script shows at once
                node.set("aria-label", child.text or "")
                node.remove(child)
            else:
                self._restyle(child)


def curve(
    title: str,
    series: Mapping[str, Sequence[Mark]],
    *,
    is_rate: bool = False,
    events: Sequence[Mark] = (),
    caption: str = "",
) -> Chart | None:
    """Values by step, within the band of their intervals. An event is a line at its step."""
    series = {name: known for name, marks in series.items() if (known := _known(marks))}
    if not (marks := [mark for own in series.values() for mark in own]):
        return None
    values = sorted(mark.estimate.value or 0 for mark in marks)
    # The axis holds the intervals, unless one is so wide that it would flatten the curve.
    floor, ceiling = _padded(values, 1)
    ends = [min(max(end, floor), ceiling) for m in marks for end in m.estimate if end is not None]
    low, high = (0.0, 1.0) if is_rate else _padded(ends, 0.03)
    # Otherwise one spike of a KL or a gradient would flatten all the rest.
    is_log = not is_rate and values[0] > 0 and values[-1] > _WIDE_RANGE * values[len(values) // 2]
    if is_log:
        low, high, caption = values[0], values[-1], f"{caption} The scale is logarithmic."
    steps = _padded([mark.x for mark in (*marks, *events)], 0)
    drawing = _Drawing(
        range=(low, high),
        xrange=steps,
        x_title="step",
        x_labels=_whole_ticks(*steps),
        value_formatter=percent if is_rate else _tick,
    )

    def height(value: float | None) -> float:
        within = min(max(value or 0, low), high)
        return math.log10(within) if is_log else within

    if is_log:
        drawing.chart.range = height(low), height(high)
        drawing.chart.value_formatter = lambda power: f"{10**power:.2g}"
    for index, event in enumerate(events):
        earlier = sum(other.x == event.x for other in events[:index])
        top = event.x, height(high) - 0.08 * earlier * (height(high) - height(low))
        drawing.line([(event.x, height(low)), top], RED, "stroke-dasharray: 3")
        drawing.dots([(top, event.name, event.link)], RED, 3.5)
    legend = list(zip(series, cycle(_COLOURS), strict=False))
    for name, colour in legend:
        own = series[name]
        banded = [mark for mark in own if mark.estimate.low is not None]
        band = [(mark.x, height(mark.estimate.low)) for mark in banded]
        band += [(mark.x, height(mark.estimate.high)) for mark in banded[::-1]]
        drawing.add(band, f"fill: {colour}; opacity: 0.14", show_dots=False)
        points = [(mark.x, height(mark.estimate.value)) for mark in own]
        drawing.line(points, colour, "stroke-width: 1.5")
        dots = [(at, _describe(mark), mark.link) for at, mark in zip(points, own, strict=True)]
        drawing.dots(dots, colour, 2.3 if len(own) > 30 else 3)
    return Chart(title, drawing.svg(), caption, legend if len(legend) > 1 else ())


def intervals(title: str, rows: Sequence[Mark], quantity: str, caption: str = "") -> Chart | None:
    """A row for each estimate: a point on the line of its interval."""
    if not (rows := _known(rows)):
        return None
    ends = [value for row in rows for value in row.estimate if value is not None]
    low, high = _padded([0, *(end for end in ends if abs(end) < _LARGEST)], 0.05)
    drawing = _Drawing(
        height=50 + 22 * len(rows),
        xrange=(low, high),
        range=(0.5 - len(rows), 0.5),
        x_title=shorten(quantity, 50),
        y_labels=[{"value": -at, "label": shorten(row.name, 24)} for at, row in enumerate(rows)],
    )
    drawing.line([(0, 0.5), (0, 0.5 - len(rows))], GREY)
    for at, row in enumerate(rows):
        value, first, last = row.estimate
        colour = _VERDICTS.get(row.verdict, GREY) if row.verdict else BLUE
        if first is not None and last is not None:
            span = [(max(first, low), -at), (min(last, high), -at)]
            drawing.line(span, colour, "stroke-width: 3; opacity: 0.45")
        drawing.dots([((value, -at), _describe(row), row.link)], colour, 4)
    return Chart(title, drawing.svg(), caption)


def scatter(
    title: str, marks: Sequence[Mark], axes: tuple[str, str], caption: str = ""
) -> Chart | None:
    """None if the points lie on so few places that they would hide one another."""
    marks = _known(marks)
    if len({(mark.x, mark.estimate.value) for mark in marks}) < _FEWEST_PLACES:
        return None
    drawing = _Drawing(
        height=230,
        xrange=_padded([mark.x for mark in marks], 0.05),
        range=_padded([mark.estimate.value or 0 for mark in marks], 0.05),
        x_title=shorten(axes[0], 50),
        y_title=shorten(axes[1], 28),
    )
    for verdict in dict.fromkeys(mark.verdict for mark in marks):
        own = [((m.x, m.estimate.value), m.name, m.link) for m in marks if m.verdict == verdict]
        drawing.dots(own, f"{_VERDICTS.get(verdict, GREY)}; opacity: 0.6", 3.5)
    return Chart(title, drawing.svg(), caption)


def histogram(title: str, bars: Sequence[Bar], quantity: str, caption: str = "") -> Chart | None:
    if not bars or max(abs(bars[0].low), abs(bars[-1].high)) > _LARGEST:
        return None
    most = max(bar.episodes for bar in bars)
    drawing = _Drawing(
        pygal.Histogram,
        xrange=_padded([bars[0].low, bars[-1].high], 0),
        range=(0, most),
        x_title=quantity,
        y_labels=_whole_ticks(0, most),
    )
    # A bar of a few episodes among thousands is still high enough to click.
    every = [_linked((max(b.episodes, most / 50), b.low, b.high), b.name, b.link) for b in bars]
    drawing.add(every, f"fill: {BLUE}; fill-opacity: 0.35; stroke: var(--page, white)")
    solid = [(bar.succeeded, bar.low, bar.high) for bar in bars if bar.succeeded]
    drawing.add(solid, f"fill: {BLUE}; stroke: var(--page, white); pointer-events: none")
    return Chart(title, drawing.svg(), caption)


def _linked(value: Any, text: str, link: str | None) -> dict[str, Any]:
    # Without a target of its own, Pygal would open a new tab.
    xlink = {"href": link} if link else {"class": "unlinked"}
    return {"value": value, "tooltip": one_line(text, 300), "xlink": xlink}


def _known(marks: Sequence[Mark]) -> list[Mark]:
    return [
        mark
        for mark in marks
        if mark.estimate.value is not None and abs(mark.estimate.value) + abs(mark.x) < _LARGEST
    ]


def _describe(mark: Mark) -> str:
    value, low, high = mark.estimate
    bounds = "" if low is None or high is None else f" ({interval((low, high), places=3)})"
    return f"{mark.name}: {number(value, places=3)}{bounds}"


def _padded(values: Sequence[float], share: float) -> tuple[float, float]:
    """An axis' range. Pygal's search for ticks never ends on one that is a rounding error wide."""
    low, high = min(values), max(values)
    size = max(abs(low), abs(high))
    if high - low <= max(1e-6 * size, 1 / _LARGEST):
        room = max(size / 10, 0.1)
    else:
        room = share * (high - low)
    return low - room, high + room


def _whole_ticks(low: float, high: float) -> list[int]:
    power = 10 ** max(math.floor(math.log10((high - low) / 7)), 0)
    step = next(size * power for size in (1, 2, 5, 10) if (high - low) / (size * power) <= 7)
    return list(range(math.ceil(low / step) * step, math.floor(high) + 1, step)) or [round(low)]


def _tick(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value + 0.0:.4g}"
