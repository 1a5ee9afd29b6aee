"""A training's checkpoints: the first against the last, and which one to ship."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import scipy
from pydantic import BaseModel

from rollbook.analysis import curves, estimates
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
from rollbook.analysis.curves import Outcomes, Quantity, RunEpisodes
from rollbook.analysis.summary import UNSCORED_RATE
from rollbook.errors import InputError
from rollbook.records.frame import Flags, Floats, Frame, numbered
from rollbook.records.run import Run
from rollbook.text import interval, number, plural

_FOLDS, _REPEATS = 5, 20
_WIDENING = 4 / 3
"""The factor that widens the interval if checkpoints are tied, since the choice adds noise."""


@dataclass(frozen=True)
class BeforeAfter:
    played: tuple[RunEpisodes, RunEpisodes]
    arms: tuple[Arm, Arm]
    baseline: ComparedRun
    candidate: Candidate
    changes: dict[str, MetricComparison]
    """The change in each metric, by its column name in checkpoint_evals.csv."""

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
            counts_unscored=ours.name in (curves.MEAN_REWARD, curves.SUCCESS),
        )
        arms = _with(first, ours), _with(last, theirs)
        return decide(arms[0], arms[1:], Extremes.of(arms, measure))[0]

    old, new = ({q.name: q for q in curves.of_checkpoint(p, outcomes)} for p in (before, after))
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
    """The arm with this quantity as its outcome. Unscored episodes are left missing, and not 0,
    since a verdict allows for any value."""
    is_headline = quantity.name in (curves.MEAN_REWARD, curves.SUCCESS)
    scored = arm.values(REWARD if quantity.kind == "reward" else SUCCESS)
    values = scored if is_headline else quantity.values
    return replace(arm, frame=replace(arm.frame, outcomes={quantity.name: values}))


class BestCheckpoint(BaseModel):
    """The checkpoint with the highest mean on the tasks that all of them were evaluated on."""

    step: int
    run_id: str
    metric: Literal["success", "total_reward"]
    """Success, if every checkpoint has it. An unscored episode counts at the worst value."""
    estimate: float
    """The cross-validated mean to expect on new tasks: chosen on some, and scored on the others."""
    low: float | None
    high: float | None
    observed: float
    """Its plain mean, which is biased upwards by the selection."""
    tied: list[int]
    """The other steps that could be the best, at 95%."""
    task_count: int
    held_out: bool | None
    weights: str | None = None
    """Where its weights were saved."""
    weights_gone: bool = False

    def __str__(self) -> str:
        text = f"The best checkpoint is step {self.step}: expect a {self.metric} of "
        text += number(self.estimate)
        if self.low is not None and self.high is not None:
            text += f" ({interval((self.low, self.high))})"
        if number(self.observed) != number(self.estimate):
            tasks = plural(self.task_count, "task")
            text += f", though it has {number(self.observed)} on the {tasks} that chose it"
        sentences = [f"{text}."]
        if self.tied:
            sentences.append(f"Tied with it: {', '.join(map(str, self.tied))}.")
        if self.held_out is False:
            sentences.append("Not all its tasks were held out, so it may do worse on new ones.")
        if self.weights_gone:
            sentences.append(f"Its weights are gone from {self.weights}.")
        return " ".join(sentences)


def best_checkpoint(checkpoints: Sequence[tuple[Run, Frame]]) -> BestCheckpoint:
    """Choose among evaluations given in order of step. If means are equal, the latest wins."""
    frames = [frame for _, frame in checkpoints]
    has_success = not any(np.isnan(one.success[~one.unscored]).any() for one in frames)
    values = [frame.success if has_success else frame.reward for frame in frames]
    if np.isnan(everything := np.concatenate(values)).all():
        raise InputError("no checkpoint has a score: 'rollbook rescore' gives them one")
    worst = min(0.0, np.nanmin(everything))
    means = [
        _task_means(frame, np.nan_to_num(own, nan=worst))
        for frame, own in zip(frames, values, strict=True)
    ]
    tasks = sorted(set.intersection(*map(set, means)))
    if len(tasks) < max(2, max(map(len, means)) / 2):
        fewest = checkpoints[int(np.argmin(list(map(len, means))))][0]
        raise InputError(
            f"the checkpoints share only {plural(len(tasks), 'task')}, too few to choose by: "
            f"evaluate them all on the same tasks, beginning with {fewest.name}"
        )
    scores = np.array([[own[task] for task in tasks] for own in means])
    best = int(np.flatnonzero(_is_highest(scores.mean(axis=1)))[-1])
    tied = [checkpoints[at][0].checkpoint_step or 0 for at in _tied_with(best, scores)]
    estimate, run = cross_validated_maximum(scores), checkpoints[best][0]
    observed = float(scores[best].mean())
    _, *bounds = estimates.estimate(scores[best], np.arange(len(tasks)))
    widening, limits = _WIDENING if tied else 1, (0, 1) if has_success else (-np.inf, np.inf)
    low, high = (
        None if bound is None else float(np.clip(estimate + widening * (bound - observed), *limits))
        for bound in bounds
    )
    return BestCheckpoint(
        step=run.checkpoint_step or 0,
        run_id=run.run_id,
        metric="success" if has_success else "total_reward",
        estimate=estimate,
        low=low,
        high=high,
        observed=observed,
        tied=tied,
        task_count=len(tasks),
        held_out=run.params.get("held_out"),
    )


def cross_validated_maximum(scores: Floats) -> float:
    """Repeated k-fold cross-validation of choosing the best row. Each column is a task."""
    rng, totals, found = np.random.default_rng(0), scores.sum(axis=1), 0.0
    for _ in range(_REPEATS):
        for fold in np.array_split(rng.permutation(scores.shape[1]), _FOLDS):
            left_out = scores[:, fold].sum(axis=1)
            found += left_out[_is_highest(totals - left_out)].mean()
    return float(found / (_REPEATS * scores.shape[1]))


def _tied_with(best: int, scores: Floats) -> list[int]:
    """The rows that a paired t-test, with Bonferroni's correction, does not find worse."""
    count, tasks = scores.shape
    gaps = scores[best] - scores
    reach = scipy.special.stdtrit(tasks - 1, 1 - estimates.TAIL / max(count - 1, 1))
    is_tied = gaps.mean(axis=1) <= reach * gaps.std(axis=1, ddof=1) / np.sqrt(tasks)
    # Gaps that all agree have no variance, and yet a few of them can agree by chance.
    is_tied |= 0.5 ** np.count_nonzero(gaps, axis=1) > estimates.TAIL
    return [int(at) for at in np.flatnonzero(is_tied) if at != best]


def _is_highest(values: Floats) -> Flags:
    return np.asarray(np.isclose(values, values.max(), rtol=estimates.ROUNDING, atol=0))


def _task_means(frame: Frame, values: Floats) -> dict[str, float]:
    names, codes = numbered(frame.tasks)
    return dict(zip(names.tolist(), np.bincount(codes, values) / np.bincount(codes), strict=True))
