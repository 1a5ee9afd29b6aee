"""Turning a stored run into a `Publication`."""

import hashlib
import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.analysis.sampling import choose_episodes
from rollbook.analysis.summary import (
    HEADLINE,
    SCORED_REWARD,
    SCORED_SUCCESS,
    UNSCORED_COUNT,
    Summary,
    summarize,
)
from rollbook.publish.artifacts import EPISODE_TABLE, PATTERNS, write_artifacts
from rollbook.publish.messages import (
    INCOMPLETE,
    MAX_KEY,
    MAX_PARAM,
    MAX_TAG,
    OWN_TAGS,
    DatasetRecord,
    ModelRecord,
    Publication,
    TraceRecord,
    mlflow_key,
    truncate,
)
from rollbook.publish.nesting import PARENT
from rollbook.publish.notes import DESCRIPTION_TAG
from rollbook.publish.report import EVIDENCE, describe, replayed_steps, write_report
from rollbook.publish.traces import episode_trace
from rollbook.records.frame import Frame
from rollbook.records.run import (
    CHECKPOINTS,
    FORMER_LABELS,
    TRAINING,
    Metric,
    Run,
    overlaps_training,
)
from rollbook.records.tags import RESERVED
from rollbook.reports.evidence.folder import FILE_NAMES, REPORT, Written
from rollbook.store.annotations import count_annotations
from rollbook.store.database import Store
from rollbook.store.deletion import CHECKPOINT_PREFIX, superseded_points
from rollbook.store.reader import read_episodes, read_frame
from rollbook.store.runs import count_records, find_run, read_metrics, with_checkpoints
from rollbook.store.selection import Selection
from rollbook.text import one_line

_GENERATED = [*PATTERNS, REPORT, *(f"{EVIDENCE}/{name}" for name in FILE_NAMES)]
_OVERALL = (
    *HEADLINE,
    SCORED_REWARD,
    SCORED_SUCCESS,
    "episode_count",
    "error_episode_count",
    UNSCORED_COUNT,
)
_STATUSES = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "failed": "FAILED",
    "interrupted": "KILLED",
}


def revision(store: Store, run: Run) -> str:
    """A hash of the run's state. Episodes and metrics never change, so counting them is enough.

    It also covers what can change without them: `held_out`, tags, annotations and checkpoints.
    """
    state = f"{run.status} {run.finished_at} {count_records(store, run.run_id)}"
    if overlaps_training(run):
        state += " not held out"
    if run.tags or FORMER_LABELS in run.provenance:
        state += ascii([run.label, sorted(run.tags.items())])
    if count := count_annotations(store, [run.run_id]):
        state += f" {count} annotations"
    if run.kind in (CHECKPOINTS, TRAINING):
        for child in with_checkpoints(store, run)[1:]:
            is_finished = child.status == "finished"
            state += f" {child.run_id} {is_finished} {overlaps_training(child)}"
    return hashlib.sha256(state.encode()).hexdigest()[:12]


def build_publication(
    store: Store,
    run: Run,
    folder: Path,
    summary: Summary | None,
    evidence: Written | None,
    is_live: bool = False,
) -> Publication:
    """Write the run's artifacts into `folder`, and return all that MLflow should have of it.

    A running training, and any run that `is_live`, gets only its settings, curves and description.
    """
    publication = _settings_and_curves(store, run, folder)
    if evidence:
        (folder / EVIDENCE).mkdir()
        for file in evidence.files:
            shutil.copy(file, folder / EVIDENCE)
    is_brief = run.status == "running" and (is_live or run.kind == TRAINING)
    columns = read_frame(store, Selection.for_metrics(run.run_id))
    summary = summary or summarize(columns, run.env_traits)
    tags, curves = publication["tags"], list(publication["metrics"])
    if is_brief:  # the rest is too slow to do often
        tags[DESCRIPTION_TAG] = truncate(describe(store.home, run, summary, []), MAX_TAG)
        if evidence or is_live:  # the evidence can change while the run's revision does not
            publication["revision"] = INCOMPLETE
        return publication

    verdicts, has_report = write_report(store, run, columns, folder, evidence)
    if not (write_artifacts(store, run, summary, folder) and has_report):
        publication["revision"] = INCOMPLETE
    traces = publication["traces"] = _traces(store, columns)
    tags[DESCRIPTION_TAG] = truncate(
        describe(store.home, run, summary, verdicts, len(traces)), MAX_TAG
    )
    if summary.count("episode_count"):
        tags["mlflow.loggedArtifacts"] = json.dumps([{"path": EPISODE_TABLE, "type": "table"}])
    if run.kind not in (CHECKPOINTS, TRAINING):  # whose curves have the same names
        metrics = (Metric(*metric, run.checkpoint_step) for metric in summary.metrics.items())
        publication["metrics"] += _points(metrics)
        if not any(key in HEADLINE for key, _, _ in curves):
            absent = [n for n in (*HEADLINE, SCORED_REWARD) if summary.metrics.get(n) is None]
            publication["withdrawn"] += [(name, run.checkpoint_step or 0) for name in absent]
    else:
        publication["metrics"] += _points(_annotation_curves(columns))
        if run.status == "finished" and summary.count("episode_count"):
            last = max((step for _, _, step in publication["metrics"]), default=0)
            overall = (Metric(f"overall/{n}", summary.metrics.get(n), last) for n in _OVERALL)
            publication["metrics"] += _points(overall)
    _add_model_and_dataset(run, publication)
    publication["generated"] = _GENERATED
    return publication


