"""Background work during a training: its alerts, evidence files, audit and MLflow run."""

import logging
import os
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from rollbook.analysis.diagnosis import KINDS
from rollbook.errors import InputError, RollbookError, first_line
from rollbook.publish.publisher import Publisher, PublishError
from rollbook.publish.sync import sync, sync_parts
from rollbook.records.run import Run
from rollbook.reports.evidence.folder import REPORT, Parts, Written, claim_folder, write_folder
from rollbook.results.diagnosis import audit_runs
from rollbook.results.training import Training
from rollbook.runs.alerts import Alerts
from rollbook.settings import Home
from rollbook.store import runs
from rollbook.store.database import Store
from rollbook.store.training import list_evaluations

# Each job pauses between passes, so that it uses at most 5% of a core. With few cores that would
# slow the trainer, so all but the diagnosis pause for up to two minutes, to use 0.25% of them all.
_SHARE_OF_CORE, _SHARE_OF_MACHINE = 0.05, 0.0025
_MIN_PAUSE_S, _MAX_SPARING_PAUSE_S = 1.0, 120.0
# At the end, do not make the trainer wait for an MLflow that failed this recently.
_RETRY_AFTER_S = 15.0

log = logging.getLogger("rollbook")


@dataclass
class _Job:
    do: Callable[[], bool | None]
    """Returns True if it worked off a backlog, which a pause would only let grow."""
    failure: str
    """The warning to log, once, if it fails."""
    is_urgent: bool = False
    is_stale: bool = False
    due_at: float = 0.0
    is_warm: bool = False

    def pause_after(self, seconds: float) -> float:
        sparing = 0 if self.is_urgent else seconds / _SHARE_OF_MACHINE / (os.cpu_count() or 1)
        return max(seconds / _SHARE_OF_CORE, min(sparing, _MAX_SPARING_PAUSE_S))


