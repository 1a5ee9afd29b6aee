"""The run that `evaluate --against` compares with, checked before any model is called."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rollbook.analysis.comparison.arms import REWARD, USUAL_METRICS, Arm, choose_measures
from rollbook.analysis.comparison.settings import scoring_obstacle, source_changes, version_obstacle
from rollbook.analysis.estimates import is_binary
from rollbook.errors import InputError
from rollbook.records.run import STOPPED_EARLY, Run
from rollbook.results.comparison import compare_runs
from rollbook.rollout.loading import EnvSource
from rollbook.rollout.settings import RolloutSettings
from rollbook.runs.reporting import Comparison
from rollbook.runs.results import RunResult, locate_runs, named_run
from rollbook.runs.stopping import EarlyStopping, StoppingRule
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.reader import read_frame
from rollbook.store.runs import list_checkpoints, list_runs
from rollbook.store.selection import Selection
from rollbook.text import plural

log = logging.getLogger("rollbook")


@dataclass(frozen=True)
class Baseline:
    arm: Arm
    metric: str
    home: Home

    @classmethod
    def load(
        cls,
        against: str | RunResult,
        env: str,
        metric: str | None,
        home: Home,
    ) -> Self:
        """Load the baseline. If a label has runs on several environments, take its newest on
        `env`."""
        with Store(home) as store:
            [reference] = locate_runs([against], None)[1]
            own = [one for one in list_runs(store) if one.label == reference]
            same = [one for one in own if one.env == env and not one.parent_run_id]
            is_mixed = same and any(one.env != env for one in own)
            run = named_run(store, same[0].run_id if is_mixed else reference)
            run = [run, *list_checkpoints(store, run)][-1]
            arm = Arm(run, run.name, read_frame(store, Selection.for_metrics(run.run_id)))
        measure = choose_measures([arm], metric or REWARD, lower_is_better=False)[0]
        if measure.name in arm.frame.annotations:
            raise InputError(f"--metric: a new run has no annotation {metric!r}; choose another")
        if np.isnan(arm.measured(measure)).all():
            raise InputError(f"--against {run.name} has no {measure.name}: choose another --metric")
        return cls(arm, measure.name, home)

    @property
    def seeds(self) -> list[int]:
        seeds = self.arm.frame.seeds
        return [int(seed) for seed in np.unique(seeds[~np.isnan(seeds)])]

    def stopping_rule(self, margin: float | None, reward_range: object) -> StoppingRule:
        """Check the options of `--stop-early`. A metric that is not binary needs bounds, since a
        rare, large loss could otherwise overturn any verdict."""
        if margin is not None and not (isinstance(margin, int | float) and 0 < margin < math.inf):
            raise InputError(f"--margin is {margin!r}: give a difference above 0, such as 0.02")
        frame = self.arm.frame
        if self.metric not in (*USUAL_METRICS, *frame.outcomes):
            choices = ", ".join(
                [*USUAL_METRICS, *sorted(frame.outcomes.keys() - frame.annotations)]
            )
            raise InputError(f"--stop-early cannot decide on {self.metric}: use {choices}")
        values = self.arm.values(self.metric)
        least, most = float(np.nanmin(values)), float(np.nanmax(values))
        if reward_range is None:
            if not is_binary(values):
                raise InputError(
                    f"--stop-early needs --reward-range LOW,HIGH, the least and the most that "
                    f"{self.metric} can ever be, since it is not only 0 or 1. Without such bounds, "
                    "leave out --stop-early"
                )
            return StoppingRule(self.metric, margin, None)
        low, high = _parse_range(reward_range)
        if least < low or most > high:
            raise InputError(
                f"--reward-range is {low:g},{high:g}, and {self.arm.name} has a {self.metric} "
                f"from {least:g} to {most:g}: widen it"
            )
        return StoppingRule(self.metric, margin, (low, high))

    def early_stopping(
        self, rule: StoppingRule, run: Run, source: EnvSource, settings: RolloutSettings
    ) -> EarlyStopping:
        arm, frame = self.arm, self.arm.frame
        planned = run.model_copy(update={"params": source.params()})
        obstacle = version_obstacle(arm.run, planned)
        if obstacle := obstacle or scoring_obstacle(arm.run, planned, self.metric):
            raise InputError(
                f"--against {arm.name} can give no verdict, since {obstacle.reason}: evaluate "
                "the baseline again as this run is"
            )
        if source.dataset:
            tasks = dict(enumerate(problem.task for problem in source.dataset.dataset.problems))
        else:
            self._refuse_other_problems(run, source, settings)
            tasks = dict(zip(frame.seeds.tolist(), frame.tasks.tolist(), strict=True))
        jobs = list(settings.jobs())
        stopping = EarlyStopping(arm, rule, jobs, tasks.get)
        if not stopping.tasks:
            raise InputError(
                f"--against {arm.name} has a {self.metric} for none of these tasks, so nothing "
                "can be paired: give its dataset or its seeds"
            )
        if not stopping.has_every_task:
            log.warning(
                "%s lacks some of these tasks, so only the %s that it has can be run and compared",
                arm.name,
                plural(len(stopping.tasks), "task"),
            )
        return stopping

    def compare(self, result: RunResult, stopping: EarlyStopping | None) -> RunResult:
        run = result.run
        # Use the sequential test even if the run went to its end: a second test adds false alarms.
        if stopping and (record := stopping.record):
            looked = {STOPPED_EARLY: record.model_dump()}
            run = run.model_copy(update={"provenance": run.provenance | looked})
        with Store(self.home) as store:
            found = compare_runs(store, [self.arm.run, run], self.metric)
        return replace(result, comparison=Comparison(**vars(found), home=self.home))

    def _refuse_other_problems(
        self, run: Run, source: EnvSource, settings: RolloutSettings
    ) -> None:
        """A seed names the same problem only in the same environment, with the same settings."""
        ours = self.arm.run
        params = source.params() | settings.model_dump(exclude_none=True)
        changes = source_changes(ours, run.model_copy(update={"params": params}))
        if changes:
            raise InputError(
                f"--against {self.arm.name} ran other problems ({changes[0]}): give its settings"
            )


def _parse_range(given: Any) -> tuple[float, float]:
    with suppress(TypeError, ValueError):
        low, high = map(float, given.split(",") if isinstance(given, str) else given)
        if 0 < high - low < math.inf:
            return low, high
    raise InputError(f"--reward-range is {given!r}: give the least and the most, as in -1,1")
