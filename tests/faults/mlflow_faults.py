"""Concurrent evaluations, and what MLflow must hold after a fault."""

import re
import time

from mlflow import MlflowClient

from rollbook.publish.local import database_uri
from tests.faults.harness import evaluation


def local_client(place):
    return MlflowClient(database_uri(place.home.path))


def published(client, experiment="rollbook"):
    """Each run as MLflow shows it, except for ids and times, with every point of every metric."""
    experiment_id = client.get_experiment_by_name(experiment).experiment_id
    return [_shown(client, run) for run in client.search_runs([experiment_id])]


def _shown(client, run):
    run_id = run.info.run_id
    traces = client.search_traces(
        locations=[run.info.experiment_id], run_id=run_id, max_results=500
    )
    files = client.list_artifacts(run_id) + client.list_artifacts(run_id, "traces")
    return {
        "name": run.info.run_name,
        "status": run.info.status,
        "params": run.data.params,
        "tags": sorted(run.data.tags),
        "metrics": {
            key: [(point.step, point.value) for point in client.get_metric_history(run_id, key)]
            for key in run.data.metrics
        },
        "traces": sorted(
            (
                repr(trace.data.spans[0].inputs),
                trace.info.tags["rollbook.chosen_as"],
                len(trace.data.spans),
                sorted((each.name, each.value) for each in trace.info.assessments),
            )
            for trace in traces
        ),
        "files": sorted(re.sub(r"\d+", "N", file.path) for file in files),
    }


def start_together(place, commands, seeds):
    """Evaluations in one empty folder, under a reader. Returns how many queries it made."""
    started = [place.start(*evaluation(seeds), "--label", f"m{n}") for n in range(commands)]
    seen = []
    while any(command.process.is_alive() for command in started):
        rows = place.sql(
            "SELECT (SELECT count(*) FROM episodes), "
            "(SELECT count(DISTINCT episode_id) FROM steps), "
            "(SELECT count(*) FROM runs WHERE status NOT IN ('running', 'finished'))"
        )
        for episodes, with_steps, stopped in rows:
            assert (with_steps, stopped) == (episodes, 0)
            seen.append(episodes)
        time.sleep(0.1)
    assert [command.wait(0).stderr for command in started] == [""] * commands
    assert seen == sorted(seen)
    counts = "SELECT count(*), count(DISTINCT seed * 2 + sample) FROM episodes GROUP BY run_id"
    assert place.sql(counts) == [(2 * seeds, 2 * seeds)] * commands
    assert len(list((place.folder / "out").iterdir())) == commands
    shown = published(local_client(place))
    assert sorted(run["name"] for run in shown) == sorted(f"m{n}" for n in range(commands))
    for run in shown:
        assert (run["status"], run["metrics"]["episode_count"]) == ("FINISHED", [(0, 2 * seeds)])
        assert len(run["traces"]) == min(20, 2 * seeds)
    return len(seen)
