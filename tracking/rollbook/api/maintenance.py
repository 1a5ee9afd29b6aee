"""Looking after stored runs: `tag`, `rename`, `delete`, `copy` and `sync`."""

import logging
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from tqdm import tqdm

from rollbook.errors import InputError, first_line
from rollbook.publish.local import database_file
from rollbook.publish.publisher import Publisher, PublishError
from rollbook.publish.sync import current_mlflow_id, sync_all
from rollbook.records.run import CHECKPOINTS, NOTE, Run, checked_tags, new_run, parents_first
from rollbook.redaction import redact
from rollbook.runs.results import RunResult, locate_runs, named_run, summarize_run
from rollbook.runs.writer import store_summary
from rollbook.settings import Home, StrPath
from rollbook.store import copying, deletion, engines
from rollbook.store.database import NoStoreError, Store
from rollbook.store.runs import (
    find_run,
    has_outdated_summary,
    list_runs,
    rename_runs,
    settle_abandoned,
    tag_runs,
    with_checkpoints,
)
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
        tag_runs(store, runs[:1], noted, [NOTE] if note == "" else [])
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
    """Yield the store, and the run with its checkpoints. Then refresh that list, and sync
    MLflow."""
    place, [reference] = locate_runs([run], home)
    with Store(place, write=True, create=False) as store:
        runs = with_checkpoints(store, named_run(store, reference))
        yield store, runs
        runs[:] = [find_run(store, one.run_id) for one in runs]
        if mlflow and any(one.mlflow_run_id for one in runs):
            from rollbook.publish.sync import sync_or_warn  # slow to load

            with Publisher(place) as publisher:
                runs[:] = [sync_or_warn(store, one, None, publisher) for one in runs]


@dataclass(frozen=True)
class Deletion:
    """Everything that deleting a run removes."""

    run: Run
    checkpoints: list[Run]
    emptied_series: Run | None
    """The checkpoint series, if this run is its only checkpoint."""
    episode_count: int
    folders: list[Path]

    @property
    def runs(self) -> list[Run]:
        """All the runs to delete, with children before their parent."""
        return [*self.checkpoints, self.run, *filter(None, [self.emptied_series])]


def delete_run(
    run: str,
    *,
    confirm: Callable[[Deletion], bool] = lambda _: True,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> Deletion | None:
    """Delete a run and its checkpoints permanently, unless `confirm` returns False.

    MLflow comes first. If it is down, the store keeps the run, so that it can be deleted in both
    later. With `mlflow=False` the run stays in MLflow, and a warning says so.
    """
    place = Home.locate(home)
    with Store(place) as store:
        plan = _plan(store, named_run(store, run))
    if not confirm(plan):
        return None
    with ExitStack() as stack:
        store = stack.enter_context(Store(place, write=True))
        deletion.refuse_any_alive(store, plan.runs)
        publisher = None
        if mlflow and (place.tracking_uri or database_file(place.path).exists()):
            publisher = stack.enter_context(Publisher(place))
        removed = _remove_from_mlflow(plan, publisher) if publisher else set()
        deletion.delete_confirmed(store, plan.run.run_id, [one.run_id for one in plan.runs])
        _remove_folders(plan.folders)
        _warn_of_leftovers(plan, removed)
        if plan.run.parent_run_id and not plan.emptied_series:
            _refresh_parent(store, plan.run, publisher)
    return plan


def _plan(store: Store, run: Run) -> Deletion:
    family = with_checkpoints(store, run)
    deletion.refuse_any_alive(store, family)
    parent = find_run(store, run.parent_run_id) if run.parent_run_id else None
    is_last = parent and parent.kind == CHECKPOINTS and len(with_checkpoints(store, parent)) == 2
    emptied_series = parent if is_last else None
    return Deletion(
        run=run,
        checkpoints=family[1:],
        emptied_series=emptied_series,
        episode_count=deletion.count_episodes(store, family),
        folders=[
            folder
            for one in filter(None, [*family, emptied_series])
            # An id can come from a file or a shared database, and must not act as a path.
            if one.run_id.isalnum() and (folder := store.home.run_folder(one.run_id)).exists()
        ],
    )


def _remove_from_mlflow(plan: Deletion, publisher: Publisher) -> set[str]:
    """Delete the runs in MLflow, and return the MLflow ids of those that it had."""
    try:
        known = publisher.published()
        found = [run.run_id for run in plan.runs if run.run_id in known]
        for run_id in found:
            for uri in publisher.delete(run_id):
                log.warning(
                    "MLflow did not delete the artifacts at %s: remove them yourself", redact(uri)
                )
    except PublishError as error:
        raise PublishError(
            f"{error}. The store still has run {plan.run.run_id}: delete it when MLflow is "
            "back, or now with --no-mlflow, which leaves it in MLflow"
        ) from error
    return {known[run_id]["mlflow_run_id"] for run_id in found}


def _remove_folders(folders: list[Path]) -> None:
    for folder in folders:
        try:
            folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)
        except OSError as error:
            log.warning("cannot remove %s (%s): remove it yourself", folder, error.strerror)


