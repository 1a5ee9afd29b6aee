"""Bringing MLflow up to date with the store."""

from tracking.api.results import summarize_run
from tracking.publish.publisher import Publisher
from tracking.publish.runs import publish_run, revision
from tracking.run import Run
from tracking.settings import Home, StrPath
from tracking.store.database import NoStoreError, Store
from tracking.store.runs import list_runs, update_run


def sync(home: StrPath | None = None) -> tuple[list[Run], list[Run]]:
    """Publish each run that MLflow lacks or has out of date. Returns those, and the others."""
    place = Home.locate(home)
    try:
        Store(place).close()
    except NoStoreError:
        return [], []
    published, unchanged = [], []
    with Publisher(place) as publisher, Store(place, write=True) as store:
        known = publisher.published()
        for run in reversed(list_runs(store)):
            there = known.get(run.run_id)
            # A run that someone deleted in MLflow stays deleted.
            if there is None or not (
                there["is_deleted"] or there["revision"] == revision(store, run)
            ):
                published.append(publish_run(store, run, summarize_run(store, run), publisher))
                continue
            if run.mlflow_run_id != there["mlflow_run_id"]:
                update_run(store, run, mlflow_run_id=there["mlflow_run_id"])
            unchanged.append(run)
    return published, unchanged
