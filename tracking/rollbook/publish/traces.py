"""Episodes as MLflow traces: spans for turns, tool calls and steps, and results as assessments."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from rollbook.analysis.sampling import choose_episodes
from rollbook.publish.protocol import SpanRecord, TraceRecord, mlflow_key
from rollbook.records.episode import Episode
from rollbook.records.frame import Frame
from rollbook.records.message import ASSISTANT, USER, ChatMessage, ToolCall
from rollbook.reports.transcript import ModelCall, timeline
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes
from rollbook.store.selection import Selection
from rollbook.text import fenced, number, one_line, printable

# A trace is for reading. The run's artifacts have every step of every episode.
_MAX_SPANS = 200
_MAX_TEXT = 20_000
_PLAIN_WORDS = re.compile(r"[A-Za-z][A-Za-z0-9]*((, |[-_/. ])[A-Za-z0-9]+)*")
_LARGEST_EXACT_INTEGER = 2**53


def choose_traces(store: Store, frame: Frame) -> list[TraceRecord]:
    """The traces of a sample of the run's episodes."""
    chosen = choose_episodes(frame, store.home.trace_count)
    return [
        episode_trace(episode_id, episode, chosen[episode_id])
        for episode_id, episode in read_episodes(store, Selection.of_ids(list(chosen)))
    ]


def episode_trace(episode_id: int, episode: Episode, reason: str) -> TraceRecord:
    is_error = episode.status == "error"
    results = {
        name: value
        for name, value in [
            *episode.outcomes.items(),
            *((name, getattr(episode, name)) for name in ("success", "score", "total_reward")),
        ]
        if value is not None and math.isfinite(value) and not is_error
    }
    root = SpanRecord(
        name="episode",
        kind="AGENT",
        # The UI pairs the traces of two runs whose inputs are identical.
        inputs=_fields(episode.model_dump(include={"task", "seed", "sample"})),
        outputs=_fields(
            episode.model_dump(include={"status", "error"}, exclude_none=True) | results
        ),
    )
    seed = "" if episode.seed is None else f", seed {episode.seed}"
    return TraceRecord(
        episode_id=episode_id,
        chosen_as=reason,
        request=_preview(f"{episode.task}{seed}"),
        response=_preview(episode.error or f"reward {number(episode.total_reward)}"),
        error=one_line(episode.error or "error", 1000) if is_error else None,
        spans=[root, *_first_spans(episode_id, episode)],
        assessments={mlflow_key(name).replace(".", "_"): value for name, value in results.items()},
    )


def _first_spans(episode_id: int, episode: Episode) -> list[SpanRecord]:
    spans = list(islice(_spans(episode), _MAX_SPANS + 1))
    if len(spans) > _MAX_SPANS:
        note = f"After {_MAX_SPANS} spans. The explorer has all of episode {episode_id}."
        spans[-1] = SpanRecord(
            name="cut: the episode goes on", kind="UNKNOWN", inputs={}, outputs={"note": note}
        )
    return spans


def _spans(episode: Episode) -> Iterator[SpanRecord]:
    for call, move in timeline(episode):
        if call:
            yield _turn_span(call)
            yield from (_tool_span(use.call, use.result) for use in call.tool_uses if use.call)
        if move:
            yield SpanRecord(
                name=one_line(f"step {move.index}: {move.action}", 80),
                kind="TOOL",
                inputs=_fields(move.step.model_dump(include={"action", "observation"})),
                outputs=_fields(move.step.model_dump(include={"reward", "terms", "done"})),
            )


def _turn_span(call: ModelCall) -> SpanRecord:
    turn, reply = call.turn, call.reply
    span = SpanRecord(
        name=call.title.lower() + (" (unparsed)" if turn.parsed_ok is False else ""),
        kind="CHAT_MODEL",
        inputs={"messages": list(map(_message, call.given))},
        outputs={"choices": [{"message": _message(reply)}] if reply else []},
        seconds=turn.latency_s if turn.latency_s and 0 < turn.latency_s < 1e6 else 0,
    )
    if turn.input_tokens is not None and turn.output_tokens is not None:
        usage = {"input_tokens": turn.input_tokens, "output_tokens": turn.output_tokens}
        span["usage"] = usage | {"total_tokens": sum(usage.values())}
    if turn.cost is not None and math.isfinite(turn.cost):
        span["cost"] = turn.cost
    return span


def _tool_span(call: ToolCall, result: ChatMessage | None) -> SpanRecord:
    is_error = bool(result and result.is_error)
    return SpanRecord(
        name=one_line(f"tool {call.name}", 80) + (" (error)" if is_error else ""),
        kind="TOOL",
        inputs=_fields({"arguments": call.arguments_text}),
        outputs=_fields({"error" if is_error else "result": result.text if result else None}),
    )


def _message(message: ChatMessage) -> dict[str, str]:
    """A message for the UI. Tool calls become text, since only then can their arguments be
    fenced."""
    calls = (f"{call.name}({call.arguments_text})" for call in message.tool_calls)
    parts = [
        *(["Reasoning:", _fenced(message.reasoning)] if message.reasoning else []),
        *([_fenced(message.text)] if message.text or not message.tool_calls else []),
        *(["Tool calls:", _fenced("\n".join(calls))] if message.tool_calls else []),
    ]
    role = message.role if message.role in ("system", ASSISTANT) else USER
    return {"role": role, "content": "\n\n".join(parts)}


def _preview(text: str) -> str:
    """A one-line preview. Image syntax is broken up, since the UI's comparison renders Markdown."""
    return one_line(text.replace("![", "! ["), 200)


def _fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """A span's inputs or outputs, in a form in which the UI changes no character."""
    return {printable(name): _verbatim(value) for name, value in values.items()}


def _verbatim(value: Any) -> Any:
    """A value that the UI shows unchanged. It would read an object as chat, and round big
    integers."""
    if isinstance(value, str):
        return _cut(value) if _PLAIN_WORDS.fullmatch(value) else _fenced(value)
    if value is None or (isinstance(value, int | float) and abs(value) <= _LARGEST_EXACT_INTEGER):
        return value
    return _fenced(json.dumps(value, indent=2, ensure_ascii=False))


def _fenced(text: str) -> str:
    """Put text in a code fence. Otherwise the UI renders Markdown, and fetches any images in it."""
    return fenced(_cut(text))


def _cut(text: str) -> str:
    rest = len(text) - _MAX_TEXT
    return text if rest <= 0 else f"{text[:_MAX_TEXT]}… (cut: {rest:,} more characters)"
