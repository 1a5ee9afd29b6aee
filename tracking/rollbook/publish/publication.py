"""Turning a stored run into a `Publication`, in pieces that are sent only when they change."""

import hashlib
import json
import math
import re
import shutil
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from rollbook.analysis.curves import annotation_curves
from rollbook.analysis.summary import (
    HEADLINE,
    SCORED_REWARD,
    SCORED_SUCCESS,
    UNSCORED_COUNT,
    Summary,
    summarize,
)
from rollbook.files.json_files import strict_json
from rollbook.formats.rollout_files import STEMS, has_rollout_file, write_rollout_file
from rollbook.publish import report
from rollbook.publish.artifacts import EPISODE_TABLE, write_episodes
from rollbook.publish.protocol import (
    DESCRIPTION_TAG,
    LABEL_TAG,
    MAX_KEY,
    MAX_PARAM,
    MAX_TAG,
    OWN_TAGS,
    PARENT_TAG,
    Artifacts,
    DatasetRecord,
    ModelRecord,
    Part,
    Publication,
    mlflow_key,
    truncate,
)
from rollbook.publish.publisher import MLFLOW_PARENT
from rollbook.publish.traces import choose_traces
from rollbook.records.frame import Frame
from rollbook.records.run import (
    CHECKPOINTS,
    FORMER_LABELS,
    NOTE,
    RESERVED,
    TRAINING,
    Metric,
    Run,
    overlaps_training,
)
from rollbook.records.values import as_text
from rollbook.reports.evidence.folder import FILE_NAMES, REPORT, Written
from rollbook.store.annotations import count_annotations
from rollbook.store.database import Store
from rollbook.store.deletion import CHECKPOINT_PREFIX, superseded_points
from rollbook.store.reader import read_frame
from rollbook.store.runs import count_records, find_run, read_metrics, with_checkpoints
from rollbook.store.selection import Selection
from rollbook.text import one_line

Piece = Literal["episodes", "figure", "report", "description"]
"""The separately sent parts. `episodes` includes traces, and `report` metrics and evidence."""

_RUN_FILE = "run.json"
_CURVE_KINDS = (CHECKPOINTS, TRAINING)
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


class Changes(NamedTuple):
    """The state of a run, and how much of it MLflow has."""

    revision: str
    digests: dict[Piece, str]
    unchanged: set[Piece]
    parts: list[Part]


def revision(store: Store, run: Run) -> str:
    """A hash that changes whenever anything that is published of the run does."""
    return find_changes(store, run, []).revision


def find_changes(store: Store, run: Run, published: list[str]) -> Changes:
    """Hash the inputs of each piece, and look for those digests among the `published` ones.

    Episodes, metrics and annotations are only ever added, so counting them is enough.
    """
    records = f"{run.status} {run.finished_at} {count_records(store, run.run_id)}"
    if overlaps_training(run):
        records += " not held out"
    is_organized = run.tags or FORMER_LABELS in run.provenance
    tags = ascii([run.label, sorted(run.tags.items())]) if is_organized else ""
    count = count_annotations(store, [run.run_id])
    annotations = f" {count} annotations" if count else ""
    checkpoints = "".join(
        f" {child.run_id} {child.status == 'finished'} {overlaps_training(child)}"
        for child in (with_checkpoints(store, run) if run.kind in _CURVE_KINDS else [])[1:]
    )
    inputs: dict[Piece, list[object]] = {
        "episodes": [run.label],  # a rename replaces the MLflow run, and moves its parts
        "figure": [run.label],
        "report": [run.label, count],
        "description": [run.label, count, run.tags.get(NOTE)],
    }
    digests = {
        name: _hash(ascii([name, records, checkpoints, *own])) for name, own in inputs.items()
    }
    unchanged = {name for name, digest in digests.items() if digest in published}
    return Changes(_hash(records + tags + annotations + checkpoints), digests, unchanged, [])


