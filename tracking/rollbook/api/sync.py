"""`sync`: publishing every run that is missing or outdated in MLflow."""

from rollbook.publish.publisher import Publisher
from rollbook.publish.sync import current_mlflow_id, sync_all
from rollbook.records.run import Run, parents_first
from rollbook.runs.finishing import store_summary
from rollbook.runs.results import summarize_run
from rollbook.settings import Home, StrPath
from rollbook.store.database import NoStoreError, Store
from rollbook.store.runs import has_outdated_summary, list_runs, settle_abandoned


def sync(home: StrPath | None = None) -> tuple[list[Run], list[Run]]:
    """Return the runs that were published, and those that were already up to date."""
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
