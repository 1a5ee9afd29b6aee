"""A Gymnasium environment as a Rollbook `Environment`."""

import copy
import inspect
import json
import re
from typing import Any

import gymnasium

from rollbook.errors import InputError, first_line
from rollbook.records.values import plain
from rollbook.rollout.adapters import reported_success
from rollbook.rollout.adapters.spaces import (
    describe_space,
    neutral_action,
    read_action,
    sample_action,
)
from rollbook.rollout.environment import Environment, Mode, Result, Start, Transition
from rollbook.rollout.policies.base import turn_seed

# From the first of these headings on, Gymnasium's docstrings address the programmer.
_FOR_PROGRAMMERS = re.compile(r"^#+ *(?:Arguments|Information|References|Version History)", re.M)


class GymEnvironment(Environment):
    """The model sees those keys of `info` that `reset` gave, such as an action mask. A key that
    only a step adds tells how the action was graded, and stays hidden."""

    def __init__(
        self, env: str | gymnasium.Env[Any, Any], /, show_info: bool = True, **arguments: Any
    ) -> None:
        """`arguments` go to `gymnasium.make`."""
        self._env = _make(env, arguments) if isinstance(env, str) else env
        self._shows_info = show_info
        self._shown_keys: list[str] = []
        self._info: dict[str, Any] = {}
        self._actions = self._env.action_space
        self._success: bool | None = None
        spec = self._env.spec
        self.version = spec.id if spec else type(self._env.unwrapped).__name__
        self.max_steps = (spec and spec.max_episode_steps) or self.max_steps
        self.goal = f"Earn as much reward as you can in the environment {self.version}."
        self.default_action = neutral_action(self._actions)
        self.policies = {"random": self._random_policy}  # type: ignore[misc]

    def reset(self, seed: int, scenario: str | None = None, difficulty: str | None = None) -> Start:
        self._success = None
        self._actions.seed(seed)  # some environments draw from it, for slips and opponents
        observation, self._info = self._env.reset(seed=seed)
        self._shown_keys = list(self._info) if self._shows_info else []
        return Start(observation)

    def step(self, action: Any) -> Transition:
        # A copy, or an environment that scales its action in place would change the default.
        observation, reward, terminated, truncated, info = self._env.step(copy.deepcopy(action))
        self._info, self._success = info, reported_success(info, otherwise=self._success)
        return Transition(
            observation, float(reward), done=bool(terminated), truncated=bool(truncated), info=info
        )

    def result(self) -> Result:
        return Result(success=self._success)

    def instructions(self, mode: Mode) -> str:
        # Only the docstring says what the numbers mean.
        manual = inspect.cleandoc(type(self._env.unwrapped).__doc__ or "")
        parts = [
            self.goal,
            _FOR_PROGRAMMERS.split(manual)[0].strip(),
            f"Each message is an observation: {describe_space(self._env.observation_space)}.",
            f'Answer with {{"action": ACTION}}, where ACTION is {describe_space(self._actions)}.',
        ]
        return "\n\n".join(filter(None, parts))

    def describe(self, observation: Any) -> str:
        text = super().describe(observation)
        info = {key: self._info[key] for key in self._shown_keys if key in self._info}
        return f"{text}\ninfo: {super().describe(info)}" if info else text

    def parse(self, completion: str) -> Any:
        return read_action(self._actions, completion)

    def close(self) -> None:
        self._env.close()

    def _random_policy(self, seed: int, sample: int, turn: int) -> str:
        return json.dumps(
            {"action": plain(sample_action(self._actions, turn_seed(seed, sample, turn)))}
        )


def _make(env_id: str, arguments: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    try:
        return gymnasium.make(env_id, **arguments)
    except gymnasium.error.DependencyNotInstalled as error:  # it says what to install
        raise InputError(f"--env gym:{env_id} could not be created: {first_line(error)}") from error
    except Exception as error:
        fix = "give a registered id, as in gym:CartPole-v1, or gym:module:ID if importing a module "
        fix += "registers it"
        if arguments and not isinstance(error, gymnasium.error.Error | ImportError):
            fix = "correct --env-arg"
        raise InputError(
            f"--env gym:{env_id} could not be created ({first_line(error)}): {fix}"
        ) from error
