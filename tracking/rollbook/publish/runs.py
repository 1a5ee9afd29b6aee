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

from rollbook.analysis.progress import overlaps_training
from rollbook.analysis.sampling import choose_episodes
from rollbook.analysis.summary import Summary
from rollbook.publish.artifacts import EPISODE_TABLE, PATTERNS, write_artifacts
from rollbook.publish.description import REPORT, describe, replayed_steps
from rollbook.publish.keys import MAX_KEY, MAX_PARAM, MAX_TAG, fit, mlflow_key
from rollbook.publish.messages import Publication, TraceRecord
from rollbook.publish.notes import DESCRIPTION_TAG
from rollbook.publish.publisher import Publisher
from rollbook.publish.traces import episode_trace
from rollbook.records.run import CHECKPOINTS, TRAINING, Metric, Run
from rollbook.reports.evidence.folder import FILE_NAMES
from rollbook.store.columns import EpisodeColumns
from rollbook.store.database import Store
from rollbook.store.deletion import CHECKPOINT_PREFIX, superseded_points
from rollbook.store.families import with_checkpoints
from rollbook.store.reader import read_episodes
from rollbook.store.runs import count_records, read_metrics, update_run
from rollbook.store.selection import Selection
from rollbook.text import one_line

EVIDENCE = "evidence"
_GENERATED = [*PATTERNS, REPORT, *(f"{EVIDENCE}/{name}" for name in FILE_NAMES)]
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
    is_complete: bool = True
    """False if a part failed that may succeed another time."""


def revision(store: Store, run: Run) -> str:
    """Names the state of a run. Records never change, so their number stands for them.

    What can change without a new record is named too: `held_out`, and a parent's checkpoints.
    """
    state = f"{run.status} {run.finished_at} {count_records(store, run.run_id)}"
    if overlaps_training(run):
        state += " not held out"
    if run.kind in (CHECKPOINTS, TRAINING):
        for child in with_checkpoints(store, run)[1:]:
            is_finished = child.status == "finished"
            state += f" {child.run_id} {is_finished} {overlaps_training(child)}"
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
    tags = {DESCRIPTION_TAG: describe(run, summary, verdicts.sentences if verdicts else ())}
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
        publication["generated"] = _GENERATED
        has_all_files = write_artifacts(store, run, summary, Path(folder))
        if not has_all_files or (verdicts and not verdicts.is_complete):
            publication["revision"] = _partial_revision()
        if verdicts:
            _copy_evidence(verdicts.evidence, Path(folder))
            if verdicts.html:
                Path(folder, REPORT).write_text(verdicts.html, encoding="utf-8")
        return update_run(store, run, mlflow_run_id=publisher.publish(publication))


def publish_progress(store: Store, run: Run, evidence: Sequence[Path], publisher: Publisher) -> Run:
    """Only the curves and the evidence of a training under way, which is cheap to do often."""
    with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
        publication = _publication(store, run, {}, folder)
        publication["revision"], publication["withdrawn"] = _partial_revision(), []
        _copy_evidence(evidence, Path(folder))
        return update_run(store, run, mlflow_run_id=publisher.publish(publication))


def _partial_revision() -> str:
    """One that matches no state of the run, so that `sync` does the rest."""
    return f"partial-{time.time_ns()}"


def _publication(store: Store, run: Run, tags: dict[str, str], folder: str) -> Publication:
    # In this order, so that what another process adds meanwhile is neither missed nor withdrawn.
    state, superseded = revision(store, run), superseded_points(store, run.run_id)
    points = _points(m for m in read_metrics(store, run.run_id) if m.step is not None)
    # A training's own steps are superseded by every resume, which its description explains.
    prefix = CHECKPOINT_PREFIX if run.kind == TRAINING else ""
    former = {(mlflow_key(name), step) for name, step in superseded if name.startswith(prefix)}
    return Publication(
        run_id=run.run_id,
        revision=state,
        name=fit(one_line(run.name), MAX_KEY),
        status=_STATUSES[run.status],
        start_ms=_milliseconds(run.created_at),
        end_ms=_milliseconds(run.finished_at) if run.finished_at else None,
        params=_params(run),
        tags={key: fit(value, MAX_TAG) for key, value in (_tags(run) | tags).items()},
        metrics=points,
        withdrawn=sorted(former - {(key, step) for key, _, step in points}),
        traces=[],
        artifacts=folder,
        generated=[],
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
        for episode_id, episode in read_episodes(store, Selection.of_ids(list(chosen)))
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
