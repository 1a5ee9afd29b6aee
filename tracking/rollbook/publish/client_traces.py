"""Writing traces to MLflow. Only the publisher's process imports this module."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from mlflow.entities import (
    AssessmentSource,
    Feedback,
    Span,
    TraceInfo,
    TraceLocation,
    TraceState,
)
from mlflow.tracing.client import TracingClient
from mlflow.tracing.constant import SpanAttributeKey, TraceMetadataKey, TraceTagKey

from rollbook.publish.messages import SpanRecord, TraceRecord
from rollbook.settings import MAX_TRACES

_EPISODE_TAG = "rollbook.episode_id"
_CHOSEN_TAG = "rollbook.chosen_as"
_NS_PER_MS = 1_000_000


def log_traces(
    uri: str, experiment_id: str, run_id: str, start_ms: int, records: Sequence[TraceRecord]
) -> None:
    """Make the run's traces these.

    `MlflowClient.start_trace` would write each span in a transaction of its own, invent the ids
    and only log a failure. The tracing client takes spans in a batch and raises, and ids that
    follow from the episode make a second attempt harmless.
    """
    client = TracingClient(uri)
    wanted = {_trace_id(run_id, record): record for record in records}
    found = client.search_traces(
        locations=[experiment_id],
        filter_string=f"metadata.`{TraceMetadataKey.SOURCE_RUN}` = '{run_id}'",
        max_results=MAX_TRACES,
        include_spans=False,
    )
    there = {t.info.trace_id: t.info.tags for t in found if _EPISODE_TAG in t.info.tags}
    if outdated := there.keys() - wanted.keys():  # chosen while the run was still going on
        client.delete_traces(experiment_id, trace_ids=sorted(outdated))
    for trace_id in there.keys() & wanted.keys():
        if there[trace_id].get(_CHOSEN_TAG) != (chosen_as := wanted[trace_id]["chosen_as"]):
            client.set_trace_tag(trace_id, _CHOSEN_TAG, chosen_as)
    new = {
        # A millisecond apart, so that the UI's list, newest first, keeps their order.
        trace_id: _spans(trace_id, (start_ms + len(wanted) - index) * _NS_PER_MS, record)
        for index, (trace_id, record) in enumerate(wanted.items())
        if trace_id not in there
    }
    if new:
        client.log_spans(experiment_id, [span for spans in new.values() for span in spans])
    for trace_id, spans in new.items():
        client.start_trace(_info(trace_id, experiment_id, run_id, spans[0], wanted[trace_id]))


def _trace_id(run_id: str, record: TraceRecord) -> str:
    return "tr-" + hashlib.sha256(f"{run_id}/{record['episode_id']}".encode()).hexdigest()[:32]


def _info(
    trace_id: str, experiment_id: str, run_id: str, root: Span, record: TraceRecord
) -> TraceInfo:
    source = AssessmentSource(source_type="CODE", source_id="rollbook")
    metadata = {
        TraceMetadataKey.SOURCE_RUN: run_id,
        TraceMetadataKey.INPUTS: json.dumps(root.inputs)[:250],
        TraceMetadataKey.OUTPUTS: json.dumps(root.outputs)[:250],
        "mlflow.trace_schema.version": "3",
    }
    return TraceInfo(
        trace_id=trace_id,
        trace_location=TraceLocation.from_experiment_id(experiment_id),
        request_time=root.start_time_ns // _NS_PER_MS,
        execution_duration=((root.end_time_ns or 0) - root.start_time_ns) // _NS_PER_MS,
        state=TraceState.ERROR if record["error"] else TraceState.OK,
        request_preview=record["request"],
        response_preview=record["response"],
        trace_metadata=metadata,
        tags={
            TraceTagKey.TRACE_NAME: root.name,
            _EPISODE_TAG: str(record["episode_id"]),
            _CHOSEN_TAG: record["chosen_as"],
        },
        assessments=[
            Feedback(
                name=name,
                value=value,
                source=source,
                trace_id=trace_id,
                metadata={"mlflow.assessment.sourceRunId": run_id},
            )
            for name, value in record["assessments"].items()
        ],
    )


def _spans(trace_id: str, start_ns: int, record: TraceRecord) -> list[Span]:
    """The root, then its children end to end. Only the model's calls have a measured length."""
    root, *children = record["spans"]
    spans, clock = [], start_ns
    for number, child in enumerate(children, start=2):
        end = clock + max(int(child["seconds"] * 1e9), _NS_PER_MS)
        spans.append(_span(trace_id, number, child, (clock, end), None))
        clock = end
    return [_span(trace_id, 1, root, (start_ns, clock), record["error"]), *spans]


def _span(
    trace_id: str, number: int, record: SpanRecord, times: tuple[int, int], error: str | None
) -> Span:
    attributes: dict[str, Any] = {
        SpanAttributeKey.REQUEST_ID: trace_id,
        SpanAttributeKey.SPAN_TYPE: record["kind"],
        SpanAttributeKey.INPUTS: record["inputs"],
        SpanAttributeKey.OUTPUTS: record["outputs"],
    }
    if tokens := record["tokens"]:
        names = ("input_tokens", "output_tokens", "total_tokens")
        attributes[SpanAttributeKey.CHAT_USAGE] = dict(
            zip(names, (*tokens, sum(tokens)), strict=True)
        )
    return Span.from_dict(
        {
            "trace_id": trace_id,
            "span_id": f"{number:016x}",
            "parent_span_id": f"{1:016x}" if number > 1 else None,
            "name": record["name"],
            "start_time_unix_nano": times[0],
            "end_time_unix_nano": times[1],
            "status": {"code": "ERROR" if error else "OK", "message": error or ""},
            "attributes": {key: json.dumps(value) for key, value in attributes.items()},
        }
    )
