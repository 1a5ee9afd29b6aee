"""Listing runs, and showing one. Nothing here writes, creates a home or loads MLflow."""

from rollbook.analysis.summary import UNSCORED_COUNT
from rollbook.records.annotation import Annotation
from rollbook.records.episode import Episode
from rollbook.records.run import Run, RunFilter
from rollbook.runs.results import RunResult, named_run, resolve_runs, summarize_run
from rollbook.settings import Home, StrPath
from rollbook.store import runs
from rollbook.store.annotations import read_annotations
from rollbook.store.database import NoStoreError, Store
from rollbook.store.reader import find_episode
from rollbook.store.selection import Selection


def list_runs(
    home: StrPath | None = None, limit: int | None = None, wanted: RunFilter | None = None
) -> list[tuple[Run, dict[str, float | None]]]:
    """The newest runs with their summary metrics."""
    try:
        store = Store(Home.locate(home))
    except NoStoreError:
        return []
    with store:
        found = (wanted or RunFilter()).apply(runs.list_runs(store))[:limit]
        return [(run, summary_metrics(store, run)) for run in found]


def show_run(reference: str, home: StrPath | None = None) -> RunResult:
    with Store(Home.locate(home)) as store:
        run = named_run(store, reference)
        return RunResult(run, summarize_run(store, run), store.home)


def list_checkpoints(result: RunResult) -> list[tuple[Run, dict[str, float | None]]]:
    with Store(result.home) as store:
        return [
            (run, summary_metrics(store, run)) for run in runs.list_checkpoints(store, result.run)
        ]


def show_episode(reference: str, episode_id: int, home: StrPath | None = None) -> Episode:
    with Store(Home.locate(home)) as store:
        # no warning, since the episode id is unambiguous
        [run], _ = resolve_runs(store, [reference])
        return find_episode(store, run.run_id, episode_id)


def list_annotations(episode_id: int, home: StrPath | None = None) -> list[Annotation]:
    """An episode's newest annotation of each name and source."""
    with Store(Home.locate(home)) as store:
        every = read_annotations(store, Selection.of_ids([episode_id])).get(episode_id, [])
    return list({(one.name, one.source): one for one in every if one.source != "sample"}.values())


def summary_metrics(store: Store, run: Run) -> dict[str, float | None]:
    stored = [] if run.status == "running" else runs.read_metrics(store, run.run_id)
    metrics = {name: value for name, value, step in stored if step is None}
    is_missing = not metrics and run.status in ("running", "interrupted")
    if is_missing or (
        UNSCORED_COUNT not in metrics and runs.has_outdated_summary(store, run.run_id)
    ):
        return summarize_run(store, run).metrics
    metrics.pop("success_rate_with_errors", None)
    return metrics
