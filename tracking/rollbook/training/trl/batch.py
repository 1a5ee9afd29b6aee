"""A batch that TRL has scored, as episodes."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.records.episode import Episode, Turn
from rollbook.records.values import plain, total
from rollbook.rollout.policies.base import flat_prompt
from rollbook.training.trl.inputs import EnvironmentReward

Row = Mapping[str, Any]
_NOT_METADATA = ("prompt", "task_id", "image", "images")
_BESIDE_THE_TEXT = ("image", "images", "seed")


@dataclass(frozen=True)
class ScoredBatch:
    """One process's rollouts, in step with one another."""

    rows: Sequence[Row]
    prompts: Sequence[Any]
    completions: Sequence[Any]
    completion_ids: Sequence[Sequence[int]]
    rewards: Any
    """An array with a column for each reward function, NaN where it gave None."""
    extras: Mapping[str, Sequence[Any]]
    """What reward functions passed to `log_extra`."""


def find_environment(trainer: Any) -> EnvironmentReward | None:
    return next(
        (each for each in trainer.reward_funcs if isinstance(each, EnvironmentReward)), None
    )


def problem_columns(trainer: Any, row: Row) -> list[str]:
    """The columns that set a row's problem, beside its prompt."""
    if not trainer.environment_factories:
        return [name for name in _BESIDE_THE_TEXT if name in row]
    # An environment's `reset` gets every column. A held-out row may have more than training's.
    names = getattr(trainer.train_dataset, "column_names", None) or row
    return [name for name in names if name != "prompt"]


def task_of(row: Row, columns: Sequence[str], prompt: Any) -> str | None:
    """A dataset row's `task_id`, or else a hash of its prompt and of these columns."""
    if row.get("task_id") is not None:
        return str(row["task_id"])
    if problem := _without_gaps(plain({name: row.get(name) for name in columns}, _content_hash)):
        problem["prompt"] = _without_gaps(plain(row.get("prompt"), _content_hash))
        return f"row-{_content_hash(json.dumps(problem, sort_keys=True).encode())}"
    return Episode(turns=[_asked(plain(prompt, _content_hash))]).task if prompt else None


def _content_hash(value: Any) -> str:
    """Of bytes or an image. The `repr` of an image has its address and not its pixels."""
    if hasattr(value, "convert"):  # by colour, since a palette's indices mean nothing alone
        value = repr(value.size).encode() + value.convert("RGBA").tobytes()
    content = value if isinstance(value, bytes) else ascii(value).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def _without_gaps(value: Any) -> Any:
    """A dataset fills in None for each key that only its other rows have."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item not in (None, [])}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value


def as_episodes(trainer: Any, batch: ScoredBatch) -> list[Episode]:
    environment = find_environment(trainer)
    names, weights = _distinct(trainer.reward_func_names), _numbers(trainer.reward_weights.numpy())
    episodes = []
    for index, scores in enumerate(batch.rewards):
        terms = {
            name: None if math.isnan(score) else weight * score
            for name, weight, score in zip(names, weights, _numbers(scores), strict=True)
        }
        paid = total(terms.values())
        if environment:
            column = trainer.reward_funcs.index(environment)
            del terms[names[column]]  # its steps say the same in more detail
            episode = _weighted(environment.played[index], weights[column])
        else:
            episode = _single_turn(trainer, batch, index)
        episode.terms, episode.total_reward = episode.terms | terms, paid
        for name, values in batch.extras.items():
            if len(values) == len(batch.rows):
                _note_extra(episode, name, plain(values[index]))
        episodes.append(episode)
    return episodes


def _numbers(values: Any) -> list[float]:
    """By their shortest digits, so that a 0.1 that went through 32 bits is 0.1 again."""
    return [float(str(value)) for value in values]


def _distinct(names: Sequence[str]) -> list[str]:
    """Two lambdas have one name."""
    counts = [names[: index + 1].count(name) for index, name in enumerate(names)]
    return [name if n == 1 else f"{name}_{n}" for name, n in zip(names, counts, strict=True)]


def _weighted(episode: Episode, weight: float) -> Episode:
    if weight != 1:
        for step in episode.steps:
            step.reward = step.reward and step.reward * weight
            step.terms = {name: value and value * weight for name, value in step.terms.items()}
        episode.terminal_reward = episode.terminal_reward and episode.terminal_reward * weight
    return episode


def _asked(prompt: Any) -> Turn:
    if isinstance(prompt, str):
        return Turn(prompt=prompt)
    messages = plain(prompt, unknown=lambda value: f"<{type(value).__name__}>")  # such as images
    return Turn(messages=messages, prompt=flat_prompt(messages))


def _single_turn(trainer: Any, batch: ScoredBatch, index: int) -> Episode:
    row, said, tokens = batch.rows[index], batch.completions[index], batch.completion_ids[index]
    metadata = {name: value for name, value in row.items() if name not in _NOT_METADATA}
    turn = _asked(batch.prompts[index])
    if isinstance(said, str):
        turn.completion = said
    else:
        answers = [message for message in said if message.get("role") == "assistant"]
        turn.completion = "\n".join(str(answer.get("content") or "") for answer in answers)
        turn.reasoning = (
            "\n".join(a.get("reasoning_content") or "" for a in answers).strip() or None
        )
        if len(said) > 1 or said[0].get("tool_calls"):
            metadata["completion_messages"] = said
    turn.output_tokens = len(tokens)
    turn.finish_reason = "stop" if tokens and tokens[-1] in trainer.eos_token_ids else "length"
    # The batch's prompt ends with the first observation, if TRL's environment gave one.
    prompt = batch.prompts[index] if trainer.environment_factories else row["prompt"]
    task = task_of(row, problem_columns(trainer, row), prompt)
    return Episode(task=task, turns=[turn], metadata=metadata)


def _note_extra(episode: Episode, name: str, value: Any) -> None:
    if not isinstance(value, bool | int | float | None):
        episode.metadata[name] = value
    elif name == "success":
        episode.success = None if value is None else bool(value)
    elif name == "score":
        episode.score = None if value is None else float(value)
    else:
        episode.outcomes[name] = float(value) if type(value) is int else value
