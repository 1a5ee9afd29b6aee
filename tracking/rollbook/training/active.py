"""Tracking a training, whatever trainer runs it."""

import logging
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, closing
from numbers import Integral, Real
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from rollbook.analysis.progress import summarize_steps
from rollbook.errors import InputError
from rollbook.records.episode import Episode
from rollbook.records.run import EVAL_SPLIT, TRAIN_SPLIT, TRAINING, Metric, Run, new_run
from rollbook.records.values import plain
from rollbook.rollout.loading import EnvLike, PolicyLike, load_env, load_policy
from rollbook.rollout.settings import RolloutSettings
from rollbook.runs.checks import checked_episode, described
from rollbook.runs.results import RunResult
from rollbook.runs.rollouts import record_rollouts
from rollbook.runs.writer import OwnerExitStack, RunWriter
from rollbook.settings import Home, StrPath
from rollbook.store import runs
from rollbook.store.database import Store
from rollbook.text import one_line
from rollbook.training.checkpoints import check_held_out, evaluation_of, go_back
from rollbook.training.watcher import Watcher

Rollouts = Iterable[Episode | Mapping[str, Any]]
_WALL_TIME = "wall_time_s"

log = logging.getLogger("rollbook")


def start_training(
    label: str = "model",
    *,
    env: str | None = None,
    env_version: str | None = None,
    policy: str | None = None,
    params: Mapping[str, Any] | None = None,
    lower_is_better: Collection[str] = (),
    resume_step: int | None = None,
    evidence_dir: StrPath | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> "ActiveTraining":
    """Begin a training run. Use it in a `with` block, or call its `finish`.

    With `resume_step`, the training that `label` names goes on from its checkpoint of that step.
    `evidence_dir` is kept current; by default it is in the home. The rest is as for `start_run`.
    """
    place = Home.locate(home)
    if resume_step is None:
        names = {"env": env, "env_version": env_version, "policy": policy}
        run = described(new_run(label, TRAINING), params, lower_is_better, **names)
    else:
        with Store(place) as store:
            run = runs.find_run(store, label)
        if run.kind != TRAINING:
            raise InputError(f"{label!r} is not a training: leave out resume_step, or name one")
    return ActiveTraining(run, place, resume_step, evidence_dir, mlflow)


class ActiveTraining:
    """A training that takes metrics, rollouts and evaluations until it is finished.

    Steps count updates from 1; step 0 is the model before training.
    """

    def __init__(
        self,
        run: Run,
        home: Home,
        resume_step: int | None,
        evidence_dir: StrPath | None,
        mlflow: bool,
    ) -> None:
        self.run_id, self._home = run.run_id, home
        self._is_open, self._began = True, time.monotonic()
        self._logged_step = 0 if resume_step is None else _step(resume_step)
        self._has_errors = False
        self._unsummarized: set[int] = set()
        folder = Path(evidence_dir or home.run_folder(run.run_id) / "evidence").resolve()
        self.evidence_dir = folder
        with OwnerExitStack() as stack:
            # Entered first, so that it publishes the run as the recording leaves it.
            self._watcher = stack.enter_context(Watcher(home, run.run_id, folder, mlflow))
            recording = RunWriter(run, home, None, reopen=resume_step is not None)
            self._recording = stack.enter_context(recording)
            if resume_step is not None:
                self._go_back_to(resume_step, run.params)
            self._ending = stack.pop_all()
        self._watcher.nudge()

    def log_rollouts(self, step: int, rollouts: Rollouts, *, split: str = TRAIN_SPLIT) -> list[int]:
        """Store the episodes that update `step` learns from, and return their `episode_id`s.

        Give those that were compared with one another the same `group`. The `eval` split is for a
        trainer's own evaluation, and does not count as training.
        """
        if split not in (TRAIN_SPLIT, EVAL_SPLIT):
            raise InputError(f"split is {split!r}: give {TRAIN_SPLIT!r} or {EVAL_SPLIT!r}")
        if isinstance(rollouts, Mapping | Episode):
            raise InputError("rollouts is one episode: give a list of them")
        return self._add(_step(step), list(map(checked_episode, rollouts)), split)

    def _add(self, step: int, episodes: list[Episode], split: str) -> list[int]:
        self._check_open()
        for episode in episodes:
            episode.train_step, episode.split = step, split
            if episode.status == "error" and not self._has_errors:
                self._has_errors, reason = True, one_line(episode.error or "no reason given", 300)
                log.warning("a rollout of step %d errored, and later ones may: %s", step, reason)
        if split == TRAIN_SPLIT and episodes:
            self._unsummarized.add(step)
        return self._recording.add([(None, episode) for episode in episodes])

    def log_metrics(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Store the trainer's figures, after that step's rollouts.

        The time and a summary of the rollouts since the last call are added, unless these are an
        evaluation's figures, whose names begin with `eval_`.
        """
        self._check_open()
        if not isinstance(metrics, Mapping):
            raise InputError(f"metrics is {metrics!r:.60}: give a dictionary of names and numbers")
        step, figures = _step(step), {str(name): plain(value) for name, value in metrics.items()}
        for name, value in figures.items():
            if not isinstance(value, Real | None):
                raise InputError(f"the metric {name!r} is {value!r:.60}: give a number, or None")
        if not any(name.startswith("eval_") for name in figures):
            figures = self._own_figures(step) | figures
        logged = [Metric(name, value, step) for name, value in figures.items()]
        runs.log_metrics(self._recording.store, self.run_id, logged)
        self._watcher.nudge()

    def evaluate_checkpoint(
        self,
        step: int,
        path: StrPath,
        env: EnvLike,
        seeds: str | Iterable[int],
        *,
        policy: PolicyLike | None = None,
        **options: Any,
    ) -> RunResult:
        """Play the checkpoint saved at `path` on held-out seeds, as a child run.

        `policy` is by default `hf:PATH`. `options` are those of `evaluate` that say how to play.
        """
        source = load_env(env)
        with source.open() as instance:
            options["workers"] = source.limit_workers(options.get("workers"))
            settings = RolloutSettings.check(instance, seeds, **options)
            player = load_policy(policy or f"hf:{Path(path).resolve()}", instance, settings)
            facts = source.describe(instance, settings.scenario)
        child = self._child(step, path).model_copy(update=facts)
        with closing(player):
            return self._note(record_rollouts(child, source, player, settings, self._home))

    def log_checkpoint(
        self, step: int, path: StrPath, episodes: Rollouts, params: Mapping[str, Any] | None = None
    ) -> RunResult:
        """The same, for held-out episodes that the caller plays. Each is stored as it comes."""
        child = self._child(step, path)
        child.params |= params or {}
        with RunWriter(child, self._home, None) as recording:
            for episode in episodes:
                recording.add([(None, checked_episode(episode))])
        return self._note(recording.result)

    def finish(self) -> RunResult:
        """Summarise the run, write its evidence and publish it."""
        self.__exit__(None, None, None)
        if self._ending.is_inherited:
            return self._recording.result_so_far()
        with Store(self._home) as store:
            run = runs.find_run(store, self.run_id)
        return RunResult(run, self._recording.result.summary, self._home)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with ExitStack() as stack:
            stack.callback(self._ending.__exit__, kind, error, traceback)
            if self._is_open and error is None and not self._ending.is_inherited:
                check_held_out(self._recording.store, self._recording.run)
        self._is_open = False

    def _check_open(self) -> None:
        if not self._is_open:
            raise InputError(f"training {self.run_id} is finished: start another, or resume it")

    def _own_figures(self, step: int) -> dict[str, float | None]:
        figures: dict[str, float | None] = {}
        if step > self._logged_step:
            self._logged_step, figures[_WALL_TIME] = step, time.monotonic() - self._began
        if covered := {each for each in self._unsummarized if each <= step}:
            self._unsummarized -= covered
            store, run = self._recording.store, self._recording.run
            summary = summarize_steps(store, run, min(covered), step)
            figures |= {name: value for name, value in summary.metrics.items() if value is not None}
        return figures

    def _go_back_to(self, step: int, params: dict[str, Any]) -> None:
        store = self._recording.store
        run = runs.update_run(store, self._recording.run, params=params)
        self._recording.run = go_back(store, run, step)
        stored = runs.read_metrics(store, run.run_id)
        self._began -= max((m.value or 0 for m in stored if m.name == _WALL_TIME), default=0)

    def _child(self, step: int, path: StrPath) -> Run:
        self._check_open()
        return evaluation_of(self._recording.run, _step(step), path)

    def _note(self, result: RunResult) -> RunResult:
        check_held_out(self._recording.store, self._recording.run)
        self._watcher.nudge()
        return RunResult(
            runs.find_run(self._recording.store, result.run_id), result.summary, self._home
        )


def _step(step: int) -> int:
    if not (isinstance(step, Integral) and 0 <= step < 10**18):
        raise InputError(f"the step is {step!r:.60}: give the number of an update, from 0")
    return int(step)
