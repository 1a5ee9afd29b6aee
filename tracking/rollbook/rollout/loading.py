"""Loading what the user named: an environment or a dataset with its tools, and a policy."""

import json
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

from rollbook.errors import InputError, RollbookError, first_line, refuse_options, require_extra
from rollbook.records.run import EnvTraits, RewardVersion
from rollbook.records.values import plain
from rollbook.redaction import Secret, redact, redact_settings, secrets_in, secrets_in_settings
from rollbook.rollout.concurrency import MAX_WORKERS, TimeLimit, default_workers
from rollbook.rollout.datasets.dataset import DatasetOptions
from rollbook.rollout.datasets.environment import DatasetConfig, DatasetEnvironment, Grader
from rollbook.rollout.environment import Environment
from rollbook.rollout.fingerprint import code_hash
from rollbook.rollout.policies.base import Policy
from rollbook.rollout.policies.function import FunctionPolicy
from rollbook.rollout.rewards.judge import JudgeReward
from rollbook.rollout.rewards.scorer import JUDGE, Scorer
from rollbook.rollout.settings import RolloutSettings, check_limits
from rollbook.rollout.tools import Tool, as_tool, load_tools
from rollbook.rollout.user_code import (
    allow_imports_from,
    is_named,
    load_callable,
    normalize_reference,
    qualified_name,
)

ToolLike = str | Callable[..., Any]
ENTRY_POINT_GROUP = "rollbook.environments"
_MOST_TO_CLOSE = 32
_JUDGE_OPTIONS = ("judge", "question", "judge_base_url", "judge_sampling")

PolicyLike = str | Callable[..., str]


@dataclass(frozen=True)
class EnvConfig:
    """It can be sent to another process, where `load_env` makes the environment from it."""

    env: "str | Environment | Callable[..., Environment] | DatasetConfig"
    env_args: dict[str, Any] = field(default_factory=dict)
    tools: tuple[ToolLike, ...] = ()
    timeout: float | None = None
    """For each call of a reward function or a tool."""
    workers: int | None = None
    saved: dict[str, Any] = field(default_factory=dict)
    """The options as `resume` stores them. One that cannot be stored is None."""

    @classmethod
    def from_options(
        cls,
        env: Any = None,
        env_args: Mapping[str, Any] | None = None,
        tools: ToolLike | Iterable[ToolLike] | None = None,
        timeout: float | None = None,
        workers: int | None = None,
        **dataset_options: Any,
    ) -> Self:
        """With the option `dataset`, `env` is not used."""
        given = {name: value for name, value in dataset_options.items() if is_given(value)}
        check_limits(timeout, workers)
        arguments, saved = dict(env_args or {}), {}
        if "dataset" in given:
            if arguments:
                raise InputError("--env-arg is for an environment: leave it out with --dataset")
            of_judge = {name: given.pop(name) for name in _JUDGE_OPTIONS if name in given}
            env = DatasetConfig.from_options(**{"reward": None} | given)
            dataset = given["dataset"]
            saved = plain(given | {"dataset": None, "reward": None})
            saved["dataset"] = (
                os.fspath(dataset) if isinstance(dataset, str | os.PathLike) else None
            )
            if (references := _references(env.rewards.values())) is not None:
                saved["reward"] = dict(zip(env.rewards, references, strict=True))
            if judged := [name for name, one in env.rewards.items() if one == JUDGE]:
                reward, of_judge = _judge_reward(timeout, **of_judge)
                env.rewards.update(dict.fromkeys(judged, reward))
                saved |= of_judge
            else:
                refuse_options("--reward judge", **of_judge)
        elif given:
            reading = given.keys() - {"reward", "weight", "success", *_JUDGE_OPTIONS}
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
        return cls(env, arguments, functions, timeout, workers, saved)


