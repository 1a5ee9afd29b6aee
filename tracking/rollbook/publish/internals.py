"""Uses of MLflow's private modules: writing traces in bulk, moving or deleting files, and its
app."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import (
    AssessmentSource,
    Feedback,
    Run,
    Span,
    TraceInfo,
    TraceLocation,
    TraceState,
)
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.tracing.client import TracingClient
from mlflow.tracing.constant import SpanAttributeKey, TraceMetadataKey, TraceTagKey

from rollbook.publish import local
from rollbook.publish.protocol import SpanRecord, TraceRecord
from rollbook.settings import MAX_TRACES

_EPISODE_TAG = "rollbook.episode_id"
_CHOSEN_TAG = "rollbook.chosen_as"
_SOURCE_RUN = "mlflow.sourceRun"
_NS_PER_MS = 1_000_000


def server_app() -> Any:
    """The app of `mlflow server`, with a page that makes our view the default table of runs."""
    from mlflow.server import app, fastapi_app

    def serve_page() -> str:
        page = Path(str(app.static_folder), "index.html").read_text()
        script = local.default_view_script(list(served_experiments().values()))
        return page.replace("</head>", f"<script>{script}</script></head>", 1)

    app.view_functions["serve"] = serve_page
    return fastapi_app.app


def served_experiments() -> dict[str, str]:
    """Within `mlflow server`: the ids of the experiments that Rollbook publishes to, by name."""
    from mlflow.server.handlers import _get_tracking_store

    with suppress(MlflowException):  # MLflow's pages must open even so
        store: Any = _get_tracking_store()
        found = store.search_experiments(filter_string=f"tags.`{local.VIEW_TAG}` != ''")
        return {experiment.name: experiment.experiment_id for experiment in found}
    return {}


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


def move_artifacts(old: Run, new: Run, paths: Iterable[str]) -> bool:
    """Move files from one run to another. Returns False unless both are on this machine."""
    if not all(run.info.artifact_uri.startswith("file:") for run in (old, new)):
        return False
    source, target = (LocalArtifactRepository(run.info.artifact_uri) for run in (old, new))
    for path in paths:
        Path(target.artifact_dir, path).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(Path(source.artifact_dir, path), Path(target.artifact_dir, path))
    return True


def set_traces(client: MlflowClient, run: Run, records: Sequence[TraceRecord]) -> None:
    """Make the run's traces match. Their ids follow from the episodes, so none is added twice."""
    experiment_id = run.info.experiment_id
    wanted = {_trace_id(run, record): record for record in records}
    found = client.search_traces(
        locations=[experiment_id],
        filter_string=f"metadata.`{_SOURCE_RUN}` = '{run.info.run_id}'",
        max_results=MAX_TRACES,
        include_spans=False,
    )
    ours = {t.info.trace_id: t.info for t in found if _EPISODE_TAG in t.info.tags}
    existing = {k: one.tags for k, one in ours.items() if k in wanted and _has_spans(one)}
    if outdated := ours.keys() - existing.keys():  # half written, or chosen before the run's end
        client.delete_traces(experiment_id, trace_ids=sorted(outdated))
    new = []
    for index, (trace_id, record) in enumerate(wanted.items()):
        if trace_id not in existing:
            # A millisecond apart, so that the UI's list, newest first, keeps their order.
            spans = _spans(trace_id, run.info.start_time + len(wanted) - index, record)
            new.append((_trace_info(run, spans[0], record), spans))
        elif existing[trace_id].get(_CHOSEN_TAG) != record["chosen_as"]:
            client.set_trace_tag(trace_id, _CHOSEN_TAG, record["chosen_as"])
    if new:
        _log_traces(client, experiment_id, new)


def _trace_id(run: Run, record: TraceRecord) -> str:
    digest = hashlib.sha256(f"{run.info.run_id}/{record['episode_id']}".encode())
    return f"tr-{digest.hexdigest()[:32]}"


