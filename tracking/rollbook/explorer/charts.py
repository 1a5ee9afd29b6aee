"""The places of a chart's marks, in percent. Templates draw them, each as a link to its episodes.

They are not Matplotlib's figures, which take too long for a page and cannot follow its theme.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rollbook.analysis.estimates import Estimate, bin_edges, estimate
from rollbook.records.frame import Floats, Integers
from rollbook.text import number, plural

_MOST_POINTS = 60


class Bar(NamedTuple):
    low: float
    high: float
    episodes: int
    height: float
    succeeded: float
    """The share of it, in percent."""
    link: str


class Point(NamedTuple):
    step: float
    estimate: Estimate
    link: str
    title: str


class Curve:
    def __init__(self, title: str, points: Sequence[Point], is_rate: bool = False) -> None:
        self.title = title
        self.points = [point for point in points if point.estimate.value is not None]
        values = [point.estimate.value or 0 for point in self.points] or [0]
        room = (max(values) - min(values)) / 6 or max(abs(values[0]) / 10, 0.1)
        self.low, self.high = (0.0, 1.0) if is_rate else (min(values) - room, max(values) + room)
        steps = [point.step for point in self.points] or [0]
        self.first, self.last = min(steps), max(steps)

    def x(self, step: float) -> float:
        span = self.last - self.first
        return round(100 * (step - self.first) / span, 2) if span else 50

    def y(self, value: float | None) -> float:
        share = (self.high - (value or 0)) / (self.high - self.low)
        return round(100 * min(max(share, 0), 1), 2) if math.isfinite(share) else 50

    @property
    def line(self) -> str:
        return " ".join(f"{self.x(p.step)},{self.y(p.estimate.value)}" for p in self.points)

    @property
    def band(self) -> str:
        known = [point for point in self.points if point.estimate.low is not None]
        lows = (f"{self.x(p.step)},{self.y(p.estimate.low)}" for p in known)
        highs = (f"{self.x(p.step)},{self.y(p.estimate.high)}" for p in known[::-1])
        return " ".join([*lows, *highs])


def histogram(rewards: Floats, success: Floats, link: Callable[[float, float], str]) -> list[Bar]:
    bins = [
        (low, high, (rewards >= low) & (rewards < high))
        for low, high in pairwise(bin_edges(rewards).tolist())
    ]
    most = max((int(inside.sum()) for *_, inside in bins), default=1)
    return [
        Bar(
            *(low, high, count := int(inside.sum()), 100 * count / most),
            100 * float(np.sum(success[inside] == 1)) / max(count, 1),
            link(low, high),
        )
        for low, high, inside in bins
    ]


def by_step(
    steps: Floats, values: Floats, tasks: Integers, link: Callable[[str], str]
) -> list[Point]:
    """A point for each step or, if they are many, for each window of steps."""
    order = np.argsort(steps, kind="stable")[: int(np.sum(~np.isnan(steps)))]
    ordered, distinct = steps[order], np.unique(steps[order])
    points = []
    for window in (
        np.array_split(distinct, min(len(distinct), _MOST_POINTS)) if distinct.size else ()
    ):
        first, last = int(window[0]), int(window[-1])
        own = order[np.searchsorted(ordered, first) : np.searchsorted(ordered, last, "right")]
        found, named = estimate(values[own], tasks[own]), f"{first}" + f"-{last}" * (last > first)
        title = f"step {named}: {number(found.value)}, {plural(len(own), 'episode')}"
        points.append(Point((first + last) / 2, found, link(named), title))
    return points
