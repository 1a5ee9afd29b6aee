"""What follows a run's last episode: its summary in the store, and its JSON file."""

import logging
import shutil
from itertools import count
from pathlib import Path

from rollbook.analysis.summary import Summary
from rollbook.errors import RollbookError
from rollbook.formats.rollout_files import file_name, write_rollout_file
from rollbook.records.run import TRAINING, Metric, Run
from rollbook.reports.terminal import repeated_step
from rollbook.store import runs
from rollbook.store.database import Store
from rollbook.store.deletion import CHECKPOINT_PREFIX

log = logging.getLogger("rollbook")


def store_summary(store: Store, run: Run, summary: Summary, *, update_parent: bool = True) -> None:
    before = [metric.name for metric in runs.read_metrics(store, run.run_id) if metric.step is None]
    runs.log_metrics(
        store, run.run_id, [Metric(*metric) for metric in summary.stored_metrics.items()]
    )
    if update_parent and run.parent_run_id and run.status == "finished":
        _log_in_parent(store, run, summary, before)


def _log_in_parent(store: Store, run: Run, summary: Summary, before: list[str]) -> None:
    """Of several evaluations of one step, the parent has the newest one's metrics and no others."""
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
    """Write the command's file whole, in place of the one that the run had before a resume."""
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
    except OSError:  # someone else's
        return False
