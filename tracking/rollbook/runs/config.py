"""Who plays a run's episodes and where, and the recipe from which `resume` makes them again."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from rollbook.errors import require_extra
from rollbook.records.run import Run
from rollbook.redaction import MASK, redact
from rollbook.rollout.environment import Environment
from rollbook.rollout.loading import EnvLike, EnvSource, PolicyLike, is_named, load_policy
from rollbook.rollout.policies.base import Policy, Reply, Request
from rollbook.rollout.policies.command import CommandPolicy
from rollbook.rollout.seeds import format_seeds, parse_seeds
from rollbook.rollout.settings import RolloutSettings
from rollbook.rollout.workers import Finished, Job, run_episodes


class Recipe(BaseModel):
    """What a run's record does not say, or says only as masked."""

    settings: dict[str, Any]
    env_is_named: bool
    """Whether the record's name for it is enough to make it again."""
    policy_is_named: bool
    fingerprint: str | None = None
    env_fingerprint: str | None = None
    text: str | None = None
    """The plan that `replay` or `monitor` plays."""
    directory: str | None = None
    output_dir: str | None = None

    @classmethod
    def of_stored(cls, run: Run, plan: dict[str, Any]) -> Self:
        """A run from before recipes were kept has only its record to go by."""
        if plan:
            return cls(**plan)
        env, policy = (
            not re.search(rf"{re.escape(MASK)}|^__main__:|<(locals|lambda)>", name or "")
            for name in (run.env, run.policy)
        )
        settings = {k: v for k, v in run.params.items() if k in RolloutSettings.model_fields}
        return cls(settings=settings, env_is_named=env, policy_is_named=policy)

    def seeds(self) -> list[int]:
        return parse_seeds(self.settings["seeds"])


@dataclass(frozen=True)
class Given:
    """The environment and the policy as the user gave them, which is how Ray's workers get them."""

    env: EnvLike
    policy: PolicyLike | None
    command: str | None = None
    ray: str | None = None

    def load_policy(
        self, env: Environment, settings: RolloutSettings, directory: Path | None = None
    ) -> Policy:
        if self.ray is not None:
            require_extra("ray", "ray", "--ray")
            from rollbook.rollout.ray_workers import check_address

            check_address(self.ray)
            if isinstance(self.policy, str) and self.policy.startswith("hf:"):
                return _OnTheCluster(self.policy)
        if self.policy is None:
            return CommandPolicy(str(self.command), settings.sampling, settings.timeout, directory)
        return load_policy(self.policy, env, settings)


class _OnTheCluster(Policy):
    """Stands in the record for a model that only the workers load."""

    def __init__(self, name: str) -> None:
        self.name = name

    def complete(self, request: Request) -> Reply:
        raise AssertionError(f"{self.name} is not loaded here")


@dataclass(frozen=True)
class Players:
    source: EnvSource
    policy: Policy
    settings: RolloutSettings
    given: Given | None = None
    directory: Path | None = None
    """Where the run began, if that is not here."""

    @property
    def ray(self) -> str | None:
        return self.given.ray if self.given else None

    def play(self, jobs: Iterable[Job], keep: Callable[[list[Finished]], None]) -> None:
        given, settings = self.given, self.settings
        if given is None or given.ray is None:
            run_episodes(self.source, self.policy, jobs, settings.worker_count(self.policy), keep)
            return
        from rollbook.rollout.ray_workers import run_on_ray

        cast = (given.env, given.policy, given.command)
        run_on_ray(given.ray, *cast, settings, jobs, keep, directory=self.directory)

    def described(self, run: Run) -> Run:
        params = run.params | self.settings.as_params(self.policy)
        if self.ray is not None and self.settings.workers is None:
            del params["workers"]  # the cluster's size decides
        return run.model_copy(update={"policy": self.policy.name, "params": params})

    def recipe(self, output_dir: Path | None, text: str | None = None) -> Recipe:
        assert self.given
        given, settings = self.given, self.settings
        # A cluster's number of workers would swamp one machine.
        left_out = {"seeds"} if self.ray is None else {"seeds", "workers"}
        return Recipe(
            settings=settings.model_dump(exclude=left_out)
            | {"seeds": format_seeds(settings.seeds)},
            env_is_named=_is_rebuilt(given.env, self.source.name),
            policy_is_named=text is not None
            or _is_rebuilt(given.policy or given.command, self.policy.name),
            fingerprint=self.policy.fingerprint(),
            env_fingerprint=self.source.fingerprint(),
            text=text,
            directory=str(Path.cwd()),
            output_dir=str(output_dir.resolve()) if output_dir else None,
        )


def _is_rebuilt(given: object, name: str) -> bool:
    return is_named(given) and redact(name) == name
