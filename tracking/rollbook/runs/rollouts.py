"""Playing a run's episodes into the store."""

import logging
import shlex
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from rollbook.errors import RollbookError, writing_to
from rollbook.publish.publisher import Publisher
from rollbook.records.run import Run
from rollbook.redaction import MASK
from rollbook.rollout.loading import EnvSource
from rollbook.rollout.policies.base import Policy
from rollbook.rollout.settings import RolloutSettings
from rollbook.rollout.workers import Finished
from rollbook.runs.config import Players, Recipe
from rollbook.settings import Home, StrPath

if TYPE_CHECKING:
    from rollbook.runs.results import RunResult
    from rollbook.runs.writer import RunWriter

log = logging.getLogger("rollbook")


def record_rollouts(
    run: Run,
    source: EnvSource,
    policy: Policy,
    settings: RolloutSettings,
    home: Home,
    *,
    output_dir: StrPath | None = None,
    mlflow: bool = False,
) -> "RunResult":
    """Play the settings' episodes as this new run. The policy stays the caller's to close."""
    if run.env is None:
        with source.open() as instance:
            run = run.model_copy(update=source.describe(instance, settings.scenario))
    players = Players(source, policy, settings)
    return play_run(players.described(run), players, None, home, usable_folder(output_dir), mlflow)


def play_run(
    run: Run,
    players: Players,
    recipe: Recipe | None,
    home: Home,
    folder: Path | None,
    mlflow: bool,
    *,
    reopen: bool = False,
    retry_errors: bool = False,
) -> "RunResult":
    """Play what the run lacks. With a recipe it can be resumed, and says so if it stops."""
    with ExitStack() as stack:
        publisher = stack.enter_context(Publisher(home)) if mlflow else None
        # Only now, so that MLflow loads on another core meanwhile.
        from rollbook.runs.writer import RunWriter

        plan = recipe.model_dump() if recipe else None
        recording = RunWriter(run, home, publisher, folder, reopen=reopen, plan=plan)
        has_begun = False
        try:
            with recording:
                has_begun = True
                _play_missing(recording, players, retry_errors)
        except (KeyboardInterrupt, RollbookError):
            if recipe and has_begun and not recording.is_discarded:
                command = _resume_command(recording.run, players.ray, recipe, home, mlflow)
                log.warning("run %s keeps its stored episodes. To go on: %s", run.run_id, command)
            raise
        return recording.result


def _play_missing(recording: "RunWriter", players: Players, retry_errors: bool) -> None:
    from tqdm import tqdm

    from rollbook.store.plans import filled_positions, supersede_errors

    store, run_id, size = recording.store, recording.run.run_id, players.settings.episode_count
    if retry_errors:
        supersede_errors(store, run_id)
    # Read under the lease, so that nobody adds to them afterwards.
    filled = store.with_retry(lambda: filled_positions(store, run_id, size))
    done = filled.count(1)
    if done == size:
        return
    with tqdm(total=size, initial=done, unit="episode", disable=None, leave=False) as bar:

        def keep(batch: list[Finished]) -> None:
            recording.add(batch)
            bar.update(len(batch))

        players.play(players.settings.jobs(filled), keep)


def _resume_command(run: Run, ray: str | None, recipe: Recipe, home: Home, mlflow: bool) -> str:
    place = None if home.path == Home.locate().path else str(home.path)
    policy = "completion_command" if "completion_command" in run.params else "policy"
    again = {"env": run.env} if not recipe.env_is_named else {}
    again |= {policy: run.policy} if not recipe.policy_is_named else {}
    options = {name: value for name, value in {"ray": ray, "home": place}.items() if value}
    if any(MASK not in str(name) for name in again.values()):  # an object, which no shell can give
        arguments = [repr(run.run_id), *(f"{name}=..." for name in again)]
        arguments += [f"{name}={value!r}" for name, value in options.items()]
        return f"rollbook.resume({', '.join(arguments + ['mlflow=False'] * (not mlflow))})"
    words = ["rollbook", "resume", run.run_id]
    for name, value in (options | dict.fromkeys(again, "AS_BEFORE")).items():
        words += [f"--{name.replace('_', '-')}", value]
    return shlex.join(words + ["--no-mlflow"] * (not mlflow))


def usable_folder(output_dir: StrPath | None) -> Path | None:
    """Found out now, and not after hours of rollouts."""
    if output_dir is None:
        return None
    folder = Path(output_dir)
    with writing_to(folder, "--output-dir"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    return folder