def _warn_of_leftovers(plan: Deletion, removed: set[str]) -> None:
    published = [run.mlflow_run_id for run in plan.runs if run.mlflow_run_id]
    if left := [its_id for its_id in published if its_id not in removed]:
        log.warning(
            "not deleted in MLflow: %s. Delete it yourself in the MLflow that it was published to",
            ", ".join(left),
        )


def _refresh_parent(store: Store, run: Run, publisher: Publisher | None) -> None:
    from rollbook.publish.sync import sync  # loads the audit and the reports

    parent = find_run(store, str(run.parent_run_id))
    if not parent.mlflow_run_id:
        return
    later = f"MLflow shows the metrics of {run.name} in {parent.name} until 'rollbook sync'"
    if not publisher:
        log.warning("%s", later)
        return
    try:
        renewed = sync(store, parent, publisher)
    except PublishError as error:
        log.warning("%s. %s", first_line(error), later)
        return
    if parent.status == "running":
        log.warning("MLflow shows the metrics of %s until the training ends", run.name)
    elif renewed.mlflow_run_id != parent.mlflow_run_id:
        log.info(
            "MLflow cannot remove a metric, so %s now has a new run, with your notes and tags. "
            "Anything else that you added stays with the deleted run %s",
            parent.name,
            parent.mlflow_run_id,
        )


@dataclass
class Copied:
    """What became of each of the home's runs."""

    target: str
    """The database, without its password."""
    episode_count: int = 0
    """The episodes that were added to it, superseded ones too."""
    copied: list[Run] = field(default_factory=list)
    unchanged: list[Run] = field(default_factory=list)
    """The database had all of these already."""
    running: list[Run] = field(default_factory=list)
    """Left out, since they or their parent are still being written."""
    diverged: list[Run] = field(default_factory=list)
    """Runs that were not copied, since they have changed in both stores."""


def copy_home(home: StrPath | None = None) -> Copied:
    """Copy the runs of the home's SQLite store into the database of `ROLLBOOK_DATABASE_URL`.

    Each run arrives whole or not at all, so it is safe to repeat.
    """
    place = Home.locate(home)
    if engines.sqlite_file(engines.store_url(place)):
        raise InputError(
            "there is no PostgreSQL database to copy into: set ROLLBOOK_DATABASE_URL to "
            "postgresql://USER@HOST/DATABASE"
        )
    with (
        Store(replace(place, database_url=None)) as source,
        Store(place, write=True) as target,
        tqdm(unit="episode", disable=None, leave=False) as bar,
    ):
        done = Copied(target.location)

        def advance(count: int) -> None:
            done.episode_count += count
            bar.update(count)

        runs = parents_first(list_runs(source))
        alive = {run.run_id for run in runs if run.status == "running"}
        for run in runs:
            if alive & {run.run_id, run.parent_run_id}:
                done.running.append(run)
            else:
                getattr(done, copying.copy_run(source, target, run.run_id, advance)).append(run)
    return done


def sync(home: StrPath | None = None) -> tuple[list[Run], list[Run]]:
    """Publish all runs. Returns those that were published, and those already up to date."""
    place = Home.locate(home)
    try:
        Store(place).close()
    except NoStoreError:
        return [], []
    with Publisher(place) as publisher, Store(place, write=True) as store:
        outdated = [run for run in list_runs(store) if has_outdated_summary(store, run.run_id)]
        for run in (*settle_abandoned(store), *outdated):
            store_summary(store, run, summarize_run(store, run))
        publisher.forget_hang()
        runs = parents_first(list_runs(store))
        publisher.list_once()
        current = {run.run_id for run in runs if current_mlflow_id(store, run, publisher)}
        done = list(sync_all(store, runs, publisher))
    return [r for r in done if r.run_id not in current], [r for r in done if r.run_id in current]
