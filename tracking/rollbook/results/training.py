"""A training's progress, its best checkpoint, and the data behind its tables and charts."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollbook.analysis import curves
from rollbook.analysis.checkpoints import BeforeAfter, BestCheckpoint, best_checkpoint, compare_ends
from rollbook.analysis.comparison.arms import Arm, find_obstacle, name_arms
from rollbook.analysis.comparison.matching import match_tasks
from rollbook.analysis.curves import (
    ByStep,
    Outcomes,
    RunEpisodes,
    StepRow,
    StepTable,
    find_outcomes,
)
from rollbook.analysis.diagnosis import Diagnosis, Unchecked
from rollbook.analysis.scan import Scan
from rollbook.analysis.summary import (
    MEAN_REWARD,
    step_metrics,
)
from rollbook.errors import InputError
from rollbook.records.run import (
    EVAL_SPLIT,
    TRAINING,
    Metric,
    Run,
    held_out,
    planned_steps,
)
from rollbook.results.diagnosis import diagnose_run, scan_runs
from rollbook.store import reader, runs
from rollbook.store.database import Store
from rollbook.store.run_store import read_plan
from rollbook.store.runs import list_checkpoints
from rollbook.store.search import read_first_prompts
from rollbook.store.selection import Selection

MAX_SCANNED = 300_000_000
"""The most characters of model output to scan, so that a training's end is not delayed."""


@dataclass(frozen=True, eq=False)
class Training:
    """A training run, or a checkpoint series."""

    store: Store
    run: Run
    max_scanned: float = MAX_SCANNED

    @cached_property
    def log(self) -> ByStep:
        """What the trainer logged at each update."""
        return curves.logged_updates(self._metrics)

    @cached_property
    def rollouts(self) -> RunEpisodes:
        return read_run(self.store, self.run)

    @cached_property
    def children(self) -> list[Run]:
        return runs.list_checkpoints(self.store, self.run)

    @cached_property
    def checkpoints(self) -> list[RunEpisodes]:
        """The finished checkpoints. A partial evaluation would be mistaken for a whole one."""
        finished = [child for child in self.children if child.status == "finished"]
        return [read_run(self.store, child) for child in finished]

    @cached_property
    def outcomes(self) -> Outcomes:
        return find_outcomes([self.rollouts, *self.checkpoints])

    @cached_property
    def components(self) -> StepTable:
        imported = curves.by_step(self._metrics, "reward_components/")
        return curves.rollout_table(self.rollouts, self.outcomes, self.log, imported)

    @cached_property
    def windows(self) -> list[tuple[list[StepRow], StepRow]]:
        return curves.windows(self.components, self.rollouts, self.outcomes)

    @cached_property
    def evaluations(self) -> StepTable:
        imported = curves.by_step(self._metrics, "checkpoint_evals/")
        return curves.checkpoint_table(self.checkpoints, self.rollouts, self.outcomes, imported)

    @cached_property
    def before_after(self) -> BeforeAfter | None:
        if len(self.checkpoints) < 2:
            return None
        read_prompts = partial(read_first_prompts, self.store)
        return compare_ends(read_prompts, self.checkpoints[0], self.checkpoints[-1], self.outcomes)

    @cached_property
    def scan(self) -> Scan:
        return scan_runs(self.store, [self.run], self.max_scanned)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """The training's diagnosis, with its best checkpoint if any was evaluated."""
        found = diagnose_run(self.store, self.run, self.scan)
        if not self.children:
            return found
        try:
            best = read_best_checkpoint(self.store, self.run)
        except InputError as error:
            limit = Unchecked(kinds=(), reason=f"No checkpoint can be called the best: {error}.")
            return found.model_copy(update={"not_checked": (*found.not_checked, limit)})
        return found.model_copy(update={"best_checkpoint": best})

    @property
    def held_out(self) -> bool | None:
        return held_out(self.run, self.children)

    @cached_property
    def last_step(self) -> int:
        own = reader.read_last_step(self.store, self.run.run_id) or 0
        return max([own, *(child.checkpoint_step or 0 for child in self.children)])

    def fraction_done(self, step: int) -> float | None:
        if planned := planned_steps(self.run):
            return step / planned
        # An imported training that stopped early has no planned steps, but may give its fraction.
        imported = self._imported_fractions.get(step, {}).get("")
        if imported is not None:
            return imported
        return step / self.last_step if self.last_step else None

    @cached_property
    def _imported_fractions(self) -> ByStep:
        return curves.by_step(self._metrics, "checkpoint_evals/fraction_done")

    @cached_property
    def _metrics(self) -> list[Metric]:
        return runs.read_metrics(self.store, self.run.run_id)