def _judge_reward(
    timeout: float | None,
    judge: PolicyLike | None = None,
    question: str | None = None,
    judge_base_url: str | None = None,
    judge_sampling: Mapping[str, Any] | None = None,
) -> tuple[JudgeReward, dict[str, Any]]:
    """The reward, and its options as `resume` stores them."""
    if judge is None:
        raise InputError("--reward judge needs --judge POLICY, which evaluate and probe take")
    saved: dict[str, Any] = {
        "question": question or "",
        "judge_sampling": dict(judge_sampling or {}),
    }
    saved["judge"] = next(iter(_references([judge]) or ()), None)
    # The address is stored, or a key that happens to be set would send the rest to OpenAI.
    url = judge_base_url or os.environ.get("OPENAI_BASE_URL")
    if url and str(judge).startswith("openai:"):
        saved["judge_base_url"] = url if redact(url) == url else None
    options = {"timeout": timeout, "sampling": judge_sampling, "base_url": judge_base_url}
    settings = RolloutSettings.from_options({"seeds": [0], "mode": "turns"} | options)
    return JudgeReward(partial(load_judge, judge, settings), (question or "").strip()), saved


def is_given(value: Any) -> bool:
    """The command line passes every option, and a repeated one as a tuple or a dictionary."""
    return not (value is None or value is False or (type(value) in (tuple, dict) and not value))


def _references(functions: Iterable[Any]) -> list[str] | None:
    given = list(functions)
    if not all(map(is_named, given)):
        return None
    return [one if isinstance(one, str) else qualified_name(one) for one in given]


EnvLike = str | Environment | Callable[..., Environment] | EnvConfig


class _Scheme(NamedTuple):
    """What `--policy SCHEME:TARGET` or `--env SCHEME:TARGET` loads."""

    usage: str
    factory: str
    """A class within `rollbook.rollout`, imported only when it is used."""
    extra: str = ""
    modules: tuple[str, ...] = ()
    """What it imports from that extra."""

    def load(self, option: str) -> Any:
        for module in self.modules:
            require_extra(module, self.extra, f"{option} {self.usage}")
        return pkgutil.resolve_name(f"rollbook.rollout.{self.factory}")


# A policy's class is called with the target, the `Sampling` and the timeout.
_POLICIES = {
    "openai": _Scheme("openai:MODEL", "policies.openai:OpenAIPolicy"),
    "hf": _Scheme("hf:NAME_OR_PATH", "policies.hf:HfPolicy", "train", ("torch", "transformers")),
}
# An adapter's class is called with the target, and any `--env-arg`.
_ADAPTERS = {
    "gym": _Scheme("gym:ID", "adapters.gym:GymEnvironment"),
    "openenv": _Scheme(
        "openenv:URL", "adapters.openenv:OpenEnvEnvironment", "openenv", ("openenv",)
    ),
}


