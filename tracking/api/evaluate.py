"""Rollouts that become runs: `evaluate`, and `replay` and `monitor` for a plan in a file."""

import logging
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tracking.errors import InputError, writing_to
from tracking.files import read_text
from tracking.publish.publisher import Publisher
from tracking.rollout.environment import Mode
from tracking.rollout.loading import EnvLike, EnvSource, PolicyLike, load_env, load_policy
from tracking.rollout.policies.base import Policy
from tracking.rollout.policies.command import CommandPolicy
from tracking.rollout.policies.function import FunctionPolicy
from tracking.rollout.settings import RolloutSettings
from tracking.rollout.workers import Finished, play_all
from tracking.run import Run, new_run
from tracking.settings import Home, StrPath

if TYPE_CHECKING:
    from tracking.api.results import RunResult

_MAX_PROBLEMS_SHOWN = 12

log = logging.getLogger("rollbook")


def evaluate(
    env: EnvLike = "stellarator",
    policy: PolicyLike | None = None,
    *,
    completion_command: str | None = None,
    seeds: str | int | Iterable[int] = "0,1,2",
    samples: int = 1,
    scenario: str | None = None,
    difficulty: str | None = None,
    mode: Mode | None = None,
    max_steps: int | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    max_tokens: int | None = None,
    label: str = "model",
    checkpoint_step: int | None = None,
    output_dir: StrPath | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> "RunResult":
    """Play a policy on an environment's seeds, store the episodes and publish the run.

    `env` is a name as for `--env`, an `Environment` class or factory, or one instance, which one
    worker then plays. `policy` is a name as for `--policy`, or a function from the messages to
    the completion. The other arguments are the options of `rollbook evaluate`.
    """
    if (policy is None) == (completion_command is None):
        raise InputError("say who plays: give either --completion-command or --policy")
    run = new_run(label, "evaluate", checkpoint_step)
    source = load_env(env)
    with source.open() as instance:
        settings = RolloutSettings.check(
            instance,
            seeds,
            samples=samples,
            scenario=scenario,
            difficulty=difficulty,
            mode=mode,
            max_steps=max_steps,
            workers=source.limit_workers(workers),
            timeout=timeout,
            temperature=temperature,
            top_p=top_p,
            max_tokens=max_tokens,
        )
        player = (
            CommandPolicy(str(completion_command), settings.sampling, settings.timeout)
            if policy is None
            else load_policy(policy, instance, settings)
        )
        run = run.model_copy(update=source.describe(instance, scenario))
    return _Job(run, source, player, settings).record(Home.locate(home), output_dir, mlflow)


def replay_plan(
    kind: Literal["replay", "monitor"],
    *,
    action_plan_file: Path | None,
    completion_file: Path | None,
    env: str,
    label: str | None,
    output_dir: StrPath | None,
    home: StrPath | None,
    mlflow: bool,
    **options: Any,
) -> "RunResult":
    """Play the plan in a file: on one seed for `replay`, on several for `monitor`."""
    path = action_plan_file or completion_file
    if path is None:
        raise InputError("say what to play: give --action-plan-file or --completion-file")
    text = read_text(path, "--action-plan-file" if action_plan_file else "--completion-file")
    source = load_env(env)
    with source.open() as instance:
        if "plan" not in instance.modes:
            raise InputError(f"--env {env} takes no plans: use 'rollbook evaluate'")
        settings = RolloutSettings.check(instance, mode="plan", **options)
        facts = source.describe(instance, settings.scenario)
        plan = instance.parse_plan(text)
    problems = "; ".join(plan.problems[:_MAX_PROBLEMS_SHOWN])
    if len(plan.problems) > _MAX_PROBLEMS_SHOWN:
        problems += f"; and {len(plan.problems) - _MAX_PROBLEMS_SHOWN} more"
    if not plan.actions:
        raise InputError(f"{path} has no usable action: {problems}")
    if problems:
        log.warning("left out of the plan in %s: %s", path, problems)
    run = new_run(kind if label is None else label, kind).model_copy(update=facts)
    run.params = {"source": str(path), "actions": list(plan.actions)}
    player = FunctionPolicy(lambda: text, f"file:{path}")
    return _Job(run, source, player, settings).record(Home.locate(home), output_dir, mlflow)


@dataclass(frozen=True)
class _Job:
    run: Run
    source: EnvSource
    policy: Policy
    settings: RolloutSettings

    def record(self, home: Home, output_dir: StrPath | None, mlflow: bool) -> "RunResult":
        self.run.policy = self.policy.name
        self.run.params |= self.settings.as_params(self.policy)
        with ExitStack() as stack:
            stack.enter_context(closing(self.policy))
            folder = None if output_dir is None else _writable_folder(Path(output_dir))
            publisher = stack.enter_context(Publisher(home)) if mlflow else None
            # Only now, so that MLflow loads on another core meanwhile.
            from tracking.api.recording import Recording

            with Recording(self.run, home, publisher, folder) as recording:
                self._play(recording.add)
            return recording.result

    def _play(self, add: Callable[[list[Finished]], object]) -> None:
        from tqdm import tqdm

        settings = self.settings
        with tqdm(total=settings.episode_count, unit="episode", disable=None, leave=False) as bar:

            def keep(batch: list[Finished]) -> None:
                add(batch)
                bar.update(len(batch))

            workers = settings.worker_count(self.policy)
            play_all(self.source, self.policy, settings.specs(), workers, keep)


def _writable_folder(folder: Path) -> Path:
    """Found out now, and not after hours of rollouts."""
    with writing_to(folder, "--output-dir"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    return folder
