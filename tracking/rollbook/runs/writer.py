"""The one way to start, write and finish a run: an evaluation, a training, a loop or an import."""

import getpass
import logging
import os
import platform
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from pathlib import Path
from types import TracebackType
from typing import Any, Never, Self

from rollbook.analysis.summary import Summary
from rollbook.errors import InputError, RollbookError, first_line
from rollbook.formats.rollout_files import file_name, has_rollout_file, write_rollout_file
from rollbook.publish.publisher import Publisher
from rollbook.records.episode import Episode, mask_secrets, secrets_of_run
from rollbook.records.run import CHECKPOINTS, TRAINING, Metric, Run, RunStatus, now
from rollbook.records.values import plain
from rollbook.redaction import Secret, redact, redact_settings, secrets_in_environment
from rollbook.reports.terminal import repeated_step
from rollbook.runs.results import RunResult, summarize_run
from rollbook.settings import Home
from rollbook.store import runs
from rollbook.store.database import Store, StoreError
from rollbook.store.deletion import CHECKPOINT_PREFIX
from rollbook.store.episodes import EncodedEpisode
from rollbook.store.run_store import RunStore

ALL_ERRORED = "every episode errored"

log = logging.getLogger("rollbook")

_PACKAGES = (
    *("rollbook", "mlflow", "numpy", "scipy", "vmecpp", "gymnasium", "openenv"),
    *("openai", "torch", "transformers", "peft", "trl"),
)


class RunWriter:
    """Starts a run, stores its episodes and metrics, and then summarises and publishes it.

    However the `with` block ends, what was added is kept. No other process can write the run
    meanwhile, and if this one dies the run shows as interrupted.
    """

    result: RunResult
    """Set when the run is finished."""
    failure: str | None = None
    """Set it to end the run as failed, for this reason."""

    def __init__(
        self,
        run: Run,
        home: Home,
        publisher: Publisher | None = None,
        *,
        reopen: bool = False,
        imported: bool = False,
        plan: dict[str, Any] | None = None,
        output_dir: Path | None = None,
        secrets: Iterable[Secret] = (),
    ) -> None:
        """`reopen` continues a stored run, and `plan` is stored for `resume`.

        An `imported` run is stored as it is given, and its importer calls `finish` or removes it.
        The `secrets` are masked in episodes, as are those in the run's settings and environment
        variables.
        """
        self.secrets = {*secrets, *secrets_of_run(run)}
        self.run = run if reopen or imported else _with_provenance(run)
        self.is_discarded = False
        self._home, self._publisher, self._output_dir = home, publisher, output_dir
        self._reopen, self._imported, self._plan = reopen, imported, plan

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
        """This process's store. A forked child opens its own, since the parent's lock may be
        held."""
        if (pid := os.getpid()) not in self._stores:
            self._stores[pid] = next(iter(self._stores.values())).for_forked_child()
        return self._stores[pid]

    def add(self, episodes: Sequence[tuple[int | None, Episode | EncodedEpisode]]) -> list[int]:
        """Store episodes, each with its position in the run's plan, and return their ids."""
        secrets = self.secrets.union(secrets_in_environment())
        masked = [
            (position, mask_secrets(one, secrets) if isinstance(one, Episode) else one)
            for position, one in episodes
        ]
        return self.store.add_episodes(self.run.run_id, masked)

    def log_metrics(self, metrics: Sequence[Metric]) -> None:
        runs.log_metrics(self.store, self.run.run_id, metrics)

    def finish(
        self, run: Run, summary: Summary | None = None, *, update_parent: bool = True
    ) -> None:
        """Store the summary, and then the final status and provenance that `run` has."""
        store, file = self.store, None
        if summary is None:
            summary = summarize_run(store, run)
        if run.kind != CHECKPOINTS:
            store_summary(store, run, summary, update_parent=update_parent)
        ending = run.model_dump(include={"status", "error", "finished_at", "provenance"})
        try:
            # Write the file before the status, so that a finished run always has its file.
            if self._needs_file(run):
                file = write_file(store, run, summary, self._output_dir)
        except StoreError:
            raise
        except RollbookError:
            store.end(ending)
            raise
        store.end(ending)
        self.run, self.result = run, RunResult(run, summary, self._home, file)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self.store as store:
            if self._imported:
                return
            if error is None:
                store.with_retry(lambda: self._finish_after(None))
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

    def _needs_file(self, run: Run) -> bool:
        is_complete = run.status == "finished" or run.error in (ALL_ERRORED, self.failure or "")
        return is_complete and not self._imported and has_rollout_file(run, self._output_dir)

    def _finish_after(self, error: BaseException | None) -> None:
        self.store.stop_taking_episodes()
        summary = summarize_run(self.store, self.run)
        status, reason = _final_status(summary, error)
        if self.failure and error is None:
            status, reason = "failed", self.failure
        ending = {"status": status, "error": reason, "finished_at": now()}
        self.finish(self.run.model_copy(update=ending), summary)

    def _stop(self, error: BaseException) -> bool:
        """End a run that was cut short, and return whether to publish it."""
        is_interrupt = isinstance(error, KeyboardInterrupt)
        if is_interrupt or isinstance(error, StoreError):
            self.store.stop_waiting()
        can_resume = self._reopen or (is_interrupt and self._plan is not None)
        # If the store is what failed, the first error says so, and the run shows as interrupted.
        with suppress(RollbookError):
            self.is_discarded = not can_resume and runs.discard_if_empty(self.store, self.run)
            if self.is_discarded:
                return False
            self.store.with_retry(lambda: self._finish_after(error))
            if not is_interrupt:
                return True
            if self._plan is None:
                log.warning(
                    "run %s keeps the episodes that were finished; 'rollbook sync' publishes it",
                    self.run.run_id,
                )
        return False


