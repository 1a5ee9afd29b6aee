"""A training's progress, which is cheap enough to read at every step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rollbook.analysis.summary import (
    MEAN_REWARD,
    SCORED_REWARD,
    SCORED_SUCCESS,
    SUCCESS_RATE,
    UNSCORED_COUNT,
    UNSCORED_RATE,
    summarize,
)
from rollbook.records.frame import Frame
from rollbook.records.run import EVAL_SPLIT, TRAINING, EnvTraits, Metric, Run
from rollbook.store import reader
from rollbook.store.database import Store
from rollbook.store.runs import list_checkpoints
from rollbook.store.selection import Selection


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
    """Those of the trainer's own evaluation, which no metric includes."""

    def as_dict(self) -> dict[str, Any]:
        """The keys that `--json` prints."""
        _, value, step = self.reward or (None, None, None)
        return self._asdict() | {"reward": value, "reward_step": step}


def read_step_metrics(store: Store, run: Run, first: int, last: int) -> dict[str, float]:
    """The metrics of the rollouts that were trained on from step `first` to step `last`."""
    selection = replace(Selection.for_metrics(run.run_id), train_steps=(first, last))
    return step_metrics(reader.read_frame(store, selection), run.env_traits)


def step_metrics(columns: Frame, traits: EnvTraits) -> dict[str, float]:
    """As in a trainer's log, the means are of the scored rollouts. The rest are `unscored_rate`."""
    summary = summarize(columns, traits, every_k=False)
    metrics = summary.metrics
    if unscored := summary.count(UNSCORED_COUNT):
        metrics[MEAN_REWARD] = metrics.pop(SCORED_REWARD)
        metrics[SUCCESS_RATE] = metrics.pop(SCORED_SUCCESS)
    if count := summary.count("episode_count"):
        metrics[UNSCORED_RATE] = unscored / count
    return {name: value for name, value in metrics.items() if value is not None}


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


def planned_steps(run: Run) -> int | None:
    """None also for the -1 that Transformers gives when it counts in epochs."""
    steps = run.params.get("max_steps")
    is_known = run.kind == TRAINING and isinstance(steps, int | float) and 1 <= steps < 10**18
    return int(steps) if is_known and steps else None


def overlaps_training(checkpoint: Run) -> bool:
    return checkpoint.params.get("held_out") is False


def held_out(parent: Run, checkpoints: Sequence[Run]) -> bool | None:
    """Whether the checkpoints' tasks were kept out of training; None if that is unknown."""
    if any(map(overlaps_training, checkpoints)):
        return False
    return True if checkpoints and parent.kind == TRAINING else None
