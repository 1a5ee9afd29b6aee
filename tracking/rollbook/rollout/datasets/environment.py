"""The environment that poses a dataset's prompts, and grades each episode with its rewards."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, Self

from rollbook.errors import InputError
from rollbook.records.episode import Episode, Step
from rollbook.records.run import SuccessRule
from rollbook.records.values import total
from rollbook.rollout.datasets.dataset import Dataset, DatasetOptions, Problem, stored_columns
from rollbook.rollout.environment import Environment, Result, Start, Transition
from rollbook.rollout.rewards.builtin import flat_answers, is_prose
from rollbook.rollout.rewards.inputs import RewardInput, answer_column_hint, right_answer
from rollbook.rollout.rewards.scorer import (
    BUILT_IN,
    RewardError,
    RewardLike,
    RewardsLike,
    Score,
    Scorer,
    name_rewards,
    weighted_terms,
)
from rollbook.rollout.user_code import describe_failure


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


class Grader:
    """Gives a dataset's finished episodes their rewards. Any thread may call it."""

    def __init__(self, config: DatasetConfig, scorer: Scorer) -> None:
        self.config, self.scorer = config, scorer
        self._rule = config.success_rule()

    @cached_property
    def params(self) -> dict[str, Any]:
        """What a run records of the dataset. Rewards that cannot grade it are refused first."""
        config, dataset = self.config, self.config.dataset
        terms = [
            f"{config.weights[name]:g} * {name}" if name in config.weights else name
            for name in config.rewards
        ]
        for index, function in enumerate(self.scorer.functions):
            if function.judge:  # so that runs with different judges are not compared or mixed
                terms[index] += f" ({function.judge.scorer})"
        found = {
            "chat": None if isinstance(dataset.problems[0].prompt, str) else True,
            "first_choice": dataset.first_choice,
            "rewards": " + ".join(terms),
            "success": self._try_out(),
        }
        return {
            "dataset": dataset.name,
            "dataset_hash": dataset.content_hash,
            **dataset.options.model_dump(exclude_defaults=True),
            **{name: value for name, value in found.items() if value is not None},
        }

    def grade(self, seed: int, episodes: Sequence[Episode]) -> list[Episode]:
        """Copies of some samples of one problem, with their rewards. Errors stay as they are."""
        dataset, graded = self.config.dataset, list(episodes)
        if indices := [n for n, episode in enumerate(episodes) if episode.status != "error"]:
            given = dataset.reward_input(dataset.problems[seed])
            group = [given.with_replies_of(episodes[index]) for index in indices]
            for index, scores in zip(indices, self.scorer.score(group), strict=True):
                fields = self._graded_fields(episodes[index], scores)
                graded[index] = episodes[index].model_copy(update=fields)
        return graded

    def grade_batch(self, seeds: Sequence[int], episodes: Sequence[Episode]) -> list[Episode]:
        """A trainer's batch, in which the samples of a problem follow one another."""
        pairs = zip(seeds, episodes, strict=True)
        groups = [list(group) for _, group in groupby(pairs, key=itemgetter(0))]
        if not self.scorer.takes_groups:
            groups = [[pair] for group in groups for pair in group]
        with ThreadPoolExecutor(thread_name_prefix="rollbook-reward") as pool:
            graded = pool.map(lambda own: self.grade(own[0][0], [one for _, one in own]), groups)
            return list(chain.from_iterable(graded))

    def _graded_fields(
        self, episode: Episode, scores: dict[str, Score] | RewardError
    ) -> dict[str, Any]:
        if isinstance(scores, RewardError):
            return {"status": "error", "error": describe_failure(scores)}
        extras: dict[str, Any] = {}
        for reward, score in scores.items():
            for name, value in score.extras.items():
                extras[f"{reward}_{name}" if name in extras else name] = value
        fields = extras_as_fields(extras)
        if self._rule:
            named = scores.get(self._rule.name or "")
            fields["success"] = self._rule.holds(named.reward if named else None)
        terms = weighted_terms(scores, self.config.weights)
        last_turn = len(episode.turns) - 1
        step = Step(
            turn=last_turn,
            action_label="answer",
            reward=total(terms.values()),
            terms=terms,
            done=True,
        )
        steps = [*episode.steps, step]
        return fields | {
            "metadata": fields["metadata"] | episode.metadata,
            "steps": steps,
            "total_reward": total(step.reward for step in steps),
        }

    def _try_out(self) -> str | None:
        """Refuse rewards that cannot grade this dataset. Return what counts as success."""
        config, dataset = self.config, self.config.dataset
        built_in = [str(one) for one in config.rewards.values() if one in tuple(BUILT_IN)]
        example = dataset.reward_input(dataset.problems[dataset.seeds[0]])
        if built_in and right_answer(example):
            answers = [self._answers(dataset.problems[seed], built_in[0]) for seed in dataset.seeds]
            if (
                "math" in built_in
                and sum(all(map(is_prose, own)) for own in answers) > len(answers) / 2
            ):
                raise InputError(
                    f"most answers of {dataset.name} are prose with no \\boxed{{}} or ####, so "
                    f"--reward math would have to guess at their results: "
                    f"{answer_column_hint(example.row)}"
                )
        for name, score in self.scorer.try_out(example).items():
            if config.success is None and "success" in score.extras:
                return f"{name} returns success"
        return str(self._rule) if self._rule else None

    def _answers(self, problem: Problem, reward: str) -> list[Any]:
        column, row = self.config.dataset.options.answer_column, problem.row
        try:
            answers = flat_answers(RewardInput([], row, answer_column=column))
        except ValueError as error:
            raise InputError(
                f"{problem.place}: its answer is {error}, which --reward {reward} cannot read: "
                "give a reward function, or another --answer-column"
            ) from None
        if not answers:
            raise InputError(
                f"{problem.place} has no answer, which --reward {reward} needs: fill it in, "
                f"remove the row, or {answer_column_hint(row)}"
            )
        return answers


class DatasetEnvironment(Environment):
    """Its observation is the prompt's messages. It has no steps: `grader` scores each episode."""

    _is_dataset = True

    def __init__(self, grader: Grader) -> None:
        self.grader, self.dataset = grader, grader.config.dataset
        self.version = self.dataset.content_hash

    def reset(self, seed: int, scenario: str | None = None, difficulty: str | None = None) -> Start:
        self._problem = self.dataset.problem(seed)
        return Start(self.dataset.reward_input(self._problem).prompt, task=self._problem.task)

    def step(self, action: Any) -> Transition:
        raise NotImplementedError("a dataset's episode is graded when it has ended")

    def result(self) -> Result:
        return Result(
            metadata=stored_columns(self._problem.row, self.dataset.options.prompt_column)
        )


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
