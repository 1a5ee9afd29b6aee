"""An evaluation: its policy, where its results go, what `resume` needs, and rolling it out."""

import logging
import re
import shlex
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel

from rollbook.errors import RollbookError, refuse_options, require_extra, writing_to
from rollbook.publish.publisher import Publisher
from rollbook.records.episode import Episode
from rollbook.records.run import STOPPED_EARLY, Run
from rollbook.redaction import MASK, redact
from rollbook.rollout.environment import Environment
from rollbook.rollout.fingerprint import weights_hash
from rollbook.rollout.loading import EnvConfig, EnvLike, EnvSource, PolicyLike, load_policy
from rollbook.rollout.policies.base import Policy, Reply, Request
from rollbook.rollout.policies.command import CommandPolicy
from rollbook.rollout.settings import RolloutSettings, format_seeds, parse_seeds
from rollbook.rollout.user_code import is_named
from rollbook.rollout.workers import Finished, Groups, Job, run_episodes
from rollbook.settings import Home, StrPath

if TYPE_CHECKING:
    from rollbook.runs.results import RunResult
    from rollbook.runs.stopping import EarlyStopping

log = logging.getLogger("rollbook")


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


@dataclass(frozen=True)
class Evaluation:
    """A loaded environment and policy, and which episodes to run."""

    source: EnvSource
    policy: Policy
    settings: RolloutSettings
    env: EnvLike = ""
    """The environment as the user gave it. Only Ray and `resume` need it and `policy_config`."""
    policy_config: PolicyConfig = field(default_factory=PolicyConfig)
    stopping: "EarlyStopping | None" = None

    def start(self, run: Run, config: RunConfig, plan: ResumePlan | None = None) -> "RunResult":
        """Run every episode, as this new run. With a plan it can be resumed."""
        params = run.params | self.settings.as_params(self.policy) | self.source.params()
        if self.source.dataset:
            del params["seeds"], params["mode"]
        if self.policy_config.ray is not None and self.settings.workers is None:
            params.pop("workers", None)  # the cluster's size decides
        run = run.model_copy(update={"policy": self.policy.name, "params": params})
        return self.run_missing(run, config, plan)

    def run_missing(
        self,
        run: Run,
        config: RunConfig,
        plan: ResumePlan | None,
        *,
        reopen: bool = False,
        retry_errors: bool = False,
    ) -> "RunResult":
        with ExitStack() as stack:
            publisher = stack.enter_context(Publisher(config.home)) if config.mlflow else None
            # Import these after starting the publisher, so that MLflow loads in parallel.
            from rollbook.runs.filling import Filling
            from rollbook.runs.held_out import check_evaluated_tasks
            from rollbook.runs.writer import RunWriter

            stored = plan.model_dump() if plan else None
            writer = RunWriter(
                run,
                config.home,
                publisher,
                reopen=reopen,
                plan=stored,
                output_dir=config.output_dir,
                secrets=[*self.policy.secrets, *self.source.secrets()],
            )
            has_begun = False
            if grader := self.source.grader:
                stack.callback(grader.scorer.note_state)
            try:
                with writer:
                    has_begun = True
                    Filling(writer, self).run(retry_errors, had_failed=run.status == "failed")
                    writer.run = check_evaluated_tasks(writer.store, self._marked(writer.run))
            except (KeyboardInterrupt, RollbookError):
                if plan and has_begun and not writer.is_discarded:
                    command = _resume_command(writer.run, self.policy_config.ray, plan, config)
                    log.warning(
                        "run %s keeps its stored episodes. To go on: %s", run.run_id, command
                    )
                raise
            return writer.result

    def resume_plan(self, config: RunConfig, text: str | None = None) -> ResumePlan:
        policy, settings = self.policy_config, self.settings
        # Leave out a cluster's number of workers, which would overload a resume on one machine.
        left_out = {"seeds"} if policy.ray is None else {"seeds", "workers"}
        env = self.env if isinstance(self.env, EnvConfig) else EnvConfig(self.env)
        dataset = self.source.dataset
        return ResumePlan(
            settings=settings.model_dump(exclude=left_out)
            | {"seeds": format_seeds(settings.seeds)}
            | {"base_url": settings.base_url and redact(settings.base_url)},
            env_is_named=bool(dataset) or _can_reload(env.env, self.source.name),
            env_options=env.saved,
            row_order=dataset.dataset.order_hash if dataset else None,
            policy_is_named=text is not None
            or _can_reload(policy.policy or policy.command, self.policy.name),
            fingerprint=self.policy.fingerprint(),
            code_hashes=self.source.code_hashes(),
            text=text,
            directory=str(Path.cwd()),
            output_dir=str(config.output_dir.resolve()) if config.output_dir else None,
        )

    def _marked(self, run: Run) -> Run:
        """The run with its early stop recorded in the provenance, or removed if it did not stop
        early."""
        provenance = {key: value for key, value in run.provenance.items() if key != STOPPED_EARLY}
        if self.stopping and not self.stopping.is_complete and (record := self.stopping.record):
            provenance[STOPPED_EARLY] = record.model_dump()
        return run.model_copy(update={"provenance": provenance})

    def run_jobs(
        self, jobs: Iterable[Job], keep: Callable[[list[Finished]], object], groups: Groups | None
    ) -> None:
        policy, settings = self.policy_config, self.settings
        if groups:
            jobs = ((position, replace(spec, is_graded_later=True)) for position, spec in jobs)
        if policy.ray is None:
            workers = settings.worker_count(self.policy)
            run_episodes(self.source, self.policy, jobs, workers, keep, groups)
            return
        from rollbook.rollout.ray_workers import run_on_ray

        def complete(finished: Finished) -> list[Finished]:
            position, episode = finished
            named = position, self._with_task(episode)
            return groups.add(settings.seed_at(position), named) if groups else [named]

        with ThreadPoolExecutor() as graders:

            def keep_complete(batch: list[Finished]) -> None:
                if ready := list(chain.from_iterable(graders.map(complete, batch))):
                    keep(ready)

            given = (self.env, policy.policy, policy.command)
            run_on_ray(
                policy.ray, *given, settings, jobs, keep_complete, directory=policy.directory
            )

    def _with_task(self, episode: Episode) -> Episode:
        """Give a dataset's episode its task id. If a Ray worker died, only the row number is
        known."""
        if self.source.dataset is None or episode.seed is None:
            return episode
        task = self.source.dataset.dataset.problems[episode.seed].task
        return episode.model_copy(update={"task": task, "seed": None})


