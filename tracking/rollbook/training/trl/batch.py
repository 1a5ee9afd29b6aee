"""Converting a batch that TRL has scored to episodes, and naming their tasks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rollbook.records.episode import Episode, Turn
from rollbook.records.success import SuccessRule
from rollbook.records.values import plain, total
from rollbook.rollout.datasets.environment import extras_as_fields
from rollbook.rollout.datasets.rows import content_hash, row_hash, without_nulls
from rollbook.rollout.rewards.scorer import number_repeats
from rollbook.runs.success import SuccessInference
from rollbook.training.trl.inputs import EnvironmentReward
from rollbook.training.trl.internals import ScoredBatch, has_environments
from rollbook.training.trl.transcript import transcript_fields

Row = Mapping[str, Any]
_NOT_METADATA = ("prompt", "task_id", "image", "images")
_PROBLEM_COLUMNS = ("image", "images", "seed")


def find_environment(trainer: Any) -> EnvironmentReward | None:
    return next(
        (each for each in trainer.reward_funcs if isinstance(each, EnvironmentReward)), None
    )


def success_inference(trainer: Any) -> SuccessInference | None:
    """An environment says for itself what success is."""
    names, weights = trainer.reward_func_names, _floats(trainer.reward_weights.numpy())
    if not (environment := find_environment(trainer)):
        return SuccessInference((names[0], weights[0]) if len(names) == 1 else None)
    dataset = environment.source.dataset
    return SuccessInference(dataset.grader) if dataset else None


def problem_columns(trainer: Any, row: Row) -> list[str]:
    """The columns that define a row's problem, besides its prompt."""
    if not has_environments(trainer):
        return [name for name in _PROBLEM_COLUMNS if name in row]
    # An environment's `reset` gets every column. A held-out row may have more than training's.
    names = getattr(trainer.train_dataset, "column_names", None) or row
    return [name for name in names if name != "prompt"]


def task_of(row: Row, columns: Sequence[str], prompt: Any) -> str | None:
    """A dataset row's `task_id`, or else a hash of its prompt and of these columns."""
    if row.get("task_id") is not None:
        return str(row["task_id"])
    if without_nulls(plain(problem := {name: row.get(name) for name in columns}, content_hash)):
        return f"row-{row_hash(problem | {'prompt': row.get('prompt')})}"
    asked = {"prompt" if isinstance(prompt, str) else "messages": plain(prompt, content_hash)}
    return Episode(turns=[Turn(**asked)]).task if prompt else None


def as_episodes(trainer: Any, batch: ScoredBatch, rule: SuccessRule | None) -> list[Episode]:
    environment = find_environment(trainer)
    names, weights = (
        number_repeats(trainer.reward_func_names),
        _floats(trainer.reward_weights.numpy()),
    )
    episodes = []
    for index, scores in enumerate(batch.rewards):
        terms = {
            name: None if math.isnan(score) else weight * score
            for name, weight, score in zip(names, weights, _floats(scores), strict=True)
        }
        reward = total(terms.values())
        if environment:
            column = trainer.reward_funcs.index(environment)
            del terms[names[column]]  # the episode's steps already hold this reward, term by term
            episode = _weighted(environment.episodes[index], weights[column])
        else:
            episode = _row_episode(trainer, batch, index)
        episode.terms, episode.total_reward = episode.terms | terms, reward
        _add_extras(episode, batch, index)
        if rule:
            unweighted = dict(zip(names, _floats(scores), strict=True))
            episode.success = rule.holds(unweighted.get(rule.name or ""))
        episodes.append(episode)
    return episodes


def _floats(values: Any) -> list[float]:
    """Through their shortest decimal form, so that a float32 0.1 is stored as 0.1."""
    return [float(str(value)) for value in values]


def _weighted(episode: Episode, weight: float) -> Episode:
    if weight != 1:
        for step in episode.steps:
            step.reward = step.reward and step.reward * weight
            step.terms = {name: value and value * weight for name, value in step.terms.items()}
        episode.terminal_reward = episode.terminal_reward and episode.terminal_reward * weight
    return episode


def _row_episode(trainer: Any, batch: ScoredBatch, index: int) -> Episode:
    row = batch.rows[index]
    metadata = {name: value for name, value in row.items() if name not in _NOT_METADATA}
    # The batch's prompt ends with the first observation, if TRL's environment gave one.
    prompt = batch.prompts[index] if has_environments(trainer) else row["prompt"]
    task = task_of(row, problem_columns(trainer, row), prompt)
    return Episode(task=task, metadata=metadata, **transcript_fields(trainer, batch, index))


def _add_extras(episode: Episode, batch: ScoredBatch, index: int) -> None:
    extras = {
        name: plain(values[index])
        for name, values in batch.extras.items()
        if len(values) == len(batch.rows)
    }
    for name, value in extras_as_fields(extras).items():
        setattr(episode, name, getattr(episode, name) | value if isinstance(value, dict) else value)
