"""A stored run as an MLflow run."""

import hashlib
import json
import math
import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from tracking.analysis.sampling import choose_episodes
from tracking.analysis.summary import Summary
from tracking.publish.artifacts import EPISODE_TABLE, write_artifacts
from tracking.publish.description import REPORT, describe, replayed_steps
from tracking.publish.keys import MAX_KEY, MAX_PARAM, MAX_TAG, fit, mlflow_key
from tracking.publish.messages import Publication, TraceRecord
from tracking.publish.publisher import Publisher
from tracking.publish.traces import episode_trace
from tracking.reports.text import one_line
from tracking.run import CHECKPOINTS, TRAINING, Metric, Run
from tracking.store.columns import EpisodeColumns
from tracking.store.database import Store
from tracking.store.episodes import read_episodes
from tracking.store.runs import count_records, read_metrics, update_run

EVIDENCE = "evidence"
_STATUSES = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "failed": "FAILED",
    "interrupted": "KILLED",
}


class Verdicts(NamedTuple):
    """What an audit or a comparison concluded: a sentence each, and the whole report."""

    sentences: Sequence[str]
    html: str | None
    evidence: Sequence[Path] = ()
    """The files that a training's verdicts rest on."""


def revision(store: Store, run: Run) -> str:
    """Names the state of a run. Records never change, so their number stands for them."""
    state = f"{run.status} {run.finished_at} {count_records(store, run.run_id)}"
    return hashlib.sha256(state.encode()).hexdigest()[:12]


def publish_run(
    store: Store,
    run: Run,
    parent: Run | None,
    columns: EpisodeColumns,
    summary: Summary,
    verdicts: Verdicts | None,
    publisher: Publisher,
) -> Run:
    """Make MLflow agree with the store about this run. Doing it again changes nothing."""
    tags = {"mlflow.note.content": describe(run, summary, verdicts.sentences if verdicts else ())}
    if summary.count("episode_count"):
        tags["mlflow.loggedArtifacts"] = json.dumps([{"path": EPISODE_TABLE, "type": "table"}])
    if parent and parent.mlflow_run_id:
        tags["mlflow.parentRunId"] = parent.mlflow_run_id
    with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
        publication = _publication(store, run, tags, folder)
        if run.kind not in (CHECKPOINTS, TRAINING):  # whose curves have the same names
            figures = summary.metrics.items()
            publication["metrics"] += _points(Metric(*f, run.checkpoint_step) for f in figures)
        publication["traces"] = _traces(store, columns)
        write_artifacts(store, run, summary, Path(folder))
        if verdicts:
            _copy_evidence(verdicts.evidence, Path(folder))
            if verdicts.html:
                Path(folder, REPORT).write_text(verdicts.html, encoding="utf-8")
        return update_run(store, run, mlflow_run_id=publisher.publish(publication))


def publish_progress(store: Store, run: Run, evidence: Sequence[Path], publisher: Publisher) -> Run:
    """Only the curves and the evidence of a training under way, which is cheap to do often."""
    with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
        publication = _publication(store, run, {}, folder)
        publication["revision"] = f"partial-{time.time_ns()}"  # so that `sync` would do the rest
        _copy_evidence(evidence, Path(folder))
        return update_run(store, run, mlflow_run_id=publisher.publish(publication))


def _publication(store: Store, run: Run, tags: dict[str, str], folder: str) -> Publication:
    return Publication(
        run_id=run.run_id,
        revision=revision(store, run),
        name=fit(one_line(run.name), MAX_KEY),
        status=_STATUSES[run.status],
        start_ms=_milliseconds(run.created_at),
        end_ms=_milliseconds(run.finished_at) if run.finished_at else None,
        params=_params(run),
        tags={key: fit(value, MAX_TAG) for key, value in (_tags(run) | tags).items()},
        metrics=_points(m for m in read_metrics(store, run.run_id) if m.step is not None),
        traces=[],
        artifacts=folder,
    )


def _copy_evidence(files: Sequence[Path], artifacts: Path) -> None:
    for file in files:
        (artifacts / EVIDENCE).mkdir(exist_ok=True)
        shutil.copy(file, artifacts / EVIDENCE)


def _points(metrics: Iterable[Metric]) -> list[tuple[str, float, int]]:
    return [
        (mlflow_key(name), value, step or 0)
        for name, value, step in metrics
        if value is not None and math.isfinite(value)
    ]


def _traces(store: Store, columns: EpisodeColumns) -> list[TraceRecord]:
    chosen = choose_episodes(columns, store.home.trace_count)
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


def _tags(run: Run) -> dict[str, str]:
    tags = {
        "rollbook.kind": run.kind,
        "mlflow.source.name": f"rollbook {run.kind}",
        "mlflow.source.type": "LOCAL",
    }
    if replayed := replayed_steps(run):
        tags["rollbook.replayed_steps"] = replayed
    if "git_commit" in run.provenance:
        tags["mlflow.source.git.commit"] = run.provenance["git_commit"]
        tags["rollbook.git_clean"] = _as_text(run.provenance["git_clean"])
    return tags


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _milliseconds(moment: datetime) -> int:
    return int(moment.timestamp() * 1000)
