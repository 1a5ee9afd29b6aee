"""The runs of a comparison, and the metrics that they can be compared on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.estimates import Estimate
from rollbook.errors import InputError
from rollbook.records.run import Run
from rollbook.store.arrays import Floats, Integers, Texts, numbered
from rollbook.store.columns import EpisodeColumns

REWARD, SUCCESS, SCORE = USUAL_METRICS = ("total_reward", "success", "score")
PromptPart = Literal["user", "system", "rendered"]


class Measure(NamedTuple):
    """A metric, and how to read it."""

    name: str
    is_flag: bool
    """Whether it is only ever 0 or 1 in these runs, as a reward can be too."""
    lower_is_better: bool


class PromptChange(NamedTuple):
    """A part of the first prompt that differs between paired tasks."""

    part: PromptPart
    tasks: int
    episodes: tuple[int, int]
    """An example: an episode of the baseline, and one of the candidate."""
    excerpts: tuple[str, str]


class PromptMatch(NamedTuple):
    """How a candidate's tasks were matched with the baseline's."""

    shared_tasks: int = 0
    by_prompt: int = 0
    """How many were paired by their prompt, because their ids differ."""
    changes: tuple[PromptChange, ...] = ()


@dataclass(frozen=True, eq=False)
class Side:
    """A run with its episodes' columns."""

    run: Run
    name: str
    """What the comparison calls it: its label, with its id if another run has the same."""
    columns: EpisodeColumns
    match: PromptMatch = PromptMatch()  # noqa: RUF009 (it is immutable)

    def values(self, metric: str) -> Floats:
        columns = self.columns
        usual = {REWARD: columns.reward, SUCCESS: columns.success, SCORE: columns.score}
        return (columns.outcomes | usual).get(metric, np.full(len(columns.ids), np.nan))

    @property
    def error_share(self) -> float:
        return estimates.mean(self.columns.errored.astype(np.float64)) or 0.0

    @property
    def task_codes(self) -> Integers:
        return self.numbered_tasks[1]

    def has(self, metric: str) -> bool:
        return not np.isnan(self.values(metric)).all()

    def estimate(self, measure: Measure) -> Estimate:
        """As in the run's own summary: over all its episodes, paired or not."""
        is_flag = measure.name == SUCCESS or measure.name in self.columns.flags
        return estimates.estimate(self.values(measure.name), self.task_codes, is_flag)

    @cached_property
    def numbered_tasks(self) -> tuple[Texts, Integers]:
        """Numbered once, since sorting names is most of the work on a large run."""
        return numbered(self.columns.tasks)


def name_sides(runs: Sequence[tuple[Run, EpisodeColumns]]) -> list[Side]:
    def name(run: Run) -> str:
        is_shared = any(o.name == run.name and o.run_id != run.run_id for o, _ in runs)
        return f"{run.name} ({run.run_id})" if is_shared else run.name

    return [Side(run, name(run), columns) for run, columns in runs]


def choose_measures(sides: Sequence[Side], metric: str, lower_is_better: bool) -> list[Measure]:
    """The metric that decides, then the usual ones that any of the runs has."""
    outcomes = {
        name for side in sides for name in (*side.columns.outcomes, *side.run.env_traits.outcomes)
    }
    known = [name for name in USUAL_METRICS if any(side.has(name) for side in sides)]
    if metric not in (*USUAL_METRICS, *outcomes):
        choices = dict.fromkeys([REWARD, *known, *sorted(outcomes)])
        raise InputError(f"--metric: these runs have no {metric!r}; use {', '.join(choices)}")

    def measure(name: str) -> Measure:
        is_lower_better = lower_is_better and name == metric
        if name not in USUAL_METRICS:
            is_lower_better |= any(name in side.run.env_traits.lower_is_better for side in sides)
        is_flag = all(estimates.is_binary(side.values(name)) for side in sides)
        return Measure(name, is_flag, is_lower_better)

    return [measure(name) for name in dict.fromkeys([metric, *known])]
