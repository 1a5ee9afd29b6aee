"""Evaluating against a baseline, and stopping as soon as the verdict is known."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rollbook.analysis.comparison.arms import USUAL_METRICS, Arm
from rollbook.analysis.comparison.significance import ConfidenceSequence
from rollbook.analysis.estimates import ROUNDING
from rollbook.analysis.sampling import task_order
from rollbook.records.episode import Episode
from rollbook.records.frame import Floats
from rollbook.records.run import EarlyStop
from rollbook.rollout.workers import Finished, Job

log = logging.getLogger("rollbook")


class StoppingRule(NamedTuple):
    metric: str
    margin: float | None
    reward_range: tuple[float, float] | None
    """None for a binary metric."""


class EarlyStopping:
    """Hands out the baseline's tasks in a fixed random order, until the sequential test decides.

    Tasks count in the order drawn. Counted as they finish, quick episodes would come first, and
    failures are often the slow ones.
    """

    def __init__(
        self,
        baseline: Arm,
        rule: StoppingRule,
        jobs: Sequence[Job],
        task_of: Callable[[int], str | None],
    ) -> None:
        self._against, self._rule = baseline.run.run_id, rule
        self._low, self._high = rule.reward_range or (0.0, 1.0)
        values, frame = baseline.values(rule.metric), baseline.frame
        self._baseline: dict[str, list[float]] = defaultdict(list)
        for task, value, is_unscored in zip(
            frame.tasks, values.tolist(), frame.unscored, strict=True
        ):
            if is_unscored or math.isfinite(value):
                self._baseline[task].append(value)
        # Two sequences, with unscored episodes imputed to give the least and the most difference.
        self._least, self._most = (
            ConfidenceSequence(self._high - self._low, rule.margin) for _ in range(2)
        )
        self._jobs: dict[str, list[Job]] = defaultdict(list)
        for job in jobs:
            if (task := task_of(job[1].seed)) is not None and task in self._baseline:
                self._jobs[task].append(job)
        self.tasks = sorted(self._jobs, key=task_order)
        self._task_at = {position: t for t, own in self._jobs.items() for position, _ in own}
        self._values: dict[str, list[float | None]] = defaultdict(list)
        self._drawn = self._counted = 0
        self._is_decided = False
        self.has_every_task = len(self._task_at) == len(jobs)
        """Whether the baseline has every task of the new run's plan."""
        self.is_out_of_range = False
        """Whether a value was out of bounds. The test is then invalid, and every task is run."""

    @property
    def is_complete(self) -> bool:
        """Whether every task of the run's plan was drawn."""
        return self.has_every_task and self._drawn == len(self.tasks)

    @property
    def must_go_on(self) -> bool:
        return self.is_out_of_range and self._drawn < len(self.tasks)

    def jobs(self) -> Iterator[Job]:
        while self._drawn < len(self.tasks) and (self.is_out_of_range or not self._is_decided):
            self._drawn += 1
            yield from self._jobs[self.tasks[self._drawn - 1]]

    def observe(self, batch: Sequence[Finished]) -> None:
        for position, episode in batch:
            task = self._task_at[position]
            self._values[task].append(self._value(episode) if episode.task == task else None)
        while not (self._is_decided or self.is_out_of_range) and self._counted < len(self.tasks):
            task = self.tasks[self._counted]
            if len(self._values[task]) < len(self._jobs[task]):
                return
            self._counted += 1
            if values := [value for value in self._values.pop(task) if value is not None]:
                self._add(np.array(self._baseline[task]), np.array(values))

    @property
    def record(self) -> EarlyStop | None:
        """Where the run stopped, or None if the sequential test does not apply."""
        if self.is_out_of_range or not self._counted:
            return None
        return EarlyStop(
            against=self._against,
            **self._rule._asdict(),
            is_decided=self._is_decided,
            tasks=self._counted,
            baseline_tasks=len(self._baseline),
            last_task=self.tasks[self._counted - 1],
        )

    def _add(self, before: Floats, after: Floats) -> None:
        if np.isnan(before).all() and np.isnan(after).all():
            return
        for sequence, ours, theirs in (
            (self._least, self._high, self._low),
            (self._most, self._low, self._high),
        ):
            old, new = (
                np.nan_to_num(before, nan=ours).mean(),
                np.nan_to_num(after, nan=theirs).mean(),
            )
            sequence.add(0.0 if abs(new - old) < ROUNDING * abs(old) else float(new - old))
        is_within = self._least.is_within_margin and self._most.is_within_margin
        self._is_decided = self._least.sign > 0 or self._most.sign < 0 or is_within

    def _value(self, episode: Episode) -> float | None:
        """NaN if the episode is unscored, and None if it has a score and lacks the metric."""
        reward, name = episode.total_reward, self._rule.metric
        if episode.status == "error" or reward is None or not math.isfinite(reward):
            return math.nan
        value = getattr(episode, name) if name in USUAL_METRICS else episode.outcomes.get(name)
        if value is None or not math.isfinite(value):
            return None
        is_allowed = (
            self._low <= value <= self._high if self._rule.reward_range else value in (0, 1)
        )
        if not (is_allowed or self.is_out_of_range):
            self.is_out_of_range = True
            bounds = "outside --reward-range" if self._rule.reward_range else "neither 0 nor 1"
            log.warning("a %s of %g is %s, so every task is run", name, value, bounds)
        return float(value)
