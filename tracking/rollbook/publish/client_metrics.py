"""Which metrics to send to MLflow, which keeps every point that it is ever given."""

import time

from mlflow import MlflowClient
from mlflow.entities import Metric, Run

from rollbook.publish.messages import Publication
from rollbook.records.run import ROLLOUT_KINDS, TRAINING


def new_points(client: MlflowClient, run: Run, publication: Publication) -> list[Metric] | None:
    """The points that the run lacks, or None if it has points or parameters that are now wrong."""
    kind, status = publication["tags"].get("rollbook.kind"), publication["status"]
    # A summary that is bound to change is held back. The run's description has it meanwhile.
    if (status == "RUNNING" and kind != TRAINING) or (status == "KILLED" and kind in ROLLOUT_KINDS):
        return []
    wanted = {(key, step): value for key, value, step in publication["metrics"]}
    withdrawn = {(key, step) for key, step in publication["withdrawn"]}
    known = {
        (key, point.step): point.value
        for key in run.data.metrics.keys() & {key for key, _ in (*wanted, *withdrawn)}
        for point in sorted(
            client.get_metric_history(run.info.run_id, key), key=lambda point: point.timestamp
        )
    }
    params = publication["params"]
    is_wrong = bool(withdrawn & known.keys()) or any(
        params.get(key, value) != value for key, value in run.data.params.items()
    )
    has_changed = any(wanted.get(place, value) != value for place, value in known.items())
    # A training keeps its run while people watch it, and a step that is run again has two points.
    if (is_wrong and status != "RUNNING") or (has_changed and kind != TRAINING):
        return None
    stamp = int(time.time() * 1000)
    return [
        Metric(key, value, stamp, step)
        for (key, step), value in wanted.items()
        if known.get((key, step)) != value
    ]