def build_publication(
    store: Store,
    run: Run,
    folder: Path,
    changes: Changes,
    summary: Summary | None,
    evidence: Written | None,
    is_live: bool,
) -> Publication:
    """Write the artifacts that have changed into `folder`, and return what to send to MLflow.

    A running training, and any run that `is_live`, gets only its settings, curves and description.
    """
    publication = _settings(store, run, folder)
    is_brief = run.status == "running" and (is_live or run.kind == TRAINING)
    if is_brief or "report" not in changes.unchanged:
        _add_curves(store, run, publication)
    if evidence:
        (folder / report.EVIDENCE).mkdir()
        for file in evidence.files:
            shutil.copy(file, folder / report.EVIDENCE)
    frame = read_frame(store, Selection.for_metrics(run.run_id))
    summary = summary or summarize(frame, run.env_traits)
    if is_brief:
        publication["tags"][DESCRIPTION_TAG] = report.describe(store.home, run, summary, [])
        # The evidence can change while the run's revision does not.
        publication["revision"] = None if evidence or is_live else changes.revision
        return publication

    stale, failed = changes.digests.keys() - changes.unchanged, set[Piece]()
    if "episodes" in stale:
        _add_episodes(store, run, frame, summary, changes.parts, publication)
    patterns = publication["artifacts"]["patterns"]
    if "figure" in stale:
        patterns.append(report.FIGURE)
        if not report.write_figure(store, run, summary, folder):
            failed.add("figure")
    if "description" in stale:
        target = folder if "report" in stale else None
        verdicts, is_complete = report.write_report(store, run, frame, target, evidence)
        publication["tags"][DESCRIPTION_TAG] = report.describe(store.home, run, summary, verdicts)
        if not is_complete:
            failed |= stale & {"report", "description"}
    if "report" in stale:
        _add_summary(run, frame, summary, publication)
        patterns.append(REPORT)
        for path in (f"{report.EVIDENCE}/{name}" for name in FILE_NAMES):
            if path.endswith(".jsonl") and "episodes" not in stale:  # checkpoints' episodes
                (folder / path).unlink(missing_ok=True)
            else:
                patterns.append(path)
    results = {"metrics": summary.metrics, "intervals": summary.intervals}
    record = run.model_dump(exclude={"mlflow_run_id"}) | results
    (folder / _RUN_FILE).write_text(strict_json(record, indent=2))
    patterns.append(_RUN_FILE)
    _add_model_and_dataset(run, publication)
    publication["revision"] = None if failed else changes.revision
    publication["digests"] = [changes.digests[one] for one in changes.digests if one not in failed]
    publication["assumed"] = [changes.digests[one] for one in changes.unchanged]
    return publication


def _settings(store: Store, run: Run, folder: Path) -> Publication:
    return Publication(
        run_id=run.run_id,
        revision=None,
        digests=[],
        assumed=[],
        name=truncate(one_line(run.name), MAX_KEY),
        status=_STATUSES[run.status],
        start_ms=_milliseconds(run.created_at),
        end_ms=_milliseconds(run.finished_at) if run.finished_at else None,
        params=_params(store, run),
        tags={key: truncate(value, MAX_TAG) for key, value in _tags(run).items()},
        metrics=[],
        withdrawn=[],
        traces=[],
        artifacts=Artifacts(folder=str(folder), patterns=[], kept_parts=[], kept_files=[]),
    )


def _add_curves(store: Store, run: Run, publication: Publication) -> None:
    # Read superseded points first, so that one added meanwhile is neither missed nor withdrawn.
    superseded = superseded_points(store, run.run_id)
    points = _points(m for m in read_metrics(store, run.run_id) if m.step is not None)
    # A training's own steps are superseded by every resume, which its description explains.
    prefix = CHECKPOINT_PREFIX if run.kind == TRAINING else ""
    former = {(mlflow_key(name), step) for name, step in superseded if name.startswith(prefix)}
    publication["metrics"] = points
    publication["withdrawn"] = sorted(former - {(key, step) for key, _, step in points})