def _final_status(summary: Summary, error: BaseException | None) -> tuple[RunStatus, str | None]:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", None
    if error is not None:
        return "failed", redact(first_line(error))
    if 0 < summary.count("episode_count") == summary.count("error_episode_count"):
        return "failed", ALL_ERRORED
    return "finished", None


def _with_provenance(run: Run) -> Run:
    """The run with its provenance added and its secrets masked."""
    return run.model_copy(
        update={
            "env": run.env and redact(run.env),
            "policy": run.policy and redact(run.policy),
            "params": redact_settings(plain(run.params)),
            "provenance": run.provenance | collect_provenance(),
        }
    )


def store_summary(store: Store, run: Run, summary: Summary, *, update_parent: bool = True) -> None:
    before = [metric.name for metric in runs.read_metrics(store, run.run_id) if metric.step is None]
    runs.log_metrics(
        store, run.run_id, [Metric(*metric) for metric in summary.stored_metrics.items()]
    )
    if update_parent and run.parent_run_id and run.status == "finished":
        _log_in_parent(store, run, summary, before)


def _log_in_parent(store: Store, run: Run, summary: Summary, before: list[str]) -> None:
    """Log a checkpoint's summary in its parent. Of a step's evaluations, only the newest counts."""
    parent, step = runs.find_run(store, str(run.parent_run_id)), run.checkpoint_step
    others = [
        other
        for other in runs.with_checkpoints(store, parent)[1:]
        if (other.checkpoint_step, other.status) == (step, "finished")
        and other.run_id != run.run_id
    ]
    if others:
        *older, newest = sorted([*others, run], key=lambda one: one.created_at)
        log.warning("%s", repeated_step(newest, older))
        if newest is not run:
            return
    earlier = {m.name: None for other in others for m in runs.read_metrics(store, other.run_id)}
    prefix = CHECKPOINT_PREFIX if parent.kind == TRAINING else ""
    values = (dict.fromkeys(before) | earlier | summary.stored_metrics).items()
    runs.log_metrics(store, parent.run_id, [Metric(prefix + n, value, step) for n, value in values])


def write_file(store: Store, run: Run, summary: Summary, output_dir: Path | None) -> Path:
    """Write the run's JSON file atomically, replacing the one from before a resume."""
    folder = output_dir or store.home.run_folder(run.run_id)
    drafts = folder / f".{run.run_id}.draft"
    try:
        draft = write_rollout_file(store, run, summary, drafts)
        return draft.replace(_claim_name(run, folder))
    except OSError as error:
        raise RollbookError(
            f"cannot write to {folder} ({error.strerror}). Run {run.run_id} is stored: "
            f"'rollbook resume {run.run_id} --output-dir DIR' writes its file"
        ) from error
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


def _claim_name(run: Run, folder: Path) -> Path:
    for attempt in count(1):
        path = folder / file_name(run, attempt)
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            if not _is_file_of(run, path):
                continue
        break
    return path


def _is_file_of(run: Run, path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return f'"run_id": "{run.run_id}"'.encode() in file.read(200)
    except OSError:  # an unreadable file is not ours
        return False


def collect_provenance() -> dict[str, Any]:
    packages = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            packages[name] = version(name)
    user = current_user()
    return {"packages": packages, **_git_state(), **({"user": user} if user else {})}


def current_user() -> str | None:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    return None


def _git_state() -> dict[str, Any]:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch"]
    try:
        output = subprocess.run(command, capture_output=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    lines = output.decode(errors="replace").splitlines()
    commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid ")), None)
    if commit in (None, "(initial)"):
        return {}
    return {"git_commit": commit, "git_clean": all(line.startswith("#") for line in lines)}
