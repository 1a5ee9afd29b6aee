"""Tracking a training, whatever trainer runs it."""

import gc
import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any

from rollbook.errors import InputError, TrainingStopped
from rollbook.records.episode import Episode
from rollbook.records.run import (
    CHECKPOINT,
    EVAL_SPLIT,
    INFERRED_SUCCESS,
    REWARD_CODE,
    STOPPED_ON,
    TRAIN_SPLIT,
    TRAINING,
    Run,
    SuccessRule,
    checked_tags,
    new_run,
)
from rollbook.redaction import redact_settings
from rollbook.results.training import read_step_metrics
from rollbook.rollout.loading import EnvLike, PolicyLike, load_env, load_policy
from rollbook.rollout.settings import RolloutSettings
from rollbook.runs.active import OpenRun, checked_episode, checked_step, described
from rollbook.runs.alerts import Alert, Alerts
from rollbook.runs.held_out import check_held_out
from rollbook.runs.results import RunResult
from rollbook.runs.rollouts import record_rollouts
from rollbook.runs.success import SuccessInference, apply_rule, summarize_again
from rollbook.runs.writer import RunWriter
from rollbook.settings import Home, StrPath
from rollbook.store import runs
from rollbook.store.database import Store
from rollbook.store.training import abandon_after
from rollbook.text import one_line
from rollbook.training.watcher import AlertRules, Watcher

Rollouts = Iterable[Episode | Mapping[str, Any]]
_WALL_TIME = "wall_time_s"
_SCORING_PARAMS = ("success", "rewards", "reward_funcs", "reward_weights")
_SCORING_PROVENANCE = (INFERRED_SUCCESS, REWARD_CODE)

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
    on_alert: Callable[[Alert], object] | None = None,
    stop_on: Collection[str] | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> "ActiveTraining":
    """Start a training run. Use it in a `with` block, or call its `finish`.

    With `resume_step`, the training that `label` names resumes from its checkpoint of that step.
    `evidence_dir` is kept current; by default it is in the home. `on_alert` is called with each
    problem that `diagnose` finds meanwhile, and one of a kind in `stop_on` sets `should_stop`.
    The rest is as for `start_run`.
    """
    location, rules = Home.locate(home), AlertRules.check(on_alert, stop_on)
    if resume_step is None:
        names = {"env": env, "env_version": env_version, "policy": policy}
        run = described(new_run(label, TRAINING), params, lower_is_better, **names)
        run.tags = checked_tags(tags)
    else:
        with Store(location) as store:
            run = runs.find_run(store, label)
        if run.kind != TRAINING:
            raise InputError(f"{label!r} is not a training: leave out resume_step, or name one")
    return ActiveTraining(run, location, resume_step, evidence_dir, mlflow, rules)


