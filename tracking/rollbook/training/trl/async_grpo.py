"""The rollouts of TRL's `AsyncGRPOTrainer`, which are generated and scored in a child process.

The trainer receives neither their rewards nor the groups that have no signal. So the child writes
each scored group to a file, and the trainer's process stores it once an update has consumed it.
"""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from rollbook.errors import RollbookError
from rollbook.records.episode import Episode
from rollbook.rollout.rewards.scorer import number_repeats
from rollbook.training.adapter import ROLLOUTS, Faults
from rollbook.training.trl.episodes import Converter, ModelCall, ScoredRollout, task_of

# The data loader reads ahead, so a group that it accepted may be trained on this much later.
_READ_AHEAD_VERSIONS = 2


class ScoredGroup(NamedTuple):
    group_id: int
    model_version: int
    episodes: list[Episode]


class AsyncRollouts:
    def __init__(self, trainer: Any, folder: Path) -> None:
        self._trainer, self._folder = trainer, folder
        self._waiting: list[ScoredGroup] = []

    def take(self, step: int, faults: Faults, *, is_last: bool = False) -> list[Episode]:
        """The groups that were trained on or dropped since the last call, as those of `step`."""
        for file in sorted(self._folder.glob("*.pickle")):
            found = pickle.loads(file.read_bytes())
            file.unlink()
            with faults.catching(ROLLOUTS):
                if isinstance(found, str):
                    raise RollbookError(found)
                self._waiting.append(found)
        trainer, episodes, waiting = self._trainer, [], []
        oldest = trainer.model_version - trainer.args.max_staleness - _READ_AHEAD_VERSIONS
        for group in self._waiting:
            is_trained = group.group_id in trainer._trained_groups
            is_dropped = group.group_id in trainer._dropped_groups or group.model_version < oldest
            if not (is_trained or is_dropped or is_last):
                waiting.append(group)
                continue
            for sample, episode in enumerate(group.episodes):
                episode.group, episode.sample = f"train-{step}-{group.group_id}", sample
                episode.metadata |= {"weight_version": group.model_version, "trained": is_trained}
                episodes.append(episode)
        self._waiting = waiting
        return episodes


@contextmanager
def following_worker(
    trainer: Any, converter: Converter, id_column: str | None
) -> Iterator[AsyncRollouts]:
    """Make the rollout worker that is started in the block report its groups."""
    worker = trainer.rollout_worker
    loop_class = worker._loop_cls
    with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
        worker._loop_cls = partial(_reporting_loop, loop_class, Path(folder), converter, id_column)
        try:
            yield AsyncRollouts(trainer, Path(folder))
        finally:
            worker._loop_cls = loop_class


def _reporting_loop(
    loop_class: Any, folder: Path, converter: Converter, id_column: str | None, **options: Any
) -> Any:
    """Runs in the child. TRL scores one group at a time: its rewards, and then its advantages."""
    loop = loop_class(**options)
    calculate_rewards, compute_advantages = loop._calculate_rewards, loop.compute_advantages
    generate_one, numbers, faults, rewards = loop.generate_one, count(), Faults(), None
    calls: dict[int, list[ModelCall]] = {}  # by the `id` of a completion; a group lacks them

    async def generate_and_keep(*arguments: Any, **options: Any) -> Any:
        rollout = await generate_one(*arguments, **options)
        with faults.catching("token counts"):
            calls[id(rollout.completion)] = list(map(_model_call, rollout.turns))
        return rollout

    async def calculate_and_keep(group: Any) -> Any:
        nonlocal rewards
        rewards = await calculate_rewards(group)
        return rewards

    def compute_and_report(group: Any) -> Any:
        advantages = compute_advantages(group)
        file = folder / f"{next(numbers):012}"
        with faults.catching(ROLLOUTS):
            rollouts = _scored_rollouts(loop, group, rewards, advantages, calls, id_column)
            episodes = list(map(converter.episode, rollouts))
            _write(file, ScoredGroup(group.group_id, group.model_version, episodes))
        if reason := faults.reasons.get(ROLLOUTS):  # the trainer's process must say so too
            with faults.catching(ROLLOUTS):
                _write(folder / "fault", reason)
        return advantages

    loop._calculate_rewards, loop.compute_advantages = calculate_and_keep, compute_and_report
    loop.generate_one = generate_and_keep
    return loop


def _model_call(turn: Any) -> ModelCall:
    written = turn.output_ids
    return ModelCall(len(turn.prompt_ids), len(written), written[-1] if len(written) else None)


def _write(file: Path, content: ScoredGroup | str) -> None:
    file.write_bytes(pickle.dumps(content))
    file.rename(file.with_suffix(".pickle"))  # only now is it read


def _scored_rollouts(
    loop: Any,
    group: Any,
    rewards: Any,
    advantages: Any,
    calls: dict[int, list[ModelCall]],
    id_column: str | None,
) -> Iterator[ScoredRollout]:
    columns = dict(zip(number_repeats(loop.reward_func_names), rewards.tolist(), strict=True))
    if all(reward is None for reward in group.rollout_rewards):
        columns.popitem()  # the last column is for a reward that `generate_one` returns
    has_environments = loop.environment_factories is not None
    row = {name: values[0] for name, values in group.reward_kwargs.items()}
    row["prompt"] = group.prompts[0]
    if has_environments and hasattr(loop.dataset, "__len__"):  # `reset` has added to the prompt
        row = loop.dataset[group.row_index]
    task = task_of(row, id_column, has_environments)
    for index, completion in enumerate(group.completions):
        yield ScoredRollout(
            task=task,
            row=row,
            prompt=group.prompts[index],
            completion=completion,
            calls=calls.pop(id(completion), ()),
            scores={name: values[index] for name, values in columns.items()},
            extras={},
            advantage=float(advantages[index]),
        )
