"""A flag along a training: what the scan tells of a pattern, for a flag that the user chose."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rollbook.analysis.curves import split_evenly
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.scan.advantage import advantage
from rollbook.analysis.scan.episodes import read_scope
from rollbook.analysis.scan.search import FALSE_ALARMS
from rollbook.records.run import Run
from rollbook.store.database import Store

_WINDOWS = 10


class Window(NamedTuple):
    first_step: int
    last_step: int
    episode_count: int
    rate: float


class Trend(NamedTuple):
    windows: tuple[Window, ...]
    onset_step: int | None
    """None unless the rate moved by 10 points or more, beyond chance."""
    rate_before: float | None
    rate_after: float | None
    advantage: Estimate
    group_count: int


def follow_flag(store: Store, run: Run, flags: Mapping[int, bool]) -> Trend | None:
    """`flags` is by episode id. None unless the run has them at two steps."""
    episodes = read_scope(store, [run]).episodes
    episodes = episodes.take(np.isin(episodes.ids, list(flags)))
    if len(steps := np.unique(episodes.steps)) < 2:
        return None
    holders = np.array([flags[one] for one in episodes.ids.tolist()], dtype=np.bool_)
    windows = []
    for part in split_evenly(len(steps), -(-len(steps) // _WINDOWS)):
        within = holders[np.isin(episodes.steps, steps[part])]
        first, last = steps[part][[0, -1]].tolist()
        windows.append(Window(first, last, len(within), float(within.mean())))
    timeline = episodes.timeline()
    change = len(timeline.cuts) and timeline.change(holders, FALSE_ALARMS / len(timeline.cuts))
    if not change:
        return Trend(tuple(windows), None, None, None, *advantage(episodes, holders))
    is_after = episodes.steps >= (onset := timeline.onset(holders, change))
    before, after = float(holders[~is_after].mean()), float(holders[is_after].mean())
    return Trend(tuple(windows), onset, before, after, *advantage(episodes, holders))
