"""What a policy is run on, as the user gave it: an environment or a dataset, and its tools."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from rollbook.errors import InputError
from rollbook.records.values import plain
from rollbook.redaction import redact_settings
from rollbook.rollout.datasets.dataset import DatasetOptions
from rollbook.rollout.datasets.environment import DatasetConfig
from rollbook.rollout.environment import Environment
from rollbook.rollout.references import is_named, qualified_name

ToolLike = str | Callable[..., Any]


@dataclass(frozen=True)
class EnvConfig:
    """It can be sent to another process, where `load_env` makes the environment from it."""

    env: "str | Environment | Callable[..., Environment] | DatasetConfig"
    env_args: dict[str, Any] = field(default_factory=dict)
    tools: tuple[ToolLike, ...] = ()
    timeout: float | None = None
    """For each call of a reward function."""
    saved: dict[str, Any] = field(default_factory=dict)
    """The options as `resume` stores them. One that cannot be stored is None."""

    @classmethod
    def from_options(
        cls,
        env: Any = None,
        env_args: Mapping[str, Any] | None = None,
        tools: ToolLike | Iterable[ToolLike] | None = None,
        timeout: float | None = None,
        **dataset_options: Any,
    ) -> Self:
        """With the option `dataset`, `env` is not used."""
        given = {name: value for name, value in dataset_options.items() if is_given(value)}
        arguments, saved = dict(env_args or {}), {}
        if "dataset" in given:
            if arguments:
                raise InputError("--env-arg is for an environment: leave it out with --dataset")
            env = DatasetConfig.from_options(**{"reward": None} | given)
            dataset = given["dataset"]
            saved = plain(given | {"dataset": None, "reward": None})
            saved["dataset"] = (
                os.fspath(dataset) if isinstance(dataset, str | os.PathLike) else None
            )
            if (references := _references(env.rewards.values())) is not None:
                saved["reward"] = dict(zip(env.rewards, references, strict=True))
        elif given:
            reading = given.keys() - {"reward", "weight", "success"}
            DatasetOptions.from_options({name: given[name] for name in reading})  # names a typo
            option = "--" + next(iter(given)).replace("_", "-")
            raise InputError(f"{option} is for a dataset: add --dataset, or leave it out")
        if arguments:
            is_plain = json.loads(json.dumps(plain(arguments))) == arguments
            is_safe = is_plain and redact_settings(arguments) == arguments
            saved["env_args"] = arguments if is_safe else None
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            tools = [] if tools is None else [tools]
        if functions := tuple(tools):
            saved["tools"] = _references(functions)
        return cls(env, arguments, functions, timeout, saved)


def is_given(value: Any) -> bool:
    """The command line passes every option, and a repeated one as a tuple or a dictionary."""
    return not (value is None or value is False or (type(value) in (tuple, dict) and not value))


def _references(functions: Iterable[Any]) -> list[str] | None:
    given = list(functions)
    if not all(map(is_named, given)):
        return None
    return [one if isinstance(one, str) else qualified_name(one) for one in given]
