"""A stored run as an MLflow run."""

import hashlib
import json
import math
import tempfile
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from tracking.analysis.sampling import choose_episodes
from tracking.analysis.summary import Summary
from tracking.publish.artifacts import EPISODE_TABLE, write_artifacts
from tracking.publish.description import REPORT, describe
from tracking.publish.keys import MAX_KEY, MAX_PARAM, MAX_TAG, fit, mlflow_key
from tracking.publish.messages import Publication, TraceRecord
from tracking.publish.publisher import Publisher
from tracking.publish.traces import episode_trace
from tracking.reports.text import one_line
from tracking.run import CHECKPOINTS, Metric, Run
from tracking.store.columns import read_columns
from tracking.store.database import Store
from tracking.store.episodes import read_episodes
from tracking.store.runs import count_records, read_metrics, update_run

_STATUSES = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "failed": "FAILED",
    "interrupted": "KILLED",
}


class Verdicts(NamedTuple):
    """What an audit or a comparison concluded: a sentence each, and the whole report."""

    sentences: Sequence[str]
    html: str


def revision(store: Store, run: Run) -> str:
    """Names the state of a run. Records never change, so their number stands for them."""
    state = f"{run.status} {run.finished_at} {count_records(store, run.run_id)}"
    return hashlib.sha256(state.encode()).hexdigest()[:12]


def publish_run(
    store: Store,
    run: Run,
    parent: Run | None,
    summary: Summary,
    verdicts: Verdicts | None,
    publisher: Publisher,
) -> Run:
    """Make MLflow agree with the store about this run. Doing it again changes nothing."""
    tags = _tags(run, summary) | {
        "mlflow.note.content": describe(run, summary, verdicts.sentences if verdicts else ())
    }
    if parent and parent.mlflow_run_id:
        tags["mlflow.parentRunId"] = parent.mlflow_run_id
    with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
        publication = Publication(
            run_id=run.run_id,
            revision=revision(store, run),
            name=fit(one_line(run.name), MAX_KEY),
            status=_STATUSES[run.status],
            start_ms=_milliseconds(run.created_at),
            end_ms=_milliseconds(run.finished_at) if run.finished_at else None,
            params=_params(run),
            tags={key: fit(value, MAX_TAG) for key, value in tags.items()},
            metrics=_metrics(store, run, summary),
            traces=_traces(store, run),
            artifacts=folder,
        )
        write_artifacts(store, run, summary, Path(folder))
        if verdicts:
            Path(folder, REPORT).write_text(verdicts.html, encoding="utf-8")
        return update_run(store, run, mlflow_run_id=publisher.publish(publication))


def _metrics(store: Store, run: Run, summary: Summary) -> list[tuple[str, float, int]]:
    """Those logged at a step, and the summary at the run's own."""
    metrics = [metric for metric in read_metrics(store, run.run_id) if metric.step is not None]
    if run.kind != CHECKPOINTS:
        metrics += [Metric(*item, run.checkpoint_step) for item in summary.metrics.items()]
    return [
        (mlflow_key(name), value, step or 0)
        for name, value, step in metrics
        if value is not None and math.isfinite(value)
    ]


def _traces(store: Store, run: Run) -> list[TraceRecord]:
    chosen = choose_episodes(read_columns(store, run.run_id), store.home.trace_count)
    return [
        episode_trace(episode_id, episode, chosen[episode_id])
        for episode_id, episode in read_episodes(store, list(chosen))
    ]


def _params(run: Run) -> dict[str, str]:
    identity = run.model_dump(include={"label", "env", "env_version", "policy", "checkpoint_step"})
    return {
        mlflow_key(name): fit(_as_text(value), MAX_PARAM)
        for name, value in (
            run.params | {k: v for k, v in identity.items() if v is not None}
        ).items()
    }


def _tags(run: Run, summary: Summary) -> dict[str, str]:
    tags = {
        "rollbook.kind": run.kind,
        "mlflow.source.name": f"rollbook {run.kind}",
        "mlflow.source.type": "LOCAL",
    }
    if summary.count("episode_count"):
        tags["mlflow.loggedArtifacts"] = json.dumps([{"path": EPISODE_TABLE, "type": "table"}])
    if "git_commit" in run.provenance:
        tags["mlflow.source.git.commit"] = run.provenance["git_commit"]
        tags["rollbook.git_clean"] = _as_text(run.provenance["git_clean"])
    return tags


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _milliseconds(moment: datetime) -> int:
    return int(moment.timestamp() * 1000)
