"""Where a training stands, read cheaply enough to ask at every step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rollbook.analysis.summary import Summary, summarize
from rollbook.records.run import TRAINING, Metric, Run
from rollbook.store import training_columns
from rollbook.store.database import Store
from rollbook.store.reader import read_columns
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
    """Those of the trainer's own evaluation, which are in no figure."""

    def as_dict(self) -> dict[str, Any]:
        """The keys that `--json` prints."""
        _, value, step = self.reward or (None, None, None)
        return self._asdict() | {"reward": value, "reward_step": step}


def summarize_steps(store: Store, run: Run, first: int, last: int) -> Summary:
    """The summary of the rollouts that were trained on from step `first` to step `last`."""
    return summarize(
        read_columns(store, Selection([run.run_id], None, (first, last), True)), run.env_traits
    )


def read_progress(store: Store, run: Run) -> Progress:
    last = training_columns.read_last_step(store, run.run_id)
    reward = training_columns.read_latest(store, run.run_id, "reward")
    if reward is None and last is not None:
        value = summarize_steps(store, run, last, last).metrics["mean_total_reward"]
        reward = None if value is None else Metric("reward", value, last)
    checkpoints = list_checkpoints(store, run)
    rollouts, errors, eval_rollouts = training_columns.count_rollouts(store, run.run_id)
    return Progress(
        last_step=last,
        max_steps=planned_steps(run),
        reward=reward,
        checkpoint_steps=[checkpoint.checkpoint_step or 0 for checkpoint in checkpoints],
        held_out=held_out(run, checkpoints),
        rollouts=rollouts,
        errors=errors,
        eval_rollouts=eval_rollouts,
    )


def planned_steps(run: Run) -> int | None:
    """None also for the -1 that Transformers gives when it counts in epochs."""
    steps = run.params.get("max_steps")
    is_known = run.kind == TRAINING and isinstance(steps, int | float) and 1 <= steps < 10**18
    return int(steps) if is_known and steps else None


def overlaps_training(checkpoint: Run) -> bool:
    return checkpoint.params.get("held_out") is False


def held_out(parent: Run, checkpoints: Sequence[Run]) -> bool | None:
    """Whether the checkpoints' tasks were kept out of training; None if nothing says."""
    if any(map(overlaps_training, checkpoints)):
        return False
    return True if checkpoints and parent.kind == TRAINING else None
