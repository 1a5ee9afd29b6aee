"""Evaluating against a baseline, and stopping as soon as the verdict is known."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rollbook.analysis.comparison.pairing import task_means
from rollbook.analysis.comparison.sequences import ConfidenceSequence
from rollbook.analysis.comparison.sides import USUAL_METRICS, Side
from rollbook.analysis.estimates import ROUNDING, is_binary
from rollbook.analysis.sampling import task_order
from rollbook.records.episode import Episode
from rollbook.records.run import EarlyStop
from rollbook.rollout.workers import Finished, Job


class EarlyStopping:
    """Hands out the baseline's tasks in a fixed random order, until the sequence has decided.

    Tasks count in the order drawn. Counted as they finish, quick episodes would come first, and
    failures are often the slow ones.
    """

    def __init__(
        self,
        baseline: Side,
        metric: str,
        margin: float | None,
        jobs: Sequence[Job],
        task_of: Callable[[int], str | None],
    ) -> None:
        values = baseline.values(metric)
        means = task_means(values, baseline.columns.tasks)
        self._baseline = dict(zip(means.names.tolist(), means.means.tolist(), strict=True))
        self._against, self._metric, self._margin = baseline.run.run_id, metric, margin
        self._is_flag = is_binary(values)
        self._sequence = ConfidenceSequence(float(np.ptp(means.means)))
        self._jobs: dict[str, list[Job]] = defaultdict(list)
        for job in jobs:
            if (task := task_of(job[1].seed)) is not None and task in self._baseline:
                self._jobs[task].append(job)
        self.tasks = sorted(self._jobs, key=task_order)
        self._task_at = {position: t for t, own in self._jobs.items() for position, _ in own}
        self._values: dict[str, list[float]] = defaultdict(list)
        self._counted, self._is_decided = 0, False
        self.is_complete = len(self._task_at) == len(jobs)
        """False if the run will lack some of its plan."""

    def jobs(self) -> Iterator[Job]:
        for task in self.tasks:
            if self._is_decided:
                self.is_complete = False
                return
            yield from self._jobs[task]

    def observe(self, batch: Sequence[Finished]) -> None:
        for position, episode in batch:
            task = self._task_at[position]
            self._values[task].append(self._value(episode) if episode.task == task else math.nan)
        while not self._is_decided and self._counted < len(self.tasks):
            task = self.tasks[self._counted]
            if len(self._values[task]) < len(self._jobs[task]):
                return
            self._counted += 1
            if known := [value for value in self._values.pop(task) if math.isfinite(value)]:
                self._add(self._baseline[task], known)

    @property
    def record(self) -> EarlyStop:
        return EarlyStop(
            against=self._against,
            metric=self._metric,
            margin=self._margin,
            is_decided=self._is_decided,
            tasks=self._counted,
            baseline_tasks=len(self._baseline),
            last_task=self.tasks[self._counted - 1],
        )

    def _add(self, before: float, values: list[float]) -> None:
        self._is_flag = self._is_flag and all(value in (0, 1) for value in values)
        gap = sum(values) / len(values) - before
        self._sequence.add(0.0 if abs(gap) < ROUNDING * abs(before) else gap)
        self._is_decided = self._sequence.is_decided(self._is_flag, self._margin)

    def _value(self, episode: Episode) -> float:
        name = self._metric
        value = getattr(episode, name) if name in USUAL_METRICS else episode.outcomes.get(name)
        return math.nan if value is None or episode.status == "error" else float(value)