@contextmanager
def pausing_gc() -> Iterator[None]:
    """A large batch's objects would trigger a full garbage collection, which takes half a second
    in a process that has loaded PyTorch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
        rules: AlertRules,
        success: SuccessInference | None = None,
    ) -> None:
        self._success, self._can_stop = success, bool(rules.stop_on)
        self._home, self._began = home, time.monotonic()
        self._logged_step = 0 if resume_step is None else checked_step(resume_step)
        self._has_errors = False
        self._last_step, self._stopped_at = self._logged_step, math.inf
        self._final_rule: SuccessRule | None = None
        self._unsummarized: set[int] = set()
        folder = Path(evidence_dir or home.run_folder(run.run_id) / "evidence").resolve()
        self.evidence_dir = folder
        with ExitStack() as stack:
            # Entered first, so that it exits last and publishes the run with its final status.
            self._watcher = stack.enter_context(Watcher(home, run.run_id, folder, mlflow, rules))
            writer = stack.enter_context(RunWriter(run, home, reopen=resume_step is not None))
            if resume_step is not None:
                self._resume_at(writer, resume_step, run.params)
            stack.push(self._before_finishing)
            super().__init__(writer, stack.pop_all())
        self._watcher.nudge()

    @property
    def should_stop(self) -> bool:
        """Whether a problem of a kind in `stop_on` was found. Save a checkpoint, and end the loop.

        If a later step is logged all the same, that call raises, which ends the `with` block.
        """
        if self._is_open and not self._is_forked_child:
            self._watcher.take_alerts(self._last_step)
            alert = self._watcher.stopping_alert
            if self._can_stop and alert and self._stopped_at == math.inf:
                self._stopped_at, writer = self._last_step, self._writer
                log.warning("stopping run %s, since stop_on has %s", self.run_id, alert.kind)
                provenance = writer.run.provenance | {STOPPED_ON: repr(alert)}
                writer.run = runs.update_run(writer.store, writer.run, provenance=provenance)
        return self._stopped_at < math.inf

    def log_metrics(self, step: int, metrics: Mapping[str, float | None]) -> None:
        super().log_metrics(step, metrics)
        self._stop_if_overdue(step)

    def log_rollouts(self, step: int, rollouts: Rollouts, *, split: str = TRAIN_SPLIT) -> list[int]:
        """Store the episodes that update `step` learns from, and return their `episode_id`s.

        Give those that were compared with one another the same `group`. The `eval` split is for a
        trainer's own evaluation, and does not count as training.
        """
        if split not in (TRAIN_SPLIT, EVAL_SPLIT):
            raise InputError(f"split is {split!r}: give {TRAIN_SPLIT!r} or {EVAL_SPLIT!r}")
        if isinstance(rollouts, Mapping | Episode):
            raise InputError("rollouts is one episode: give a list of them")
        step, given = checked_step(step), list(rollouts)
        with pausing_gc():
            ids = self._add(step, list(map(checked_episode, given)), split)
        self._stop_if_overdue(step)
        return ids

    def _stop_if_overdue(self, step: int) -> None:
        if self.should_stop and step > self._stopped_at:
            raise TrainingStopped(f"run {self.run_id} is stopped: {self._watcher.stopping_alert!r}")

    def _add(self, step: int, episodes: list[Episode], split: str) -> list[int]:
        self._check_open()
        for episode in episodes:
            episode.train_step, episode.split = step, split
            if episode.status == "error" and not self._has_errors:
                self._has_errors, reason = True, one_line(episode.error or "no reason given", 300)
                log.warning("a rollout of step %d errored, and later ones may: %s", step, reason)
        if split == TRAIN_SPLIT and episodes:
            self._unsummarized.add(step)
            self._last_step = max(self._last_step, step)
        ids = self._store(self._writer, episodes)
        self._watcher.nudge()
        return ids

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
        self._last_step = max(self._last_step, step)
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
        self,
        step: int,
        path: StrPath | None,
        episodes: Rollouts,
        params: Mapping[str, Any] | None = None,
    ) -> RunResult:
        """Store held-out episodes that the caller ran, as a child run.

        `path` is None if the weights were not saved. An iterator's episodes are stored one by one.
        """
        child = self._child(step, path)
        child.params |= params or {}
        batches = [episodes] if isinstance(episodes, Sequence) else ([each] for each in episodes)
        with RunWriter(child, self._home, secrets=self._writer.secrets) as writer:
            for batch in batches:
                self._store(writer, list(map(checked_episode, batch)))
        return self._after_evaluation(writer.result)

    def finish(self) -> RunResult:
        """Summarise the run, write its evidence and publish it."""
        result = super().finish()
        with Store(self._home) as store:  # the watcher has given it an MLflow id
            return replace(result, run=runs.find_run(store, self.run_id))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if isinstance(error, TrainingStopped) and self._stopped_at < math.inf:
            super().__exit__(None, None, None)
            return True
        return bool(super().__exit__(kind, error, traceback))

    def _before_finishing(self, kind: type[BaseException] | None, *_: object) -> None:
        self._watcher.start_countdown()
        writer = self._writer
        if kind is None:
            check_held_out(writer.store, writer.run)
            if rule := self._final_rule:
                for child in runs.list_checkpoints(writer.store, writer.run):
                    summarize_again(writer.store, apply_rule(writer.store, child, rule))
                writer.run = apply_rule(writer.store, writer.run, rule)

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
        earlier = runs.reload_run(writer.store, writer.run)
        before, given = earlier.params.get("success"), params.get("success")
        if given is None and before is not None:
            params = params | {"success": before}
        # One rule must hold for the whole run: the new one, or else the one that the user had set.
        if given != before and (given or INFERRED_SUCCESS not in earlier.provenance):
            self._final_rule = SuccessRule.parse(params["success"])
        run = runs.update_run(writer.store, writer.run, params=redact_settings(params))
        if (reached := abandon_after(writer.store, run.run_id, step)) is not None:
            undone = f"what it did from step {step + 1} to {reached} is superseded"
            log.warning("run %s resumes from step %d: %s", run.run_id, step, undone)
            replayed = [*run.provenance.get("replayed_steps", []), [step + 1, reached]]
            provenance = run.provenance | {"replayed_steps": replayed}
            run = runs.update_run(writer.store, run, provenance=provenance)
        if STOPPED_ON in run.provenance:
            kept = {key: value for key, value in run.provenance.items() if key != STOPPED_ON}
            run = runs.update_run(writer.store, run, provenance=kept)
        Alerts(self._home, run.run_id).forget_after(step)
        writer.run = run
        stored = runs.read_metrics(writer.store, run.run_id)
        self._began -= max((m.value or 0 for m in stored if m.name == _WALL_TIME), default=0)

    def _child(self, step: int, path: StrPath | None) -> Run:
        """A new run for the evaluation of one checkpoint."""
        self._check_open()
        training = self._writer.run
        saved = None
        if path is not None:
            saved = str(path) if "://" in str(path) else str(Path(path).resolve())
        scoring = {k: v for k, v in training.params.items() if k in _SCORING_PARAMS}
        return Run(
            **training.model_dump(include={"label", "env", "env_version", "env_traits"}),
            kind=CHECKPOINT,
            policy=saved and f"hf:{saved}",
            parent_run_id=training.run_id,
            checkpoint_step=checked_step(step),
            checkpoint_path=saved,
            provenance={k: v for k, v in training.provenance.items() if k in _SCORING_PROVENANCE},
            params={"held_out": True} | scoring,
        )

    def _after_evaluation(self, result: RunResult) -> RunResult:
        check_held_out(self._writer.store, self._writer.run)
        self._watcher.nudge()
        return RunResult(
            runs.find_run(self._writer.store, result.run_id), result.summary, self._home
        )
