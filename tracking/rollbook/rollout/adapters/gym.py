"""A Gymnasium environment as a Rollbook `Environment`."""

import copy
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollbook.errors import InputError, first_line
from rollbook.records.values import plain
from rollbook.rollout.adapters import reported_success
from rollbook.rollout.environment import Environment, Mode, Result, Start, Transition, find_json
from rollbook.rollout.policies.base import turn_seed

# From the first of these headings on, Gymnasium's docstrings address the programmer.
_FOR_PROGRAMMERS = re.compile(r"^#+ *(?:Arguments|Information|References|Version History)", re.M)
Space = spaces.Space[Any]

_WRAPPING = re.compile(r"^(?:```\w*\n|[`*\s]*action[*\s]*[:=])", re.IGNORECASE)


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


def describe_space(space: Space) -> str:
    """The JSON values that stand for the space's members."""
    match space:
        case spaces.Discrete():
            return f"a whole number from {space.start} to {space.start + space.n - 1}"
        case spaces.Box():
            kind = "number" if space.dtype.kind == "f" else "whole number"
            return _describe_array(kind, space.low, space.high)
        case spaces.MultiDiscrete():
            return _describe_array("whole number", space.start, space.start + space.nvec - 1)
        case spaces.MultiBinary():
            zeros = np.zeros(space.shape, int)
            return _describe_array("whole number", zeros, zeros + 1)
        case spaces.Text():
            allowed = json.dumps("".join(sorted(space.character_set)), ensure_ascii=False)
            return f"a string of {space.min_length} to {space.max_length} characters from {allowed}"
        case spaces.Dict():
            fields = (f'"{name}": {describe_space(part)}' for name, part in space.items())
            return f"an object {{{'; '.join(fields)}}}"
        case spaces.Tuple():
            return f"a list [{'; '.join(map(describe_space, space.spaces))}]"
        case spaces.Sequence():
            return f"a list of any length, each item {describe_space(space.feature_space)}"
        case spaces.OneOf():
            pairs = (f"[{i}; {describe_space(part)}]" for i, part in enumerate(space.spaces))
            return f"one of the lists {' or '.join(pairs)}"
    return f"a member of {type(space).__name__}"


def _describe_array(kind: str, low: np.ndarray, high: np.ndarray) -> str:
    if low.ndim == 0:
        what = f"a {kind}"
    elif low.ndim == 1:
        what = f"a list of {low.size} {kind}{'' if low.size == 1 else 's'}"
    else:
        what = f"nested lists of {kind}s, of shape {low.shape},"
    return f"{what} from {_describe_bound(low)} to {_describe_bound(high)}"


def _describe_bound(bound: np.ndarray) -> str:
    if np.unique(bound).size == 1:
        return str(bound.flat[0])
    return " ".join(np.array2string(bound, separator=", ", formatter={"all": str}).split())


def neutral_action(space: Space) -> Any:
    """A fixed member of the space, as close to doing nothing as possible."""
    match space:
        case spaces.Discrete() | spaces.MultiDiscrete():
            return _member(space, plain(space.start))
        case spaces.Box():
            return np.asarray(np.clip(np.zeros_like(space.low), space.low, space.high))
        case spaces.MultiBinary():
            return np.zeros(space.shape, space.dtype)
        case spaces.Text():
            return min(space.character_set) * space.min_length
        case spaces.Dict():
            return {name: neutral_action(part) for name, part in space.items()}
        case spaces.Tuple():
            return tuple(map(neutral_action, space.spaces))
    return sample_action(space, 0)


def sample_action(space: Space, seed: int) -> Any:
    """A random member. The space's own generator, which threads would share, is left alone."""
    space = copy.deepcopy(space)
    space.seed(seed)
    return space.sample()


def read_action(space: Space, completion: str) -> Any:
    """The member of the space that a completion names, or None."""
    for value in _candidates(space, completion):
        with suppress(ValueError, TypeError, ArithmeticError):
            if space.contains(action := _member(space, value)):
                return action
    return None


def _candidates(space: Space, completion: str) -> Iterator[Any]:
    """Possible actions, best first. A lone number within prose is too ambiguous to count."""
    found = find_json(completion, dict)
    if found is not None and "action" in found:
        yield found["action"]
        yield found  # a Dict space can have a key of that name
        return
    bare = _WRAPPING.sub("", completion.strip()).strip("`* \r\n").removesuffix(".")
    with suppress(ValueError, RecursionError):
        yield json.loads(bare)
    if isinstance(space, spaces.Dict):
        yield found
    elif not isinstance(space, spaces.Text):
        yield find_json(completion, list)
    yield completion.strip()


def _member(space: Space, value: Any) -> Any:
    """A JSON value in the types that the space uses. Its bounds are not checked."""
    match space, value:
        case spaces.Discrete(), _:
            return int(_array(space, value))
        case spaces.Box() | spaces.MultiDiscrete() | spaces.MultiBinary(), _:
            return _array(space, value)
        case spaces.Dict(), dict() if value.keys() == space.keys():
            return {name: _member(part, value[name]) for name, part in space.items()}
        case spaces.Tuple(), list():
            return tuple(_member(*pair) for pair in zip(space.spaces, value, strict=True))
        case spaces.Sequence(), list():
            items = tuple(_member(space.feature_space, item) for item in value)
            return np.array(items) if space.stack else items
        case spaces.OneOf(), [int(index), item] if 0 <= index < len(space):
            return index, _member(space.spaces[index], item)
        case spaces.Dict() | spaces.Tuple() | spaces.Sequence() | spaces.OneOf(), _:
            raise ValueError("the value has another structure")
    return value


def _array(space: Space, value: Any) -> np.ndarray:
    given = np.asarray(value)
    if given.dtype.kind not in ("b" if space.dtype == bool else "") + "iuf":
        raise TypeError("these are not numbers")
    if given.size == 1 and given.ndim <= 1:  # 0.5 for [0.5], and the other way round
        given = given.reshape(space.shape or ())
    with np.errstate(all="ignore"):
        cast = given.astype(space.dtype)
    # A cast turns 1.5 into 1, 256 into 0 and 1e99 into infinity, all of which may be in bounds.
    if not (np.isfinite(cast) if cast.dtype.kind == "f" else cast == given).all():
        raise ValueError("the numbers do not fit the space's type")
    return cast
