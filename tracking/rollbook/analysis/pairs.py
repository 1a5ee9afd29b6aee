"""Comparing two kinds of episode within cells (tasks or groups), without listing the pairs."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import scipy

from rollbook.records.frame import Flags, Floats, Integers

DECIMALS = 9
"""Values that agree to this many places are tied: the rest is the rounding of a sum."""
_FINDING_LEVEL, _PASSING_LEVEL = 0.01, 0.05
_EXAMPLES = 5


class Rule(NamedTuple):
    """When a share is a flaw. The threshold keeps large samples from flagging tiny effects."""

    sound: float
    """A finding needs a share that is significantly above this."""
    threshold: float
    """A finding also needs a share of at least this."""
    flawed: float
    """A pass needs a share that is significantly below this."""

    def judge(self, share: float, size: float) -> Literal["found", "passed", "undecided"]:
        """One-sided binomial tests, at an effective sample size."""
        if share >= self.threshold and _tail(share, size, self.sound) < _FINDING_LEVEL:
            return "found"
        is_clear = _tail(1 - share, size, 1 - self.flawed) < _PASSING_LEVEL
        return "passed" if is_clear else "undecided"


def _tail(share: float, size: float, rate: float) -> float:
    hits = share * size
    return float(scipy.special.betainc(hits, size - hits + 1, rate)) if hits > 0 else 1.0


@dataclass(frozen=True)
class Contrast:
    """One side's values against the other side's, over the cells that have both."""

    wins: float
    """The share of pairs in which the side has the higher value."""
    ties: float
    size: float
    """How many independent pairs these are worth, by Noether's variance."""
    smaller_side: int
    p_value: float
    """The p-value of van Elteren's one-sided test, corrected for ties."""
    mean: float
    other_mean: float
    cell_count: int
    lead: Floats
    """For each of the side's episodes: its value minus the other side's lowest in its cell."""

    @property
    def share(self) -> float:
        """Wins, with ties as half: the Mann-Whitney estimate."""
        return self.wins + self.ties / 2

    @property
    def gap(self) -> float:
        return self.mean - self.other_mean


def contrast(values: Floats, side: Flags, others: Flags, cells: Integers) -> Contrast | None:
    """The stratified Mann-Whitney comparison; None if no cell holds both kinds."""
    known = ~np.isnan(values)
    side, others = side & known, others & known
    shared = (per_cell(cells, side) > 0) & (per_cell(cells, others) > 0)
    if not shared.any():
        return None
    used = (side | others) & shared[cells]
    value, ours = np.round(values[used], DECIMALS), side[used]
    cell = (np.cumsum(shared) - 1)[cells[used]]

    m, n = per_cell(cell, ours), per_cell(cell, ~ours)
    weight = 3 * m * n / (m + n + 1)

    def average(amounts: Floats, count: Floats) -> float:
        return float(np.average(per_cell(cell, amounts) / count, weights=weight))

    below, level = count_below(value, cell, among=~ours)
    wins, ties = average(below * ours, m * n), average(level * ours, m * n)
    tied = per_cell(cell, count_below(value, cell)[1] ** 2 - 1) / ((m + n) ** 3 - (m + n))
    error = np.sqrt(np.sum(weight * (1 - tied)) / 4) / weight.sum()
    lead = np.full(len(values), np.nan)
    lead[used & side] = (value - lowest(np.where(ours, np.inf, value), cell)[cell])[ours]
    return Contrast(
        wins=wins,
        ties=ties,
        size=float(weight.sum()),
        smaller_side=int(min(m.sum(), n.sum())),
        p_value=float(scipy.special.ndtr((0.5 - wins - ties / 2) / error)) if error > 0 else 0.5,
        mean=average(value * ours, m),
        other_mean=average(value * ~ours, n),
        cell_count=len(m),
        lead=lead,
    )


def per_cell(cells: Integers, amounts: Floats | Flags | None = None) -> Floats:
    """Each cell's sum, or with no amounts its size."""
    return np.bincount(cells, weights=amounts).astype(np.float64)


def lowest(values: Floats, cells: Integers) -> Floats:
    least = np.full(cells.max(initial=-1) + 1, np.inf)
    np.minimum.at(least, cells, values)
    return least


def centred(values: Floats, cells: Integers) -> Floats:
    """Each value minus its cell's mean."""
    return values - per_cell(cells, values)[cells] / per_cell(cells)[cells]


def count_below(
    values: Floats, cells: Integers, among: Flags | None = None
) -> tuple[Floats, Floats]:
    """For each value: how many in its cell are lower, and how many are equal."""
    floor = cells * len(values)
    keys = floor + np.unique(values, return_inverse=True)[1]
    ordered = np.sort(keys if among is None else keys[among])
    start = np.searchsorted(ordered, keys)
    below = start - np.searchsorted(ordered, floor)
    equal = np.searchsorted(ordered, keys, side="right") - start
    return below.astype(np.float64), equal.astype(np.float64)


def ranks(rewards: Floats, cells: Integers) -> Floats:
    """Each reward's rank within its cell, from 0. Ties share the lowest rank."""
    return count_below(np.round(rewards, DECIMALS), cells)[0]


def clearest(ids: Integers, clarity: Floats, among: Flags, tasks: Integers) -> tuple[int, ...]:
    """A few examples: each task's clearest before any task's second."""
    order = np.flatnonzero(among)[np.argsort(-clarity[among], kind="stable")]
    place = count_below(np.arange(len(order), dtype=np.float64), tasks[order])[0]
    return tuple(ids[order[np.argsort(place, kind="stable")[:_EXAMPLES]]].tolist())
