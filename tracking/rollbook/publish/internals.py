"""Every use of MLflow's private modules and tables, each for want of a public call."""

import json
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run, Span, TraceInfo
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.tracing.client import TracingClient
from mlflow.tracing.constant import SpanAttributeKey, TraceMetadataKey, TraceTagKey

from rollbook.publish.messages import SpanRecord

ROOT_TAG = "rollbook.artifact_root"
"""On an experiment whose artifacts are in a home: their location when it was last opened."""
PATH_COLUMNS = {
    "experiments": "artifact_location",
    "experiment_tags": "value",
    "runs": "artifact_uri",
    "trace_tags": "value",
    "logged_models": "artifact_location",
}


def server_app() -> Any:
    """What `mlflow server` serves when it is given no app."""
    from mlflow.server import fastapi_app

    return fastapi_app.app


def log_traces(
    client: MlflowClient, experiment_id: str, traces: Sequence[tuple[TraceInfo, list[Span]]]
) -> None:
    """`MlflowClient.start_trace` writes each span in its own transaction, invents the ids and only
    logs a failure. The tracing client takes our ids and a batch of spans, and raises.

    The spans go last: merging a trace into one that its spans began takes several times as long.
    """
    tracing = TracingClient(client.tracking_uri)
    for info, (root, *_) in traces:
        info.trace_metadata |= {
            TraceMetadataKey.INPUTS: json.dumps(root.inputs)[:250],
            TraceMetadataKey.OUTPUTS: json.dumps(root.outputs)[:250],
            "mlflow.trace_schema.version": "3",
        }
        tracing.start_trace(info)
    tracing.log_spans(experiment_id, [span for _, spans in traces for span in spans])


def has_spans(trace: TraceInfo) -> bool:
    return TraceTagKey.SPANS_LOCATION in trace.tags


def span_attributes(trace_id: str, span: SpanRecord) -> dict[str, str]:
    """What `Span.from_dict` expects. The public setters exist only on a span being recorded."""
    attributes = {
        SpanAttributeKey.REQUEST_ID: trace_id,
        SpanAttributeKey.SPAN_TYPE: span["kind"],
        SpanAttributeKey.INPUTS: span["inputs"],
        SpanAttributeKey.OUTPUTS: span["outputs"],
    }
    if "usage" in span:
        attributes[SpanAttributeKey.CHAT_USAGE] = span["usage"]
    if "cost" in span:
        attributes[SpanAttributeKey.LLM_COST] = {"total_cost": span["cost"]}
    return {key: json.dumps(value) for key, value in attributes.items()}


def delete_artifacts(
    client: MlflowClient, run: Run, folders: Iterable[str], should_delete: Callable[[str], bool]
) -> bool:
    """Delete the chosen entries of these folders. Returns False if the artifact store refuses."""
    try:
        store = get_artifact_repository(run.info.artifact_uri, client.tracking_uri)
        for folder in folders:
            chosen = [f for f in store.list_artifacts(folder or None) if should_delete(f.path)]
            for entry in chosen:
                if isinstance(store, LocalArtifactRepository):
                    # MLflow would decode the path twice, and for `a%20b` delete in `a b`.
                    path = Path(store.artifact_dir, entry.path)
                    path.unlink() if path.is_file() or path.is_symlink() else shutil.rmtree(path)
                else:
                    store.delete_artifacts(entry.path)  # type: ignore[no-untyped-call]
            # Some stores do not implement deletion, and say nothing.
            if chosen and any(should_delete(f.path) for f in store.list_artifacts(folder or None)):
                return False
    except Exception:
        return False
    return True


def set_default_artifact_root(database: Path, root: Path) -> None:
    """The Default experiment would store artifacts under the directory where it was created."""
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute(
            "UPDATE experiments SET artifact_location = :root, creation_time = :now, "
            "last_update_time = :now WHERE experiment_id = 0",
            {"root": root.as_uri(), "now": time.time_ns() // 1_000_000},
        )
        connection.execute(
            "INSERT INTO experiment_tags (experiment_id, key, value) VALUES (0, ?, ?)",
            (ROOT_TAG, root.as_uri()),
        )


def move_artifact_root(database: Path, root: Path) -> None:
    """MLflow stores absolute artifact paths, so a moved or copied home would use the old place."""
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        moved = connection.execute(
            "SELECT DISTINCT value FROM experiment_tags WHERE key = ? AND value <> ?",
            (ROOT_TAG, root.as_uri()),
        ).fetchall()
        for (old,) in moved:
            for table, column in PATH_COLUMNS.items():
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": old, "new": root.as_uri()},
                )
