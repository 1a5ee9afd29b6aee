"""`tag` and `rename`: organising runs that are already stored."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from rollbook.errors import InputError
from rollbook.publish.publisher import Publisher
from rollbook.records.run import Run, new_run
from rollbook.records.tags import NOTE, checked_tags
from rollbook.runs.results import RunResult, locate_runs, named_run
from rollbook.settings import StrPath
from rollbook.store.database import Store
from rollbook.store.runs import find_run, list_runs, with_checkpoints
from rollbook.store.tags import rename_runs, tag_runs
from rollbook.text import plural

log = logging.getLogger("rollbook")


def tag(
    run: str | RunResult,
    tags: Mapping[str, object] | None = None,
    *,
    note: str | None = None,
    remove: Collection[str] = (),
    home: StrPath | None = None,
    mlflow: bool = True,
) -> Run:
    """Set and remove tags of a run and of its checkpoints, and return the run.

    A `note` is the tag `note`, on this run alone. An empty one removes it.
    """
    added = checked_tags(tags)
    removed = [remove] if isinstance(remove, str) else list(remove)
    if not (added or removed or note is not None):
        raise InputError("nothing to change: give KEY=VALUE, --note or --remove")
    with _changing(run, home, mlflow) as (store, runs):
        for key in set(removed) - {key for one in runs for key in one.tags}:
            raise InputError(f"--remove: run {runs[0].run_id} has no tag {key!r}")
        noted = checked_tags({NOTE: note} if note else {})
        tag_runs(store, runs, added, removed)
        tag_runs(store, runs[:1], noted, [NOTE] * (note == ""))
    return runs[0]


def rename(
    run: str | RunResult, label: str, *, home: StrPath | None = None, mlflow: bool = True
) -> Run:
    """Give a run and its checkpoints another label, and return the run."""
    new_run(label, "rename")  # rejects an invalid label
    with _changing(run, home, mlflow) as (store, runs):
        if parent := runs[0].parent_run_id:
            raise InputError(
                f"{runs[0].name} is a checkpoint, and has its parent's label: rename run {parent}"
            )
        for one in (one for one in runs if one.status == "running"):
            raise InputError(f"run {one.run_id} is still running: rename it when it has ended")
        others = [r for r in list_runs(store) if r.label == label and not r.parent_run_id]
        if others and runs[0].label != label:
            message = "%s had the label %r already: it means the newest, or with --across-runs all"
            log.warning(message, plural(len(others), "other run"), label)
        rename_runs(store, [one for one in runs if one.label != label], label)
    return runs[0]


@contextmanager
def _changing(
    run: str | RunResult, home: StrPath | None, mlflow: bool
) -> Iterator[tuple[Store, list[Run]]]:
    """Yields the run and its checkpoints. Afterwards the list is current, and so is MLflow."""
    place, [reference] = locate_runs([run], home)
    with Store(place, write=True, create=False) as store:
        runs = with_checkpoints(store, named_run(store, reference))
        yield store, runs
        runs[:] = [find_run(store, one.run_id) for one in runs]
        if mlflow and any(one.mlflow_run_id for one in runs):
            from rollbook.publish.sync import sync_or_warn  # slow to load

            with Publisher(place) as publisher:
                runs[:] = [sync_or_warn(store, one, None, publisher) for one in runs]
