"""What runs on a Ray worker: the same loop as here, on the environment and policy made there."""

import os
import pickle
import socket
import sys
import sysconfig
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path
from typing import Self, TypeVar

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.records.episode import Episode
from rollbook.rollout.environment import Environment
from rollbook.rollout.failures import describe_failure
from rollbook.rollout.loading import EnvLike, PolicyLike, load_env, load_policy
from rollbook.rollout.loop import EpisodeSpec, run_episode
from rollbook.rollout.policies.base import Policy
from rollbook.rollout.policies.command import CommandPolicy
from rollbook.rollout.settings import RolloutSettings

T = TypeVar("T")

_OPENAI_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_KEY")


@dataclass(frozen=True)
class Assignment:
    """All that a worker needs, in a form that it can open before it has the user's modules."""

    players: bytes = field(repr=False)
    """The environment, policy and completion command as the user gave them, pickled."""
    settings: RolloutSettings
    versions: str
    folder: str
    module_path: tuple[list[str], list[str]]
    """The caller's folders of modules: those that come before Python's own, and those after."""
    variables: dict[str, str] = field(repr=False)

    @classmethod
    def of(
        cls,
        env: EnvLike,
        policy: PolicyLike | None,
        command: str | None,
        settings: RolloutSettings,
        folder: Path,
    ) -> Self:
        import cloudpickle  # type: ignore[import-untyped]

        with load_env(env).open() as instance:
            versions = _versions(instance)
        try:
            players = cloudpickle.dumps((env, policy, command))
        except Exception as error:
            raise InputError(
                f"the environment or policy cannot be sent to Ray ({first_line(error)}): "
                "name it as module:name"
            ) from error
        # These name the policy's server. No other variable leaves this machine.
        is_served = isinstance(policy, str) and policy.startswith("openai:")
        variables = {name: os.environ.get(name, "") for name in _OPENAI_VARIABLES if is_served}
        return cls(players, settings, versions, str(folder), _module_path(), variables)


class Player:
    """Plays one episode at a time. A failure that must stop the run is returned, not raised,
    since Ray would wrap it in a traceback."""

    def __init__(self) -> None:
        # Ray calls from two threads, so that `close` can come during an episode. An environment
        # may only work in the thread that made it.
        self._thread = ThreadPoolExecutor(1)
        self._opened = ExitStack()
        self._env: Environment | None = None
        self._policy: Policy | None = None

    def prepare(self, assignment: Assignment) -> RollbookError | None:
        return self._call(lambda: self._prepare(assignment))

    def play(self, spec: EpisodeSpec) -> Episode | RollbookError:
        return self._call(lambda: self._play(spec))

    def close(self) -> None:
        if self._policy:
            self._policy.close()
        self._call(self._close_env)

    def _call(self, work: Callable[[], T]) -> T | RollbookError:
        try:
            return self._thread.submit(work).result()
        except Exception as error:
            kind = InputError if isinstance(error, InputError) else RollbookError
            return kind(f"on the Ray node {socket.gethostname()}, {describe_failure(error)}")

    def _play(self, spec: EpisodeSpec) -> Episode:
        assert self._policy
        episode = run_episode(self._open(), self._policy, spec)
        if episode.status == "error":  # which may have left the environment broken
            self._close_env()
        return episode

    def _prepare(self, assignment: Assignment) -> None:
        with suppress(OSError):  # a node need not have it, if what is named is installed there
            os.chdir(assignment.folder)
        before, after = assignment.module_path
        sys.path[:] = dict.fromkeys([*before, *sys.path, *after])
        os.environ.update(assignment.variables)
        try:
            env, policy, command = pickle.loads(assignment.players)
        except Exception as error:
            raise InputError(
                f"the environment or policy could not be loaded ({describe_failure(error)}): "
                f"every node needs its module, installed or in {assignment.folder}"
            ) from error
        self._source, settings = load_env(env), assignment.settings
        if (found := _versions(self._open())) != assignment.versions:
            raise InputError(
                f"there is {found}, but here {assignment.versions}: install the same on both"
            )
        self._policy = (
            CommandPolicy(command, settings.sampling, settings.timeout)
            if policy is None
            else load_policy(policy, self._open(), settings)
        )

    def _open(self) -> Environment:
        if self._env is None:
            self._env = self._opened.enter_context(self._source.open())
        return self._env

    def _close_env(self) -> None:
        self._env = None
        self._opened.close()


def _versions(env: Environment) -> str:
    return f"Rollbook {version('rollbook')} with version {env.version} of the environment"


def _module_path() -> tuple[list[str], list[str]]:
    before = list(takewhile(lambda entry: entry != sysconfig.get_path("stdlib"), sys.path))
    return before, sys.path[len(before) :]
