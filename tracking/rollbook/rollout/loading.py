"""Loading an environment or a policy from its name."""

import hashlib
import importlib
import inspect
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple, cast

from rollbook.errors import InputError, RollbookError, first_line, require_extra
from rollbook.records.run import EnvTraits
from rollbook.rollout.environment import Environment
from rollbook.rollout.policies.base import Policy
from rollbook.rollout.policies.function import FunctionPolicy
from rollbook.rollout.settings import RolloutSettings

ENTRY_POINT_GROUP = "rollbook.environments"

EnvLike = str | Environment | Callable[[], Environment]
PolicyLike = str | Callable[..., str]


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
# An adapter's class is called with the target.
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
    factory: Callable[[], Any]
    is_single: bool = False
    """The user gave one instance: only one worker can use it, and Rollbook does not close it."""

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

    def fingerprint(self) -> str | None:
        """A hash of its source file, since few remember to change `version` after an edit."""
        try:
            made_by = type(self.factory()) if self.is_single else self.factory
            return hashlib.sha256(Path(inspect.getfile(made_by)).read_bytes()).hexdigest()[:16]
        except (OSError, TypeError):
            return None

    def limit_workers(self, workers: int | None) -> int | None:
        if self.is_single and workers not in (None, 1):
            raise InputError(
                "one environment instance cannot serve several workers: pass its class"
            )
        return 1 if self.is_single else workers

    @contextmanager
    def open(self) -> Iterator[Environment]:
        env = self._make()
        try:
            yield env
        finally:
            if not self.is_single:
                with suppress(Exception):  # a failure to close must not lose its episodes
                    env.close()

    def _make(self) -> Environment:
        if missing := " or ".join(sorted(getattr(self.factory, "__abstractmethods__", ()))):
            raise InputError(f"the environment {self.name} has no {missing}: write that method")
        try:
            env = self.factory()
        except RollbookError:
            raise
        except Exception as error:
            raise InputError(
                f"the environment {self.name} could not be created ({_summary(error)}): "
                "it must be a class or function that needs no arguments"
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


def load_env(env: EnvLike) -> EnvSource:
    if isinstance(env, Environment) or _is_gymnasium_env(env):
        return EnvSource(
            _registered_name(type(getattr(env, "unwrapped", env))), lambda: env, is_single=True
        )
    if not isinstance(env, str):
        return EnvSource(_registered_name(env), env)
    scheme, _, target = env.partition(":")
    if scheme == "gym" and ":" in target:  # `module:ID`, whose module registers the id
        _allow_imports_from_here()
    if scheme in _ADAPTERS:
        adapter = _ADAPTERS[scheme].load("--env")
        return EnvSource(env, lambda: adapter(target))
    if ":" in env:
        return EnvSource(_as_reference(env), _import_object(env, "--env"))
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if env not in installed.names:
        choices = _choices([*sorted(installed.names), "module:factory"], _ADAPTERS)
        raise InputError(f"there is no environment {env!r}: --env takes {choices}")
    return EnvSource(env, installed[env].load())


def load_policy(policy: PolicyLike, env: Environment, settings: RolloutSettings) -> Policy:
    sampling, timeout = settings.sampling, settings.timeout
    if callable(policy):
        return FunctionPolicy(policy, _qualified_name(policy), sampling, timeout)
    if not isinstance(policy, str):
        raise InputError(f"a {type(policy).__name__} is not a policy: give a name or a function")
    if policy in env.policies:
        return FunctionPolicy(env.policies[policy], policy, sampling, timeout)
    scheme, _, target = policy.partition(":")
    if scheme in _POLICIES:
        return cast(Policy, _POLICIES[scheme].load("--policy")(target, sampling, timeout))
    if ":" in policy:
        function = _import_object(policy, "--policy")
        return FunctionPolicy(function, _as_reference(policy), sampling, timeout)
    choices = _choices([*env.policies, "module:function"], _POLICIES)
    raise InputError(f"there is no policy {policy!r}: --policy takes {choices}")


def _choices(names: list[str], schemes: dict[str, _Scheme]) -> str:
    *most, last = [*names, *(scheme.usage for scheme in schemes.values())]
    return f"{', '.join(most)} or {last}"


def _import_object(reference: str, option: str) -> Any:
    """The class or function that `module:name` refers to."""
    module, _, name = _as_reference(reference).partition(":")
    here = _allow_imports_from_here()
    top = module.partition(".")[0]
    try:
        found = operator.attrgetter(name)(importlib.import_module(module))
    except RollbookError:
        raise
    except (Exception, SystemExit) as error:
        if top == "rollbook" and ((here / top).is_dir() or (here / f"{top}.py").exists()):
            raise InputError(
                f"{option} {reference}: your module '{top}' has the name of Rollbook's own "
                "package, and only one can be loaded: rename yours"
            ) from error
        raise InputError(
            f"{option} {reference} could not be loaded ({_summary(error)}): give module:name, "
            "with the module installed or in the working directory"
        ) from error
    if not callable(found):
        raise InputError(f"{option} {reference} cannot be called: name a class or a function")
    return found


def _allow_imports_from_here() -> Path:
    here = Path.cwd()
    if str(here) not in sys.path:
        sys.path.append(str(here))  # last, so that a stray file cannot stand in for a library
    return here


def is_named(given: object) -> bool:
    """Whether another process could find this environment or policy by its recorded name."""
    if isinstance(given, str):
        return True
    module, _, name = _qualified_name(given).partition(":")
    with suppress(AttributeError, KeyError):
        return module != "__main__" and operator.attrgetter(name)(sys.modules[module]) is given
    return False


def _as_reference(given: str) -> str:
    """`./envs/maze.py:Maze` as `envs.maze:Maze`, so that both spellings name one environment."""
    module, _, name = given.partition(":")
    return f"{module.removesuffix('.py').removeprefix('./').replace('/', '.')}:{name}"


def _is_gymnasium_env(env: object) -> bool:
    return "gymnasium" in sys.modules and isinstance(env, sys.modules["gymnasium"].Env)


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def _qualified_name(target: object) -> str:
    named: Any = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}:{named.__qualname__}"


def _registered_name(factory: object) -> str:
    """A class and its entry point must give runs the same `env`."""
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if entry.module in sys.modules and entry.load() is factory:
            return entry.name
    return _qualified_name(factory)