class BackgroundJobs:
    def __init__(self, home: Home, run_id: str, folder: Path, mlflow: bool, alerts: Alerts) -> None:
        self._alerts = alerts
        self._store, self._run_id, self._folder = Store(home, write=True), run_id, folder
        self._publisher = Publisher(home) if mlflow else None
        self._files: set[Path] = set()
        self._final_evidence: Written | None = None
        self._mlflow_failed_at = -_RETRY_AFTER_S
        self._warned: set[Hashable] = set()
        unwritten = "the evidence is incomplete ({}): 'rollbook evidence' writes it again"
        self._tables = _Job(lambda: self._write("tables"), unwritten)
        self._audit = _Job(self._warn_of_findings, "the reward could not be audited ({})")
        self._scan = _Job(self._diagnose_text, "the rollouts could not be scanned ({})")
        unpublished = "{}. Training continues: 'rollbook sync' publishes it later"
        self._mlflow = _Job(self._publish_progress, unpublished)
        curves = _Job(lambda: self._write("curves"), unwritten)
        undiagnosed = "the training could not be diagnosed ({})"
        self._diagnosis = _Job(self._diagnose_curves, undiagnosed, is_urgent=True)
        self._jobs = [self._diagnosis, self._tables, curves, self._audit, self._scan]
        if mlflow:
            self._jobs += [self._mlflow, _Job(self._publish_parts, unpublished)]

    def mark_stale(self) -> None:
        for job in self._jobs:
            job.is_stale = True

    def do_next_job(self) -> bool:
        """Run the job that has been due the longest, and return whether there was one."""
        began = time.monotonic()
        due = [job for job in self._jobs if job.is_stale and job.due_at <= began]
        if not due:
            return False
        job = min(due, key=lambda job: job.due_at)
        job.is_stale = False
        had_backlog = self._attempt(job.do, job.failure)
        ended = time.monotonic()
        # The first time is mostly spent in loading libraries.
        pause = job.pause_after(ended - began) if job.is_warm and not had_backlog else 0.0
        job.due_at, job.is_warm = ended + max(pause, _MIN_PAUSE_S), True
        return True

    def finish(self, *, publish_first: bool) -> None:
        """`publish_first` sends the final status and the last episodes before the slow report."""
        try:
            runs.find_run(self._store, self._run_id)
        except InputError:  # it failed before its first rollout, and was discarded
            if self._publisher:
                self._attempt(partial(self._publisher.delete, self._run_id), self._mlflow.failure)
            return
        if publish_first:
            self._attempt(self._diagnosis.do, self._diagnosis.failure)
            self._attempt(self._tables.do, self._tables.failure)
            # With a file missing, the run is not marked as up to date, so `sync` would complete it.
            files = sorted(filter(Path.is_file, self._files))
            self._publish_at_end(Written(files, {}, {REPORT: "it is still being written"}))
        training = Training(self._store, self._run)  # scanned once, for the warning and the report
        self._attempt(self._audit.do, self._audit.failure)
        self._attempt(lambda: self._diagnose_text(training), self._scan.failure)
        self._attempt(lambda: self._write("all", training), self._tables.failure)
        self._publish_at_end(self._final_evidence)

    def _publish_at_end(self, evidence: Written | None) -> None:
        if self._publisher and time.monotonic() - self._mlflow_failed_at >= _RETRY_AFTER_S:
            self._attempt(lambda: self._publish(self._run, evidence), self._mlflow.failure)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._publisher:
            self._publisher.close()
        self._store.close()

    @property
    def _run(self) -> Run:
        return runs.find_run(self._store, self._run_id)

    def _attempt(self, do: Callable[[], object], failure: str) -> object:
        try:
            return do()
        except Exception as error:
            self._warn_once(failure, failure.format(first_line(error)))
            return None

    def _warn_once(self, topic: Hashable, warning: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", warning)

    def _write(self, parts: Parts, training: Training | None = None) -> None:
        claim_folder(self._folder, self._run)
        written = write_folder(training or Training(self._store, self._run), self._folder, parts)
        self._files |= set(written.files)
        if parts == "all":
            self._final_evidence = written
        self._mlflow.is_stale = True
        for name, reason in written.failed.items():
            raise RollbookError(f"{name}: {reason}")

    def _warn_of_findings(self) -> None:
        for finding in audit_runs(self._store, [self._run]).findings:
            if finding.kind not in (*KINDS, "collapse"):  # the diagnosis is surer of those
                warning = f"the audit finds {finding.kind}: {finding.evidence}"
                self._warn_once((finding.kind, finding.term), warning)

    def _diagnose_curves(self) -> None:
        self._alerts.check(Training(self._store, self._run), with_text=False)

    def _diagnose_text(self, training: Training | None = None) -> None:
        training = training or Training(self._store, self._run)
        self._alerts.check(training, with_text=True)
        is_told = any(alert.kind == "rewarded_pattern" for alert in self._alerts.so_far())
        if not is_told and (pattern := training.scan.spreading):
            facts = "; ".join([pattern.change, *pattern.effects])
            self._warn_once(
                "pattern",
                f"a rewarded pattern is spreading: {pattern.name()} {facts}. To tell learning from "
                f"reward hacking: rollbook show {self._run_id} --episode {pattern.episodes[0]}",
            )

    def _publish_progress(self) -> None:
        if (run := self._run).status == "running":  # otherwise `finish` is about to publish it
            self._publish(run, Written(sorted(filter(Path.is_file, self._files)), {}, {}))

    def _publish_parts(self) -> bool:
        with self._publishing() as publisher:
            return sync_parts(self._store, self._run, publisher)

    def _publish(self, run: Run, evidence: Written | None) -> None:
        with self._publishing() as publisher:
            sync(self._store, run, publisher, evidence=evidence)
            for child in list_evaluations(self._store, run):
                # If the training has just ended, `finish` publishes the rest with its evidence.
                if child.status != "running" and self._run.status == run.status:
                    sync(self._store, child, publisher)

    @contextmanager
    def _publishing(self) -> Iterator[Publisher]:
        """After a failure, the next attempt starts with a new publisher."""
        assert self._publisher
        try:
            yield self._publisher
        except PublishError:
            self._mlflow_failed_at = time.monotonic()
            self._publisher.close()
            self._publisher = Publisher(self._store.home)
            raise
