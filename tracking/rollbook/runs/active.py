"""Tracking a user's own rollout loop."""

import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from numbers import Integral, Real
from types import TracebackType
from typing import Any, Self

from pydantic import ValidationError

from rollbook.errors import InputError
from rollbook.publish.publisher import LivePublisher, Publisher, PublishError, nest
from rollbook.records.episode import Episode, describe_invalid
from rollbook.records.run import EnvTraits, Metric, Run, checked_tags, new_run
from rollbook.records.values import plain
from rollbook.redaction import redact
from rollbook.runs.results import RunResult, summarize_run
from rollbook.runs.writer import RunWriter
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
    tags: Mapping[str, object] | None = None,
    nested: bool = False,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> "ActiveRun":
    """Start a run to log episodes into. Use it in a `with` block, or call its `finish`.

    `env`, `env_version` and `policy` are names to store with it, and `params` any settings.
    `lower_is_better` lists the outcomes for which less is better. `nested` puts the run under the
    active MLflow run.
    """
    names = {"env": env, "env_version": env_version, "policy": policy}
    run = described(new_run(label, "log", checkpoint_step), params, lower_is_better, **names)
    run.tags = checked_tags(tags)
    place = Home.locate(home)
    return ActiveRun(run, nest(run, place) if nested and mlflow else place, mlflow)


class OpenRun:
    """A run that takes data, from any thread or forked child, until it is finished."""

    def __init__(self, writer: RunWriter, resources: ExitStack) -> None:
        self.run_id = writer.run.run_id
        self._writer, self._resources = writer, resources
        self._owner, self._is_open = os.getpid(), True

    def log_metrics(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Store numbers of your own at a step, from 0. They appear in MLflow and in SQL."""
        self._check_open()
        if isinstance(step, Mapping) or not isinstance(metrics, Mapping):
            raise InputError("give a step and a dictionary, as in log_metrics(0, {'loss': 0.5})")
        step, values = checked_step(step), {str(name): plain(v) for name, v in metrics.items()}
        for name, value in values.items():
            if not isinstance(value, Real | None):
                raise InputError(f"the metric {name!r} is {value!r:.60}: give a number, or None")
        self._log_metrics(step, values)

    def finish(self) -> RunResult:
        """Summarise and publish the run. Calling it again only returns the same result."""
        self.__exit__(None, None, None)
        if self._is_forked_child:
            run, store = self._writer.run, self._writer.store
            return RunResult(run, summarize_run(store, run), store.home)
        return self._writer.result

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        self._is_open = False
        # A child that leaves its parent's `with` block, as by `sys.exit`, must not end the run.
        if not self._is_forked_child:
            self._resources.__exit__(kind, error, traceback)
        return None

    @property
    def _is_forked_child(self) -> bool:
        return os.getpid() != self._owner

    def _log_metrics(self, step: int, values: Mapping[str, float | None]) -> None:
        self._writer.log_metrics([Metric(name, value, step) for name, value in values.items()])

    def _check_open(self) -> None:
        if not self._is_open:
            raise InputError(f"run {self.run_id} is finished: start another")


class ActiveRun(OpenRun):
    """An evaluation whose episodes the caller makes."""

    def __init__(self, run: Run, home: Home, mlflow: bool) -> None:
        with ExitStack() as stack:
            publisher = stack.enter_context(Publisher(home)) if mlflow else None
            live = LivePublisher(home, publisher)
            stack.push(partial(self._correct_mlflow, live, publisher))
            writer = stack.enter_context(RunWriter(run, home, publisher))
            stack.enter_context(live).publish_soon([run.run_id])
            super().__init__(writer, stack.pop_all())

    def _correct_mlflow(
        self, live: LivePublisher, publisher: Publisher | None, kind: object, *_: object
    ) -> None:
        """Correct the MLflow run after an interruption, which would otherwise leave it as
        running."""
        if publisher and live.has_published:
            with suppress(PublishError):
                if self._writer.is_discarded:
                    publisher.delete(self.run_id)
                elif kind is KeyboardInterrupt:
                    publisher.mark_interrupted(self.run_id)

    def log_episode(self, episode: Episode | Mapping[str, Any]) -> int:
        """Store an `Episode`, or a dictionary of its fields, and return its `episode_id`.

        The episode is safe on disk when this returns.
        """
        self._check_open()
        return self._writer.add([(None, checked_episode(episode))])[0]


def described(
    run: Run, params: Mapping[str, Any] | None, lower_is_better: Collection[str], **names: object
) -> Run:
    """The run with the user's own names for its environment and policy."""
    fields = {field: str(name) for field, name in names.items() if name is not None}
    lower = [lower_is_better] if isinstance(lower_is_better, str) else sorted(lower_is_better)
    traits = EnvTraits(lower_is_better=lower)
    return run.model_copy(update={**fields, "env_traits": traits, "params": dict(params or {})})


def checked_episode(episode: Episode | Mapping[str, Any]) -> Episode:
    # An Episode may have been edited since it was validated.
    fields = episode.given_fields() if isinstance(episode, Episode) else episode
    try:
        checked = Episode.model_validate(fields)
    except ValidationError as error:
        raise InputError(describe_invalid(error)) from None
    checked.error = checked.error and redact(checked.error)
    return checked


def checked_step(step: int) -> int:
    if not (isinstance(step, Integral) and 0 <= step < 10**18):
        raise InputError(f"the step is {step!r:.60}: give a whole number, from 0")
    return int(step)
