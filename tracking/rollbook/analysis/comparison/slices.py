"""Comparing runs within each slice."""

from collections.abc import Sequence
from typing import NamedTuple

from rollbook.analysis.comparison.sides import Measure, Side
from rollbook.analysis.comparison.unscored import Extremes
from rollbook.analysis.comparison.verdicts import MetricComparison, Verdict, judge_pairs
from rollbook.analysis.slices import Slicing


class SliceComparison(NamedTuple):
    by: str
    value: str | None
    result: MetricComparison
    """Its p-value is adjusted by Holm's method over all slices of all candidates."""
    tasks: frozenset[str]

    @property
    def verdict(self) -> Verdict | None:
        """None with fewer than two tasks that both runs have in the slice."""
        return self.result.verdict if self.result.p_adjusted is not None else None


def compare_slices(
    sides: Sequence[Side], slicing: Slicing, measure: Measure
) -> list[list[SliceComparison]]:
    """For each side after the first, which is the baseline."""
    cells = [
        (index, value, sides[0].take(chosen[0]), sides[index].take(chosen[index]))
        for index in range(1, len(sides))
        for value, chosen in slicing.members.items()
        if chosen[0].any() or chosen[index].any()
    ]
    results = judge_pairs(
        [cell[2:] for cell in cells], Extremes.of(sides, measure), needs_pairs=True
    )
    found: list[list[SliceComparison]] = [[] for _ in sides[1:]]
    for (index, value, baseline, _), result in zip(cells, results, strict=True):
        tasks = frozenset(baseline.columns.tasks.tolist())
        found[index - 1].append(SliceComparison(slicing.by, value, result, tasks))
    return found
