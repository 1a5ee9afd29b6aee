"""Tracking a training, whatever trainer runs it."""

import logging
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollbook.errors import InputError
from rollbook.records.episode import Episode
from rollbook.records.run import EVAL_SPLIT, INFERRED_SUCCESS, TRAIN_SPLIT, TRAINING, Run, new_run
from rollbook.records.tags import checked_tags
from rollbook.redaction import redact_settings
from rollbook.results.training import read_step_metrics
from rollbook.rollout.loading import EnvLike, PolicyLike, load_env, load_policy
from rollbook.rollout.settings import RolloutSettings
from rollbook.runs.active import OpenRun, checked_episode, checked_step, described
from rollbook.runs.results import RunResult
from rollbook.runs.rollouts import record_rollouts
from rollbook.runs.success import SuccessInference
from rollbook.runs.writer import RunWriter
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
    tags: Mapping[str, object] | None = None,
    resume_step: int | None = None,
    evidence_dir: StrPath | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> "ActiveTraining":
    """Start a training run. Use it in a `with` block, or call its `finish`.

    With `resume_step`, the training that `label` names resumes from its checkpoint of that step.
    `evidence_dir` is kept current; by default it is in the home. The rest is as for `start_run`.
    """
    place = Home.locate(home)
    if resume_step is None:
        names = {"env": env, "env_version": env_version, "policy": policy}
        run = described(new_run(label, TRAINING), params, lower_is_better, **names)
        run.tags = checked_tags(tags)
    else:
        with Store(place) as store:
            run = runs.find_run(store, label)
        if run.kind != TRAINING:
            raise InputError(f"{label!r} is not a training: leave out resume_step, or name one")
    return ActiveTraining(run, place, resume_step, evidence_dir, mlflow)


class ActiveTraining(OpenRun):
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
        success: SuccessInference | None = None,
    ) -> None:
        self._success = success
        self._home, self._began = home, time.monotonic()
        self._logged_step = 0 if resume_step is None else checked_step(resume_step)
        self._has_errors = False
        self._unsummarized: set[int] = set()
        folder = Path(evidence_dir or home.run_folder(run.run_id) / "evidence").resolve()
        self.evidence_dir = folder
        with ExitStack() as stack:
            # Entered first, so that it publishes the run as the writer leaves it.
            self._watcher = stack.enter_context(Watcher(home, run.run_id, folder, mlflow))
            writer = stack.enter_context(RunWriter(run, home, reopen=resume_step is not None))
            if resume_step is not None:
                self._resume_at(writer, resume_step, run.params)
            stack.push(self._check_held_out_at_end)
            super().__init__(writer, stack.pop_all())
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
        return self._add(checked_step(step), list(map(checked_episode, rollouts)), split)

    def _add(self, step: int, episodes: list[Episode], split: str) -> list[int]:
        self._check_open()
        for episode in episodes:
            episode.train_step, episode.split = step, split
            if episode.status == "error" and not self._has_errors:
                self._has_errors, reason = True, one_line(episode.error or "no reason given", 300)
                log.warning("a rollout of step %d errored, and later ones may: %s", step, reason)
        if split == TRAIN_SPLIT and episodes:
            self._unsummarized.add(step)
        return self._store(self._writer, episodes)

    def _store(self, writer: RunWriter, episodes: list[Episode]) -> list[int]:
        if self._success:
            self._success.mark(writer, episodes)
        return writer.add([(None, episode) for episode in episodes])

    def _log_metrics(self, step: int, values: Mapping[str, float | None]) -> None:
        """Adds the wall time and a summary of the rollouts since the last call, except to an
        evaluation's metrics, whose names begin with `eval_`."""
        if not any(name.startswith("eval_") for name in values):
            values = self._own_metrics(step) | dict(values)
        super()._log_metrics(step, values)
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
        """Evaluate the checkpoint saved at `path` on held-out seeds, as a child run.

        `policy` is by default `hf:PATH`. `options` are those of `evaluate` such as `samples`.
        """
        source = load_env(env)
        with source.open() as instance:
            options["workers"] = source.limit_workers(options.get("workers"))
            settings = RolloutSettings.check(instance, seeds, **options)
            loaded = load_policy(policy or f"hf:{Path(path).resolve()}", instance, settings)
        child = self._child(step, path)
        with closing(loaded):
            return self._after_evaluation(
                record_rollouts(child, source, loaded, settings, self._home)
            )

    def log_checkpoint(
        self, step: int, path: StrPath, episodes: Rollouts, params: Mapping[str, Any] | None = None
    ) -> RunResult:
        """The same, for held-out episodes that the caller runs. Each is stored as it comes."""
        child = self._child(step, path)
        child.params |= params or {}
        with RunWriter(child, self._home, secrets=self._writer.secrets) as writer:
            for episode in episodes:
                self._store(writer, [checked_episode(episode)])
        return self._after_evaluation(writer.result)

    def finish(self) -> RunResult:
        """Summarise the run, write its evidence and publish it."""
        result = super().finish()
        with Store(self._home) as store:  # the watcher has given it an MLflow id
            return replace(result, run=runs.find_run(store, self.run_id))

    def _check_held_out_at_end(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            check_held_out(self._writer.store, self._writer.run)

    def _own_metrics(self, step: int) -> dict[str, float | None]:
        metrics: dict[str, float | None] = {}
        if step > self._logged_step:
            self._logged_step, metrics[_WALL_TIME] = step, time.monotonic() - self._began
        if covered := {each for each in self._unsummarized if each <= step}:
            self._unsummarized -= covered
            store, run = self._writer.store, self._writer.run
            metrics |= read_step_metrics(store, run, min(covered), step)
        return metrics

    def _resume_at(self, writer: RunWriter, step: int, params: dict[str, Any]) -> None:
        if INFERRED_SUCCESS in writer.run.provenance and "success" not in params:
            params = params | {"success": writer.run.params["success"]}
        run = runs.update_run(writer.store, writer.run, params=redact_settings(params))
        writer.run = go_back(writer.store, run, step)
        stored = runs.read_metrics(writer.store, run.run_id)
        self._began -= max((m.value or 0 for m in stored if m.name == _WALL_TIME), default=0)

    def _child(self, step: int, path: StrPath) -> Run:
        self._check_open()
        return evaluation_of(self._writer.run, checked_step(step), path)

    def _after_evaluation(self, result: RunResult) -> RunResult:
        check_held_out(self._writer.store, self._writer.run)
        self._watcher.nudge()
        return RunResult(
            runs.find_run(self._writer.store, result.run_id), result.summary, self._home
        )