class Progress(NamedTuple):
    last_step: int | None
    max_steps: int | None
    reward: Metric | None
    """The latest mean reward, with its step: as the trainer logged it, or else of the rollouts."""
    checkpoint_steps: list[int]
    held_out: bool | None
    rollouts: int
    errors: int
    eval_rollouts: int
    """The number of rollouts in the trainer's own evaluation, which no metric includes."""

    def as_dict(self) -> dict[str, Any]:
        """The keys that `--json` prints."""
        _, value, step = self.reward or (None, None, None)
        return self._asdict() | {"reward": value, "reward_step": step}


def read_step_metrics(store: Store, run: Run, first: int, last: int) -> dict[str, float]:
    """The metrics of the rollouts that were trained on from step `first` to step `last`."""
    selection = replace(Selection.for_metrics(run.run_id), train_steps=(first, last))
    return step_metrics(reader.read_frame(store, selection), run.env_traits)


def read_progress(store: Store, run: Run) -> Progress:
    last = reader.read_last_step(store, run.run_id)
    reward = reader.read_latest_metric(store, run.run_id, "reward")
    if reward is None and last is not None:
        value = read_step_metrics(store, run, last, last).get(MEAN_REWARD)
        reward = None if value is None else Metric("reward", value, last)
    checkpoints = list_checkpoints(store, run)
    trained = Selection.for_metrics(run.run_id)
    evaluated = Selection([run.run_id], splits=[EVAL_SPLIT] if run.kind == TRAINING else [])
    return Progress(
        last_step=last,
        max_steps=planned_steps(run),
        reward=reward,
        checkpoint_steps=[checkpoint.checkpoint_step or 0 for checkpoint in checkpoints],
        held_out=held_out(run, checkpoints),
        rollouts=reader.count_episodes(store, trained),
        errors=reader.count_episodes(store, replace(trained, statuses=["error"])),
        eval_rollouts=reader.count_episodes(store, evaluated),
    )


def read_run(store: Store, run: Run) -> RunEpisodes:
    selection = Selection.for_metrics(run.run_id)
    frame = reader.read_frame(store, selection)
    names = list(run.env_traits.outcomes)
    if frame.outcomes.keys() - names - frame.annotations:
        names += reader.read_outcome_names(store, replace(selection, statuses=["ok", "truncated"]))
    names += sorted(frame.annotations)
    own = frame.env_reward
    cumulative = replace(frame, reward=np.where(np.isnan(own), frame.reward, own))
    return RunEpisodes(run, cumulative, frame.reward, names)


def read_best_checkpoint(store: Store, parent: Run) -> BestCheckpoint:
    """Choose among the finished evaluations, or raise an `InputError` that says why none is
    best."""
    if not (done := [one for one in list_checkpoints(store, parent) if one.status == "finished"]):
        raise InputError(
            f"{parent.name} has no evaluated checkpoints to choose from: "
            "'rollbook evaluate --checkpoint-step' evaluates one"
        )
    arms = read_matched(store, done)
    best = best_checkpoint([(arm.run, arm.frame) for arm in arms])
    check_comparable(arms, best.metric)
    [run] = (one for one in done if one.run_id == best.run_id)
    weights = run.checkpoint_path or _local_weights(store, run)
    is_gone = bool(weights and "://" not in weights and not _has_files(Path(weights)))
    return best.model_copy(update={"weights": weights, "weights_gone": is_gone})


def _local_weights(store: Store, run: Run) -> str | None:
    """The folder of an `hf:` policy, unless its name could be a model's on the Hub."""
    if not (run.policy or "").startswith("hf:"):
        return None
    name, plan = str(run.policy).removeprefix("hf:"), read_plan(store, run.run_id) or {}
    path = Path(plan.get("directory") or "", os.path.expanduser(name))  # noqa: PTH111
    is_path = name.count("/") > 1 or name.startswith(("/", ".", "~"))
    is_here = os.path.isdir(path.parent if "/" in name else path)  # noqa: PTH112
    return str(path) if is_path or is_here else None


def _has_files(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file() or any(path.iterdir())
    return False


def read_matched(store: Store, evaluations: Sequence[Run]) -> list[Arm]:
    """Read evaluations as arms, with their tasks matched to the first one's task ids."""
    frames = (reader.read_frame(store, Selection.for_metrics(one.run_id)) for one in evaluations)
    first, *others = name_arms(list(zip(evaluations, frames, strict=True)))
    read_prompts = partial(read_first_prompts, store)
    return [first, *(match_tasks(read_prompts, first, arm) for arm in others)]


def check_comparable(arms: Sequence[Arm], metric: str) -> None:
    for arm in arms[1:]:
        if obstacle := find_obstacle(arms[0], arm, metric):
            names = f"{arms[0].name} and {arm.name}"
            raise InputError(f"{names} cannot be compared, since {obstacle.reason}. {obstacle.fix}")
