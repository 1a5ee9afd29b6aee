"""What the unscored episodes of some runs could have got, so that a verdict can allow for it."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from rollbook.analysis.comparison.sides import Measure, Side
from rollbook.records.frame import Floats


class Extremes(NamedTuple):
    measure: Measure
    worst: float = math.nan
    best: float = math.nan
    left_out: frozenset[str] = frozenset()
    """The tasks on which every episode of every run is unscored. They favour none of them."""

    @classmethod
    def of(cls, sides: Sequence[Side], measure: Measure) -> Self:
        """0 and 1 for a flag, and otherwise the lowest and the highest value in any of the runs."""
        unscored = [side.unscored(measure) for side in sides]
        if not any(own.any() for own in unscored):
            return cls(measure)
        low, high = 0.0, 1.0
        if not measure.is_flag:
            values = np.concatenate([side.measured(measure) for side in sides])
            low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        never_scored = (
            set(side.columns.tasks[own]) - set(side.columns.tasks[~own])
            for side, own in zip(sides, unscored, strict=True)
        )
        worst, best = (high, low) if measure.lower_is_better else (low, high)
        return cls(measure, worst, best, frozenset(set.intersection(*never_scored)))

    def values(self, side: Side, fill: float) -> Floats:
        values = side.measured(self.measure, fill)
        if not self.left_out:
            return values
        return np.where([task in self.left_out for task in side.columns.tasks], np.nan, values)

    @property
    def shown(self) -> float:
        """What an unscored episode counts as in the means that are shown."""
        return self.worst if self.measure.counts_unscored else math.nan

    def count(self, side: Side) -> int:
        """The unscored episodes that a verdict has to allow for."""
        tasks = side.columns.tasks[side.unscored(self.measure)]
        return sum(task not in self.left_out for task in tasks)
