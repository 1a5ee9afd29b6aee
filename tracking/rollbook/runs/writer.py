"""The life of a run: begun, filled with episodes, summarised, published."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Never, Self

from rollbook.analysis.summary import Summary
from rollbook.errors import InputError, RollbookError, first_line
from rollbook.formats.rollout_files import STEMS
from rollbook.publish.publisher import Publisher
from rollbook.records.episode import Episode
from rollbook.records.run import Run, RunStatus, now
from rollbook.records.values import plain
from rollbook.redaction import redact, redact_settings
from rollbook.runs.finishing import store_summary, write_file
from rollbook.runs.provenance import collect_provenance
from rollbook.runs.results import RunResult, summarize_run
from rollbook.settings import Home
from rollbook.store import runs
from rollbook.store.database import StoreError
from rollbook.store.run_store import RunStore

log = logging.getLogger("rollbook")


class OwnerExitStack(ExitStack):
    """Unwinds only in the process that made it. A forked child that leaves its parent's `with`
    block, as by `sys.exit`, must not end the parent's run."""

    def __init__(self) -> None:
        super().__init__()
        self._owner = os.getpid()

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._owner

    def __exit__(self, *details: Any) -> bool | None:
        return None if self.is_inherited else super().__exit__(*details)


class RunWriter:
    """A run being written. However the `with` block ends, what was added is kept.

    While it is open the run is this process's alone. If the process dies, the run is interrupted.
    """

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
        plan: dict[str, Any] | None = None,
    ) -> None:
        """With `reopen`, the run is a stored one that goes on; one that is alive is refused.

        A `plan` is kept for `resume`.
        """
        self.run = run if reopen else _for_the_record(run)
        self.is_discarded = False
        self._reopen, self._plan = reopen, plan
        self._home, self._publisher = home, publisher
        self._output_dir = output_dir

    def __enter__(self) -> Self:
        if self._publisher:
            self._publisher.connect()
        store = RunStore(self._home)
        self._stores = {os.getpid(): store}
        try:
            self.run = store.reopen(self.run) if self._reopen else store.begin(self.run, self._plan)
            if self._publisher and self.run.mlflow_run_id:
                self._publisher.reopen(self.run.run_id)
        except BaseException:
            store.close()
            raise
        return self

    @property
    def store(self) -> RunStore:
        """A forked child gets its own, since another thread may have held the parent's lock."""
        if (pid := os.getpid()) not in self._stores:
            self._stores[pid] = next(iter(self._stores.values())).for_forked_child()
        return self._stores[pid]

    def add(self, episodes: Sequence[tuple[int | None, Episode]]) -> list[int]:
        return self.store.add_episodes(self.run.run_id, episodes)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self.store as store:
            if error is None:
                store.with_retry(lambda: self._finish(None))
            elif not self._stop(error):
                return
            if self._publisher:
                from rollbook.publish.sync import sync_or_warn  # slow to load

                self.run = sync_or_warn(store, self.run, self.result.summary, self._publisher)
                self.result = replace(self.result, run=self.run)

    def __reduce__(self) -> Never:
        raise InputError(
            "an open run cannot be sent to another process: return the episodes to the process "
            "that started it, or start a run in each"
        )

    def result_so_far(self) -> RunResult:
        return RunResult(self.run, summarize_run(self.store, self.run), self._home)

    def _stop(self, error: BaseException) -> bool:
        """End a run that was cut short, and say whether to publish it."""
        is_interrupt = isinstance(error, KeyboardInterrupt)
        if is_interrupt or isinstance(error, StoreError):
            self.store.stop_waiting()
        is_wanted = self._reopen or (is_interrupt and self._plan is not None)
        # If the store is what failed, the first error says so, and the run shows as interrupted.
        with suppress(RollbookError):
            self.is_discarded = not is_wanted and runs.discard_if_empty(self.store, self.run)
            if self.is_discarded:
                return False
            self.store.with_retry(lambda: self._finish(error))
            if not is_interrupt:
                return True
            if self._plan is None:
                log.warning(
                    "run %s keeps the episodes that were finished; 'rollbook sync' publishes it",
                    self.run.run_id,
                )
        return False

    def _finish(self, error: BaseException | None) -> None:
        store = self.store
        store.stop_taking_episodes()
        summary = summarize_run(store, self.run)
        status, reason = _verdict(summary, error)
        ending = {"status": status, "error": reason, "finished_at": now()}
        run = self.run.model_copy(update=ending)
        store_summary(store, run, summary)
        file = None
        try:
            # Before the status, so that a run which says it is finished has its file.
            if run.kind in STEMS and error is None:
                file = write_file(store, run, summary, self._output_dir)
        except StoreError:
            raise
        except RollbookError:
            store.end(ending)
            raise
        store.end(ending)
        self.run, self.result = run, RunResult(run, summary, self._home, file)


def _verdict(summary: Summary, error: BaseException | None) -> tuple[RunStatus, str | None]:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", None
    if error is not None:
        return "failed", redact(first_line(error))
    if 0 < summary.count("episode_count") == summary.count("error_episode_count"):
        return "failed", "every episode errored"
    return "finished", None


def _for_the_record(run: Run) -> Run:
    return run.model_copy(
        update={
            "env": run.env and redact(run.env),
            "policy": run.policy and redact(run.policy),
            "params": redact_settings(plain(run.params)),
            "provenance": collect_provenance(),
        }
    )
