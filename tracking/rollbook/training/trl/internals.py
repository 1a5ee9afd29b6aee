"""Every use of a private part of `GRPOTrainer`. None of them has a public equivalent."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple


class ScoredBatch(NamedTuple):
    """One process's rollouts. Each field has an item for each rollout."""

    rows: Sequence[Mapping[str, Any]]
    prompts: Sequence[Any]
    completions: Sequence[Any]
    prompt_ids: Sequence[Sequence[int]]
    completion_ids: Sequence[Sequence[int]]
    masks: Sequence[Sequence[int]] | None
    """1 for each of the `completion_ids` that the model generated. None if it generated all."""
    rewards: Any
    """An array with a column for each reward function, NaN where it returned None."""
    extras: Mapping[str, Sequence[Any]]
    """What reward functions passed to `log_extra`, by column."""


def is_grpo_trainer(trainer: object) -> bool:
    return not isinstance(trainer, type) and hasattr(trainer, "_calculate_rewards")


def on_scored_batch(trainer: Any, callback: Callable[[ScoredBatch], None]) -> None:
    """No `TrainerCallback` event sees the rewards of single rollouts."""
    generate, calculate = trainer._generate, trainer._calculate_rewards
    generated: list[Any] = []

    def generate_and_keep(prompts: Any) -> Any:
        output = generate(prompts)
        generated[:] = output[:3]  # the prompts' tokens, the completions', and their masks
        return output

    def calculate_and_report(rows: Any, prompts: Any, completions: Any, tokens: Any) -> Any:
        rewards = calculate(rows, prompts, completions, tokens)  # of all processes
        first = trainer.accelerator.process_index * len(prompts)
        own = rewards[first : first + len(prompts)].cpu().numpy()
        prompt_ids, _, masks = generated
        extras = trainer._pending_extra_logs
        callback(ScoredBatch(rows, prompts, completions, prompt_ids, tokens, masks, own, extras))
        return rewards

    trainer._generate, trainer._calculate_rewards = generate_and_keep, calculate_and_report


def calling_trainer(reward_kwargs: Mapping[str, Any]) -> Any:
    """The trainer that called a reward function, or None. `log_extra` is one of its methods."""
    return getattr(reward_kwargs.get("log_extra"), "__self__", None)


def save_without_pushing(trainer: Any, path: Path) -> None:
    trainer.save_model(str(path), _internal_call=True)


@contextmanager
def discarding_logs(trainer: Any) -> Iterator[None]:
    """Keep what happens in the block out of the trainer's next log entry."""
    pending = trainer._metrics, trainer._logs
    trainer._metrics, trainer._logs = copy.deepcopy(pending)
    try:
        yield
    finally:
        trainer._metrics, trainer._logs = pending