@dataclass(frozen=True)
class EnvSource:
    """An environment's name, and a way to create instances of it."""

    name: str
    factory: Callable[..., Any]
    is_single: bool = False
    """The user gave one instance: only one worker can use it, and Rollbook does not close it."""
    arguments: dict[str, Any] = field(default_factory=dict)
    tools: Sequence[Tool] = ()
    """Offered to the model beside the environment's own."""
    grader: Grader | None = None
    """Of a dataset."""
    timeout: float | None = None
    """For each call of the environment's own tools."""

    @property
    def dataset(self) -> DatasetConfig | None:
        return self.grader.config if self.grader else None

    def params(self) -> dict[str, Any]:
        """What a run records of it. A dataset's rewards are tried out first, and may be refused."""
        params = {"env_args": self.arguments, "tools": [tool.name for tool in self.tools]}
        given = {name: value for name, value in params.items() if value}
        return given | self.grader.params if self.grader else given

    def secrets(self) -> list[Secret]:
        return [*secrets_in(self.name), *secrets_in_settings(plain(self.arguments))]

    def describe(self, env: Environment, scenario: str | None) -> dict[str, Any]:
        """The fields of a run that come from its environment."""
        closed_tasks = env.closed_tasks(scenario)
        traits = EnvTraits(
            outcomes={
                name: "flag" if of is bool else "number" for name, of in env.outcomes.items()
            },
            lower_is_better=sorted(env.lower_is_better),
            closed_tasks=None if closed_tasks is None else list(closed_tasks),
        )
        return {"env": self.name, "env_version": str(env.version), "env_traits": traits}

    @property
    def rewards(self) -> dict[str, Any]:
        """A dataset's reward functions, by the name of their term."""
        functions = self.grader.scorer.functions if self.grader else ()
        return {one.name: one.function for one in functions}

    def reward_versions(self) -> dict[str, RewardVersion]:
        return self.grader.scorer.versions if self.grader else {}

    def graders(self) -> dict[str, Any]:
        """The code that gives the rewards, by what to call it in a message."""
        if self.grader:
            return {f"the reward {name}": function for name, function in self.rewards.items()}
        code: Any = self.factory
        if self.is_single:
            code = type(getattr(instance := self.factory(), "unwrapped", instance))
        elif self.name.startswith("gym:"):  # `gym:module:ID` has imported its module
            code = sys.modules.get(self.name.split(":")[1])
        return {"the environment": code}

    def code_hashes(self) -> dict[str, str | None]:
        """Few remember to change an environment's `version` after an edit."""
        return {
            name: code_hash(code) or getattr(code, "__name__", None)
            for name, code in self.graders().items()
        }

    def limit_workers(self, workers: int | None) -> int | None:
        if self.is_single and workers not in (None, 1):
            raise InputError(
                "one environment instance cannot serve several workers: pass its class"
            )
        return 1 if self.is_single else workers

    def most_instances(self) -> int:
        """How many may be open without `--workers`. One that needs closing holds resources."""
        with self.open() as env:
            kind = type(env.unwrapped if isinstance(env, _WithTools) else env)
        if kind.model_tools is not Environment.model_tools:
            return default_workers()
        return MAX_WORKERS if kind.close is Environment.close else _MOST_TO_CLOSE

    @contextmanager
    def open(self) -> Iterator[Environment]:
        limit = TimeLimit(self.timeout) if self.timeout and self._may_have_tools() else None
        env = limit.call_without_limit(self._make) if limit else self._make()
        if limit or self.tools:
            env = cast(Environment, _WithTools(env, self.tools, limit))
        try:
            yield env
        finally:
            if not self.is_single:
                with suppress(Exception):  # a failure to close must not lose its episodes
                    env.close()
            if limit:
                limit.close()

    def _may_have_tools(self) -> bool:
        return getattr(self.factory, "model_tools", None) is not Environment.model_tools

    def _make(self) -> Environment:
        if missing := " or ".join(sorted(getattr(self.factory, "__abstractmethods__", ()))):
            raise InputError(f"the environment {self.name} has no {missing}: write that method")
        try:
            env = self.factory(**self.arguments)
        except RollbookError:
            raise
        except Exception as error:
            fix = "it must be a class or function that needs no arguments but those of --env-arg"
            raise InputError(
                f"the environment {self.name} could not be created ({redact(_summary(error))}): "
                f"{'check --env-arg' if self.arguments else fix}"
            ) from error
        if _is_gymnasium_env(env):
            from rollbook.rollout.adapters.gym import GymEnvironment

            env = GymEnvironment(env)
        if not isinstance(env, Environment):
            raise InputError(
                f"{self.name} gave a {type(env).__name__}: subclass rollbook.Environment"
            )
        for name in ("modes", "scenarios", "difficulties", "lower_is_better"):
            if isinstance(value := getattr(env, name), str):  # or each letter would be one
                raise InputError(f"{name} of {self.name} must be a list: write [{value!r}]")
        return env


class _WithTools:
    """A proxy, since the instance may be the user's own.

    Under a time limit its tools run in another thread. An instance may work in only one, so all
    of its methods then run there.
    """

    def __init__(self, env: Environment, tools: Sequence[Tool], limit: TimeLimit | None) -> None:
        self.unwrapped, self._tools, self._limit = env, tools, limit

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.unwrapped, name)
        if self._limit and callable(getattr(Environment, name, None)):
            return partial(self._limit.call_without_limit, found)
        return found

    def model_tools(self) -> Sequence[Any]:
        own = self.__getattr__("model_tools")()
        if self._limit:  # a call that still runs may change the instance, so the episode ends
            own = [as_tool(tool).with_time_limit(self._limit, ends_episode=True) for tool in own]
        return [*own, *self._tools]


