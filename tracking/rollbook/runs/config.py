"""The settings of an evaluation: its policy, where its results go, and what `resume` needs."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from rollbook.errors import refuse_options, require_extra, writing_to
from rollbook.records.run import Run
from rollbook.redaction import MASK
from rollbook.rollout.environment import Environment
from rollbook.rollout.fingerprint import weights_hash
from rollbook.rollout.loading import EnvSource, PolicyLike, load_policy
from rollbook.rollout.policies.base import Policy, Reply, Request
from rollbook.rollout.policies.command import CommandPolicy
from rollbook.rollout.settings import RolloutSettings, parse_seeds
from rollbook.settings import Home, StrPath


@dataclass(frozen=True)
class PolicyConfig:
    """The policy as the user gave it, which is also how Ray's workers get it."""

    policy: PolicyLike | None = None
    command: str | None = None
    ray: str | None = None
    """The address of the cluster to run it on."""
    directory: Path | None = None
    """The directory where a resumed run began, to which its modules, models and files are
    relative."""

    def load(self, env: Environment, settings: RolloutSettings, source: EnvSource) -> Policy:
        """Load the policy, and refuse it if it cannot take the dataset's images or prefills."""
        policy = self._make(env, settings)
        try:
            if source.dataset and (image := source.dataset.dataset.first_image()):
                policy.check_images(image)
            if source.dataset and source.dataset.dataset.has_prefills:
                policy.check_prefill()
        except BaseException:
            policy.close()
            raise
        return policy

    def _make(self, env: Environment, settings: RolloutSettings) -> Policy:
        if not str(self.policy).startswith("openai:"):
            refuse_options("--policy openai:MODEL", base_url=settings.base_url)
        if self.ray is not None:
            require_extra("ray", "ray", "--ray")
            from rollbook.rollout.ray_workers import check_address

            check_address(self.ray)
            if isinstance(self.policy, str) and self.policy.startswith("hf:"):
                return _RemoteModel(self.policy)
        if self.policy is None:
            command = str(self.command)
            return CommandPolicy(command, settings.all_sampling, settings.timeout, self.directory)
        return load_policy(self.policy, env, settings)


class _RemoteModel(Policy):
    """Names a model that only Ray's workers load."""

    def __init__(self, name: str) -> None:
        self.name = name

    def fingerprint(self) -> str | None:
        return weights_hash(self.name.removeprefix("hf:"))

    def complete(self, request: Request) -> Reply:
        raise AssertionError(f"{self.name} is not loaded here")


@dataclass(frozen=True)
class RunConfig:
    """Where a run's results go."""

    home: Home
    mlflow: bool = False
    output_dir: Path | None = None

    @classmethod
    def check(cls, home: Home, mlflow: bool, output_dir: StrPath | None) -> Self:
        """Refuse a folder that cannot be written now, and not after hours of rollouts."""
        if output_dir is None:
            return cls(home, mlflow)
        folder = Path(output_dir)
        with writing_to(folder, "--output-dir"):
            if folder.resolve().is_relative_to(home.path):
                home.create()  # before mkdir makes it readable by everyone
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        return cls(home, mlflow, folder)


class ResumePlan(BaseModel):
    """What `resume` needs beyond the stored run. It is stored, so its fields keep their names."""

    settings: dict[str, Any]
    env_is_named: bool
    """Whether the environment can be loaded again from the name that the run stores."""
    policy_is_named: bool
    fingerprint: str | None = None
    """The policy's fingerprint."""
    code_hashes: dict[str, str | None] = {}
    """The hash of each reward's code, or of the environment's."""
    env_fingerprint: str | None = None
    """What older runs store instead of `code_hashes`: a hash of each one's source file."""
    text: str | None = None
    """The completion that `replay` or `monitor` gives on every seed."""
    directory: str | None = None
    output_dir: str | None = None
    env_options: dict[str, Any] = {}
    """A dataset's options, the tools and the environment's arguments. A value of None could not be
    stored, and must be given again."""
    row_order: str | None = None
    """A hash of the dataset's rows in order, since the plan's positions are row numbers."""

    @classmethod
    def of_stored(cls, run: Run, plan: dict[str, Any]) -> Self:
        """A run of schema 0001 has an empty plan, and its parameters stand in for it."""
        if plan:
            return cls(**plan)
        env, policy = (
            not re.search(rf"{re.escape(MASK)}|^__main__:|<(locals|lambda)>", name or "")
            for name in (run.env, run.policy)
        )
        settings = {k: v for k, v in run.params.items() if k in RolloutSettings.model_fields}
        return cls(settings=settings, env_is_named=env, policy_is_named=policy)

    @property
    def episode_count(self) -> int:
        return len(parse_seeds(self.settings["seeds"])) * int(self.settings["samples"])
