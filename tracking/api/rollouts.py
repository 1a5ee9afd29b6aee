"""Playing a run's episodes into the store."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from tracking.errors import writing_to
from tracking.publish.publisher import Publisher
from tracking.rollout.loading import EnvSource
from tracking.rollout.policies.base import Policy
from tracking.rollout.settings import RolloutSettings
from tracking.rollout.workers import Finished, play_all
from tracking.run import Run
from tracking.settings import Home, StrPath

if TYPE_CHECKING:
    from tracking.api.results import RunResult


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
    params = run.params | settings.as_params(policy)
    run = run.model_copy(update={"policy": policy.name, "params": params})
    with ExitStack() as stack:
        folder = None if output_dir is None else _writable_folder(Path(output_dir))
        publisher = stack.enter_context(Publisher(home)) if mlflow else None
        # Only now, so that MLflow loads on another core meanwhile.
        from tracking.api.recording import Recording

        with Recording(run, home, publisher, folder) as recording:
            _play(source, policy, settings, recording.add)
        return recording.result


def _play(
    source: EnvSource,
    policy: Policy,
    settings: RolloutSettings,
    add: Callable[[list[Finished]], object],
) -> None:
    from tqdm import tqdm

    with tqdm(total=settings.episode_count, unit="episode", disable=None, leave=False) as bar:

        def keep(batch: list[Finished]) -> None:
            add(batch)
            bar.update(len(batch))

        play_all(source, policy, enumerate(settings.specs()), settings.worker_count(policy), keep)


def _writable_folder(folder: Path) -> Path:
    """Found out now, and not after hours of rollouts."""
    with writing_to(folder, "--output-dir"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    return folder
