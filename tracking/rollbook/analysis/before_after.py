"""A training's first checkpoint against its last, paired by task."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rollbook.analysis import estimates, quantities
from rollbook.analysis.comparison.arms import (
    REWARD,
    SUCCESS,
    Arm,
    Extremes,
    Measure,
    choose_measures,
    name_arms,
)
from rollbook.analysis.comparison.candidates import (
    Candidate,
    ComparedRun,
    TaskDifference,
    compare_arms,
)
from rollbook.analysis.comparison.matching import ReadPrompts, match_tasks
from rollbook.analysis.comparison.verdicts import MetricComparison, decide
from rollbook.analysis.quantities import Outcomes, Quantity, RunEpisodes
from rollbook.analysis.summary import UNSCORED_RATE


@dataclass(frozen=True)
class BeforeAfter:
    played: tuple[RunEpisodes, RunEpisodes]
    arms: tuple[Arm, Arm]
    baseline: ComparedRun
    candidate: Candidate
    changes: dict[str, MetricComparison]
    """By the names of checkpoint_evals.csv."""

    @property
    def steps(self) -> list[int]:
        return [arm.run.checkpoint_step or 0 for arm in self.arms]

    @property
    def medians(self) -> list[float | None]:
        return [estimates.median(arm.frame.reward) for arm in self.arms]


class Sample(NamedTuple):
    title: str
    task: TaskDifference


def compare_ends(
    read_prompts: ReadPrompts, before: RunEpisodes, after: RunEpisodes, outcomes: Outcomes
) -> BeforeAfter:
    first, last = name_arms([(before.run, before.frame), (after.run, after.frame)])
    last = match_tasks(read_prompts, first, last)
    measures = choose_measures([first, last], REWARD, lower_is_better=False)
    baseline, [candidate] = compare_arms(first, [last], measures)
    lower = {name for arm in (first, last) for name in arm.run.env_traits.lower_is_better}

    def change(ours: Quantity, theirs: Quantity) -> MetricComparison:
        measure = Measure(
            ours.name,
            is_flag=ours.is_rate and theirs.is_rate,
            lower_is_better=ours.outcome in lower or ours.name == UNSCORED_RATE,
            counts_unscored=ours.name in (quantities.MEAN_REWARD, quantities.SUCCESS),
        )
        arms = _with(first, ours), _with(last, theirs)
        return decide(arms[0], arms[1:], Extremes.of(arms, measure))[0]

    old, new = ({q.name: q for q in quantities.of_checkpoint(p, outcomes)} for p in (before, after))
    return BeforeAfter(
        played=(before, after),
        arms=(first, last),
        baseline=baseline,
        candidate=candidate,
        changes={name: change(ours, new[name]) for name, ours in old.items() if name in new},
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


def _with(arm: Arm, quantity: Quantity) -> Arm:
    """Without the 0 that an unscored episode counts as, since a verdict allows for any value."""
    is_headline = quantity.name in (quantities.MEAN_REWARD, quantities.SUCCESS)
    scored = arm.values(REWARD if quantity.kind == "reward" else SUCCESS)
    values = scored if is_headline else quantity.values
    return replace(arm, frame=replace(arm.frame, outcomes={quantity.name: values}))
