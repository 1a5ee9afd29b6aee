"""A stored run as an MLflow run."""

import hashlib
import json
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

from tracking.analysis.summary import Summary
from tracking.publish.artifacts import EPISODE_TABLE, write_artifacts
from tracking.publish.keys import MAX_KEY, MAX_PARAM, MAX_TAG, fit, mlflow_key
from tracking.publish.messages import Publication
from tracking.publish.publisher import Publisher
from tracking.reports.terminal import episode_counts
from tracking.reports.text import interval, number, one_line
from tracking.run import Run
from tracking.store.database import Store
from tracking.store.runs import count_episodes, update_run

_STATUSES = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "failed": "FAILED",
    "interrupted": "KILLED",
}


def revision(store: Store, run: Run) -> str:
    """Names the state of a run. Episodes never change, so their number stands for them."""
    count = count_episodes(store, [run.run_id])[run.run_id]
    state = f"{run.status} {run.finished_at} {count}"
    return hashlib.sha256(state.encode()).hexdigest()[:12]


def publish_run(store: Store, run: Run, summary: Summary, publisher: Publisher) -> Run:
    """Make MLflow agree with the store about this run. Doing it again changes nothing."""
    with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
        publication = Publication(
            run_id=run.run_id,
            revision=revision(store, run),
            name=fit(one_line(run.name), MAX_KEY),
            status=_STATUSES[run.status],
            start_ms=_milliseconds(run.created_at),
            end_ms=_milliseconds(run.finished_at) if run.finished_at else None,
            params=_params(run),
            tags={key: fit(value, MAX_TAG) for key, value in _tags(run, summary).items()},
            metrics=[
                (mlflow_key(name), value, run.checkpoint_step or 0)
                for name, value in summary.metrics.items()
                if value is not None
            ],
            artifacts=folder,
        )
        write_artifacts(store, run, summary, Path(folder))
        return update_run(store, run, mlflow_run_id=publisher.publish(publication))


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
        "mlflow.note.content": _description(run, summary),
    }
    if summary.count("episode_count"):
        tags["mlflow.loggedArtifacts"] = json.dumps([{"path": EPISODE_TABLE, "type": "table"}])
    if "git_commit" in run.provenance:
        tags["mlflow.source.git.commit"] = run.provenance["git_commit"]
        tags["rollbook.git_clean"] = _as_text(run.provenance["git_clean"])
    return tags


def _description(run: Run, summary: Summary) -> str:
    """Markdown, made of figures and our own words only."""
    lines = [f"{episode_counts(summary)}."]
    for title, name in (("Mean reward", "mean_total_reward"), ("Success rate", "success_rate")):
        if summary.metrics[name] is not None:
            bounds = interval(summary.intervals.get(name))
            lines.append(
                f"{title} **{number(summary.metrics[name])}**"
                + (f" (95% interval {bounds})." if bounds else ".")
            )
    return " ".join(lines) + f"\n\nIn a terminal: `rollbook show {run.run_id}`"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _milliseconds(moment: datetime) -> int:
    return int(moment.timestamp() * 1000)
