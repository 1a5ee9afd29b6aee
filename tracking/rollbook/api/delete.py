"""Removing a run from the store, the home and MLflow."""

import logging
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from rollbook.errors import first_line
from rollbook.publish.local import database_file
from rollbook.publish.publisher import Publisher, PublishError
from rollbook.records.run import CHECKPOINTS, Run
from rollbook.redaction import redact
from rollbook.runs.results import named_run
from rollbook.settings import Home, StrPath
from rollbook.store import deletion
from rollbook.store.database import Store
from rollbook.store.runs import find_run, with_checkpoints

log = logging.getLogger("rollbook")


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
        """Each before its parent."""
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
    """Return the MLflow ids of the runs that were there."""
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