def _spans(trace_id: str, start_ms: int, record: TraceRecord) -> list[Span]:
    """The root span, followed by its children, each of which starts when the last one ends."""
    lengths = (max(int(span.get("seconds", 0) * 1e9), _NS_PER_MS) for span in record["spans"][1:])
    times = list(accumulate(lengths, initial=start_ms * _NS_PER_MS))
    intervals = [(times[0], times[-1]), *pairwise(times)]
    spans = []
    for index, (span, (start, end)) in enumerate(zip(record["spans"], intervals, strict=True)):
        error = None if index else record["error"]
        fields = {
            "trace_id": trace_id,
            "span_id": f"{index + 1:016x}",
            "parent_span_id": f"{1:016x}" if index else None,
            "name": span["name"],
            "start_time_unix_nano": start,
            "end_time_unix_nano": end,
            "status": {"code": "ERROR" if error else "OK", "message": error or ""},
            "attributes": _span_attributes(trace_id, span),
        }
        spans.append(Span.from_dict(fields))
    return spans


def _trace_info(run: Run, root: Span, record: TraceRecord) -> TraceInfo:
    trace_id = _trace_id(run, record)
    source = AssessmentSource(source_type="CODE", source_id="rollbook")
    metadata = {"mlflow.assessment.sourceRunId": run.info.run_id}
    return TraceInfo(
        trace_id=trace_id,
        trace_location=TraceLocation.from_experiment_id(run.info.experiment_id),
        request_time=root.start_time_ns // _NS_PER_MS,
        execution_duration=((root.end_time_ns or 0) - root.start_time_ns) // _NS_PER_MS,
        state=TraceState.ERROR if record["error"] else TraceState.OK,
        request_preview=record["request"],
        response_preview=record["response"],
        trace_metadata={
            _SOURCE_RUN: run.info.run_id,
            TraceMetadataKey.INPUTS: json.dumps(root.inputs)[:250],
            TraceMetadataKey.OUTPUTS: json.dumps(root.outputs)[:250],
            "mlflow.trace_schema.version": "3",
        },
        tags={
            "mlflow.traceName": root.name,
            _EPISODE_TAG: str(record["episode_id"]),
            _CHOSEN_TAG: record["chosen_as"],
        },
        assessments=[
            Feedback(name=name, value=value, source=source, trace_id=trace_id, metadata=metadata)
            for name, value in record["assessments"].items()
        ],
    )


def _log_traces(
    client: MlflowClient, experiment_id: str, traces: Sequence[tuple[TraceInfo, list[Span]]]
) -> None:
    """Log traces through the tracing client, which takes our ids and a batch of spans, and raises
    on failure. `MlflowClient.start_trace` does none of that.

    The spans go last: merging a trace into one that its spans began takes several times as long.
    """
    tracing = TracingClient(client.tracking_uri)
    with _one_transaction(tracing.store):
        for info, _ in traces:
            tracing.start_trace(info)
        tracing.log_spans(experiment_id, [span for _, spans in traces for span in spans])


@contextmanager
def _one_transaction(store: Any) -> Iterator[None]:
    """Share one database session. Otherwise each trace would look up the experiment and commit."""
    if not hasattr(store, "ManagedSessionMaker"):  # a server
        yield
        return
    new_session, get_experiment = store.ManagedSessionMaker, store.get_experiment
    with new_session(read_only=False) as session:
        store.ManagedSessionMaker = lambda **_: nullcontext(session)
        store.get_experiment = cache(get_experiment)
        try:
            yield
        finally:
            store.ManagedSessionMaker, store.get_experiment = new_session, get_experiment


def _has_spans(trace: TraceInfo) -> bool:
    return TraceTagKey.SPANS_LOCATION in trace.tags


def _span_attributes(trace_id: str, span: SpanRecord) -> dict[str, str]:
    """The attributes for `Span.from_dict`. The public setters exist only on a span being
    recorded."""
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