def _settings_and_curves(store: Store, run: Run, folder: Path) -> Publication:
    # In this order, so that what another process adds meanwhile is neither missed nor withdrawn.
    state, superseded = revision(store, run), superseded_points(store, run.run_id)
    points = _points(m for m in read_metrics(store, run.run_id) if m.step is not None)
    # A training's own steps are superseded by every resume, which its description explains.
    prefix = CHECKPOINT_PREFIX if run.kind == TRAINING else ""
    former = {(mlflow_key(name), step) for name, step in superseded if name.startswith(prefix)}
    return Publication(
        run_id=run.run_id,
        revision=state,
        name=truncate(one_line(run.name), MAX_KEY),
        status=_STATUSES[run.status],
        start_ms=_milliseconds(run.created_at),
        end_ms=_milliseconds(run.finished_at) if run.finished_at else None,
        params=_params(run) | _training_params(store, run),
        tags={key: truncate(value, MAX_TAG) for key, value in _tags(run).items()},
        metrics=points,
        withdrawn=sorted(former - {(key, step) for key, _, step in points}),
        traces=[],
        artifacts=str(folder),
        generated=[],
    )


def _add_model_and_dataset(run: Run, publication: Publication) -> None:
    if (step := run.checkpoint_step) is not None:
        name = re.sub(r"[^\w -]", "_", f"{run.label[:200]}-step-{step}")
        path = truncate(run.checkpoint_path or run.policy or "", MAX_TAG)
        publication["model"] = ModelRecord(name=name, step=step, tags={"rollbook.path": path})
    if isinstance(digest := run.params.get("dataset_hash"), str):
        name, use = (
            one_line(run.env or "dataset", MAX_KEY),
            "training" if run.kind == TRAINING else "eval",
        )
        publication["dataset"] = DatasetRecord(name=name, digest=digest[:32], context=use)


def _annotation_curves(columns: Frame) -> Iterator[Metric]:
    for name in sorted(columns.annotations):
        is_known = ~np.isnan(columns.outcomes[name] + columns.train_step)
        steps, places = np.unique(columns.train_step[is_known], return_inverse=True)
        means = np.bincount(places, columns.outcomes[name][is_known]) / np.bincount(places)
        for step, mean in zip(steps.tolist(), means.tolist(), strict=True):
            yield Metric(name, mean, int(step))


def _points(metrics: Iterable[Metric]) -> list[tuple[str, float, int]]:
    return [
        (mlflow_key(name), value, step or 0)
        for name, value, step in metrics
        if value is not None and math.isfinite(value)
    ]


def _traces(store: Store, columns: Frame) -> list[TraceRecord]:
    chosen = choose_episodes(columns, store.home.trace_count)
    return [
        episode_trace(episode_id, episode, chosen[episode_id])
        for episode_id, episode in read_episodes(store, Selection.of_ids(list(chosen)))
    ]


def _params(run: Run) -> dict[str, str]:
    identity = run.model_dump(include={"label", "env", "env_version", "policy", "checkpoint_step"})
    params = run.params | {name: value for name, value in identity.items() if value is not None}
    return {mlflow_key(k): truncate(_as_text(value), MAX_PARAM) for k, value in params.items()}


def _training_params(store: Store, run: Run) -> dict[str, str]:
    """So that a search for `params.training.seed` finds a training's checkpoints."""
    parent = find_run(store, run.parent_run_id) if run.parent_run_id else None
    params = parent.params if parent and parent.kind == TRAINING else {}
    named = {f"training.{key}": value for key, value in params.items()}
    return {mlflow_key(k): truncate(_as_text(value), MAX_PARAM) for k, value in named.items()}


def _tags(run: Run) -> dict[str, str]:
    own = {mlflow_key(key): v for key, v in run.tags.items() if not key.startswith(RESERVED)}
    tags = own | {
        OWN_TAGS: json.dumps(sorted(own), ensure_ascii=False),
        "rollbook.kind": run.kind,
        "mlflow.source.name": f"rollbook {run.kind}",
        "mlflow.source.type": "LOCAL",
    }
    for tag, key in (("mlflow.user", "user"), ("mlflow.parentRunId", PARENT)):
        if isinstance(run.provenance.get(key), str):
            tags[tag] = run.provenance[key]
    if run.early_stop:
        tags["rollbook.stopped_early"] = "true"
    if not own:
        del tags[OWN_TAGS]
    if replayed := replayed_steps(run):
        tags["rollbook.replayed_steps"] = replayed
    if "git_commit" in run.provenance:
        tags["mlflow.source.git.commit"] = run.provenance["git_commit"]
        tags["rollbook.git_clean"] = _as_text(run.provenance["git_clean"])
    return tags


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _milliseconds(time: datetime) -> int:
    return int(time.timestamp() * 1000)
