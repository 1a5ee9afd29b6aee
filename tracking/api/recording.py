"""The life of a run: begun, filled with episodes, summarised, published."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Self

from tracking.analysis.summary import Summary
from tracking.api.results import RunResult, summarize_run
from tracking.episode import Episode
from tracking.errors import RollbookError, first_line
from tracking.provenance import collect_provenance
from tracking.publish.publisher import Publisher, PublishError
from tracking.redaction import redact, redact_settings
from tracking.reports.rollout_files import STEMS, write_rollout_file
from tracking.run import TRAINING, Metric, Run, RunStatus, now
from tracking.settings import Home
from tracking.store import runs
from tracking.store.database import Store
from tracking.store.episodes import add_episodes
from tracking.values import plain

log = logging.getLogger("rollbook")


class Recording:
    """A run being written. However the `with` block ends, what was added is kept."""

    result: RunResult
    """Set when the block ends."""

    def __init__(
        self,
        run: Run,
        home: Home,
        publisher: Publisher | None,
        output_dir: Path | None = None,
        *,
        reopen: bool = False,
    ) -> None:
        """With `reopen`, the run is a stored one that goes on."""
        self.run = run if reopen else _for_the_record(run)
        self._reopen = reopen
        self._home, self._publisher = home, publisher
        self._output_dir = output_dir

    def __enter__(self) -> Self:
        if self._publisher:
            self._publisher.connect()
        self.store = Store(self._home, write=True)
        if self._reopen:
            self.run = runs.update_run(
                self.store, self.run, status="running", error=None, finished_at=None
            )
        else:
            self.run = runs.add_run(self.store, self.run)
        return self

    def add(self, episodes: Sequence[tuple[int | None, Episode]]) -> list[int]:
        return add_episodes(self.store, self.run.run_id, episodes)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self.store as store:
            if error is not None and runs.discard_if_empty(store, self.run):
                return
            self.result = self._finish(error)
            if isinstance(error, KeyboardInterrupt):
                log.warning(
                    "run %s keeps the episodes that were finished; 'rollbook sync' publishes it",
                    self.run.run_id,
                )
            elif self._publisher:
                self._publish(self._publisher)

    def _finish(self, error: BaseException | None) -> RunResult:
        store, summary = self.store, summarize_run(self.store, self.run)
        count = summary.count("episode_count")
        status: RunStatus = "finished"
        reason = None
        if isinstance(error, KeyboardInterrupt):
            status = "interrupted"
        elif error is not None:
            status, reason = "failed", redact(first_line(error))
        elif count and count == summary.count("error_episode_count"):
            status, reason = "failed", "every episode errored"
        figures = summary.metrics.items()
        runs.log_metrics(store, self.run.run_id, [Metric(*figure) for figure in figures])
        if self.run.parent_run_id and status == "finished":  # so that the parent charts them
            parent, step = runs.find_run(store, self.run.parent_run_id), self.run.checkpoint_step
            # A training has figures of the same names for its own rollouts.
            prefix = "checkpoint/" if parent.kind == TRAINING else ""
            charted = [Metric(prefix + name, value, step) for name, value in figures]
            runs.log_metrics(store, parent.run_id, charted)
        self.run = runs.update_run(store, self.run, status=status, error=reason, finished_at=now())
        file = self._write_file(summary) if self.run.kind in STEMS and error is None else None
        return RunResult(self.run, summary, self._home, file)

    def _write_file(self, summary: Summary) -> Path:
        folder = self._output_dir or self._home.run_folder(self.run.run_id)
        try:
            return write_rollout_file(self.store, self.run, summary, folder)
        except OSError as error:
            raise RollbookError(
                f"cannot write to {folder} ({error.strerror}). Run {self.run.run_id} is stored: "
                "'rollbook sync' puts its file among the MLflow artifacts"
            ) from error

    def _publish(self, publisher: Publisher) -> None:
        from tracking.api.publishing import publish  # brings the audit, which --no-mlflow spares

        try:
            self.run = publish(self.store, self.run, publisher, self.result.summary)
            self.result = replace(self.result, run=self.run)
        except Exception as error:  # whatever went wrong, the caller must still get the run
            reason = error if isinstance(error, PublishError) else f"publishing failed ({error!r})"
            log.warning("%s. The run is stored: 'rollbook sync' publishes it later", reason)


def _for_the_record(run: Run) -> Run:
    return run.model_copy(
        update={
            "env": run.env and redact(run.env),
            "policy": run.policy and redact(run.policy),
            "params": redact_settings(plain(run.params)),
            "provenance": collect_provenance(),
        }
    )