def load_env(env: EnvLike) -> EnvSource:
    if isinstance(env, EnvConfig):
        return _load_config(env)
    if isinstance(env, Environment) or _is_gymnasium_env(env):
        return EnvSource(
            _registered_name(type(getattr(env, "unwrapped", env))), lambda: env, is_single=True
        )
    if not isinstance(env, str):
        return EnvSource(_registered_name(env), env)
    scheme, _, target = env.partition(":")
    if scheme == "gym" and ":" in target:  # `module:ID`, whose module registers the id
        allow_imports_from(Path.cwd())
    if scheme in _ADAPTERS:
        adapter = _ADAPTERS[scheme].load("--env")
        return EnvSource(env, partial(adapter, target))
    if ":" in env:
        return EnvSource(normalize_reference(env), load_callable(env, "--env"))
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if env not in installed.names:
        choices = _choices([*sorted(installed.names), "module:factory"], _ADAPTERS)
        raise InputError(f"there is no environment {env!r}: --env takes {choices}")
    return EnvSource(env, installed[env].load())


def _load_config(config: EnvConfig) -> EnvSource:
    tools = load_tools(config.tools)
    if config.timeout:
        limit = TimeLimit(config.timeout)
        tools = [tool.with_time_limit(limit) for tool in tools]
    if isinstance(config.env, DatasetConfig):
        dataset = config.env
        if tools and dataset.dataset.has_prefills:
            raise InputError(
                f"the prompts of {dataset.dataset.name} end with a prefill, which cannot be "
                "combined with --tools: leave one of them out"
            )
        grader = Grader(dataset, Scorer(dataset.rewards, config.timeout, config.workers))
        factory = partial(DatasetEnvironment, grader)
        return EnvSource(dataset.dataset.name, factory, tools=tools, grader=grader)
    source = load_env(config.env)
    if source.is_single and config.env_args:
        raise InputError("env_args cannot be passed to an environment instance: pass its class")
    return replace(source, arguments=config.env_args, tools=tools, timeout=config.timeout)


def load_policy(policy: PolicyLike, env: Environment | None, settings: RolloutSettings) -> Policy:
    sampling, timeout = settings.all_sampling, settings.timeout
    if isinstance(policy, str) and policy.startswith("openai:"):
        make = _POLICIES["openai"].load("--policy")
        model, adapts = policy.removeprefix("openai:"), settings.workers is None
        return cast(Policy, make(model, sampling, timeout, settings.base_url, adapts))
    refuse_options("openai:MODEL", base_url=settings.base_url)
    if callable(policy):
        return FunctionPolicy(policy, qualified_name(policy), sampling, timeout)
    if not isinstance(policy, str):
        raise InputError(f"a {type(policy).__name__} is not a policy: give a name or a function")
    own = env.policies if env is not None else {}
    if policy in own:
        return FunctionPolicy(own[policy], policy, sampling, timeout)
    scheme, _, target = policy.partition(":")
    if scheme in _POLICIES:
        return cast(Policy, _POLICIES[scheme].load("--policy")(target, sampling, timeout))
    if ":" in policy:
        function = load_callable(policy, "--policy")
        return FunctionPolicy(function, normalize_reference(policy), sampling, timeout)
    choices = _choices([*own, "module:function"], _POLICIES)
    raise InputError(f"there is no policy {policy!r}: --policy takes {choices}")


def load_judge(judge: PolicyLike, settings: RolloutSettings) -> Policy:
    try:
        return load_policy(judge, None, settings)
    except InputError as error:
        raise InputError(str(error).replace("--policy", "--judge")) from None


def _choices(names: list[str], schemes: dict[str, _Scheme]) -> str:
    *most, last = [*names, *(scheme.usage for scheme in schemes.values())]
    return f"{', '.join(most)} or {last}"


def _is_gymnasium_env(env: object) -> bool:
    return "gymnasium" in sys.modules and isinstance(env, sys.modules["gymnasium"].Env)


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def _registered_name(factory: object) -> str:
    """A class and its entry point must give runs the same `env`."""
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if entry.module in sys.modules and entry.load() is factory:
            return entry.name
    return qualified_name(factory)
