"""Bringing MLflow up to date with the store."""

from rollbook.publish.publisher import Publisher
from rollbook.publish.runs import revision
from rollbook.publish.sync import publish_alone
from rollbook.records.run import Run, parents_first
from rollbook.runs.finishing import store_summary
from rollbook.runs.results import summarize_run
from rollbook.settings import Home, StrPath
from rollbook.store.database import NoStoreError, Store
from rollbook.store.runs import list_runs, settle_abandoned, update_run


def sync(home: StrPath | None = None) -> tuple[list[Run], list[Run]]:
    """Publish each run that MLflow lacks or has out of date. Returns those, and the others."""
    place = Home.locate(home)
    try:
        Store(place).close()
    except NoStoreError:
        return [], []
    published, unchanged = [], []
    with Publisher(place) as publisher, Store(place, write=True) as store:
        for run in settle_abandoned(store):
            store_summary(store, run, summarize_run(store, run))
        publisher.forget_hang()
        known = publisher.published()
        done: dict[str | None, Run] = {}
        for run in parents_first(list_runs(store)):
            there = known.get(run.run_id)
            # A run that someone deleted in MLflow stays deleted.
            if there and (there["is_deleted"] or there["revision"] == revision(store, run)):
                if run.mlflow_run_id != there["mlflow_run_id"]:
                    run = update_run(store, run, mlflow_run_id=there["mlflow_run_id"])
                unchanged.append(run)
            else:
                run = publish_alone(store, run, done.get(run.parent_run_id), publisher)
                published.append(run)
            done[run.run_id] = run
    return published, unchanged
