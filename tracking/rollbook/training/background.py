"""What is done beside a training: its tables, its curves, its audit and its MLflow run."""

import logging
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from rollbook.analysis.audit import audit_runs
from rollbook.analysis.training import Training
from rollbook.errors import InputError, RollbookError, first_line
from rollbook.publish.publisher import Publisher, PublishError
from rollbook.publish.runs import publish_progress
from rollbook.publish.sync import publish_alone
from rollbook.records.run import Run
from rollbook.reports.evidence.claim import claim_folder
from rollbook.reports.evidence.folder import Parts, write_folder
from rollbook.settings import Home
from rollbook.store import runs
from rollbook.store.database import Store
from rollbook.store.training import list_evaluations

# A chore rests this many times as long as it took, so that its cost stays a fixed small share
# however long the run grows.
_REST_FACTOR = 20
_MIN_REST_S = 1.0
# An MLflow that has just failed would only make the trainer wait again.
_RETRY_AFTER_S = 15.0

log = logging.getLogger("rollbook")


@dataclass
class _Chore:
    do: Callable[[], None]
    failure: str
    """What to say, once, if it fails."""
    is_stale: bool = False
    rests_until: float = 0.0
    is_warm: bool = False


class Upkeep:
    def __init__(self, home: Home, run_id: str, folder: Path, mlflow: bool) -> None:
        self._store, self._run_id, self._folder = Store(home, write=True), run_id, folder
        self._publisher = Publisher(home) if mlflow else None
        self._files: set[Path] = set()
        self._published: set[tuple[str, str]] = set()
        self._mlflow_failed_at = -_RETRY_AFTER_S
        self._said: set[Hashable] = set()
        unwritten = "the evidence is incomplete ({}): 'rollbook evidence' writes it again"
        self._tables = _Chore(lambda: self._write("tables"), unwritten)
        self._audit = _Chore(self._warn_of_findings, "the reward could not be audited ({})")
        self._mlflow = _Chore(
            self._publish, "{}. Training goes on: 'rollbook sync' publishes it later"
        )
        curves = _Chore(lambda: self._write("curves"), unwritten)
        self._chores = [self._tables, curves, self._audit, *([self._mlflow] if mlflow else [])]

    def note_news(self) -> None:
        for chore in self._chores:
            chore.is_stale = True

    def do_next_chore(self) -> bool:
        """Do the chore that has been due the longest, and say whether there was one."""
        began = time.monotonic()
        due = [chore for chore in self._chores if chore.is_stale and chore.rests_until <= began]
        if not due:
            return False
        chore = min(due, key=lambda chore: chore.rests_until)
        chore.is_stale = False
        self._attempt(chore.do, chore.failure)
        ended = time.monotonic()
        # The first time is mostly spent in loading libraries.
        rest = (ended - began) * _REST_FACTOR if chore.is_warm else 0.0
        chore.rests_until, chore.is_warm = ended + max(rest, _MIN_REST_S), True
        return True

    def finish(self) -> None:
        try:
            runs.find_run(self._store, self._run_id)
        except InputError:  # it failed before its first rollout, and was discarded
            if self._publisher:
                self._attempt(partial(self._publisher.delete, self._run_id), self._mlflow.failure)
            return
        self._attempt(self._audit.do, self._audit.failure)
        if not self._attempt(lambda: self._write("all"), self._tables.failure):
            self._files.clear()  # so that publishing makes its own, and knows if any are missing
        if self._publisher and time.monotonic() - self._mlflow_failed_at >= _RETRY_AFTER_S:
            self._attempt(partial(self._publish, is_final=True), self._mlflow.failure)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._publisher:
            self._publisher.close()
        self._store.close()

    @property
    def _run(self) -> Run:
        return runs.find_run(self._store, self._run_id)

    def _attempt(self, do: Callable[[], object], failure: str) -> bool:
        try:
            do()
        except Exception as error:
            self._say_once(failure, failure.format(first_line(error)))
            return False
        return True

    def _say_once(self, topic: Hashable, warning: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning("%s", warning)

    def _write(self, parts: Parts) -> None:
        claim_folder(self._folder, self._run)
        written = write_folder(Training(self._store, self._run), self._folder, parts)
        self._files |= set(written.files)
        self._mlflow.is_stale = True
        for name, reason in written.failed.items():
            raise RollbookError(f"{name}: {reason}")

    def _warn_of_findings(self) -> None:
        for finding in audit_runs(self._store, [self._run]).findings:
            warning = f"the audit finds {finding.kind}: {finding.evidence}"
            self._say_once((finding.kind, finding.term), warning)

    def _publish(self, is_final: bool = False) -> None:
        assert self._publisher
        store, run = self._store, self._run
        files = sorted(filter(Path.is_file, self._files))
        try:
            if is_final:
                run = publish_alone(store, run, None, self._publisher, evidence=files or None)
            else:
                run = publish_progress(store, run, files, self._publisher)
            for child in list_evaluations(store, run):
                state = (child.run_id, f"{child.status} {child.params.get('held_out')}")
                if child.status != "running" and state not in self._published:
                    publish_alone(store, child, run, self._publisher)
                    self._published.add(state)
        except PublishError:
            self._mlflow_failed_at = time.monotonic()
            self._publisher.close()
            self._publisher = Publisher(store.home)
            raise
