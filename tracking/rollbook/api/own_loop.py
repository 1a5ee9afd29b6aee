"""Tracking for those who keep their own rollout loop."""

from collections.abc import Collection, Mapping
from types import TracebackType
from typing import Any, Self

from rollbook.errors import InputError
from rollbook.publish.publisher import Publisher
from rollbook.records.episode import Episode
from rollbook.records.run import Run, new_run
from rollbook.runs.checks import checked_episode, described
from rollbook.runs.results import RunResult
from rollbook.runs.writer import OwnerExitStack, RunWriter
from rollbook.settings import Home, StrPath


def start_run(
    label: str = "model",
    *,
    env: str | None = None,
    env_version: str | None = None,
    policy: str | None = None,
    params: Mapping[str, Any] | None = None,
    checkpoint_step: int | None = None,
    lower_is_better: Collection[str] = (),
    home: StrPath | None = None,
    mlflow: bool = True,
) -> "ActiveRun":
    """Begin a run to log episodes into. Use it in a `with` block, or call its `finish`.

    `env`, `env_version` and `policy` are names for the record, and `params` any settings.
    `lower_is_better` lists the outcomes of which less is better.
    """
    names = {"env": env, "env_version": env_version, "policy": policy}
    run = described(new_run(label, "log", checkpoint_step), params, lower_is_better, **names)
    return ActiveRun(run, Home.locate(home), mlflow)


class ActiveRun:
    """A run that takes episodes, from any thread or forked child, until it is finished."""

    def __init__(self, run: Run, home: Home, mlflow: bool) -> None:
        self.run_id = run.run_id
        self._is_open = True
        with OwnerExitStack() as stack:
            publisher = stack.enter_context(Publisher(home)) if mlflow else None
            self._recording = stack.enter_context(RunWriter(run, home, publisher))
            self._ending = stack.pop_all()

    def log_episode(self, episode: Episode | Mapping[str, Any]) -> int:
        """Store an `Episode`, or a dictionary of its fields, and return its `episode_id`.

        The episode is safe on disk when this returns.
        """
        if not self._is_open:
            raise InputError(f"run {self.run_id} is finished: call start_run for another")
        return self._recording.add([(None, checked_episode(episode))])[0]

    def finish(self) -> RunResult:
        """Summarise and publish the run. Calling it again only returns the same result."""
        self.__exit__(None, None, None)
        recording = self._recording
        return recording.result_so_far() if self._ending.is_inherited else recording.result

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._is_open = False
        self._ending.__exit__(kind, error, traceback)
