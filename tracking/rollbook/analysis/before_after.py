"""A training's first checkpoint against its last, paired by task."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rollbook.analysis import estimates, quantities
from rollbook.analysis.comparison.breakdown import TaskDifference
from rollbook.analysis.comparison.candidates import Candidate, ComparedRun, compare_sides
from rollbook.analysis.comparison.matching import match_tasks
from rollbook.analysis.comparison.sides import (
    REWARD,
    SUCCESS,
    Measure,
    Side,
    choose_measures,
    name_sides,
)
from rollbook.analysis.comparison.unscored import Extremes
from rollbook.analysis.comparison.verdicts import MetricComparison, judge
from rollbook.analysis.quantities import Outcomes, Quantity, RunEpisodes
from rollbook.analysis.summary import UNSCORED_RATE
from rollbook.store.database import Store


@dataclass(frozen=True)
class BeforeAfter:
    played: tuple[RunEpisodes, RunEpisodes]
    sides: tuple[Side, Side]
    baseline: ComparedRun
    candidate: Candidate
    changes: dict[str, MetricComparison]
    """By the names of checkpoint_evals.csv."""

    @property
    def steps(self) -> list[int]:
        return [side.run.checkpoint_step or 0 for side in self.sides]

    @property
    def medians(self) -> list[float | None]:
        return [estimates.median(side.columns.reward) for side in self.sides]


class Sample(NamedTuple):
    title: str
    task: TaskDifference


def compare_ends(
    store: Store, before: RunEpisodes, after: RunEpisodes, outcomes: Outcomes
) -> BeforeAfter:
    first, last = name_sides([(before.run, before.columns), (after.run, after.columns)])
    last = match_tasks(store, first, last)
    measures = choose_measures([first, last], REWARD, lower_is_better=False)
    baseline, [candidate] = compare_sides(first, [last], measures)
    lower = {name for side in (first, last) for name in side.run.env_traits.lower_is_better}

    def change(ours: Quantity, theirs: Quantity) -> MetricComparison:
        measure = Measure(
            ours.name,
            is_flag=ours.is_rate and theirs.is_rate,
            lower_is_better=ours.outcome in lower or ours.name == UNSCORED_RATE,
            counts_unscored=ours.name in (quantities.MEAN_REWARD, quantities.SUCCESS),
        )
        sides = _with(first, ours), _with(last, theirs)
        return judge(sides[0], sides[1:], Extremes.of(sides, measure))[0]

    pairs = zip(*(quantities.of_checkpoint(p, outcomes) for p in (before, after)), strict=True)
    return BeforeAfter(
        played=(before, after),
        sides=(first, last),
        baseline=baseline,
        candidate=candidate,
        changes={ours.name: change(ours, theirs) for ours, theirs in pairs},
    )


def choose_samples(candidate: Candidate) -> list[Sample]:
    """The largest gain, the median change and the largest loss: each a task of its own."""
    tasks = [task for task in candidate.tasks if task.difference is not None]
    if not tasks:
        return []
    gaps = np.array([task.difference for task in tasks])
    most = "Largest gain" if gaps[0] > 0 else "Smallest loss" if gaps[0] < 0 else "No task gained"
    least = "Largest loss" if gaps[-1] < 0 else "Smallest gain" if gaps[-1] > 0 else "No task lost"
    if len(tasks) == 1:
        return [Sample("The only task", tasks[0])]
    typical = [Sample("Typical change", tasks[len(tasks) // 2])] if len(tasks) > 2 else []
    return [Sample(most, tasks[0]), *typical, Sample(least, tasks[-1])]


def _with(side: Side, quantity: Quantity) -> Side:
    """Without the 0 that an unscored episode counts as, since a verdict allows for any value."""
    is_headline = quantity.name in (quantities.MEAN_REWARD, quantities.SUCCESS)
    scored = side.values(REWARD if quantity.kind == "reward" else SUCCESS)
    values = scored if is_headline else quantity.values
    return replace(side, columns=replace(side.columns, outcomes={quantity.name: values}))
