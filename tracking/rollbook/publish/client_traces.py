"""Making an MLflow run's traces match a publication."""

import hashlib
from collections.abc import Sequence
from itertools import accumulate, pairwise

from mlflow import MlflowClient
from mlflow.entities import (
    AssessmentSource,
    Feedback,
    Run,
    Span,
    TraceInfo,
    TraceLocation,
    TraceState,
)

from rollbook.publish import internals
from rollbook.publish.messages import TraceRecord
from rollbook.settings import MAX_TRACES

_EPISODE_TAG = "rollbook.episode_id"
_CHOSEN_TAG = "rollbook.chosen_as"
_SOURCE_RUN = "mlflow.sourceRun"
_NS_PER_MS = 1_000_000


def set_traces(client: MlflowClient, run: Run, records: Sequence[TraceRecord]) -> None:
    """A trace's id follows from its episode, so a second attempt adds no duplicates."""
    experiment_id = run.info.experiment_id
    wanted = {_trace_id(run, record): record for record in records}
    found = client.search_traces(
        locations=[experiment_id],
        filter_string=f"metadata.`{_SOURCE_RUN}` = '{run.info.run_id}'",
        max_results=MAX_TRACES,
        include_spans=False,
    )
    ours = {t.info.trace_id: t.info for t in found if _EPISODE_TAG in t.info.tags}
    existing = {k: one.tags for k, one in ours.items() if k in wanted and internals.has_spans(one)}
    if outdated := ours.keys() - existing.keys():  # half written, or chosen before the run's end
        client.delete_traces(experiment_id, trace_ids=sorted(outdated))
    new = []
    for index, (trace_id, record) in enumerate(wanted.items()):
        if trace_id not in existing:
            # A millisecond apart, so that the UI's list, newest first, keeps their order.
            spans = _spans(trace_id, run.info.start_time + len(wanted) - index, record)
            new.append((_info(run, spans[0], record), spans))
        elif existing[trace_id].get(_CHOSEN_TAG) != record["chosen_as"]:
            client.set_trace_tag(trace_id, _CHOSEN_TAG, record["chosen_as"])
    if new:
        internals.log_traces(client, experiment_id, new)


def _trace_id(run: Run, record: TraceRecord) -> str:
    digest = hashlib.sha256(f"{run.info.run_id}/{record['episode_id']}".encode())
    return f"tr-{digest.hexdigest()[:32]}"


def _spans(trace_id: str, start_ms: int, record: TraceRecord) -> list[Span]:
    """The root, then its children end to end."""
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
            "attributes": internals.span_attributes(trace_id, span),
        }
        spans.append(Span.from_dict(fields))
    return spans


def _info(run: Run, root: Span, record: TraceRecord) -> TraceInfo:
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
        trace_metadata={_SOURCE_RUN: run.info.run_id},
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