def record_rollouts(
    run: Run,
    source: EnvSource,
    policy: Policy,
    settings: RolloutSettings,
    home: Home,
    *,
    mlflow: bool = False,
) -> "RunResult":
    """Run the settings' episodes as this new run. The caller closes the policy."""
    with source.open() as instance:
        run = run.model_copy(update=source.describe(instance, settings.scenario))
    return Evaluation(source, policy, settings).start(run, RunConfig(home, mlflow))


def _can_reload(given: object, name: str) -> bool:
    return is_named(given) and redact(name) == name


def _resume_command(run: Run, ray: str | None, plan: ResumePlan, config: RunConfig) -> str:
    home = None if config.home.path == Home.locate().path else str(config.home.path)
    policy = "completion_command" if "completion_command" in run.params else "policy"
    again = {"env": run.env} if not plan.env_is_named else {}
    again |= {policy: run.policy} if not plan.policy_is_named else {}
    unsaved = [name for name, value in plan.env_options.items() if value is None]
    again |= {name: MASK if name == "env_args" else "" for name in unsaved}
    options = {name: value for name, value in {"ray": ray, "home": home}.items() if value}
    if any(MASK not in str(name) for name in again.values()):  # an object, which no shell can give
        arguments = [repr(run.run_id), *(f"{name}=..." for name in again)]
        arguments += [f"{name}={value!r}" for name, value in options.items()]
        if not config.mlflow:
            arguments.append("mlflow=False")
        return f"rollbook.resume({', '.join(arguments)})"
    words = ["rollbook", "resume", run.run_id]
    for name, value in (options | dict.fromkeys(again, "AS_BEFORE")).items():
        words += [f"--{name.replace('_', '-').replace('env-args', 'env-arg')}", value]
    return shlex.join(words if config.mlflow else [*words, "--no-mlflow"])
