"""The numbers that charts draw: curves in windows of steps, a histogram's bins, and groups."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rollbook.analysis.correction import corrected_curve
from rollbook.analysis.estimates import (
    Estimate,
    bin_edges,
    estimate,
    estimate_with_unanswered,
    finite,
    is_binary,
    mean,
)
from rollbook.analysis.summary import JUDGE_RATE, TERM_PREFIX
from rollbook.records.frame import Floats, Frame, Integers, numbered
from rollbook.records.run import Metric

_MOST_WINDOWS = 60


class Window(NamedTuple):
    """Neighbouring steps, which a curve draws as one point."""

    first: int
    last: int
    size: int
    """How many episodes or logged values it pools."""
    estimate: Estimate


class Group(NamedTuple):
    """Rollouts that a trainer ranked against each other, or else a task's samples at one step."""

    step: int | None
    group: str | None
    split: str | None
    mean: float | None
    advantages: dict[int, float | None]
    """The advantages by episode id, highest reward first: the trainer's, or reward minus mean."""

    @property
    def filters(self) -> dict[str, Any]:
        return {"step": self.step, "group": self.group, "split": self.split}

    @property
    def name(self) -> str:
        return ", ".join(f"{key} {own}" for key, own in self.filters.items() if own is not None)


def rollout_windows(frame: Frame) -> dict[str, tuple[list[Window], bool]]:
    """Each quantity's curve with 95% intervals, and whether it is a rate. Empty with one step."""
    if len(windows := list(_split_steps(frame.train_step))) < 2:
        return {}
    series = {"reward": frame.reward, "success": frame.success, "score": frame.score}
    if frame.unscored.any():
        series["unscored"] = frame.unscored.astype(np.float64)
    series |= {TERM_PREFIX + name: sums for name, sums in frame.terms.items()}
    series |= {name: own for name, own in frame.outcomes.items() if name not in series}
    if np.nansum(frame.characters):
        series["characters written"] = frame.characters
    series |= {name + JUDGE_RATE: review.verdicts for name, review in frame.reviews.items()}
    tasks = numbered(frame.tasks)[1]
    corrected = {
        name: corrected_curve(review, tasks, frame.train_step)
        for name, review in frame.reviews.items()
    }

    def measure(name: str, at: Integers) -> Estimate:
        if name in corrected:
            return corrected[name](at)
        values, judged = series[name][at], name.removesuffix(JUDGE_RATE)
        if (missing := frame.no_verdicts.get(judged)) is not None:
            return estimate_with_unanswered(values, tasks[at], judged in frame.flags, missing[at])
        return estimate(values, tasks[at])

    notes = dict.fromkeys(frame.judged, ", by the judge")
    notes |= dict.fromkeys(corrected, ", corrected by labels")
    return {
        name + notes.get(name, ""): (
            [Window(a, b, len(at), measure(name, at)) for a, b, at in windows],
            is_binary(values) and name != "reward" and not name.startswith(TERM_PREFIX),
        )
        for name, values in series.items()
        if not np.isnan(values).all()
    }


def logged_windows(metrics: Iterable[Metric]) -> dict[str, list[Window]]:
    """Each metric that was logged with its step. A window's interval is from its lowest
    value to its highest, so that pooling hides no spike."""
    logged = defaultdict(list)
    for name, value, step in metrics:
        if step is not None and value is not None and math.isfinite(value):
            logged[name].append((step, value))
    curves = {}
    for name, points in logged.items():
        steps, values = np.array(points, dtype=np.float64).T
        curves[name] = [
            Window(first, last, len(at), _range(values[at]))
            for first, last, at in _split_steps(steps)
        ]
    return curves


def rate_windows(
    steps: Sequence[int], counts: Sequence[int], rates: Sequence[float]
) -> list[Window]:
    """Pool per-step rates into windows, weighted by each step's number of episodes."""
    sizes, shares = np.array(counts), np.array(rates)
    return [
        Window(
            first, last, int(sizes[at].sum()), Estimate(np.average(shares[at], weights=sizes[at]))
        )
        for first, last, at in _split_steps(np.array(steps, dtype=np.float64))
    ]


def band_over_runs(runs: Sequence[Mapping[int, float]]) -> list[tuple[float, Estimate]]:
    """The mean over the runs at each step, with the lowest and the highest run as its band.

    Only the steps that every run has count, or the mean would jump where one of them ends.
    """
    steps = np.array(sorted(set.intersection(*map(set, runs)) if runs else ()), dtype=np.float64)
    table = np.array([[run[int(step)] for step in steps] for run in runs])
    return [
        ((first + last) / 2, _range(table[:, at].mean(axis=1)))
        for first, last, at in _split_steps(steps)
    ]


def reward_bins(frame: Frame) -> Iterator[tuple[float, float, int, int]]:
    """The edges of each bin that has episodes, their number, and how many of them succeeded."""
    for low, high in pairwise(bin_edges(frame.reward).tolist()):
        if (inside := (frame.reward >= low) & (frame.reward < high)).any():
            yield low, high, int(inside.sum()), int(np.sum(frame.success[inside] == 1))


@np.errstate(over="ignore", invalid="ignore")
def split_groups(frame: Frame) -> list[Group]:
    """The frame's training groups, in order of step."""
    members = defaultdict(list)
    for at in np.argsort(-frame.reward, kind="stable"):
        step = finite(frame.train_step[at])
        members[None if step is None else int(step), frame.group[at], frame.split[at]].append(at)
    groups = []
    for (step, group, split), places in members.items():
        centre, own = mean(frame.reward[places]), frame.advantage[places]
        gains = np.where(np.isnan(own), frame.reward[places] - (centre or 0), own)
        advantages = dict(zip(frame.ids[places].tolist(), map(finite, gains), strict=True))
        groups.append(Group(step, group, split, centre, advantages))
    return sorted(groups, key=lambda one: (one.step or 0, min(one.advantages)))


def _range(values: Floats) -> Estimate:
    if len(values) == 1:
        return Estimate(mean(values))
    return Estimate(mean(values), float(values.min()), float(values.max()))


def _split_steps(steps: Floats) -> Iterator[tuple[int, int, Integers]]:
    """Each window's first and last step, and the positions of its values."""
    order = np.argsort(steps, kind="stable")[: int(np.sum(~np.isnan(steps)))]
    ordered = steps[order]
    if (distinct := np.unique(ordered)).size:
        for window in np.array_split(distinct, min(len(distinct), _MOST_WINDOWS)):
            start = np.searchsorted(ordered, window[0])
            stop = np.searchsorted(ordered, window[-1], "right")
            yield int(window[0]), int(window[-1]), order[start:stop]
