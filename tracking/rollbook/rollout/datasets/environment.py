"""The environment that poses a dataset's prompts, and grades each episode with its rewards."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from rollbook.errors import InputError
from rollbook.records.episode import Episode
from rollbook.records.success import SuccessRule
from rollbook.records.values import total
from rollbook.rollout.datasets.dataset import Dataset, DatasetOptions, stored_columns
from rollbook.rollout.environment import Environment, Result, Start, Transition
from rollbook.rollout.rewards.inputs import right_answer
from rollbook.rollout.rewards.scorer import (
    BUILT_IN,
    RewardLike,
    RewardsLike,
    Score,
    Scorer,
    name_rewards,
    weighted_terms,
)


@dataclass(frozen=True)
class DatasetConfig:
    """A dataset that has been read, and how to grade it. It can be sent to another process."""

    dataset: Dataset
    rewards: dict[str, RewardLike]
    weights: dict[str, float] = field(default_factory=dict)
    success: str | None = None
    """As for `--success`."""

    @classmethod
    def from_options(
        cls,
        dataset: Any,
        reward: RewardsLike | None,
        weight: Mapping[str, Any] | None = None,
        success: str | None = None,
        **options: Any,
    ) -> Self:
        if not (rewards := {} if reward is None else name_rewards(reward)):
            raise InputError(
                f"--dataset needs --reward: give {', '.join(BUILT_IN)} or module:function"
            )
        weights = checked_weights(weight or {}, rewards)
        problems = Dataset.read(dataset, DatasetOptions.from_options(options))
        config = cls(problems, rewards, weights, success)
        config.success_rule()
        return config

    def success_rule(self) -> SuccessRule | None:
        """None unless the user gave one."""
        return None if self.success is None else SuccessRule.check(self.success, self.rewards)

    @property
    def grader(self) -> tuple[str, float] | None:
        """The name and weight of the only reward, or else of the only built-in one."""
        built_in = [name for name, given in self.rewards.items() if given in tuple(BUILT_IN)]
        names = list(self.rewards) if len(self.rewards) == 1 else built_in
        return (names[0], self.weights.get(names[0], 1.0)) if len(names) == 1 else None

    def params(self, scorer: Scorer) -> dict[str, Any]:
        dataset = self.dataset
        terms = [
            f"{self.weights[name]:g} * {name}" if name in self.weights else name
            for name in self.rewards
        ]
        return {
            "dataset": dataset.name,
            "dataset_hash": dataset.content_hash,
            **dataset.options.model_dump(exclude_defaults=True),
            **({} if isinstance(dataset.problems[0].prompt, str) else {"chat": True}),
            "rewards": " + ".join(terms),
            **({"success": rule} if (rule := self._try_out(scorer)) else {}),
        }

    def _try_out(self, scorer: Scorer) -> str | None:
        """Refuse rewards that cannot grade this dataset. Return what counts as success."""
        dataset = self.dataset
        scores = scorer.try_out(dataset.reward_input(dataset.problems[dataset.seeds[0]]))
        if built_in := [one for one in self.rewards.values() if one in tuple(BUILT_IN)]:
            for problem in map(dataset.problems.__getitem__, dataset.seeds):
                answer = right_answer(dataset.reward_input(problem))["answer"]
                if answer is None or not str(answer).strip():
                    raise InputError(
                        f"{problem.place} has no answer, which --reward {built_in[0]} needs: "
                        "fill it in, or remove the row"
                    )
        for name, score in scores.items():
            if self.success is None and "success" in score.extras:
                return f"{name} returns success"
        return str(rule) if (rule := self.success_rule()) else None


class DatasetEnvironment(Environment):
    """The loop shows its observation as the prompt, and passes the finished episode to `step`."""

    _is_dataset = True

    def __init__(self, config: DatasetConfig, scorer: Scorer) -> None:
        self._config, self._scorer = config, scorer
        self.version = config.dataset.content_hash

    def reset(self, seed: int, scenario: str | None = None, difficulty: str | None = None) -> Start:
        dataset = self._config.dataset
        if seed >= len(dataset.problems):
            raise InputError(f"{dataset.name} has no row {seed}: it has {len(dataset.problems):,}")
        self._problem = dataset.problems[seed]
        self._input = dataset.reward_input(self._problem)
        self._scores: dict[str, Score] = {}
        return Start(self._input.prompt, task=self._problem.task)

    def step(self, action: Episode) -> Transition:
        self._scores = self._scorer.score(self._input.with_replies_of(action))
        terms = weighted_terms(self._scores, self._config.weights)
        return Transition(None, total(terms.values()), terms, done=True)

    def result(self) -> Result:
        extras: dict[str, Any] = {}
        for reward, score in self._scores.items():
            for name, value in score.extras.items():
                extras[f"{reward}_{name}" if name in extras else name] = value
        fields = extras_as_fields(extras)
        if rule := self._config.success_rule():
            named = self._scores.get(rule.name or "")
            fields["success"] = rule.holds(named.reward if named else None)
        prompt_column = self._config.dataset.options.prompt_column
        fields["metadata"] |= stored_columns(self._problem.row, prompt_column)
        return Result(**fields)


def extras_as_fields(extras: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of an episode that keep what a reward function reports beside its reward."""
    fields: dict[str, Any] = {"outcomes": {}, "metadata": {}}
    for name, value in extras.items():
        if not isinstance(value, bool | int | float | None):
            fields["metadata"][name] = value
        elif name in ("success", "score"):
            fields[name] = None if value is None else (bool if name == "success" else float)(value)
        else:
            fields["outcomes"][name] = float(value) if type(value) is int else value
    return fields


def checked_weights(given: Mapping[str, Any], rewards: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(given, Mapping):
        raise InputError("weight takes a dictionary from each reward's name to its weight")
    for name, weight in given.items():
        if name not in rewards:
            raise InputError(f"--weight: there is no reward {name!r}; use {' or '.join(rewards)}")
        if not (isinstance(weight, int | float) and math.isfinite(weight)):
            raise InputError(f"--weight {name} is {weight!r}: give a number")
    return {name: float(weight) for name, weight in given.items()}