def _add_summary(run: Run, frame: Frame, summary: Summary, publication: Publication) -> None:
    points = publication["metrics"]
    if run.kind in _CURVE_KINDS:  # their curves already use the summary's metric names
        points += _points(annotation_curves(frame))
        if run.status == "finished" and summary.count("episode_count"):
            last = max((step for _, _, step in points), default=0)
            points += _points(
                Metric(f"overall/{n}", summary.metrics.get(n), last) for n in _OVERALL
            )
        return
    can_vanish = set(summary.of_annotations)
    if not any(key in HEADLINE for key, _, _ in points):
        can_vanish |= {*HEADLINE, SCORED_REWARD}
    absent = [name for name in can_vanish if summary.metrics.get(name) is None]
    publication["withdrawn"] += [(mlflow_key(name), run.checkpoint_step or 0) for name in absent]
    points += _points(Metric(*metric, run.checkpoint_step) for metric in summary.metrics.items())


def _add_episodes(
    store: Store,
    run: Run,
    frame: Frame,
    summary: Summary,
    parts: list[Part],
    publication: Publication,
) -> None:
    folder = Path(publication["artifacts"]["folder"])
    publication["artifacts"] = write_episodes(store, run, folder, parts)
    publication["artifacts"]["patterns"] += [f"{stem}_*Z.json" for stem in STEMS.values()]
    publication["traces"] = choose_traces(store, frame)
    if summary.count("episode_count"):
        table = {"path": EPISODE_TABLE, "type": "table"}
        publication["tags"]["mlflow.loggedArtifacts"] = json.dumps([table])
        if has_rollout_file(run) and store.home.max_plain_bytes:
            write_rollout_file(store, run, summary, folder)


def _add_model_and_dataset(run: Run, publication: Publication) -> None:
    if (step := run.checkpoint_step) is not None:
        name = re.sub(r"[^\w -]", "_", f"{run.label[:200]}-step-{step}")
        path = truncate(run.checkpoint_path or run.policy or "", MAX_TAG)
        publication["model"] = ModelRecord(name=name, step=step, tags={"rollbook.path": path})
    if isinstance(digest := run.params.get("dataset_hash"), str):
        name = one_line(run.env or "dataset", MAX_KEY)
        use = "training" if run.kind == TRAINING else "eval"
        publication["dataset"] = DatasetRecord(name=name, digest=digest[:32], context=use)


def _points(metrics: Iterable[Metric]) -> list[tuple[str, float, int]]:
    return [
        (mlflow_key(name), value, step or 0)
        for name, value, step in metrics
        if value is not None and math.isfinite(value)
    ]


def _params(store: Store, run: Run) -> dict[str, str]:
    identity = run.model_dump(include={"label", "env", "env_version", "policy", "checkpoint_step"})
    params = run.params | {name: value for name, value in identity.items() if value is not None}
    parent = find_run(store, run.parent_run_id) if run.parent_run_id else None
    if parent and parent.kind == TRAINING:  # so that `params.training.seed` finds its checkpoints
        params |= {f"training.{key}": value for key, value in parent.params.items()}
    return {mlflow_key(k): truncate(as_text(value), MAX_PARAM) for k, value in params.items()}


def _tags(run: Run) -> dict[str, str]:
    own = {mlflow_key(key): v for key, v in run.tags.items() if not key.startswith(RESERVED)}
    tags = own | {
        LABEL_TAG: run.label,
        "rollbook.kind": run.kind,
        "mlflow.source.name": f"rollbook {run.kind}",
        "mlflow.source.type": "LOCAL",
    }
    for tag, key in (("mlflow.user", "user"), (PARENT_TAG, MLFLOW_PARENT)):
        if isinstance(run.provenance.get(key), str):
            tags[tag] = run.provenance[key]
    if run.early_stop:
        tags["rollbook.stopped_early"] = "true"
    if own:
        tags[OWN_TAGS] = json.dumps(sorted(own), ensure_ascii=False)
    if replayed := report.replayed_steps(run):
        tags["rollbook.replayed_steps"] = replayed
    if "git_commit" in run.provenance:
        tags["mlflow.source.git.commit"] = run.provenance["git_commit"]
        tags["rollbook.git_clean"] = as_text(run.provenance["git_clean"])
    return tags


def _milliseconds(time: datetime) -> int:
    return int(time.timestamp() * 1000)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
